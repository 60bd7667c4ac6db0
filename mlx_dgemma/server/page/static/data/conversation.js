// A conversation, as it is stored. An exchange is a question and its reply. Each names the exchange before it, so a
// retry or an edit is a sibling of what it replaces, and nothing is overwritten.

export const VERSION = 1;
const TITLE_LENGTH = 60;
const ENDINGS = ["finished", "stopped", "failed", "interrupted"];

/** crypto.randomUUID is missing on plain HTTP, which is how a phone reaches the server. */
export function newId() {
  return Array.from(crypto.getRandomValues(new Uint32Array(3)), (number) => number.toString(36)).join("");
}

export function newConversation(system) {
  return {
    version: VERSION,
    id: newId(),
    revision: "",
    updated: Date.now(),
    title: "",
    system,
    exchanges: [],
    last: -1,
  };
}

/** It counts as interrupted until it ends, since the page may close at any time. */
export function newReply() {
  return { ending: "interrupted", text: "", thought: "", error: "", statistics: null };
}

/** `parent` is an index into the exchanges, or -1 at the start. `images` are ids in the library. */
export function addExchange(conversation, parent, text, images) {
  const exchange = { parent, text, images, reply: newReply() };
  conversation.last = conversation.exchanges.push(exchange) - 1;
  conversation.title ||= [...text.trim().replace(/\s+/g, " ").slice(0, 999)].slice(0, TITLE_LENGTH).join("") || "Image";
  return exchange;
}

export function shownExchanges({ exchanges, last }) {
  const shown = [];
  for (let index = last; index >= 0; index = exchanges[index].parent) shown.unshift(exchanges[index]);
  return shown;
}

/** Whether it failed before the model wrote anything. Sent again, it could make every later message fail too. */
export function isLeftOut({ reply }) {
  return reply.ending === "failed" && !reply.text && !reply.thought;
}

export function sentExchanges(conversation) {
  return shownExchanges(conversation).filter((exchange) => !isLeftOut(exchange));
}

export function versionsOf(conversation, exchange) {
  return conversation.exchanges.filter((each) => each.parent === exchange.parent);
}

/** Shows an exchange, and the newest of what followed it. */
export function showVersion(conversation, exchange) {
  const { exchanges } = conversation;
  let index = exchanges.indexOf(exchange);
  while (index >= 0) {
    conversation.last = index;
    index = exchanges.findLastIndex((each) => each.parent === conversation.last);
  }
}

export function imagesOf(exchanges) {
  return exchanges.flatMap((exchange) => exchange.images);
}

/** In OpenAI's shape. `urls` has the images by id, and `answer` gives the messages that stand for a reply. */
export function toMessages(system, exchanges, urls, answer) {
  const messages = system.trim() ? [{ role: "system", content: system }] : [];
  for (const { text, images, reply } of exchanges) {
    const parts = images.filter((id) => urls[id]).map((id) => ({ type: "image_url", image_url: { url: urls[id] } }));
    messages.push(
      { role: "user", content: parts.length ? [...parts, { type: "text", text }] : text },
      ...answer(reply),
    );
  }
  return messages;
}

/** Why a stored or imported record cannot be used, or "" if it can. */
export function faultOf(record) {
  if (record?.version > VERSION) return "it is from a newer mlx-dgemma";
  const whole =
    record?.version === VERSION &&
    areText(record.id, record.revision, record.title, record.system) &&
    [undefined, true, false].includes(record.thinking) &&
    Number.isFinite(record.updated) &&
    Array.isArray(record.exchanges) &&
    isBefore(record.last, record.exchanges.length) &&
    record.exchanges.every(isExchange);
  return whole ? "" : "it is damaged";
}

function isExchange(exchange, index) {
  const { parent, text, images, reply } = exchange ?? {};
  return (
    isBefore(parent, index) &&
    Array.isArray(images) &&
    ENDINGS.includes(reply?.ending) &&
    areText(text, reply.text, reply.thought, reply.error, ...images)
  );
}

const areText = (...values) => values.every((value) => typeof value === "string");
const isBefore = (index, end) => Number.isInteger(index) && index >= -1 && index < end;
