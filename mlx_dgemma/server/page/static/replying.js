// Asks the server for a reply, and writes it into its conversation as it comes.

import { KeyError, streamChat } from "./api.js";
import { imagesOf, shownExchanges, toMessages } from "./data/conversation.js";
import * as library from "./data/library.js";
import * as settings from "./view/settings.js";

const SAVE_MILLISECONDS = 1000;

/** By conversation: { exchange, status, draft, stop }. Each has one reply under way at most. */
export const running = new Map();

/** For the conversation's last exchange. `onChange` is called as the reply grows, and once it has ended. */
export async function answer(conversation, onChange) {
  const exchange = conversation.exchanges[conversation.last];
  const { reply } = exchange;
  const controller = new AbortController();
  const run = { exchange, status: "Sending", draft: [], stop: () => controller.abort() };
  const save = () => library.conversations.has(conversation.id) && library.save(conversation); // unless it was deleted
  let savedLength = 0;
  const timer = setInterval(() => {
    if (savedLength < reply.text.length + reply.thought.length) save();
    savedLength = reply.text.length + reply.thought.length;
  }, SAVE_MILLISECONDS);
  running.set(conversation, run);
  library.inUse.add(conversation);
  conversation.updated = Date.now();
  library.save(conversation);
  try {
    const body = await bodyFor(conversation);
    for await (const chunk of streamChat(body, settings.key(), controller.signal)) {
      take(chunk, run);
      onChange();
    }
    reply.ending = "finished";
  } catch (error) {
    if (controller.signal.aborted) reply.ending = "stopped";
    else Object.assign(reply, { ending: "failed", error: explain(error) });
  }
  clearInterval(timer);
  running.delete(conversation);
  library.inUse.delete(conversation);
  save();
  onChange();
}

async function bodyFor(conversation) {
  const limits = await settings.limits();
  const ids = imagesOf(shownExchanges(conversation));
  const remedy = "Edit a message to remove some images, or start a new chat.";
  if (ids.length > limits.max_images) throw new Error(`${settings.describeImageLimit(limits)} ${remedy}`);
  const urls = await library.readImages(ids);
  if (ids.some((id) => !urls[id])) throw new Error("The browser has lost an image. Edit its message to remove it.");
  // An empty reply is left out, or the model would learn from it to say nothing.
  const messages = toMessages(conversation, urls, ({ text }) => (text ? [{ role: "assistant", content: text }] : []));
  const streaming = { stream: true, drafts: true, stream_options: { include_usage: true } };
  const body = JSON.stringify({ messages, ...streaming, ...settings.options() });
  if (new Blob([body]).size > limits.max_body_bytes) {
    throw new Error(
      `This conversation is larger than the ${limits.max_body_bytes / 1e6} MB that the server takes. ${remedy}`,
    );
  }
  return body;
}

function take({ choices: [choice], usage }, run) {
  const { reply } = run.exchange;
  const { delta, draft, progress, denoising, finish_reason } = choice ?? {};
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
}

function describe({ state, done, total }) {
  if (state === "waiting") return "Waiting: the server is busy with other replies";
  return done < total ? `Reading the prompt: ${Math.floor((100 * done) / total)}%` : "Writing";
}

/** What is wrong with a key is said beside its box, and goes once it is right. */
function explain(error) {
  if (!(error instanceof KeyError)) return error.message;
  settings.askForKey(error);
  return "This message was not sent.";
}
