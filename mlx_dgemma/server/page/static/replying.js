// Asks the server for a reply, and writes it into its conversation as it comes.

import { KeyError, streamChat } from "./api.js";
import { imagesOf, sentExchanges, toMessages } from "./data/conversation.js";
import * as library from "./data/library.js";
import { explain } from "./failures.js";
import * as settings from "./view/settings.js";

const SAVE_MILLISECONDS = 1000;
const SILENT_SECONDS = 15; // the server sends something every 4
const STALLED_SECONDS = 30;
const FEWER_IMAGES = "Edit a message to remove some images, or start a new chat.";
const WAITING = "Waiting: the server is busy with other replies";

/** By conversation: { exchange, status, hint, draft, stop }. Each has one reply under way at most. */
export const running = new Map();

/** For the conversation's last exchange. `onChange` is called as the reply grows, and once it has ended. */
export async function answer(conversation, onChange) {
  const exchange = conversation.exchanges[conversation.last];
  const { reply } = exchange;
  const controller = new AbortController();
  const run = { exchange, status: "Sending", hint: "", draft: [], stop: () => controller.abort() };
  const stopped = new Promise((_, reject) => (controller.signal.onabort = reject));
  let [heardAt, advancedAt, savedLength, messages] = [Date.now(), Date.now(), 0];
  const timer = setInterval(() => {
    if (savedLength < reply.text.length + reply.thought.length) library.save(conversation);
    savedLength = reply.text.length + reply.thought.length;
    run.hint = hintFor(heardAt, run.status === WAITING ? heardAt : advancedAt);
    if (run.hint) onChange();
  }, SAVE_MILLISECONDS);
  running.set(conversation, run);
  library.inUse.add(conversation);
  conversation.updated = Date.now();
  library.save(conversation);
  try {
    const limits = await Promise.race([settings.limits(), stopped]);
    messages = await messagesOf(conversation, limits);
    for await (const chunk of streamChat(bodyFor(conversation, messages, limits), settings.key(), controller.signal)) {
      heardAt = Date.now();
      if (take(chunk, run)) advancedAt = heardAt;
      run.hint = hintFor(heardAt, run.status === WAITING ? heardAt : advancedAt);
      onChange();
    }
    reply.ending = "finished";
  } catch (error) {
    if (controller.signal.aborted) reply.ending = "stopped";
    else
      Object.assign(reply, {
        ending: "failed",
        error: error instanceof KeyError ? askForKey(error) : explain(error, messages),
      });
  }
  clearInterval(timer);
  running.delete(conversation);
  library.inUse.delete(conversation);
  library.save(conversation);
  onChange();
}

function hintFor(heardAt, advancedAt) {
  const [silent, stalled] = [heardAt, advancedAt].map((time) => Math.floor((Date.now() - time) / 1000));
  if (silent >= SILENT_SECONDS) {
    return `The server has sent nothing for ${silent} s. It may be frozen, or its Mac asleep: check its terminal.`;
  }
  if (stalled < STALLED_SECONDS) return "";
  return `The model has made no progress for ${stalled} s. Its Mac may be short of memory: check the server's terminal.`;
}

async function messagesOf(conversation, limits) {
  const exchanges = sentExchanges(conversation);
  const ids = imagesOf(exchanges);
  if (ids.length > limits.max_images) throw new Error(`${settings.describeImageLimit(limits)} ${FEWER_IMAGES}`);
  const urls = await library.readImages(ids);
  const lost = exchanges.findIndex(({ images }) => images.some((id) => !urls[id]));
  if (lost >= 0)
    throw new Error(`The browser has lost an image of your message ${lost + 1}. Edit it to remove the image.`);
  // An empty reply is left out, or the model would learn from it to say nothing.
  const answered = ({ text }) => (text ? [{ role: "assistant", content: text }] : []);
  return toMessages(conversation.system, exchanges, urls, answered);
}

function bodyFor(conversation, messages, limits) {
  conversation.thinking = settings.thinkingOf(conversation);
  const options = { enable_thinking: conversation.thinking, decoding: settings.chosenDecoding() };
  const streaming = { stream: true, drafts: true, stream_options: { include_usage: true } };
  const body = JSON.stringify({ messages, ...streaming, ...options });
  if (new Blob([body]).size > limits.max_body_bytes) {
    throw new Error(
      `This conversation is larger than the ${limits.max_body_bytes / 1e6} MB that the server takes. ${FEWER_IMAGES}`,
    );
  }
  return body;
}

/** Returns whether the chunk shows that the model has got further. */
function take({ choices: [choice], usage, ignored }, run) {
  const { reply } = run.exchange;
  const { delta, draft, progress, denoising, finish_reason } = choice ?? {};
  if (ignored?.includes("messages.image")) reply.missedImage = true;
  if (progress) run.status = describe(progress);
  if (draft) {
    run.draft = draft.runs;
    run.status = `Step ${draft.step}: ${draft.accepted} of ${draft.width} settled`;
  } else if (delta?.content || delta?.reasoning_content) {
    reply.text += delta.content ?? "";
    reply.thought += delta.reasoning_content ?? "";
    Object.assign(run, { draft: [], status: reply.text ? "Writing" : "Thinking" });
  }
  if (denoising) {
    reply.statistics = {
      tokensPerSecond: denoising.generation_tps,
      passes: denoising.steps + denoising.causal_passes,
      converged: denoising.converged,
      retried: denoising.retried,
      cutOff: finish_reason === "length",
    };
  }
  if (usage) Object.assign(reply.statistics, { tokens: usage.completion_tokens, promptTokens: usage.prompt_tokens });
  return Boolean(progress || draft || delta?.content || delta?.reasoning_content);
}

function describe({ state, done, total }) {
  if (state === "waiting") return WAITING;
  return done < total ? `Reading the prompt: ${Math.floor((100 * done) / total)}%` : "Writing";
}

/** What is wrong with a key is said beside its box, and goes once it is right. */
function askForKey(error) {
  settings.askForKey(error);
  return "This message was not sent.";
}
