// Exported conversations. The format is that of /save in `mlx-dgemma chat`, so either opens the other's files. What only
// the page has, such as earlier versions of a reply, is under "page". The terminal carries that along unread.

import {
  addExchange,
  faultOf,
  imagesOf,
  isLeftOut,
  newConversation,
  newId,
  shownExchanges,
  toMessages,
} from "./conversation.js";
import { addImage, readImages } from "./library.js";

const FORMAT = "mlx-dgemma-chat";
const VERSION = 1;
const MAX_MEGABYTES = 500; // about the longest string that browsers make

const answer = ({ text, thought }) => [{ role: "assistant", content: text, ...(thought && { reasoning: thought }) }];

export async function toFile(conversation, thinking) {
  const images = await readImages(imagesOf(conversation.exchanges));
  const shown = shownExchanges(conversation);
  const exchanges = shown.filter((exchange) => !isLeftOut(exchange) || exchange === shown.at(-1));
  const messages = toMessages(conversation.system, exchanges, images, answer);
  if (shown.length && isLeftOut(shown.at(-1))) messages.pop(); // the terminal offers /retry for a message with no reply
  return { format: FORMAT, version: VERSION, thinking, messages, page: { conversation, images } };
}

/** Always a new conversation, so that an import replaces nothing. */
export async function fromFile(file) {
  if (file.size > MAX_MEGABYTES * 1e6) throw new Error(`it is larger than ${MAX_MEGABYTES} MB`);
  const saved = await new Response(file).json().catch(() => {
    throw new Error("it is not JSON in UTF-8, or it is cut off");
  });
  if (saved?.format !== FORMAT) throw new Error("it is not a conversation that this page or /save wrote");
  if (saved.version > VERSION) throw new Error("it is from a newer mlx-dgemma");
  const title = file.name.replace(/\.json$/i, "") || "Imported";
  const { conversation, images } = saved.page ?? { conversation: { ...newConversation(""), title } };
  const urls = { ...images };
  check(conversation);
  showMessages(conversation, urls, saved.messages);
  conversation.thinking = saved.thinking;
  check(conversation);
  if (!Object.values(urls).every((url) => typeof url === "string" && url.startsWith("data:"))) {
    throw new Error("it has an image that is not a data URL");
  }
  const ids = new Map(Object.entries(urls).map(([id, url]) => [id, addImage(url)]));
  conversation.exchanges.forEach((exchange) => (exchange.images = exchange.images.map((id) => ids.get(id) ?? newId())));
  return { ...conversation, id: newId(), revision: "", updated: Date.now() };
}

function check(conversation) {
  const fault = faultOf(conversation);
  if (fault) throw new Error(fault);
}

/** The terminal or an editor may have changed the messages. From where they differ, they become a new version. */
function showMessages(conversation, urls, messages) {
  if (!Array.isArray(messages)) throw new Error("it has no list of messages");
  conversation.system = messages[0]?.role === "system" ? messages.shift().content : "";
  const turns = readTurns(messages);
  const isKnown = (turn, exchange) =>
    turn.text === exchange.text &&
    turn.urls.join() === exchange.images.flatMap((id) => urls[id] ?? []).join() &&
    (turn.reply?.text ?? "") === exchange.reply.text &&
    (turn.reply?.thought ?? "") === exchange.reply.thought;
  for (const exchange of shownExchanges(conversation)) {
    if (turns.length && isKnown(turns[0], exchange)) {
      turns.shift();
    } else if (!isLeftOut(exchange)) {
      conversation.last = exchange.parent;
      break;
    }
  }
  for (const turn of turns) {
    const pictures = Object.fromEntries(turn.urls.map((url) => [newId(), url]));
    Object.assign(urls, pictures);
    const exchange = addExchange(conversation, conversation.last, turn.text, Object.keys(pictures));
    Object.assign(exchange.reply, turn.reply);
  }
}

function readTurns(messages) {
  const turns = [];
  for (const [index, message] of messages.entries()) {
    if (message?.role !== (index % 2 ? "assistant" : "user")) throw new Error("its messages do not take turns");
    if (index % 2) {
      turns.at(-1).reply = { ending: "finished", text: message.content, thought: message.reasoning ?? "" };
      continue;
    }
    const parts = Array.isArray(message.content) ? message.content : [{ text: message.content }];
    const texts = parts.filter((part) => typeof part?.text === "string").map((part) => part.text);
    const urls = parts.filter((part) => part?.image_url?.url).map((part) => part.image_url.url);
    if (texts.length + urls.length !== parts.length) throw new Error("it has a message that is not text or images");
    turns.push({ text: texts.join("\n\n"), urls });
  }
  return turns;
}
