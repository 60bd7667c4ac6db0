// The model's Markdown, as elements. HTML in it stays text, and the sanitizer then checks the renderer's work.

import DOMPurify from "../vendor/dompurify/purify.es.mjs";
import { newParser } from "./dialect.js";
import { copyButton, directionOf, element } from "./dom.js";
import { typeset } from "./formulas.js";

const TAGS = "a blockquote br code em h1 h2 h3 h4 h5 h6 hr li ol p pre s span strong table tbody td th thead tr ul";
const ALLOWED = {
  ALLOWED_TAGS: TAGS.split(" "),
  ALLOWED_ATTR: ["align", "class", "href", "start", "title", "value"],
  RETURN_DOM_FRAGMENT: true,
};

const parser = newParser();
const { escapeHtml } = parser.utils;
const RULES = {
  // Elsewhere the browser would collapse these spaces.
  text: ({ content }) =>
    /^\s|\s\s|\t/.test(content) ? `<span class="spaced">${escapeHtml(content)}</span>` : escapeHtml(content),
  // Loading an image would tell its host what the model put in the address, so it becomes a link.
  image(token) {
    const [address, title] = ["src", "title"].map((name) => escapeHtml(token.attrGet(name) ?? ""));
    return `<a href="${address}" title="${title}">${escapeHtml(token.content)}</a>`;
  },
  fence: ({ info, content }) => `<pre><span>${escapeHtml(info)}</span><code>${escapeHtml(content)}</code></pre>`,
  formula({ content, meta }) {
    const kind = meta.isDisplay ? "formula display" : "formula";
    return `<span class="${kind}" data-tex="${encodeURIComponent(meta.tex.toWellFormed())}">${escapeHtml(content)}</span>`;
  },
  // An item keeps its own number, or its plus.
  list_item_open: ({ info, markup }) => (info ? `<li value="${info}">` : markup === "+" ? '<li class="plus">' : "<li>"),
  th_open: cell,
  td_open: cell,
};
for (const [type, rule] of Object.entries(RULES)) parser.renderer.rules[type] = (tokens, index) => rule(tokens[index]);

/** The page's policy allows no style attribute. */
function cell(token) {
  const side = token.attrGet("style")?.replace("text-align:", "");
  return `<${token.tag}${side ? ` align="${side}"` : ""}>`;
}

/** Returns a function that shows a text in `container`. Blocks that have not changed stay, and so does a selection. */
export function markdownIn(container) {
  let shown = "";
  let blocks = [];
  return (text) => {
    if (text === shown) return;
    const fresh = [...DOMPurify.sanitize(parser.render(text), ALLOWED).children];
    let kept = 0;
    while (fresh[kept]?.isEqualNode(blocks[kept] ?? null)) kept++;
    [...container.children].slice(kept).forEach((block) => block.remove());
    fresh.slice(kept).forEach((block) => container.append(decorated(block)));
    [shown, blocks] = [text, fresh];
  };
}

function decorated(block) {
  const holder = element("div", {}, block.cloneNode(true));
  for (const link of holder.querySelectorAll("a")) {
    Object.assign(link, { target: "_blank", rel: "noopener noreferrer" });
    if (!link.textContent.trim()) link.textContent = link.href;
  }
  for (const part of holder.querySelectorAll("p, ul, ol, blockquote, table, td, th, h1, h2, h3, h4, h5, h6")) {
    part.dir = directionOf(part.textContent);
  }
  for (const pre of holder.querySelectorAll("pre")) {
    const language = pre.querySelector("span") ?? element("span");
    const copy = copyButton("Copy the code", pre.lastChild.textContent.replace(/\n$/, ""));
    const frame = element("div", { className: "code" }, element("div", { className: "tools" }, language, copy));
    pre.replaceWith(frame);
    frame.append(pre);
  }
  for (const formula of holder.querySelectorAll(".formula")) {
    typeset(formula, decodeURIComponent(formula.dataset.tex), formula.classList.contains("display"));
  }
  return holder.firstChild;
}
