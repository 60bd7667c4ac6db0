// A user's message, and the form that edits it.

import { button, copyButton, directionOf, element, iconButton, plainText, submitOnEnter } from "./dom.js";
import { thumbnails } from "./thumbnails.js";

/** `resend(text, images)` returns whether it was sent. */
export function questionView({ text, images }, resend) {
  const edit = iconButton("edit", "Edit", startEditing);
  const content = [
    element("div", { className: "images" }, ...thumbnails(images)),
    plainText(text),
    element("div", { className: "tools" }, copyButton("Copy the message", text), edit),
  ];
  const article = element("article", { className: "user", ariaLabel: "You" }, ...content);

  function startEditing() {
    const finish = (...edited) => resend(...edited) && article.replaceChildren(...content);
    article.replaceChildren(editor(text, images, finish, stopEditing));
    article.querySelector("textarea").focus();
  }

  function stopEditing() {
    article.replaceChildren(...content);
    edit.focus();
  }

  return article;
}

function editor(text, images, resend, cancel) {
  const box = element("textarea", { value: text, rows: 4, dir: directionOf(text), ariaLabel: "Edited text" });
  const row = element("div", { className: "images" });
  const keep = (ids) => {
    images = ids;
    row.replaceChildren(...thumbnails(ids, (removed) => keep(ids.filter((id) => id !== removed))));
  };
  const onsubmit = (event) => {
    event.preventDefault();
    if (box.value.trim() || images.length) resend(box.value, images);
  };
  const buttons = [
    button("Cancel", cancel, "outlined"),
    element("button", { className: "primary when-idle" }, "Resend"),
  ];
  keep(images);
  submitOnEnter(box);
  box.addEventListener("keydown", (event) => {
    if (event.key !== "Escape" || event.isComposing) return;
    event.preventDefault(); // or it would stop a reply too
    cancel();
  });
  return element("form", { onsubmit }, row, box, element("div", { className: "row" }, ...buttons));
}
