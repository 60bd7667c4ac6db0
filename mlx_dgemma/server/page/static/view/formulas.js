// TeX, as MathML. A formula stays as it was written until the typesetter has loaded, and if that cannot read it.

// \pmb would need a style attribute, which the page's policy forbids.
const OPTIONS = { throwOnError: true, wrap: "tex", maxSize: [20, 200], macros: { "\\pmb": "\\boldsymbol" } };

let loading;

export async function typeset(holder, tex, displayMode) {
  if (/\\(eq)?ref\b/.test(tex)) return; // it would be typeset as nothing
  const typesetting = document.createElement("span");
  try {
    const { default: temml } = await (loading ??= import("../vendor/temml/temml.mjs"));
    // A model means per cent, where TeX would drop the rest of the line.
    temml.render(
      tex.replace(/\\.|%/gs, (each) => (each === "%" ? "\\%" : each)),
      typesetting,
      { ...OPTIONS, displayMode },
    );
  } catch {
    return;
  }
  holder.title = holder.textContent;
  holder.replaceChildren(...typesetting.childNodes);
}
