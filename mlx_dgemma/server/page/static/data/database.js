// IndexedDB, with promises. Images are stored apart, so that saving a conversation does not write them again.

let opening;

function open() {
  const request = indexedDB.open("mlx-dgemma", 1);
  request.onupgradeneeded = () => ["conversations", "images"].forEach((name) => request.result.createObjectStore(name));
  return resultOf(request);
}

export function resultOf(request) {
  return new Promise((resolve, reject) => {
    request.onsuccess = () => resolve(request.result);
    request.onerror = () => reject(request.error);
  });
}

/** Runs `work` on the two stores in one transaction, and gives its result once that has been committed. */
export async function transact(mode, work) {
  try {
    const transaction = (await (opening ??= open())).transaction(["conversations", "images"], mode);
    const committed = new Promise((resolve, reject) => {
      transaction.oncomplete = resolve;
      transaction.onabort = () => reject(transaction.error);
    });
    const stores = {
      conversations: transaction.objectStore("conversations"),
      images: transaction.objectStore("images"),
    };
    return (await Promise.all([committed, (async () => work(stores))()]))[1];
  } catch (error) {
    opening = undefined; // a browser may close the connection of a page that has been idle
    throw error;
  }
}
