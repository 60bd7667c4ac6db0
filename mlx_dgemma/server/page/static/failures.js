// Why a message got no reply, in the page's words: which image, message or setting is the cause, and what to do.

import { RefusalError } from "./api.js";

/** `messages` are those of the request, if it was made. */
export function explain(error, messages) {
  if (!(error instanceof RefusalError)) return error.message;
  if (error.code === "context_length_exceeded")
    return `${error.message.replace(/ Shorten it[^.]*\./, "")} ${shortening(messages)}`;
  if (error.param === "enable_thinking")
    return "This model's chat template cannot think. Turn off Think, and retry.";
  const [, message, part] = error.param?.match(/^messages\[(\d+)\]\.content\[(\d+)\]/) ?? [];
  if (messages[message]?.content[part]?.type !== "image_url") return error.message;
  const cause = error.message.replace(`${error.param}: `, "").replace("the data URL", "it");
  return `Image ${Number(part) + 1} of this message was refused. ${cause} Edit the message to remove it.`;
}

/** Names the largest part of the prompt. */
function shortening(messages) {
  const system = messages[0].role === "system" ? sizeOf(messages[0]) : 0;
  const newest = sizeOf(messages.at(-1));
  const earlier = messages.reduce((sum, message) => sum + sizeOf(message), 0) - system - newest;
  if (system > Math.max(newest, earlier))
    return "The system prompt takes the most room: shorten it in Settings, and retry.";
  if (earlier > newest) return "The earlier messages take the most room: start a new chat.";
  return "This message takes the most room: edit it to be shorter.";
}

/** In characters. An image counts as about as many as its tokens would spell. */
function sizeOf({ content }) {
  return typeof content === "string"
    ? content.length
    : content.reduce((sum, { text }) => sum + (text?.length ?? 1000), 0);
}
