// The message box, with its attachments, Send and Stop.

import { KeyError } from "../api.js";
import * as drafts from "../data/drafts.js";
import { toDataUrl } from "../data/images.js";
import { addImage } from "../data/library.js";
import { byId, directionOf, setEnabled, submitOnEnter } from "./dom.js";
import { dismiss, notify } from "./notices.js";
import * as settings from "./settings.js";
import { thumbnails } from "./thumbnails.js";

const box = byId("message");
let draft; // the open conversation's
let countImages; // how many that conversation has already
let run; // the reply that is under way
let attaching = Promise.resolve(); // files are read one at a time, in the order in which they were given

export function start(onSend) {
  submitOnEnter(box);
  box.oninput = () => {
    drafts.change(draft, { text: box.value });
    showState();
  };
  byId("composer").onsubmit = (event) => {
    event.preventDefault();
    if (!canSend()) return;
    const { text, images } = draft;
    drafts.change(draft, { text: "", images: [] });
    showDraft();
    dismiss("images");
    onSend(text, images);
  };
  byId("stop").onclick = () => run?.stop();
  addEventListener("keydown", (event) => {
    const isTaken =
      event.isComposing || event.defaultPrevented || document.querySelector("dialog[open], :popover-open");
    if (event.key === "Escape" && !isTaken) run?.stop();
  });
  byId("attach").onclick = () => byId("image-files").click();
  byId("image-files").onchange = ({ target }) => {
    attach([...target.files]);
    target.value = "";
  };
  box.onpaste = (event) => {
    // Text copied from an office program comes with a picture of itself.
    const { files, types } = event.clipboardData;
    if (!files.length || (types.includes("text/plain") && types.includes("text/html"))) return;
    event.preventDefault();
    attach([...files]);
  };
  acceptDrops();
  drafts.events.addEventListener("change", ({ detail: changed }) => changed.name === draft?.name && showDraft(changed));
}

/** Shows the draft that is kept under `name`. */
export function open(name, countItsImages) {
  countImages = countItsImages;
  showDraft(drafts.draftFor(name));
}

export function setRun(current) {
  run = current;
  showState();
}

/** Not on a touch screen, where the keyboard would cover the conversation. */
export function focus() {
  if (!settings.focusKey() && !matchMedia("(pointer: coarse)").matches) box.focus();
}

const canSend = () => !run && !draft.waiting && Boolean(draft.text.trim() || draft.images.length);

function showDraft(shown = draft) {
  draft = shown;
  if (box.value !== draft.text) box.value = draft.text;
  const remove = (id) => {
    drafts.removeImage(draft, id);
    showDraft();
    focus();
  };
  byId("attachments").replaceChildren(...thumbnails(draft.images, remove));
  byId("attaching").textContent = draft.waiting ? `Attaching images: ${draft.waiting} to go` : "";
  showState();
}

function showState() {
  setEnabled(byId("send"), canSend());
  setEnabled(byId("stop"), Boolean(run));
  box.dir = directionOf(box.value);
  box.style.height = "auto";
  box.style.height = `${box.scrollHeight}px`;
}

function attach(files) {
  const [target, count] = [draft, countImages]; // the user may open another conversation meanwhile
  target.waiting += files.length;
  dismiss("images");
  showDraft();
  attaching = attaching.then(() => attachFiles(files, target, count));
}

async function attachFiles(files, target, count) {
  const refusals = new Set();
  let connecting;
  for (const file of files) {
    try {
      const limits = await (connecting ??= settings.limits());
      if (count() + target.images.length >= limits.max_images) throw new Error(settings.describeImageLimit(limits));
      const url = await toDataUrl(file, limits.max_pixels);
      if (target.isDiscarded) return;
      drafts.change(target, { images: [...target.images, addImage(url)] });
    } catch (error) {
      if (error instanceof KeyError) settings.askForKey(error);
      refusals.add(error.message);
    }
    target.waiting--;
    if (target === draft) showDraft();
  }
  if (refusals.size) notify("images", `Not attached. ${[...refusals].join(" ")}`);
}

function acceptDrops() {
  for (const type of ["dragover", "dragleave", "drop"]) {
    addEventListener(type, (event) => {
      if (!event.dataTransfer.types.includes("Files")) return;
      event.preventDefault(); // or the browser would leave the page for the file
      document.body.classList.toggle("dropping", type === "dragover");
      if (type === "drop") attach([...event.dataTransfer.files]);
    });
  }
}
