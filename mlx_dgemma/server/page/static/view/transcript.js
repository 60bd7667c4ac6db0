// The open conversation's messages. Views are kept between renders, and with them the focus, a selection, an open
// thought and a half-made edit.

import { shownExchanges, versionsOf } from "../data/conversation.js";
import { byId, element, iconButton, plainText, setEnabled } from "./dom.js";
import { questionView } from "./question.js";
import { replyView } from "./reply.js";

const [scroller, transcript] = [byId("scroller"), byId("transcript")];
const views = new WeakMap(); // by exchange
let showLive; // updates the reply that is under way
let awaitingFrame = false;
let follows = true; // the end stays in view, until the reader scrolls up
let lastTop = 0;

scroller.onscroll = () => {
  if (scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < 4) follows = true;
  else if (scroller.scrollTop < lastTop) follows = false;
  lastTop = scroller.scrollTop;
};
new ResizeObserver(follow).observe(scroller);

/** `actions` has resend(exchange, text, images), retry(exchange) and showVersion(exchange). */
export function show(conversation, run, actions) {
  const wanted = shownExchanges(conversation).map((exchange) => viewOf(conversation, exchange, actions));
  showLive = run && (() => wanted.at(-1).reply.update(run));
  byId("shown-system").hidden = !conversation.system.trim();
  byId("shown-system").lastElementChild.replaceWith(plainText(conversation.system));
  for (const view of wanted) view.reply.update(view.exchange === run?.exchange ? run : undefined);
  const articles = wanted.flatMap((view) => [view.question, view.reply.article]);
  // One that stays is not moved, which would take the focus from it.
  for (const article of [...transcript.children]) if (!articles.includes(article)) article.remove();
  for (const [index, article] of articles.entries()) {
    if (article !== transcript.children[index]) transcript.insertBefore(article, transcript.children[index] ?? null);
  }
  for (const button of transcript.querySelectorAll(".when-idle")) setEnabled(button, !run);
  follow();
}

/** The conversation's half-made edits, each as { exchange, text, isShown }. */
export function editsOf({ exchanges }) {
  return exchanges.flatMap((exchange) => {
    const box = views.get(exchange)?.question.querySelector("textarea");
    return box ? [{ exchange, text: box.value, isShown: box.isConnected }] : [];
  });
}

/** Once a frame at most, however fast the chunks come. */
export function showProgress() {
  if (awaitingFrame) return;
  awaitingFrame = true;
  requestAnimationFrame(() => {
    awaitingFrame = false;
    showLive?.();
    follow();
  });
}

export function scrollToEnd() {
  scroller.scrollTop = scroller.scrollHeight;
  [follows, lastTop] = [true, scroller.scrollTop];
}

function follow() {
  if (follows) scrollToEnd();
}

function viewOf(conversation, exchange, actions) {
  if (!views.has(exchange)) {
    const switcher = element("span", { className: "versions" });
    const question = questionView(exchange, (text, images) => actions.resend(exchange, text, images));
    views.set(exchange, { exchange, question, switcher });
  }
  const view = views.get(exchange);
  if (view.shownReply !== exchange.reply) {
    view.shownReply = exchange.reply;
    view.reply = replyView(exchange.reply, () => actions.retry(exchange), view.switcher);
  }
  const versions = versionsOf(conversation, exchange);
  const place = versions.indexOf(exchange);
  const step = (icon, label, other) => {
    const made = iconButton(icon, label, () => {
      if (!other) return;
      actions.showVersion(other);
      views.get(other)?.switcher.querySelector(`[title="${label}"]`)?.focus();
    });
    return other ? Object.assign(made, { className: "when-idle" }) : setEnabled(made, false);
  };
  if (versions.length > 1) {
    const back = step("previous", "Previous version", versions[place - 1]);
    view.switcher.replaceChildren(
      back,
      `${place + 1} of ${versions.length}`,
      step("next", "Next version", versions[place + 1]),
    );
  }
  return view;
}
