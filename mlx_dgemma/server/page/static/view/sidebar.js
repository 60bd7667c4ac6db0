// The list of conversations, the newest first. Each is a link, so Back and new tabs work.

import { byId, directionOf, element } from "./dom.js";

let shown;

export function show(conversations, current, running) {
  const wanted = byId("search").value.trim().toLowerCase();
  const rows = [...conversations]
    .filter((each) => !wanted || textsOf(each).some((text) => text.toLowerCase().includes(wanted)))
    .sort((one, other) => other.updated - one.updated)
    .map((each) => ({
      href: `#${each.id}`,
      textContent: each.title,
      title: each.title,
      dir: directionOf(each.title),
      className: running.has(each) ? "running" : "",
      ariaCurrent: each === current ? "page" : "false",
    }));
  const state = JSON.stringify([wanted, rows]);
  if (state === shown) return; // as it is while a reply is saved, when a click or the focus must not be lost
  shown = state;
  const items = rows.map((row) => element("li", {}, element("a", { ...row, onclick: close })));
  if (wanted && !items.length) items.push(element("li", { className: "hint" }, "No conversation has that text."));
  byId("conversations").replaceChildren(...items);
}

export function close() {
  byId("sidebar").togglePopover(false);
}

function textsOf({ title, exchanges }) {
  return [title, ...exchanges.flatMap(({ text, reply }) => [text, reply.text])];
}
