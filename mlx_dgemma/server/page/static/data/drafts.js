// Half-typed messages, with their images. A conversation has one for each tab that typed in it.
//
// A draft is stored under its place: the conversation's id or "new", and then perhaps a slash and a random slot. A tab
// takes up a stored draft that it finds, and moves to a slot of its own when another tab writes to the same place.
// `events` sends "change" with a draft that was changed other than by typing.

import { newId } from "./conversation.js";
import { removeImages } from "./library.js";
import { namesUnder, recall, recallInTab, remember, rememberInTab } from "./preferences.js";

const HANDOVER_MILLISECONDS = 2000;

export const events = new EventTarget();
const drafts = new Map();

const read = (place) => ({
  text: recall(`text/${place}`),
  images: recall(`images/${place}`).split(" ").filter(Boolean),
});
const isEmpty = ({ text, images }) => !text && !images.length;
const announce = (draft) => events.dispatchEvent(new CustomEvent("change", { detail: draft }));

/** `waiting` counts the files that are still to be attached. `borrowed` are images that another tab may show too. */
export function draftFor(name) {
  const known = drafts.get(name);
  if (known && (known.waiting || !isEmpty(known))) return known;
  const [own, places] = [recallInTab(`draft/${name}`), placesOf(name)];
  const place = places.includes(own) ? own : (places[0] ?? name);
  const { text, images } = read(place);
  const draft = { name, place, text, images, isOwn: place === own, borrowed: place === own ? [] : images, waiting: 0 };
  drafts.set(name, draft);
  return draft;
}

export function hasOwn(name) {
  return Boolean(drafts.get(name)?.isOwn);
}

export function change(draft, changes) {
  Object.assign(draft, changes);
  draft.isOwn = !isEmpty(draft);
  rememberInTab(`draft/${draft.name}`, draft.isOwn ? draft.place : "");
  write(draft.place, draft);
}

export function removeImage(draft, id) {
  change(draft, { images: draft.images.filter((each) => each !== id) });
  if (draft.borrowed.includes(id)) removeUnlessClaimed([id]);
  else removeImages([id]);
}

/** Moves this tab's draft to the end of another. `texts` go before it. */
export function move(from, to, texts = []) {
  const [source, target] = [draftFor(from), draftFor(to)];
  const text = [target.text, ...texts, source.text].filter(Boolean).join("\n\n");
  const images = [...target.images, ...source.images];
  change(source, { text: "", images: [] });
  change(target, { text, images });
  announce(target);
}

/** Those of every tab, for a conversation that was deleted. */
export function discard(name) {
  if (drafts.has(name)) drafts.get(name).isDiscarded = true;
  drafts.delete(name);
  for (const place of placesOf(name)) {
    const { images } = read(place);
    write(place, { text: "", images: [] });
    if (place === recallInTab(`draft/${name}`)) removeImages(images);
    else removeUnlessClaimed(images);
  }
}

function placesOf(name) {
  const places = new Set([...namesUnder("text/"), ...namesUnder("images/")]);
  return [...places].filter((place) => place.split("/")[0] === name).sort();
}

function write(place, { text, images }) {
  remember(`text/${place}`, text);
  remember(`images/${place}`, images.join(" "));
}

/** A tab that still has them stores them again within that time. */
function removeUnlessClaimed(ids) {
  setTimeout(() => removeImages(ids), HANDOVER_MILLISECONDS);
}

addEventListener("storage", () => {
  for (const draft of drafts.values()) {
    const { text, images } = read(draft.place);
    if (text === draft.text && images.join() === draft.images.join()) continue;
    draft.place = `${draft.name}/${newId()}`;
    change(draft, draft.isOwn ? {} : { text: "", images: [] });
    announce(draft);
  }
});
