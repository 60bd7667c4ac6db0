"use strict";
const find = (selector) => document.querySelector(selector);
const log = find("main"), box = find("textarea");
let messages = [], running = null, think;  // until the box is touched, the server's default holds

// Everything from the model or the server enters the page through textContent or as a text node.
function element(tag, className, text = "") {
  return Object.assign(document.createElement(tag), { className, textContent: text });
}

async function call(path, options = {}) {
  const key = find("#key").value.trim();
  const headers = { "Content-Type": "application/json", ...(key && { Authorization: `Bearer ${key}` }) };
  const response = await fetch(path, { ...options, headers });
  if (response.status === 401) {
    find("#key-label").hidden = false;
    throw new Error("Enter the server's API key above.");
  }
  if (!response.ok) throw new Error((await response.json()).error.message);
  return response;
}

async function* choices(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = ""; ; ) {
    const { value, done } = await reader.read();
    if (done) throw new Error("The server closed the connection.");
    const events = (rest + value).split("\n\n");
    rest = events.pop();
    for (const event of events.filter((each) => each.startsWith("data: "))) {
      if (event === "data: [DONE]") return;
      const chunk = JSON.parse(event.slice(6));
      if (chunk.error) throw new Error(chunk.error.message);
      yield* chunk.choices;
    }
  }
}

function show({ delta, draft, denoising, finish_reason }, view) {
  const following = log.scrollHeight - log.scrollTop - log.clientHeight < 60;
  view.thought.append(delta.reasoning_content ?? "");
  view.text.append(delta.content ?? "");
  view.draft.replaceChildren(...(draft?.runs ?? []).map((run) =>
    element("span", `${run.accepted ? "accepted" : "noisy"}${run.thought ? " thought" : ""}`, run.text)));
  if (draft) find("#status").textContent = `Step ${draft.step}: ${draft.accepted} of ${draft.width} settled`;
  if (denoising) {
    view.note.textContent = `${denoising.steps} steps` + (finish_reason === "length" ? ", cut off at the limit" : "")
      + (denoising.converged ? "" : ", did not converge") + (denoising.retried ? ", retried" : "");
  }
  if (following) log.scrollTop = log.scrollHeight;
}

async function ask(content) {
  const view = { thought: element("div", "thought"), text: element("span", "text"),
    draft: element("span", "draft"), note: element("div", "note") };
  const asked = element("article", "user", content), reply = element("article", "assistant");
  view.draft.ariaHidden = "true";
  reply.append(...Object.values(view));
  log.append(asked, reply);
  log.scrollTop = log.scrollHeight;
  const conversation = messages, question = { role: "user", content };
  const body = { messages: [...conversation, question], stream: true, drafts: true, enable_thinking: think };
  let finished = false;
  try {
    const response = await call("v1/chat/completions", { method: "POST", body: JSON.stringify(body), signal: running.signal });
    for await (const choice of choices(response)) show(choice, view);
    finished = true;
  } catch (error) {
    view.draft.replaceChildren();
    view.note.textContent = "Stopped";
    if (error.name !== "AbortError") find("#error").textContent = error.message;
  }
  if (finished || view.text.textContent) {
    conversation.push(question, { role: "assistant", content: view.text.textContent });
  } else if (conversation === messages) {  // nothing came of it, so the question goes back into the box
    asked.remove();
    reply.remove();
    box.value = box.value ? `${content}\n${box.value}` : content;
  }
}

async function showModel() {
  find("h1").textContent = (await (await call("v1/models")).json()).data[0].id;
}

find("form").onsubmit = async (event) => {
  event.preventDefault();
  if (running) return running.abort();
  const content = box.value;
  if (!content.trim()) return;
  running = new AbortController();
  box.value = find("#error").textContent = "";
  find("#send").textContent = "Stop";
  find("#status").textContent = "Reading the prompt";
  await ask(content);
  running = null;
  find("#send").textContent = "Send";
  find("#status").textContent = "";
  box.focus();
};
box.onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  if (!running) find("form").requestSubmit();
};
find("#clear").onclick = () => {
  running?.abort();
  messages = [];
  log.replaceChildren();
  find("#error").textContent = "";
  box.focus();
};
find("#think").onchange = (event) => { think = event.target.checked; };
find("#key").onchange = () => showModel().catch(() => {});
showModel().catch(() => {});  // sending reports the same error
