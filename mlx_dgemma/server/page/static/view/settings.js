// The API key, the server's defaults, and the options of a request. What the controls show is what is sent.

import { KeyError, fetchDefaults } from "../api.js";
import { recall, remember } from "../data/preferences.js";
import { byId } from "./dom.js";
import { dismiss, notify } from "./notices.js";

const [keyBox, think, decoding] = ["key", "think", "decoding"].map(byId);
let defaults;
let acceptedKey;

export const key = () => keyBox.value.trim();
export const options = () => ({ enable_thinking: think.checked, decoding: decoding.value });

export async function limits() {
  return defaults ?? connect();
}

export function describeImageLimit({ max_images }) {
  return max_images ? `The server takes up to ${max_images} images in a conversation.` : "This model reads no images.";
}

export function askForKey(error) {
  acceptedKey = undefined;
  byId("key-row").hidden = false;
  notify("key", error.message);
}

export function start() {
  keyBox.value = recall("key");
  keyBox.oninput = check;
  keyBox.onblur = hideAcceptedKey;
  think.onchange = () => remember("think", think.checked ? "on" : "off");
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
  addEventListener("pageshow", (event) => event.persisted && check()); // the server may have been started anew
  showOptions();
  check();
}

/** Any failure but the key's is left for the first message, which offers Retry. */
function check() {
  const tried = key();
  connect().catch((error) => error instanceof KeyError && tried === key() && askForKey(error));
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

function hideAcceptedKey() {
  if (acceptedKey === key() && document.activeElement !== keyBox) byId("key-row").hidden = true;
}

/** The user's own choice, or else the server's default. */
function showOptions() {
  think.checked = recall("think") ? recall("think") === "on" : Boolean(defaults?.think);
  decoding.value = recall("decoding");
  if (!decoding.value) decoding.value = defaults?.decoding ?? "diffusion";
}
