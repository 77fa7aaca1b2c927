// The panel of settings, and the request that it makes of a conversation.

const byId = (id) => document.getElementById(id);
const panel = byId("settings");
const inputs = Object.fromEntries([...panel.querySelectorAll("[name]")].map((one) => [one.name, one]));
const narrowScreen = matchMedia("(max-width: 48rem)");

// The salt gives this page a memory of its answers that no other caller shares.
const SALT = crypto.getRandomValues(new Uint32Array(4)).join("-");

function showSettings(isShown) {
  panel.hidden = !isShown;
  byId("show-settings").setAttribute("aria-expanded", isShown);
}

/** A seed stays until it is changed, so that a question gets the same answer either way. */
function fillSeed() {
  inputs.seed.value ||= Math.floor(Math.random() * 100000);
}

/** Gives the request for these messages. Throws a `Refusal` that names a setting that is wrong. */
function makeRequest(messages) {
  for (const [field, input] of Object.entries(inputs)) {
    if (!input.validity.valid) throw new Refusal(`${field}: ${input.validationMessage}`, { field });
  }
  fillSeed();
  const request = { model: byId("model").value || null, messages, cache_salt: SALT };
  for (const name of ["temperature", "top_p", "max_tokens", "seed"]) {
    if (inputs[name].value) request[name] = inputs[name].valueAsNumber;
  }
  for (const name of ["prediction", "stop"]) {
    if (inputs[name].value) request[name] = inputs[name].value;
  }
  // It goes as text, since a round trip through an object would reorder keys and round numbers.
  const schema = inputs.structured_outputs.value.trim();
  if (schema) request.structured_outputs = { json: schema };
  const system = inputs.system.value.trim();
  if (system) request.messages = [{ role: "system", content: system }, ...messages];
  return request;
}

/** Marks the setting that a refusal is about, and gives the message with that setting's label. */
function blameSetting({ message, field = "" }) {
  const input = inputs[field.split(".")[0]];
  if (!input) return message;
  showSettings(true);
  input.setAttribute("aria-invalid", true);
  input.focus();
  requestAnimationFrame(() => input.labels[0].scrollIntoView({ block: "nearest" }));
  return message.replace(field, input.labels[0].firstChild.textContent);
}

function clearBlame() {
  for (const input of Object.values(inputs)) input.removeAttribute("aria-invalid");
}

fillSeed();
showSettings(!narrowScreen.matches);
byId("show-settings").onclick = () => showSettings(panel.hidden);
panel.oninput = clearBlame;
