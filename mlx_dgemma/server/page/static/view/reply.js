// A reply: its thought, its text, the canvas while it is written, and how it ended.

import { isLeftOut } from "../data/conversation.js";
import { button, copyButton, directionOf, element, iconButton } from "./dom.js";
import { markdownIn } from "./markdown.js";

const ENDINGS = { stopped: "Stopped.", interrupted: "Unfinished: the page was closed, or another tab is writing it." };

/**
 * `switcher` is the element that steps through its versions.
 * `update(run)` shows the reply as it is now; `run` is from replying.js, and absent once it has ended.
 */
export function replyView(reply, retry, switcher) {
  const [thought, text] = ["thought", "text"].map(writing);
  const details = element("details", { open: !reply.text }, element("summary", {}, "Thought"), thought.holder);
  const end = element("div");
  const article = element("article", { className: "assistant", ariaLabel: "Reply" }, details, text.holder, end);
  let hasEnded = false;

  function update(run) {
    if (hasEnded) return;
    hasEnded = !run;
    const draft = run?.draft ?? [];
    thought.show(
      reply.thought,
      draft.filter((part) => part.thought),
    );
    text.show(
      reply.text,
      draft.filter((part) => !part.thought),
    );
    details.hidden = !reply.thought.trim() && !draft.some((part) => part.thought);
    article.ariaBusy = String(Boolean(run));
    end.replaceChildren(...(run ? progress(run) : ending(reply, retry, switcher)));
  }

  return { article, update };
}

/** What is settled for good, as Markdown, and after it the canvas, which may still change. */
function writing(name) {
  const settled = element("div", { className: `markdown ${name}` });
  const canvas = element("div", { className: "draft", ariaHidden: "true" });
  const showSettled = markdownIn(settled);
  const show = (text, draft) => {
    showSettled(text);
    canvas.replaceChildren(
      ...draft.map((part) => element("span", { className: part.accepted ? "accepted" : "noisy" }, part.text)),
    );
    canvas.dir = directionOf(canvas.textContent);
  };
  return { holder: element("div", {}, settled, canvas), show };
}

function progress({ status, hint }) {
  const hints = hint ? [element("p", { className: "note" }, hint)] : [];
  return [element("p", { className: "status" }, status), ...hints];
}

function ending(reply, retry, switcher) {
  const isWhole = reply.ending === "finished" && reply.text.trim();
  const again = isWhole ? iconButton("retry", "Retry", retry) : button("Retry", retry, "outlined");
  again.classList.add("when-idle");
  const tools = element(
    "div",
    { className: "tools" },
    reply.text && copyButton("Copy the reply", reply.text),
    again,
    switcher,
    reply.statistics && element("span", { className: "statistics" }, describe(reply.statistics)),
  );
  const errors = reply.error ? [element("p", { className: "error" }, reply.error)] : [];
  return [...errors, ...notesOn(reply).map((note) => element("p", { className: "note" }, note)), tools];
}

function notesOn(reply) {
  const { ending, text, thought, statistics, missedImage } = reply;
  const silence = thought.trim() ? "The model thought, but gave no answer." : "The model said nothing.";
  return [
    ENDINGS[ending],
    isLeftOut({ reply }) && "The model does not see this message unless you retry or edit it.",
    missedImage &&
      "The model did not see every earlier image: one is damaged, or they do not fit in the server's memory.",
    ending === "finished" && !text.trim() && silence,
    statistics?.converged === false &&
      "A canvas did not converge within the limit on steps, so the text may be flawed.",
    statistics?.cutOff && "Cut off: the reply reached the server's --max-tokens, or filled the context.",
    statistics?.retried && "The first try was empty, so it was made again.",
  ].filter(Boolean);
}

function describe({ tokens, tokensPerSecond, passes, promptTokens }) {
  return [
    [tokens, "token", "tokens"],
    [tokensPerSecond, "token/s", "tokens/s"],
    [passes, "pass", "passes"],
    [promptTokens, "prompt token", "prompt tokens"],
  ]
    .filter(([number]) => Number.isFinite(number))
    .map(
      ([number, one, many]) =>
        `${number.toLocaleString("en", { maximumFractionDigits: 1 })} ${number === 1 ? one : many}`,
    )
    .join(" · ");
}
