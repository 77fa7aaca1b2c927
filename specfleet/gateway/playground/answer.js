// One answer on the page: its tokens in their sources' colours, and its figures.

const SOURCE_NAMES = new Map(
  [...byId("legend").querySelectorAll("dt")].map((term) => [term.dataset.source, term.textContent]),
);
const ENDINGS = { length: "cut off at the token limit", cancelled: "stopped" };
// Tokens that come closer together than this say nothing of a rate.
const MIN_TIMED_MS = 10;

function fromTemplate(id) {
  return byId(id).content.firstElementChild.cloneNode(true);
}

function element(tag, text, properties = {}) {
  return Object.assign(document.createElement(tag), { textContent: text }, properties);
}

function sourceSpan(source, text) {
  const span = element("span", text);
  span.dataset.source = source;
  return span;
}

/** A growing text, cut into its tokens. A token may come before its text, which was held back. */
class TokenText {
  text = "";
  #box;
  #waiting = []; // the tokens whose text has not all come

  constructor(box) {
    this.#box = box;
  }

  expect(origin, length) {
    if (!length) return;
    const span = sourceSpan(origin.source, "");
    span.title = `${SOURCE_NAMES.get(origin.source) ?? origin.source}, pass ${origin.pass}`;
    this.#waiting.push({ span, length });
  }

  add(text) {
    this.text += text;
    const characters = [...text]; // lengths count code points
    while (characters.length && this.#waiting.length) {
      const token = this.#waiting[0];
      const taken = characters.splice(0, token.length);
      token.span.textContent += taken.join("");
      this.#box.append(token.span);
      token.length -= taken.length;
      if (!token.length) this.#waiting.shift();
    }
    if (characters.length) this.#box.append(characters.join("")); // an earlier release has no origins
  }
}

/** The answer to one request, as its chunks come. */
class Answer {
  box = fromTemplate("answer-template");
  reply = new TokenText(this.#part(".text"));
  reasoning = new TokenText(this.#part(".reasoning"));
  finishReason = null;
  numTokens = 0;
  rate = 0;
  #counts = new Map(); // of tokens, by source
  #numPasses = 0;
  #firstPass = null; // when it came, and the tokens up to then

  constructor(request, isSpeculative) {
    this.request = request;
    this.isSpeculative = isSpeculative;
    this.#part("h3").textContent = `Speculation ${isSpeculative ? "on" : "off"}`;
  }

  get isEmpty() {
    return !(this.numTokens || this.reply.text || this.reasoning.text);
  }

  get isWhole() {
    return ["stop", "length"].includes(this.finishReason);
  }

  add({ choices: [choice], usage }) {
    if (usage) this.numTokens = usage.completion_tokens;
    if (!choice) return;
    if (choice.origins) this.#addOrigins(choice.origins);
    this.reasoning.add(choice.delta.reasoning ?? "");
    this.reply.add(choice.delta.content ?? "");
    this.#part("details").hidden = !this.reasoning.text;
    this.finishReason = choice.finish_reason;
  }

  /** Writes the closing line, and gives its text. `earlier` are the same question's answers. */
  end(earlier, failure) {
    const facts = [`${this.numTokens} token${this.numTokens === 1 ? "" : "s"}`];
    facts.push(`seed ${this.request.seed}`, this.request.structured_outputs && "held to the schema");
    facts.push(ENDINGS[this.finishReason]);
    const note = this.#part(".note");
    const comparison = this.#compare(earlier);
    if (comparison) note.append(element("strong", comparison), " ");
    if (failure) note.append(element("strong", failure, { className: "failure" }), " ");
    note.append(element("span", facts.filter(Boolean).join(" · ")));
    this.box.removeAttribute("aria-busy");
    return note.textContent;
  }

  #addOrigins(origins) {
    for (const origin of origins) {
      this.reasoning.expect(origin, origin.reasoning_length);
      this.reply.expect(origin, origin.text_length);
      this.#counts.set(origin.source, (this.#counts.get(origin.source) ?? 0) + 1);
      this.#numPasses = origin.pass;
    }
    this.numTokens += origins.length;
    this.#showCounts();
    if (this.#numPasses) this.#showFigures();
  }

  #showCounts() {
    const present = [...SOURCE_NAMES].filter(([source]) => this.#counts.has(source));
    const items = present.map(([source, name]) => {
      const item = element("li", ` ${this.#counts.get(source)}`);
      item.prepend(sourceSpan(source, name));
      return item;
    });
    this.#part(".counts").replaceChildren(...items);
  }

  /** The rate starts after the first pass, which also reads the prompt. */
  #showFigures() {
    const now = performance.now();
    this.#firstPass ??= { at: now, numTokens: this.numTokens };
    this.#showFigure(".per-pass", this.numTokens / this.#numPasses);
    if (now - this.#firstPass.at < MIN_TIMED_MS) return;
    this.rate = (1000 * (this.numTokens - this.#firstPass.numTokens)) / (now - this.#firstPass.at);
    this.#showFigure(".rate", this.rate);
  }

  #showFigure(selector, value) {
    this.#part(selector).hidden = false;
    this.#part(`${selector} b`).textContent = value.toFixed(1);
  }

  /** Compares it with the last whole answer that differed only in speculation. */
  #compare(earlier) {
    const isTwin = (other) =>
      other.isWhole &&
      other.isSpeculative !== this.isSpeculative &&
      JSON.stringify(other.request) === JSON.stringify(this.request);
    const twin = this.isWhole && earlier.findLast(isTwin);
    if (!twin) return "";
    const isSame = twin.reply.text === this.reply.text && twin.reasoning.text === this.reasoning.text;
    if (!isSame) return "The answers differ.";
    if (!(this.rate && twin.rate)) return "The same answer.";
    const ratio = Math.max(this.rate / twin.rate, twin.rate / this.rate).toFixed(1);
    if (ratio === "1.0") return "The same answer, as fast.";
    return `The same answer, ${ratio}× ${this.rate < twin.rate ? "slower" : "faster"}.`;
  }

  #part(selector) {
    return this.box.querySelector(selector);
  }
}
