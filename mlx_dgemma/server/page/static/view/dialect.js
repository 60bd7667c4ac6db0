// The Markdown that replies are read as. CommonMark takes the stars out of 2*3*4, and the backslash out of me\.config.
// Here, what may be either markup or text is text. The terminal chat has the same rules, in cli/chat/dialect.py.

import MarkdownIt from "../vendor/markdown-it/markdown-it.esm.min.mjs";

const MAX_LEVEL = 16; // of lists and quotes, counting items; the parser drops what is nested too deeply
// Scripts that put no space beside an emphasis have no words in this sense.
const WORD = /(?![\p{sc=Han}\p{sc=Hira}\p{sc=Kana}\p{sc=Hang}\p{sc=Thai}ー])[\p{L}\p{N}]/u;
const DISPLAY_OPENER = /^(?:\$\$|\\\[|\\begin\{[a-z]+\*?\})|(?:\$\$|\\\[)$/i;
// Each with whether it stands on a line of its own. Amounts and a shell's variables have dollars too, and a regular
// expression has \( and \[.
const FORMULAS = [
  [/\$\$(?<tex>[^`]{1,9999}?)\$\$/y, true],
  [/(?<![\w$])\$(?![\s$])(?<tex>(?:\\.|[^$`\n\\]){1,999})(?<!\s)\$(?![\w${(])/y, false],
  [/(?<![\w/^])\\\((?<tex>[^`]{1,999}?)\\\)/y, false],
  [/(?<![\w/^])\\\[(?![\w ,-]*\w\\\])(?<tex>[^`]{1,9999}?)\\\]/y, true],
  [/(?<tex>\\begin\{(?<name>[a-z]+\*?)\}[^`]{1,9999}?\\end\{\k<name>\})/iy, true],
];

export function newParser() {
  const parser = new MarkdownIt({ html: false, breaks: true, linkify: true });
  parser.disable(["reference", "lheading", "entity", "autolink"]);
  parser.linkify.set({ fuzzyLink: false }); // or main.py would be a link
  parser.validateLink = (address) => /^(https?:\/\/|mailto:)/i.test(address); // handlers[0](event) is no link
  parser.normalizeLinkText = (text) => text;
  restrict(parser, "blockquote", /^>(\s|$)/); // not >>> or >=
  restrict(parser, "list", /^([-+*]|\d{1,3}[.)])\s+\S/); // not "42." alone, or a year
  parser.block.ruler.before("paragraph", "display", displayLines, { alt: ["paragraph"] });
  parser.block.ruler.at("paragraph", indentedParagraph);
  parser.inline.ruler.at("newline", lineBreak);
  parser.inline.ruler.before("escape", "formula", formula);
  parser.inline.ruler.at("escape", backslash);
  parser.core.ruler.before("inline", "spare_cells", keepSpareCells);
  parser.core.ruler.after("inline", "stars", ({ tokens }) => tokens.forEach((each) => keepStars(each.children ?? [])));
  return parser;
}

const lineOf = (state, line) => state.src.slice(state.bMarks[line] + state.tShift[line], state.eMarks[line]).trimEnd();

/** The block `name` begins only at a line that matches `start`. */
function restrict(parser, name, start) {
  const [rule] = new MarkdownIt("zero").enable(name).block.ruler.getRules("");
  const restricted = (state, line, end, silent) =>
    start.test(lineOf(state, line)) && (silent || state.level < MAX_LEVEL) && rule(state, line, end, silent);
  parser.block.ruler.at(name, restricted, { alt: ["paragraph", "blockquote", ...(name === "list" ? [] : ["list"])] });
}

const [paragraph] = new MarkdownIt("zero").block.ruler.getRules("");

/** Its first line keeps its indentation, as the others do. */
function indentedParagraph(state, first, end) {
  paragraph(state, first, end);
  const inline = state.tokens.at(-2);
  inline.content = " ".repeat(Math.max(0, state.sCount[first] - state.blkIndent)) + inline.content;
  return true;
}

/** The spaces after it stay, since code is not always fenced. */
function lineBreak(state, silent) {
  if (state.src[state.pos] !== "\n") return false;
  if (!silent) {
    state.pending = state.pending.trimEnd();
    state.push("softbreak", "br", 0);
  }
  state.pos++;
  return true;
}

/** A formula of several lines is one paragraph, even where a line begins with a minus. */
function displayLines(state, first, end, silent) {
  const text = lineOf(state, first);
  const [opener] = text.match(DISPLAY_OPENER) ?? [];
  const closer = opener?.replace("[", "]").replace("begin", "end");
  if (!opener || text.replace(opener, "").includes(closer)) return false;
  if (silent) return true;
  let next = first + 1;
  while (next < end && state.sCount[next] >= state.blkIndent && !/^(```|$)/.test(lineOf(state, next))) {
    if (lineOf(state, next++).includes(closer)) break;
  }
  state.push("paragraph_open", "p", 1);
  const content = state.getLines(first, next, state.blkIndent, false).trim();
  Object.assign(state.push("inline", "", 0), { content, children: [] });
  state.push("paragraph_close", "p", -1);
  state.line = next;
  return true;
}

function formula(state, silent) {
  for (const [pattern, isDisplay] of FORMULAS) {
    pattern.lastIndex = state.pos;
    const match = pattern.exec(state.src);
    if (!match?.groups.tex.trim() || pattern.lastIndex > state.posMax) continue;
    const meta = { tex: match.groups.tex, isDisplay };
    if (!silent) Object.assign(state.push("formula", "", 0), { content: match[0], meta });
    state.pos += match[0].length;
    return true;
  }
  return false;
}

/** It keeps the next character from being markup, and stays. */
function backslash(state, silent) {
  const [escape] = state.src.slice(state.pos, Math.min(state.pos + 2, state.posMax)).match(/^\\[!-~]/) ?? [];
  if (!escape) return false;
  if (!silent) state.pending += escape;
  state.pos += escape.length;
  return true;
}

/** A row with more cells than the table has columns keeps the rest in its last cell. */
function keepSpareCells({ src, tokens }) {
  const lines = src.split("\n");
  let row;
  let cells = [];
  for (const token of tokens) {
    if (token.type === "tr_open") [row, cells] = [token, []];
    if (token.type === "inline") cells.push(token);
    if (token.type !== "tr_close" || tokens[tokens.indexOf(row) + 1].type !== "td_open") continue;
    const written = lines[row.map[0]].replace(/^[\s>]*\|?|(?<!\\)\|\s*$/g, "").split(/(?<!\\)\|/);
    if (written.length > cells.length)
      cells.at(-1).content = written
        .slice(cells.length - 1)
        .join("|")
        .trim();
  }
}

/** Turns the pairs of markers that are no emphasis back into text. */
function keepStars(tokens) {
  const textOf = (some) => some.map((token) => (token.type === "text" ? token.content : "\ufffc")).join("");
  const opened = [];
  for (const [end, token] of tokens.entries()) {
    if (!["em", "strong", "s"].includes(token.tag)) continue;
    if (token.nesting > 0) {
      opened.push(end);
      continue;
    }
    const start = opened.pop();
    const before = textOf(tokens.slice(Math.max(0, start - 2), start)).slice(-1);
    const after = textOf(tokens.slice(end + 1, end + 3)).slice(0, 1);
    if (isEmphasis(token.markup, before, textOf(tokens.slice(start + 1, end)), after)) continue;
    for (const marker of [tokens[start], token]) {
      Object.assign(marker, { type: "text", tag: "", nesting: 0, content: marker.markup });
    }
  }
}

function isEmphasis(marker, before, inside, after) {
  if (marker.startsWith("_")) return false; // __init__
  if (WORD.test(before) || /[)\]]/.test(before)) return false; // 2*3*4
  if (/["']/.test(before) && inside.startsWith(before)) return false; // "*" or "*"
  if (marker.length > 1) return !/^\/.*\/$/.test(inside) && !(WORD.test(after) && /\s/.test(inside)); // **/tests/**
  const isInCode = /[./^}]/.test(before) || /^[.,;/)\]}]|[/([{^]$/.test(inside) || /[([]/.test(after); // COUNT(*)
  return !isInCode && !WORD.test(after);
}
