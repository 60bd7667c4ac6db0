// Settings and half-typed messages. Each is a string in localStorage, which writes at once, even as the page closes.
//
// `events` sends "trouble" with the error of a failed write, or null once all is stored.

const PREFIX = "mlx-dgemma/1/"; // with the version of this format

export const events = new EventTarget();
const unsaved = new Map();

export function recall(name) {
  if (unsaved.has(name)) return unsaved.get(name);
  try {
    return localStorage.getItem(PREFIX + name) ?? "";
  } catch {
    return ""; // the browser blocks storage, which the first write reports
  }
}

export function remember(name, value) {
  let trouble = null;
  unsaved.set(name, value);
  for (const [each, text] of unsaved) {
    try {
      if (text) localStorage.setItem(PREFIX + each, text);
      else localStorage.removeItem(PREFIX + each);
      unsaved.delete(each);
    } catch (error) {
      trouble = error;
    }
  }
  events.dispatchEvent(new CustomEvent("trouble", { detail: trouble }));
}
