// The calls to the gateway. Its routes lie under this page's path, whatever a proxy has made that.

const ROOT = location.origin + location.pathname.replace(/\/?$/, "/");
const KEY_NAME = `specfleet key for ${ROOT}`;

/** A call that failed. `field` is the request's field at fault, if there is one. */
class Refusal extends Error {
  constructor(message, { status = 0, field = "" } = {}) {
    super(message);
    this.status = status;
    this.field = field;
  }
}

function keepKey(key) {
  sessionStorage.setItem(KEY_NAME, key);
}

/** The key goes in `x-api-key`, which leaves `Authorization` to a proxy. A header holds bytes. */
function keyHeaders() {
  const key = sessionStorage.getItem(KEY_NAME);
  return key ? { "x-api-key": String.fromCharCode(...new TextEncoder().encode(key)) } : {};
}

async function call(path, options = {}) {
  const headers = { "content-type": "application/json", ...keyHeaders() };
  const response = await fetch(ROOT + path, { ...options, headers }).catch(() => {
    throw new Refusal("The gateway cannot be reached.");
  });
  if (response.ok) return response;
  const { error } = await response.json().catch(() => ({})); // a proxy's error is no JSON
  const message = error?.message ?? `The server answered with the status ${response.status}.`;
  throw new Refusal(message, { status: response.status, field: error?.param ?? "" });
}

async function listModels() {
  const { data } = await (await call("v1/models")).json();
  return data.map((model) => model.id);
}

/** Yields the chunks of a chat completion. Aborting `signal` hangs up, which cancels it. */
async function* streamChat(request, signal) {
  const options = { stream: true, stream_options: { include_usage: true }, return_origins: true };
  const body = JSON.stringify({ ...request, ...options });
  const response = await call("v1/chat/completions", { method: "POST", body, signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (;;) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    if (done) throw new Refusal("The connection to the gateway was lost.");
    const lines = (unfinished + value).split("\n");
    unfinished = lines.pop();
    for (const line of lines.filter((one) => one.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      const chunk = JSON.parse(line.slice("data: ".length));
      if (chunk.error) throw new Refusal(chunk.error.message);
      yield chunk;
    }
  }
}
