// Calls to the server. Whatever goes wrong is thrown as an Error whose message is for people.

export class KeyError extends Error {}
/** The server will not take the request as it is. It has the server's `code` and `param`. */
export class RefusalError extends Error {}

const DEFAULTS_MILLISECONDS = 15_000;
const NOT_THE_SERVER = "The answer did not come from mlx-dgemma. Check for a proxy or a sign-in page in between.";
const LOST = "The connection was lost before the reply ended. Check that the server is running, then retry.";

export async function fetchDefaults(key) {
  const response = await accepted(
    await call("defaults", key, { signal: AbortSignal.timeout(DEFAULTS_MILLISECONDS) }),
    key,
  );
  const defaults = await response.json().catch(() => null);
  if (!defaults?.model) throw new Error(NOT_THE_SERVER);
  return defaults;
}

/** The share of the experts that the server holds in memory. It needs no key. */
export async function fetchResidentExperts() {
  const response = await call("health", "", { signal: AbortSignal.timeout(DEFAULTS_MILLISECONDS) });
  return (await response.json()).resident_experts;
}

export async function fetchDecision(body, key, signal) {
  const response = await accepted(await call("v1/systemone", key, { method: "POST", body, signal }), key);
  const decision = await response.json().catch(() => null);
  if (!decision?.answers) throw new Error(NOT_THE_SERVER);
  return decision;
}

/**
 * Yields the chunks of a chat completion, and an empty one for each sign of life. A full queue is waited for, and
 * reported as the server reports its own. The first chunk has `ignored`: what the model was not given.
 */
export async function* streamChat(body, key, signal) {
  const post = () => call("v1/chat/completions", key, { method: "POST", body, signal });
  let response = await post();
  while (response.status === 429 && (await errorOf(response.clone()))?.code === "queue_full") {
    yield { choices: [{ progress: { state: "waiting" } }] };
    await pause(1000 * (Number(response.headers.get("Retry-After")) || 1), signal);
    response = await post();
  }
  await accepted(response, key);
  if (!response.headers.get("Content-Type")?.startsWith("text/event-stream")) throw new Error(NOT_THE_SERVER);
  yield { choices: [], ignored: response.headers.get("X-Ignored-Parameters")?.split(", ") };
  for await (const data of events(response)) {
    if (data === "[DONE]") return;
    const chunk = JSON.parse(data);
    if (chunk.error) throw new Error(chunk.error.message);
    yield chunk;
  }
  throw new Error(LOST);
}

async function call(path, key, options = {}) {
  const stray = key.match(/[^!-~]/u);
  if (stray) throw new KeyError(`The API key has a character that no key has: "${stray[0]}". Type it again.`);
  const headers = { "Content-Type": "application/json", ...(key && { Authorization: `Bearer ${key}` }) };
  return fetch(path, { ...options, headers }).catch(({ name }) => {
    if (name === "TimeoutError") throw new Error("The server does not answer. Check its terminal, then retry.");
    throw new Error("The server cannot be reached. Check that it is running, then retry.");
  });
}

async function accepted(response, key) {
  if (response.ok) return response;
  if (response.status === 401) {
    throw new KeyError(key ? "This API key is wrong. Enter the server's --api-key." : "This server needs its API key.");
  }
  const error = await errorOf(response);
  if (response.status === 400 && error?.message) throw Object.assign(new RefusalError(), error);
  const status = `${response.status} ${response.statusText}`.trim();
  const cause = response.status === 413 ? "The request is too large for it." : "Check that the server is running.";
  throw new Error(error?.message ?? `A proxy answered ${status} in the server's place. ${cause}`);
}

/** In OpenAI's shape, or in either of System One's. */
async function errorOf(response) {
  const { error, detail } = (await response.json().catch(() => null)) ?? {};
  return error ?? (Array.isArray(detail) ? { message: detail[0]?.msg } : detail);
}

async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = ""; ;) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    if (done) return;
    const lines = (rest + value).split("\n");
    rest = lines.pop();
    for (const line of lines) {
      if (line.startsWith("data:")) yield line.slice(5).trim();
      else if (line.startsWith(":")) yield '{"choices": []}';
    }
  }
}

function pause(milliseconds, signal) {
  return new Promise((resolve) => {
    setTimeout(resolve, milliseconds);
    signal.addEventListener("abort", resolve, { once: true });
  });
}
