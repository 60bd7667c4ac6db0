// The model's Markdown, as elements. HTML in it stays text, and the sanitizer then checks the renderer's work.

import DOMPurify from "../vendor/dompurify/purify.es.mjs";
import MarkdownIt from "../vendor/markdown-it/markdown-it.esm.min.mjs";
import { copyButton, directionOf, element } from "./dom.js";

const ALLOWED = {
  ALLOWED_TAGS: "a blockquote br code em h1 h2 h3 h4 h5 h6 hr li ol p pre s strong table tbody td th thead tr ul".split(
    " ",
  ),
  ALLOWED_ATTR: ["align", "class", "href", "start"],
  RETURN_DOM_FRAGMENT: true,
};

const renderer = new MarkdownIt({ html: false, breaks: true, linkify: true });
const { escapeHtml } = renderer.utils;
renderer.linkify.set({ fuzzyLink: false }); // or main.py would be a link
// Loading an image would tell its host what the model put in the address, so it becomes a link.
renderer.renderer.rules.image = (tokens, index) => {
  const address = tokens[index].attrGet("src");
  return `<a href="${escapeHtml(address)}">${escapeHtml(tokens[index].content || address)}</a>`;
};
// The page's policy allows no style attribute.
renderer.renderer.rules.th_open = renderer.renderer.rules.td_open = (tokens, index) => {
  const side = tokens[index].attrGet("style")?.replace("text-align:", "");
  return `<${tokens[index].tag}${side ? ` align="${side}"` : ""}>`;
};

/** Returns a function that shows a text in `container`. Blocks that have not changed stay, and so does a selection. */
export function markdownIn(container) {
  let shown = "";
  let blocks = [];
  return (text) => {
    if (text === shown) return;
    const fresh = [...DOMPurify.sanitize(renderer.render(text), ALLOWED).children];
    let kept = 0;
    while (fresh[kept]?.isEqualNode(blocks[kept] ?? null)) kept++;
    [...container.children].slice(kept).forEach((block) => block.remove());
    fresh.slice(kept).forEach((block) => container.append(decorated(block)));
    [shown, blocks] = [text, fresh];
  };
}

function decorated(block) {
  const holder = element("div", {}, block.cloneNode(true));
  for (const link of holder.querySelectorAll("a"))
    Object.assign(link, { target: "_blank", rel: "noopener noreferrer" });
  for (const part of holder.querySelectorAll("p, ul, ol, blockquote, table, td, th, h1, h2, h3, h4, h5, h6")) {
    part.dir = directionOf(part.textContent);
  }
  for (const pre of holder.querySelectorAll("pre")) {
    const language = element("span", {}, pre.firstChild.className.replace("language-", ""));
    const copy = copyButton("Copy the code", pre.textContent.replace(/\n$/, ""));
    const frame = element("div", { className: "code" }, element("div", { className: "tools" }, language, copy));
    pre.replaceWith(frame);
    frame.append(pre);
  }
  return holder.firstChild;
}
