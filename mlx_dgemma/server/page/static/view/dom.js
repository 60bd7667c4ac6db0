// Building elements. Strings become text nodes, never markup.

const SVG = "http://www.w3.org/2000/svg";
const ICONS = {
  close: "M6 6l12 12M18 6L6 18",
  copy: "M9 9h11v11H9zM15 5V4H4v11h1",
  delete: "M4 7h16M9 7V4h6v3M6 7l1 13h10l1-13M10 11v5M14 11v5",
  done: "M5 13l5 5 9-11",
  download: "M12 4v11M7 11l5 5 5-5M5 20h14",
  edit: "M4 20l1-5L16 4l4 4L9 19zM13 7l4 4",
  image: "M3 5h18v14H3zM3 17l6-6 5 5 2-2 5 4M16 9h.01",
  menu: "M4 6h16M4 12h16M4 18h16",
  next: "M9 6l6 6-6 6",
  previous: "M15 6l-6 6 6 6",
  retry: "M19.5 14.5A8 8 0 1 1 19 8M20 3v5h-5",
  send: "M12 19V5M6 11l6-6 6 6",
  settings: "M4 7h16M4 17h16M9 4v6M15 14v6",
  stop: "M7 7h10v10H7z",
};
const RIGHT_TO_LEFT = /[\p{Script=Arabic}\p{Script=Hebrew}\p{Script=Syriac}\p{Script=Thaana}\p{Script=Nko}]/u;

export const byId = (id) => document.getElementById(id);

/** Children that are false, null or empty are left out. */
export function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children.filter(Boolean));
  return made;
}

export function button(label, onclick, className = "") {
  return element("button", { type: "button", className, onclick }, label);
}

export function iconButton(icon, label, onclick) {
  return setIcon(button("", onclick), icon, label);
}

export function setIcon(target, icon, label) {
  const [svg, path] = ["svg", "path"].map((tag) => document.createElementNS(SVG, tag));
  svg.setAttribute("viewBox", "0 0 24 24");
  path.setAttribute("d", ICONS[icon]);
  svg.append(path);
  target.replaceChildren(svg);
  return Object.assign(target, { title: label, ariaLabel: label });
}

/** Unlike `disabled`, it leaves the keyboard's focus where it is. The button's handler has to check for itself. */
export function setEnabled(target, enabled) {
  return Object.assign(target, { ariaDisabled: String(!enabled) });
}

/** By most of its words. dir="auto" goes by the first, and so misreads Arabic that begins with a Latin name. */
export function directionOf(text) {
  const words = text.slice(0, 2000).match(/\p{L}[\p{L}\p{M}]*/gu) ?? [];
  const lead = 2 * words.filter((word) => RIGHT_TO_LEFT.test(word)).length - words.length;
  return lead > 0 ? "rtl" : lead < 0 ? "ltr" : "auto";
}

export function plainText(text) {
  const paragraphs = text.split(/(?<=\n\n)/).filter(Boolean);
  return element(
    "div",
    { className: "plain" },
    ...paragraphs.map((each) => element("div", { dir: directionOf(each) }, each)),
  );
}

/** Enter submits the box's form, except on a touch screen, whose keyboard has no Shift+Enter. */
export function submitOnEnter(box) {
  box.addEventListener("keydown", (event) => {
    const composing = event.isComposing || event.keyCode === 229; // Safari gives only the second
    if (event.key !== "Enter" || event.shiftKey || composing || matchMedia("(pointer: coarse)").matches) return;
    event.preventDefault();
    box.form.requestSubmit();
  });
}

export function copyButton(label, text) {
  const made = iconButton("copy", label, async () => {
    const copied = await (navigator.clipboard?.writeText(text).then(
      () => true,
      () => false,
    ) ?? copyOnPlainHttp(text));
    setIcon(made, copied ? "done" : "close", copied ? "Copied" : "The browser did not allow copying");
    setTimeout(() => setIcon(made, "copy", label), 1500);
  });
  return made;
}

function copyOnPlainHttp(text) {
  const fill = (event) => {
    event.clipboardData.setData("text/plain", text);
    event.preventDefault();
  };
  document.addEventListener("copy", fill);
  const copied = document.execCommand("copy");
  document.removeEventListener("copy", fill);
  return copied;
}

export function download(name, content) {
  const href = URL.createObjectURL(new Blob([JSON.stringify(content, null, 2), "\n"], { type: "application/json" }));
  element("a", { href, download: `${name}.json` }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}
