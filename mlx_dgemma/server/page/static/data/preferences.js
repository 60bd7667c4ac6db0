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

/** The rest of each name that begins with `start`. */
export function namesUnder(start) {
  const names = [...unsaved.keys()].map((name) => PREFIX + name);
  try {
    names.push(...Object.keys(localStorage));
  } catch {
    // as in recall
  }
  return names.filter((name) => name.startsWith(PREFIX + start)).map((name) => name.slice((PREFIX + start).length));
}

/** For what outlasts a reload, but belongs to one tab. The page works without it. */
export function recallInTab(name) {
  try {
    return sessionStorage.getItem(PREFIX + name) ?? "";
  } catch {
    return "";
  }
}

export function rememberInTab(name, value) {
  try {
    sessionStorage.setItem(PREFIX + name, value);
  } catch {
    // as in recallInTab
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
