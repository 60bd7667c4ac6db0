// Joins the views to the open conversation, whose id is the address's fragment.

import {
  addExchange,
  imagesOf,
  newConversation,
  newReply,
  sentExchanges,
  showVersion,
  shownExchanges,
} from "./data/conversation.js";
import * as drafts from "./data/drafts.js";
import { fromFile, toFile } from "./data/files.js";
import * as library from "./data/library.js";
import { recall, remember } from "./data/preferences.js";
import { answer, running } from "./replying.js";
import * as composer from "./view/composer.js";
import * as decisions from "./view/decisions.js";
import { byId, directionOf, download, element, setIcon } from "./view/dom.js";
import { ask, dismiss, freeRoom, notify } from "./view/notices.js";
import * as settings from "./view/settings.js";
import * as sidebar from "./view/sidebar.js";
import * as storage from "./view/storage.js";
import * as transcript from "./view/transcript.js";

let current;

const isListed = () => library.conversations.has(current.id); // from its first message on

// What the transcript's buttons do. None acts while a reply is under way.
const actions = {
  resend(exchange, text, images) {
    if (running.has(current)) return false;
    addExchange(current, exchange.parent, text, images);
    reply();
    return true;
  },
  retry(exchange) {
    if (running.has(current)) return;
    const isWorthKeeping = exchange.reply.text || exchange.reply.thought || exchange !== current.exchanges.at(-1);
    if (isWorthKeeping) addExchange(current, exchange.parent, exchange.text, exchange.images);
    else exchange.reply = newReply();
    reply();
  },
  showVersion(exchange) {
    if (running.has(current)) return;
    showVersion(current, exchange);
    library.save(current);
    show();
  },
};

function open() {
  const id = location.hash.slice(1);
  if (id && !library.conversations.has(id)) {
    notify("missing", "That conversation is not in this browser. It may have been deleted.");
    history.replaceState(null, "", "#");
  } else {
    dismiss("missing");
  }
  current = library.conversations.get(id) ?? newConversation(recall("system"));
  byId("settings").close(); // its system prompt was another conversation's
  openDraft();
  showEnd();
}

function openDraft() {
  const conversation = current;
  composer.open(isListed() ? current.id : "new", () => imagesOf(sentExchanges(conversation)).length);
}

function showEnd() {
  freeRoom();
  show();
  transcript.scrollToEnd();
  composer.focus();
}

function show() {
  const title = current.title || "New chat";
  Object.assign(byId("title"), { textContent: title, dir: directionOf(title) });
  document.title = `${title} · mlx-dgemma`;
  byId("actions").hidden = !isListed();
  byId("system").value = current.system;
  settings.show(current);
  composer.setRun(running.get(current));
  transcript.show(current, running.get(current), actions);
  showList();
}

function showList() {
  sidebar.show(library.conversations.values(), current, running);
}

/** For a conversation that has just got its id: a new one, or a copy. */
function takeAddress() {
  history.replaceState(null, "", `#${current.id}`);
  openDraft();
}

function send(text, images) {
  const isNew = !isListed();
  addExchange(current, current.last, text, images);
  if (isNew) {
    library.add(current);
    takeAddress();
    navigator.storage?.persist?.(); // or the browser may drop the store when the disk runs low
  }
  reply();
}

function reply() {
  const conversation = current;
  answer(conversation, () => {
    if (conversation !== current) return;
    if (running.has(conversation)) transcript.showProgress();
    else show();
  });
  showEnd();
}

async function rename() {
  const conversation = current; // Back works while the dialog is open
  const box = element("input", {
    value: conversation.title,
    ariaLabel: "Name",
    dir: "auto",
    onfocus: () => box.select(),
  });
  if (!(await ask("Rename the conversation", "Rename", box)) || !box.value.trim()) return;
  conversation.title = box.value.trim();
  library.save(conversation);
  show();
}

async function remove() {
  const conversation = current;
  if (!(await ask(`Delete “${conversation.title}”?`, "Delete", element("p", {}, "This cannot be undone.")))) return;
  running.get(conversation)?.stop();
  try {
    await library.remove(conversation);
  } catch (error) {
    return notify("deleting", `The conversation was not deleted: ${storage.causeOf(error)}.`);
  }
  drafts.discard(conversation.id);
  if (conversation === current) location.replace("#");
}

/** Another tab has changed it. An edit that is open here stays in view, even if that tab shows another version. */
function showChanged(conversation) {
  if (conversation !== current) return;
  const edit = transcript.editsOf(current).findLast(({ isShown }) => isShown);
  if (edit && !shownExchanges(current).includes(edit.exchange)) showVersion(current, edit.exchange);
  show();
}

/** Another tab has deleted it. What was typed here and has not been answered goes to the new chat's message box. */
function leaveDeleted(conversation) {
  const run = running.get(conversation);
  const texts = [run?.exchange, ...transcript.editsOf(conversation)].filter(Boolean).map(({ text }) => text);
  run?.stop();
  if (drafts.hasOwn(conversation.id) || texts.length) {
    drafts.move(conversation.id, "new", texts);
    notify("deleted", `Another tab deleted “${conversation.title}”. What you typed in it is under New chat.`);
  }
  if (conversation === current) open();
}

function followCopy({ copy, formerId }) {
  if (drafts.hasOwn(formerId)) drafts.move(formerId, copy.id);
  if (copy !== current) return;
  takeAddress();
  show();
}

async function exportCurrent() {
  download(current.title || "New chat", await toFile(current, settings.thinkingOf(current)));
}

async function importFiles(files) {
  const refusals = [];
  for (const file of files) {
    try {
      const conversation = await fromFile(file);
      await library.add(conversation);
      location.hash = conversation.id;
    } catch (error) {
      refusals.push(`${file.name} was not imported: ${error.message}.`);
    }
  }
  if (refusals.length) notify("import", refusals.join(" "));
  else dismiss("import");
  sidebar.close();
}

function setSystemPrompt(text) {
  current.system = text;
  remember("system", text);
  library.save(current);
}

function setThinking(thinking) {
  if (!current) return; // the page is still starting
  current.thinking = thinking;
  library.save(current);
}

for (const each of document.querySelectorAll("[data-icon]")) setIcon(each, each.dataset.icon, each.ariaLabel);
await Promise.all([settings.start(composer.focus, setThinking), storage.start(exportCurrent)]);
composer.start(send);
decisions.start();

byId("new").onclick = () => {
  if (isListed()) history.pushState(null, "", "#");
  sidebar.close();
  open();
};
byId("search").oninput = showList;
byId("rename").onclick = rename;
byId("delete").onclick = remove;
byId("export").onclick = exportCurrent;
byId("import").onclick = () => byId("import-files").click();
byId("import-files").onchange = ({ target }) => importFiles([...target.files]).finally(() => (target.value = ""));
byId("system").oninput = ({ target }) => setSystemPrompt(target.value);
byId("settings").onclose = show;
library.events.addEventListener("change", showList);
library.events.addEventListener("replace", ({ detail }) => showChanged(detail));
library.events.addEventListener("delete", ({ detail }) => leaveDeleted(detail));
library.events.addEventListener("fork", ({ detail }) => followCopy(detail));
addEventListener("hashchange", open);
addEventListener("pagehide", () => running.forEach((_, conversation) => library.save(conversation)));
open();
byId("message").readOnly = false;
