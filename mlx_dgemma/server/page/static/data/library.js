// Every conversation and image: in memory, and in the browser's store as far as that works.
//
// `events` sends "change" when the list has changed, "replace" with a conversation that another tab changed or deleted,
// "fork" with one that had to become a copy, and "trouble" with the error of a failed write, or null once all is stored.

import { faultOf, imagesOf, newId } from "./conversation.js";
import { resultOf, transact } from "./database.js";

export const events = new EventTarget();
export const conversations = new Map();
export const inUse = new Set(); // conversations that are being written to here, which no other tab may replace

const unsaved = new Set();
const unsavedImages = new Map();
const otherTabs = new BroadcastChannel("mlx-dgemma");
let writing = Promise.resolve();

const emit = (name, detail) => events.dispatchEvent(new CustomEvent(name, { detail }));

/** Returns the records that cannot be used. They stay in the store as they are. */
export async function load() {
  const unreadable = [];
  await transact("readonly", async (stores) => {
    const keys = await resultOf(stores.conversations.getAllKeys());
    for (const [index, record] of (await resultOf(stores.conversations.getAll())).entries()) {
      const fault = faultOf(record);
      if (fault) unreadable.push({ key: keys[index], fault, record });
      else conversations.set(record.id, record);
    }
  });
  return unreadable;
}

export function save(conversation) {
  unsaved.add(conversation);
  conversations.set(conversation.id, conversation);
  emit("change");
  return flush();
}

export async function remove(conversation) {
  unsaved.delete(conversation);
  conversations.delete(conversation.id);
  await writing;
  try {
    if (conversation.revision) await removeRecords([conversation.id]);
  } catch (error) {
    conversations.set(conversation.id, conversation);
    throw error;
  } finally {
    emit("change");
  }
  await removeImages(imagesOf(conversation.exchanges));
}

export async function removeRecords(keys) {
  await transact("readwrite", (stores) => keys.forEach((key) => stores.conversations.delete(key)));
  keys.forEach((key) => otherTabs.postMessage(key));
}

export function addImage(url) {
  const id = newId();
  unsavedImages.set(id, url);
  flush();
  return id;
}

/** Data URLs by id, and undefined for an image that the store has lost. */
export async function readImages(ids) {
  const read = (id) => transact("readonly", (stores) => resultOf(stores.images.get(id))).catch(() => undefined);
  return Object.fromEntries(await Promise.all(ids.map(async (id) => [id, unsavedImages.get(id) ?? (await read(id))])));
}

/** Except those that a conversation has. */
export async function removeImages(unwanted) {
  const used = new Set([...conversations.values()].flatMap((each) => imagesOf(each.exchanges)));
  const ids = unwanted.filter((id) => !used.has(id));
  ids.forEach((id) => unsavedImages.delete(id));
  await transact("readwrite", (stores) => ids.forEach((id) => stores.images.delete(id))).catch(() => {});
  await flush(); // there may be room now
}

/** What cannot be written stays in memory, and is tried again with the next write. */
function flush() {
  writing = writing.then(async () => {
    let trouble = null;
    for (const conversation of [...unsaved]) {
      if (!unsaved.delete(conversation)) continue;
      await write(conversation).catch((error) => {
        trouble = error;
        if (conversations.has(conversation.id)) unsaved.add(conversation);
      });
    }
    for (const [id, url] of [...unsavedImages]) {
      const written = transact("readwrite", (stores) => void stores.images.put(url, id));
      await written.then(
        () => unsavedImages.delete(id),
        (error) => (trouble = error),
      );
    }
    emit("trouble", trouble);
  });
  return writing;
}

/** If another tab has changed it meanwhile, both are kept. */
async function write(conversation) {
  const { id } = conversation;
  const written = await transact("readwrite", async (stores) => {
    const stored = await resultOf(stores.conversations.get(id));
    const forks = stored !== undefined && stored?.revision !== conversation.revision;
    const changes = { revision: newId(), ...(forks && { id: newId(), title: `${conversation.title} (copy)` }) };
    stores.conversations.put({ ...conversation, ...changes }, changes.id ?? id);
    return changes;
  });
  Object.assign(conversation, written);
  otherTabs.postMessage(conversation.id);
  if (conversation.id === id) return;
  conversations.delete(id);
  conversations.set(conversation.id, conversation);
  emit("fork", conversation);
  await reread(id);
}

async function reread(id) {
  const record = await transact("readonly", (stores) => resultOf(stores.conversations.get(id)));
  const known = conversations.get(id);
  if (unsaved.has(known) || inUse.has(known)) return;
  if (record === undefined) conversations.delete(id);
  else if (!faultOf(record)) conversations.set(id, Object.assign(known ?? {}, record));
  emit("change");
  if (known) emit("replace", known);
}

// In turn with the writes. If it cannot be read, the next write finds the difference.
otherTabs.onmessage = ({ data: id }) => (writing = writing.then(() => reread(id)).catch(() => {}));
