// The dialog for decisions: a text, its questions, and each answer's probabilities. What is typed outlasts a reload.

import { KeyError, fetchDecision } from "../api.js";
import { recallInTab, rememberInTab } from "../data/preferences.js";
import { byId, copyButton, element, iconButton } from "./dom.js";
import * as settings from "./settings.js";
import * as sidebar from "./sidebar.js";

const KINDS = { noul: "Yes or no", choice: "Choice", score: "Score" };
const OPTIONS = { choice: "Options, one on each line", score: "Levels from low to high, one on each line" };
const LOW_COVERAGE = 0.5;

const [dialog, form, state, asked] = ["decisions", "deciding", "state", "asked"].map(byId);
const [status, failure] = ["decision-status", "decision-error"].map(byId);
let underWay;

export function start() {
  const draft = JSON.parse(recallInTab("decision") || "{}");
  state.value = draft.state ?? "";
  asked.append(...(draft.questions ?? [{}]).map(questionBox));
  byId("open-decisions").onclick = () => {
    sidebar.close();
    showRequest();
    dialog.showModal();
  };
  byId("close-decisions").onclick = () => dialog.close();
  byId("add-question").onclick = () => {
    asked.appendChild(questionBox({})).elements.instructions.focus();
    changed();
  };
  form.oninput = changed;
  form.onsubmit = (event) => {
    event.preventDefault();
    decide();
  };
}

function questionBox({ type = "noul", instructions = "", options = "" }) {
  const kinds = Object.entries(KINDS).map(([value, label]) => element("option", { value }, label));
  const kind = element("select", { name: "type", ariaLabel: "Kind of question" }, ...kinds);
  const text = element("input", { name: "instructions", value: instructions, dir: "auto" });
  const lines = element("textarea", { name: "options", value: options, rows: 3, dir: "auto" });
  const remove = iconButton("close", "Remove the question", () => {
    box.remove();
    changed();
  });
  const box = element("fieldset", {}, element("div", { className: "row" }, kind, text, remove), lines);
  box.append(element("div", { className: "answer" }));
  kind.value = type;
  text.ariaLabel = text.placeholder = "Question";
  kind.oninput = () => {
    text.required = lines.hidden = kind.value === "noul";
    lines.ariaLabel = lines.placeholder = OPTIONS[kind.value] ?? "";
  };
  kind.oninput();
  return box;
}

function typedIn({ elements: { type, instructions, options } }) {
  return { type: type.value, instructions: instructions.value, options: options.value };
}

function linesOf(text) {
  return text.split("\n").flatMap((line) => line.trim() || []);
}

function request() {
  const questions = [...asked.children].map(typedIn).map(({ type, instructions, options }, index) => {
    const names = linesOf(options);
    const criteria = { choice: Object.fromEntries(names.map((name) => [name, null])), score: names }[type];
    return [`q${index + 1}`, { type, instructions, criteria }];
  });
  return JSON.stringify({ state: state.value, questions: Object.fromEntries(questions) }, null, 2);
}

/** The answers go, since they are to what was asked before. */
function changed() {
  underWay?.abort();
  rememberInTab("decision", JSON.stringify({ state: state.value, questions: [...asked.children].map(typedIn) }));
  for (const each of [status, failure, ...asked.querySelectorAll(".answer")]) each.replaceChildren();
  showRequest();
}

/** The key is left to the shell, so that the command can be shared. */
function showRequest() {
  const body = request();
  const key = settings.key() ? ' -H "Authorization: Bearer $MLX_DGEMMA_API_KEY"' : "";
  const address = quoted(new URL("v1/systemone", location.href).href);
  const command = `curl ${address}${key} -H "Content-Type: application/json" -d ${quoted(body)}`;
  byId("request").textContent = command;
  const copies = ["curl", copyButton("Copy as curl", command), "JSON", copyButton("Copy as JSON", body)];
  byId("request-copies").replaceChildren(...copies);
}

function quoted(text) {
  return `'${text.replaceAll("'", "'\\''")}'`;
}

async function decide() {
  changed();
  const boxes = [...asked.children];
  const lacksOptions = ({ type, options }) => type !== "noul" && new Set(linesOf(options)).size < 2;
  const lacking = boxes.map(typedIn).findIndex(lacksOptions);
  if (!boxes.length) return failure.replaceChildren("Add a question.");
  if (lacking >= 0) return failure.replaceChildren(`Question ${lacking + 1} needs at least two different lines.`);
  const { signal } = (underWay = new AbortController());
  status.textContent = "Deciding…";
  try {
    const { answers, usage, x_passes, x_calibrated } = await fetchDecision(request(), settings.key(), signal);
    if (signal.aborted) return;
    boxes.forEach((box, index) => box.lastChild.replaceChildren(...describe(answers[`q${index + 1}`])));
    const passes = `${x_passes} ${x_passes === 1 ? "pass" : "passes"}`;
    status.textContent = `${usage.input_tokens} prompt tokens · ${passes} · ${x_calibrated ? "" : "not "}calibrated`;
  } catch (error) {
    if (signal.aborted) return;
    status.textContent = "";
    if (!(error instanceof KeyError)) return failure.replaceChildren(error.message);
    dialog.close();
    settings.askForKey(error);
  }
}

function describe({ type, noul, probabilities, legend, score, x_coverage, x_abstained }) {
  const shares = Object.entries(type === "noul" ? { Yes: noul, No: 1 - noul } : probabilities);
  const top = Math.max(...shares.map(([, share]) => share));
  const bars = shares.map(([option, share]) => bar(legend?.[option] ?? option, share, share === top && !x_abstained));
  const figures = [
    x_abstained && "Abstains",
    type === "score" && `Score ${score.toFixed(2)} on a scale from 0 to ${shares.length - 1}`,
    `Coverage ${percent(x_coverage)}`,
  ];
  const warning = x_coverage < LOW_COVERAGE && ": the model mostly wanted to write something else";
  const note = element("p", { className: warning ? "hint low" : "hint" }, figures.filter(Boolean).join(" · "), warning);
  return [...bars, note];
}

function bar(name, share, isChosen) {
  return element(
    "div",
    { className: isChosen ? "bar chosen" : "bar" },
    element("span", { dir: "auto" }, name),
    element("progress", { value: share, ariaLabel: name }),
    element("span", {}, percent(share)),
  );
}

function percent(share) {
  return `${(100 * share).toFixed(1)}%`;
}
