// Exported conversations. The format is that of /save in `mlx-dgemma chat`, so either opens the other's files. What only
// the page has, such as earlier versions of a reply, is under "page".

import { addExchange, faultOf, imagesOf, newConversation, newId, toMessages } from "./conversation.js";
import { addImage, readImages } from "./library.js";

const FORMAT = "mlx-dgemma-chat";
const VERSION = 1;
const MAX_MEGABYTES = 500; // about the longest string that browsers make

const answer = ({ text, thought }) => [{ role: "assistant", content: text, ...(thought && { reasoning: thought }) }];

export async function toFile(conversation) {
  const images = await readImages(imagesOf(conversation.exchanges));
  const messages = toMessages(conversation, images, answer);
  return { format: FORMAT, version: VERSION, messages, page: { conversation, images } };
}

/** Always a new conversation, so that an import replaces nothing. */
export async function fromFile(file) {
  if (file.size > MAX_MEGABYTES * 1e6) throw new Error(`it is larger than ${MAX_MEGABYTES} MB`);
  const saved = await new Response(file).json().catch(() => {
    throw new Error("it is not JSON in UTF-8, or it is cut off");
  });
  if (saved?.format !== FORMAT) throw new Error("it is not a conversation that this page or /save wrote");
  if (saved.version > VERSION) throw new Error("it is from a newer mlx-dgemma");
  const { conversation, images } = saved.page ?? fromMessages(saved.messages, file.name.replace(/\.json$/i, ""));
  const fault = faultOf(conversation);
  if (fault) throw new Error(fault);
  if (saved.page && textsOf(saved.messages) !== textsOf(toMessages(conversation, {}, answer))) {
    throw new Error('its "messages" have been edited and its "page" has not. Remove "page" to import the messages');
  }
  const urls = Object.entries(images ?? {});
  if (!urls.every(([, url]) => typeof url === "string" && url.startsWith("data:"))) {
    throw new Error("it has an image that is not a data URL");
  }
  const ids = new Map(urls.map(([id, url]) => [id, addImage(url)]));
  conversation.exchanges.forEach((exchange) => (exchange.images = exchange.images.map((id) => ids.get(id) ?? newId())));
  return { ...conversation, id: newId(), revision: "", updated: Date.now() };
}

function textsOf(messages) {
  const textOf = (content) => (Array.isArray(content) ? content.map((part) => part?.text ?? "").join("") : content);
  return JSON.stringify([messages].flat().map((message) => [textOf(message?.content), message?.reasoning]));
}

function fromMessages(messages, title) {
  if (!Array.isArray(messages)) throw new Error("it has no list of messages");
  const system = messages[0]?.role === "system" ? messages.shift().content : "";
  const conversation = { ...newConversation(system), title: title || "Imported" };
  const images = {};
  for (const [index, message] of messages.entries()) {
    if (message?.role !== (index % 2 ? "assistant" : "user")) throw new Error("its messages do not take turns");
    if (index % 2) {
      const reply = { ending: "finished", text: message.content, thought: message.reasoning ?? "" };
      Object.assign(conversation.exchanges.at(-1).reply, reply);
      continue;
    }
    const parts = Array.isArray(message.content) ? message.content : [{ text: message.content }];
    const texts = parts.filter((part) => typeof part?.text === "string").map((part) => part.text);
    const pictures = parts.filter((part) => part?.image_url?.url).map((part) => [newId(), part.image_url.url]);
    if (texts.length + pictures.length !== parts.length) throw new Error("it has a message that is not text or images");
    Object.assign(images, Object.fromEntries(pictures));
    addExchange(
      conversation,
      conversation.last,
      texts.join("\n\n"),
      pictures.map(([id]) => id),
    );
  }
  return { conversation, images };
}
