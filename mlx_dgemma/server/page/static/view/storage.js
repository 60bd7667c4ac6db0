// Says when the browser's store fails, and offers a way to keep what it could not.

import * as library from "../data/library.js";
import * as preferences from "../data/preferences.js";
import { download, element } from "./dom.js";
import { ask, dismiss, notify } from "./notices.js";

const failing = new Set();

export async function start(exportCurrent) {
  const remedy = "Export what you want to keep before you close this page. Deleting old conversations makes room.";
  watch(library, "library", (cause) => `Recent messages are not saved: ${cause}. ${remedy}`, { Export: exportCurrent });
  watch(
    preferences,
    "preferences",
    (cause) => `The settings and the message that you are typing are not saved: ${cause}.`,
  );
  library.events.addEventListener("fork", () => {
    notify("fork", "Another tab changed this conversation too, so what you did here is kept as a copy.");
  });
  addEventListener("beforeunload", (event) => failing.has("library") && event.preventDefault());
  try {
    reportUnreadable(await library.load());
  } catch (error) {
    notify("loading", `The saved conversations cannot be read: ${causeOf(error)}. Reload the page to try again.`);
  }
}

export function causeOf(error) {
  return error?.name === "QuotaExceededError"
    ? "the browser's storage is full"
    : `the browser's storage is blocked or damaged (${error?.name})`;
}

function watch(store, topic, describe, actions) {
  store.events.addEventListener("trouble", ({ detail: error }) => {
    if (error) {
      failing.add(topic);
      notify(topic, describe(causeOf(error)), actions);
    } else if (failing.delete(topic)) {
      dismiss(topic);
    }
  });
}

function reportUnreadable(unreadable) {
  if (!unreadable.length) return;
  const others = unreadable.length > 1 ? ` Nor can ${unreadable.length - 1} more.` : "";
  const text = `A saved conversation cannot be opened: ${unreadable[0].fault}.${others} The data is left as it is.`;
  notify("unreadable", text, {
    "Download the data": () =>
      download(
        "unreadable conversations",
        unreadable.map(({ record }) => record),
      ),
    async "Delete the data"() {
      if (!(await ask("Delete what cannot be opened?", "Delete", element("p", {}, "This cannot be undone.")))) return;
      await library.removeRecords(unreadable.map(({ key }) => key));
      dismiss("unreadable");
    },
  });
}
