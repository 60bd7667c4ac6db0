// The API key, the server's defaults, and the options of a request. What the controls show is what is sent.

import { KeyError, fetchDefaults, fetchResidentExperts } from "../api.js";
import { recall, remember } from "../data/preferences.js";
import { byId } from "./dom.js";
import { dismiss, freeRoom, holdRoom, notify } from "./notices.js";

const [keyRow, keyBox, think, decoding] = ["key-row", "key", "think", "decoding"].map(byId);
let defaults;
let acceptedKey;
let conversation = {}; // the open one

export const key = () => keyBox.value.trim();
export const chosenDecoding = () => decoding.value;

/** The conversation's own setting, or else the user's last choice, or else the server's default. */
export function thinkingOf({ thinking }) {
  return thinking ?? (recall("think") ? recall("think") === "on" : Boolean(defaults?.think));
}

export function show(opened) {
  conversation = opened;
  showOptions();
}

export async function limits() {
  return defaults ?? connect();
}

export function describeImageLimit({ max_images }) {
  return max_images ? `The server takes up to ${max_images} images in a conversation.` : "This model reads no images.";
}

export function askForKey(error, takesFocus = true) {
  acceptedKey = undefined;
  keyRow.hidden = false;
  notify("key", error.message);
  if (takesFocus) focusKey();
}

/** Returns whether a key is being asked for. Typed anywhere else, it would become a message. */
export function focusKey() {
  const isAsked = !keyRow.hidden && acceptedKey !== key();
  if (isAsked) keyBox.focus();
  return isAsked;
}

/** Resolves once it is known whether the server needs a key, or after a moment. */
export function start(onKeyEntered, onThink) {
  keyBox.value = recall("key");
  keyBox.oninput = check;
  keyBox.onblur = hideAcceptedKey;
  keyRow.onsubmit = async (event) => {
    event.preventDefault();
    await check();
    if (acceptedKey !== key()) return keyBox.select();
    keyRow.hidden = true;
    freeRoom();
    onKeyEntered();
  };
  think.onchange = () => {
    remember("think", think.checked ? "on" : "off");
    onThink(think.checked);
  };
  decoding.onchange = () => remember("decoding", decoding.value);
  byId("open-settings").onclick = () => {
    byId("forget-key").hidden = !recall("key");
    byId("settings").showModal();
  };
  byId("forget-key").onclick = () => {
    remember("key", (keyBox.value = ""));
    byId("settings").close();
    check();
  };
  const askServer = () => Promise.all([check(), showStreaming()]);
  addEventListener("pageshow", (event) => event.persisted && askServer()); // it may have been started anew
  showOptions();
  return Promise.race([askServer(), new Promise((resolve) => setTimeout(resolve, 2000))]);
}

/** Any failure but the key's is left for the first message, which offers Retry. */
function check() {
  const tried = key();
  return connect().catch((error) => error instanceof KeyError && tried === key() && askForKey(error, keyRow.hidden));
}

async function connect() {
  const tried = key();
  defaults = await fetchDefaults(tried);
  if (tried !== recall("key")) remember("key", tried);
  acceptedKey = tried;
  dismiss("key");
  hideAcceptedKey();
  byId("model").textContent = defaults.model;
  const sizes = `It takes ${defaults.max_body_bytes / 1e6} MB in all, and large photos are scaled down to save room.`;
  byId("limits").textContent = `${describeImageLimit(defaults)} ${defaults.max_images ? sizes : ""}`;
  byId("attach").title = `Attach images. ${byId("limits").textContent}`;
  showOptions();
  return defaults;
}

async function showStreaming() {
  const share = await fetchResidentExperts().catch(() => 1);
  byId("streaming").hidden = !(share < 1);
  const percent = Math.min(99, Math.round(100 * share));
  byId("streaming").textContent = `Experts are streamed from disk, with ${percent}% in memory, so replies are slower.`;
}

function hideAcceptedKey() {
  if (keyRow.hidden || acceptedKey !== key() || document.activeElement === keyBox) return;
  holdRoom();
  keyRow.hidden = true;
}

function showOptions() {
  think.checked = thinkingOf(conversation);
  decoding.value = recall("decoding");
  if (!decoding.value) decoding.value = defaults?.decoding ?? "diffusion";
}
