// The conversation: its turns, the box to type in, and the key and the models that it needs.

// Plain decoding. Its answer is not remembered, or a speculative one after it would be all memory.
const PLAIN = { speculation: "off", jump_forward: "off", store: false };
const RETRY_MS = 2000;
const NEAR_END_PX = 40;

const actions = byId("actions");
const message = byId("message");
const turns = []; // each has a `question`, its `answers` and its `box`
let running = null; // the `AbortController` of the answer that is coming
let retry = null; // the timer of the next `connect`

function showProblem(error) {
  clearBlame();
  const text = error ? blameSetting(error) : "";
  if (byId("problem").textContent !== text) byId("problem").textContent = text; // or it is read out again
  if (error?.status === 401 && !byId("key-dialog").open) byId("key-dialog").showModal();
}

/** Gives the messages up to the last question. Of a turn's answers, the latest counts. */
function conversation() {
  const messages = turns.flatMap(({ question, answers }) => [
    { role: "user", content: question },
    { role: "assistant", content: answers.at(-1)?.reply.text },
  ]);
  return messages.slice(0, -1);
}

/** Makes a change to the log, and keeps its end in view unless the reader has scrolled up. */
function following(change) {
  const log = byId("log");
  const isAtEnd = log.scrollHeight - log.scrollTop - log.clientHeight < NEAR_END_PX;
  change();
  if (isAtEnd) log.scrollTop = log.scrollHeight;
}

function showControls() {
  const focused = document.activeElement;
  const last = turns.at(-1)?.answers.at(-1);
  byId("send").hidden = Boolean(running);
  byId("stop").hidden = !running;
  actions.hidden = Boolean(running) || !last;
  if (!actions.hidden) {
    byId("compare").textContent = `Compare ${last.isSpeculative ? "without" : "with"} speculation`;
    turns.at(-1).box.append(actions);
  }
  if (focused.closest("[hidden]")) byId(running ? "stop" : "send").focus();
}

/** Answers the last turn. A turn that is left with no answer goes back to the message box. */
async function ask(isSpeculative, earlierRequest) {
  const turn = turns.at(-1);
  const { signal } = (running = new AbortController());
  let answer = null;
  let failure = null;
  showProblem(null);
  showControls();
  try {
    answer = new Answer(earlierRequest ?? makeRequest(conversation()), isSpeculative);
    turn.box.querySelector(".answers").append(answer.box);
    byId("log").scrollTop = byId("log").scrollHeight;
    const request = { ...answer.request, ...(isSpeculative ? {} : PLAIN) };
    for await (const chunk of streamChat(request, signal)) following(() => answer.add(chunk));
  } catch (error) {
    if (!signal.aborted) failure = error;
    else if (answer) answer.finishReason ??= "cancelled";
  }
  running = null;
  following(() => {
    if (answer && !answer.isEmpty) {
      byId("announcement").textContent = answer.end(turn.answers, failure?.message);
      turn.answers.push(answer);
    } else {
      answer?.box.remove();
      if (turns.includes(turn) && !turn.answers.length) takeBack();
      showProblem(failure);
    }
    showControls();
  });
}

function takeBack() {
  const { question, box } = turns.pop();
  box.remove();
  message.value = [question, message.value].filter(Boolean).join("\n\n");
}

function send() {
  const question = message.value;
  if (running || !question.trim()) return;
  const box = fromTemplate("turn-template");
  box.querySelector(".question").textContent = question;
  byId("turns").append(box);
  turns.push({ question, answers: [], box });
  message.value = "";
  if (narrowScreen.matches) showSettings(false);
  ask(byId("speculation").checked);
}

function startAnew() {
  running?.abort();
  for (const { box } of turns.splice(0)) box.remove();
  message.focus();
  connect();
}

async function loadModels() {
  const names = await listModels();
  const chosen = byId("model").value;
  byId("model").replaceChildren(...names.map((name) => new Option(name, name, false, name === chosen)));
}

/** Lists the models, and tries again for as long as the fleet is not up. */
async function connect() {
  clearTimeout(retry);
  try {
    await loadModels();
    showProblem(null);
  } catch (error) {
    showProblem(error.status === 401 ? new Refusal("", error) : error);
    if (error.status !== 401) retry = setTimeout(connect, RETRY_MS);
  }
}

byId("key-form").onsubmit = async (event) => {
  event.preventDefault();
  keepKey(byId("key").value.trim());
  const failure = await loadModels().catch((error) => error);
  const isWrong = failure?.status === 401;
  byId("key-problem").textContent = isWrong ? "That key is wrong." : "";
  if (isWrong) return byId("key").select();
  byId("key").value = "";
  byId("key-dialog").close();
  message.focus();
  if (failure) connect();
  else showProblem(null);
};

byId("composer").onsubmit = (event) => {
  event.preventDefault();
  send();
};
// A phone's keyboard has no Shift+Enter, so there Enter makes a new line.
message.onkeydown = (event) => {
  const isPlainEnter = event.key === "Enter" && !event.shiftKey && !event.isComposing;
  if (!isPlainEnter || matchMedia("(pointer: coarse)").matches) return;
  event.preventDefault();
  send();
};
document.onkeydown = (event) => {
  if (event.key === "Escape" && !event.isComposing) running?.abort();
};
byId("stop").onclick = () => running?.abort();
byId("new-chat").onclick = startAnew;
byId("again").onclick = () => ask(byId("speculation").checked);
byId("compare").onclick = () => {
  const last = turns.at(-1).answers.at(-1);
  ask(!last.isSpeculative, last.request);
};

const examples = [...byId("welcome").querySelectorAll("button")];
for (const example of examples) {
  example.onclick = () => {
    const schema = inputs.structured_outputs;
    const isTyped = schema.value && !examples.some(({ dataset }) => dataset.schema === schema.value);
    if (!isTyped) schema.value = example.dataset.schema ?? "";
    message.value = example.dataset.message;
    message.focus();
  };
}

connect();
