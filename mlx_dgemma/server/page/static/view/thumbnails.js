// A row of images from the library.

import { readImages } from "../data/library.js";
import { element, iconButton } from "./dom.js";

/** With `onRemove`, each has a button that calls it with the image's id. */
export function thumbnails(ids, onRemove) {
  return ids.map((id, index) => {
    const image = element("img", { alt: `Image ${index + 1}` });
    readImages([id]).then((urls) =>
      Object.assign(image, urls[id] ? { src: urls[id] } : { alt: "The browser has lost this image" }),
    );
    return element(
      "figure",
      {},
      image,
      onRemove && iconButton("close", `Remove image ${index + 1}`, () => onRemove(id)),
    );
  });
}
