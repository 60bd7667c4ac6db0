// Every conversation and image: in memory, and in the browser's store as far as that works.
//
// `events` sends "change" when the list has changed, "replace" with a conversation that another tab changed, "delete"
// with one that another tab deleted, "fork" with one that had to become a copy and its former id, and "trouble" with the
// error of a failed write, or null once all is stored.

import { faultOf, imagesOf, newId } from "./conversation.js";
import { resultOf, transact } from "./database.js";
import { merge, outlineOf, setBase } from "./merging.js";
import { namesUnder, recall } from "./preferences.js";

export const events = new EventTarget();
export const conversations = new Map();
export const inUse = new Set(); // conversations that are being written to here, which no other tab may replace

const unsaved = new Set();
const deleted = new Set(); // ids, so that another tab's last write does not list one again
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
      else take(record);
    }
  });
  return unreadable;
}

function take(record) {
  conversations.set(record.id, record);
  setBase(record);
}

/** For a conversation that is not listed yet. */
export function add(conversation) {
  conversations.set(conversation.id, conversation);
  return save(conversation);
}

/** Does nothing for one that has been deleted. */
export function save(conversation) {
  if (!conversations.has(conversation.id)) return writing;
  unsaved.add(conversation);
  emit("change");
  return flush();
}

export async function remove(conversation) {
  unsaved.delete(conversation);
  conversations.delete(conversation.id);
  deleted.add(conversation.id);
  await writing;
  try {
    if (conversation.revision) await removeRecords([conversation.id]);
  } catch (error) {
    conversations.set(conversation.id, conversation);
    deleted.delete(conversation.id);
    throw error;
  } finally {
    emit("change");
  }
  await removeImages(imagesOf(conversation.exchanges));
}

export async function removeRecords(keys) {
  await transact("readwrite", (stores) => keys.forEach((key) => stores.conversations.delete(key)));
  keys.forEach((key) => otherTabs.postMessage({ deleted: key }));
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

/** Except those that a conversation or a draft has. */
export async function removeImages(unwanted) {
  const inDrafts = namesUnder("images/").flatMap((place) => recall(`images/${place}`).split(" "));
  const used = new Set([...inDrafts, ...[...conversations.values()].flatMap((each) => imagesOf(each.exchanges))]);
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

/** If another tab has changed it meanwhile, the changes are merged, or else both are kept. */
async function write(conversation) {
  const { id } = conversation;
  const { changes, outline } = await transact("readwrite", async (stores) => {
    const stored = await resultOf(stores.conversations.get(id));
    const forks = stored !== undefined && !catchUp(conversation, stored);
    const changes = { revision: newId(), ...(forks && { id: newId(), title: `${conversation.title} (copy)` }) };
    const record = { ...conversation, ...changes };
    stores.conversations.put(record, record.id);
    return { changes, outline: outlineOf(record) };
  });
  Object.assign(conversation, changes);
  setBase(conversation, outline);
  otherTabs.postMessage(conversation.id);
  if (conversation.id === id) return;
  conversations.delete(id);
  conversations.set(conversation.id, conversation);
  emit("fork", { copy: conversation, formerId: id });
  await reread(id);
}

/** Returns whether the conversation now has all that the stored record has. */
function catchUp(conversation, record) {
  if (record?.revision === conversation.revision) return true;
  if (faultOf(record) || !merge(conversation, record, inUse.has(conversation))) return false;
  emit("change");
  emit("replace", conversation);
  return true;
}

async function reread(id) {
  const record = await transact("readonly", (stores) => resultOf(stores.conversations.get(id)));
  if (faultOf(record) || deleted.has(id)) return;
  if (conversations.has(id)) catchUp(conversations.get(id), record);
  else take(record);
  emit("change");
}

async function forget(id) {
  const known = conversations.get(id);
  deleted.add(id);
  if (!known) return;
  unsaved.delete(known);
  conversations.delete(id);
  emit("change");
  emit("delete", known);
  await transact("readwrite", (stores) => void stores.conversations.delete(id)); // a write may have crossed the news
}

// In turn with the writes. If it cannot be read, the next write finds the difference.
otherTabs.onmessage = ({ data }) => {
  writing = writing.then(() => (data.deleted ? forget(data.deleted) : reread(data))).catch(() => {});
};
