// Requests to the server. Addresses are relative, so that the page works wherever the app is mounted.

// `kind` is the server's error code, or "unreachable".
export class Failure extends Error {
  constructor(message, kind) {
    super(message);
    this.kind = kind;
  }
}

let key = "";
// Visitors who share an address still get separate caches.
const salt = crypto.getRandomValues(new Uint32Array(4)).join();

export function setKey(text) {
  // With a character that a header cannot hold, `fetch` would fail just as it does when there is no server.
  const [odd] = text.trim().match(/[^!-~]/u) ?? [];
  if (odd) {
    const named = /\s/u.test(odd) ? "a space" : odd;
    throw new Failure(`An API key cannot hold ${named}. Copy it again, with no quotes around it.`, "invalid_api_key");
  }
  key = text.trim();
}

async function call(path, body, signal) {
  const headers = { "Content-Type": "application/json", ...(key && { Authorization: `Bearer ${key}` }) };
  const options = body ? { method: "POST", body: JSON.stringify(body) } : {};
  const response = await fetch(path, { ...options, headers, signal }).catch(() => {
    signal?.throwIfAborted();
    throw new Failure("The server cannot be reached. Is it still running?", "unreachable");
  });
  if (response.ok) return response;
  if (response.status === 401) {
    throw new Failure(key ? "That API key is wrong." : "This server needs its API key.", "invalid_api_key");
  }
  const { error } = await response.json().catch(() => ({}));
  throw error ? failureOf(error) : new Failure(`The server answered ${response.status}.`);
}

// An error's message begins with the name of the request's field, which means nothing to a visitor.
const failureOf = ({ message, param, code }) => new Failure(message.replace(`${param}: `, ""), code);

// The models that write answers. A server that has closed its model still lists it, so health is asked first.
export async function listModels() {
  await call("health");
  const { data } = await (await call("v1/models")).json();
  const models = data.filter(({ capabilities }) => capabilities.includes("completion"));
  if (!models.length) throw new Failure("This server has only an embedder, which writes no answers.", "no_model");
  return models;
}

export const countTokens = async (body, signal) => (await call("v1/chat/completions/input_tokens", body, signal)).json();

export const preview = async (file) => (await call("page/preview", { file })).json();

export async function* complete(request, signal) {
  const body = { ...request, cache_salt: salt, stream: true, stream_options: { include_usage: true } };
  const response = await call("v1/chat/completions", body, signal);
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = ""; ; ) {
    const { value } = await reader.read().catch(() => ({}));
    signal.throwIfAborted();
    if (value === undefined) {
      throw new Failure("The server stopped in the middle of its answer. Is it still running?", "unreachable");
    }
    const events = (rest + value).split("\n\n");
    rest = events.pop();
    for (const event of events) {
      if (event === "data: [DONE]") return;
      const chunk = JSON.parse(event.slice("data: ".length));
      if (chunk.error) throw failureOf(chunk.error);
      yield chunk;
    }
  }
}
