// Streams an answer with nothing but a Redis library. Ctrl-C cancels the request.
//
//   npm install && node client.js 'Why is the sky blue?'

import { randomUUID } from "node:crypto";
import { createClient } from "redis";

const url = process.env.SPECFLEET_REDIS_URL || "redis://localhost:6379";
const namespace = process.env.SPECFLEET_NAMESPACE || "specfleet";

/** Yields a request's events, up to `done`. An `error` event is thrown. */
async function* generate(redis, request, signal) {
  // An id of our own lets us cancel at any moment.
  const id = randomUUID();
  const json = JSON.stringify({ ...request, id });
  const cancel = () => redis.xAdd(`${namespace}:cancel`, "*", { id });
  signal.addEventListener("abort", cancel);
  const entryId = await redis.xAdd(`${namespace}:requests`, "*", { json });

  // If the fleet cannot read the id, its error goes under the entry id: read both.
  const streams = [id, entryId].map((name) => ({ key: `${namespace}:results:${name}`, id: "0" }));
  // A blocked connection can do nothing else, so the reading gets its own.
  const reader = await redis.duplicate().connect();
  try {
    for (;;) {
      const replies = await reader.xRead(streams, { BLOCK: 1000 });
      if (!replies && signal.aborted) return;
      for (const { name, messages } of replies ?? []) {
        streams.find(({ key }) => key === name).id = messages.at(-1).id;
        for (const { message: event } of messages) {
          if (event.type === "error") throw new Error(`${event.message} (${event.code})`);
          yield event;
          if (event.type === "done") return;
        }
      }
    }
  } finally {
    signal.removeEventListener("abort", cancel);
    reader.destroy();
  }
}

const redis = createClient({ url, socket: { reconnectStrategy: false } });
try {
  await redis.connect();
  if (!(await redis.exists(`${namespace}:fleet`))) throw new Error("no fleet is running");

  const stop = new AbortController();
  process.once("SIGINT", () => stop.abort());
  const content = process.argv[2] ?? "Why is the sky blue?";
  const request = { messages: [{ role: "user", content }], max_tokens: 128, temperature: 0 };
  for await (const event of generate(redis, request, stop.signal)) {
    if (event.type === "tokens") process.stdout.write(event.text);
    if (event.type === "done") {
      process.stdout.write("\n");
      console.error(`${event.finish_reason}: ${JSON.parse(event.usage).completion_tokens} tokens`);
    }
  }
} catch (error) {
  console.error(`error: ${error.message || error.code}`);
  process.exitCode = 1;
} finally {
  if (redis.isOpen) redis.destroy();
}
