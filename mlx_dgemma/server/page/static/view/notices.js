// What the page tells or asks outside the conversation.

import { button, byId, element, iconButton } from "./dom.js";

const asides = byId("asides");
const shown = new Map();

/** One notice for each `topic`. `actions` are functions by their buttons' labels. */
export function notify(topic, text, actions = {}) {
  if (shown.get(topic)?.firstChild.textContent === text) return;
  dismiss(topic);
  const notice = element(
    "div",
    { className: "notice" },
    element("p", { role: "alert" }, text),
    ...Object.entries(actions).map(([label, action]) => button(label, action, "outlined")),
    iconButton("close", "Dismiss", () => {
      dismiss(topic);
      freeRoom();
    }),
  );
  shown.set(topic, notice);
  byId("notices").append(notice);
}

export function dismiss(topic) {
  if (!shown.has(topic)) return;
  holdRoom();
  shown.get(topic).remove();
  shown.delete(topic);
}

/** What goes by itself leaves its room until `freeRoom`, or the conversation would move under a click. */
export function holdRoom() {
  asides.style.minHeight = `${asides.getBoundingClientRect().height}px`;
}

export function freeRoom() {
  asides.style.minHeight = "";
}

/** Resolves to whether the user chose `action`. */
export function ask(title, action, content) {
  const cancel = Object.assign(
    button("Cancel", () => dialog.close(), "outlined"),
    { autofocus: content.tagName !== "INPUT" },
  );
  const row = element(
    "div",
    { className: "row" },
    cancel,
    element("button", { className: "primary", value: "yes" }, action),
  );
  const form = element("form", { method: "dialog" }, element("h2", {}, title), content, row);
  const dialog = document.body.appendChild(element("dialog", { ariaLabel: title }, form));
  dialog.showModal();
  return new Promise((resolve) => {
    dialog.onclose = () => {
      dialog.remove();
      resolve(dialog.returnValue === "yes");
    };
  });
}
