// The message box, with its attachments, Send and Stop. What is half-typed is kept for each conversation.

import { KeyError } from "../api.js";
import { toDataUrl } from "../data/images.js";
import { addImage, removeImages } from "../data/library.js";
import { recall, remember } from "../data/preferences.js";
import { byId, directionOf, setEnabled, submitOnEnter } from "./dom.js";
import { dismiss, notify } from "./notices.js";
import * as settings from "./settings.js";
import { thumbnails } from "./thumbnails.js";

const box = byId("message");
let name; // under which the draft is kept
let images = [];
let run; // the reply that is under way
let attaching = 0;

/** `countImages()` is how many the conversation has already. */
export function start(onSend, countImages) {
  const attach = (files) => attachFiles([...files], countImages);
  submitOnEnter(box);
  box.oninput = keep;
  byId("composer").onsubmit = (event) => {
    event.preventDefault();
    if (!canSend()) return;
    const message = [box.value, images];
    [box.value, images] = ["", []];
    keep();
    showImages();
    dismiss("images");
    onSend(...message);
  };
  byId("stop").onclick = () => run?.stop();
  byId("composer").onkeydown = (event) => {
    if (event.key === "Escape" && !event.isComposing) run?.stop();
  };
  byId("attach").onclick = () => byId("image-files").click();
  byId("image-files").onchange = ({ target }) => {
    attach(target.files);
    target.value = "";
  };
  box.onpaste = (event) => {
    // Text copied from an office program comes with a picture of itself.
    const { files, types } = event.clipboardData;
    if (!files.length || (types.includes("text/plain") && types.includes("text/html"))) return;
    event.preventDefault();
    attach(files);
  };
  acceptDrops(attach);
}

/** Shows the draft that is kept under `draftName`. */
export function open(draftName) {
  name = draftName;
  box.value = recall(`text/${name}`);
  images = recall(`images/${name}`).split(" ").filter(Boolean);
  showImages();
}

/** Keeps what is in the box under another name. */
export function moveTo(draftName) {
  forget(name);
  name = draftName;
  keep();
}

export function discard(draftName) {
  removeImages(recall(`images/${draftName}`).split(" "));
  forget(draftName);
}

export function setRun(current) {
  run = current;
  showState();
}

/** Not on a touch screen, where the keyboard would cover the conversation. */
export function focus() {
  if (!matchMedia("(pointer: coarse)").matches) box.focus();
}

const canSend = () => !run && !attaching && Boolean(box.value.trim() || images.length);

function forget(draftName) {
  remember(`text/${draftName}`, "");
  remember(`images/${draftName}`, "");
}

function keep() {
  remember(`text/${name}`, box.value);
  remember(`images/${name}`, images.join(" "));
  showState();
}

function showState() {
  setEnabled(byId("send"), canSend());
  setEnabled(byId("stop"), Boolean(run));
  box.dir = directionOf(box.value);
  box.style.height = "auto";
  box.style.height = `${box.scrollHeight}px`;
}

function showImages() {
  const remove = (id) => {
    images = images.filter((each) => each !== id);
    removeImages([id]);
    keep();
    showImages();
    focus();
  };
  byId("attachments").replaceChildren(...thumbnails(images, remove));
  showState();
}

async function attachFiles(files, countImages) {
  const refusals = new Set();
  attaching++;
  showState();
  for (const file of files) {
    try {
      const limits = await settings.limits();
      if (countImages() + images.length >= limits.max_images) throw new Error(settings.describeImageLimit(limits));
      const id = addImage(await toDataUrl(file, limits.max_pixels));
      images = [...images, id];
      keep();
      showImages();
    } catch (error) {
      if (error instanceof KeyError) settings.askForKey(error);
      refusals.add(error.message);
    }
  }
  attaching--;
  showState();
  if (refusals.size) notify("images", `Not attached. ${[...refusals].join(" ")}`);
  else dismiss("images");
}

function acceptDrops(attach) {
  for (const type of ["dragover", "dragleave", "drop"]) {
    addEventListener(type, (event) => {
      if (!event.dataTransfer.types.includes("Files")) return;
      event.preventDefault(); // or the browser would leave the page for the file
      document.body.classList.toggle("dropping", type === "dragover");
      if (type === "drop") attach(event.dataTransfer.files);
    });
  }
}
