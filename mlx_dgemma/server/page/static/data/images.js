// A picked file, to the data URL that is stored and sent.

const SENT_AS_THEY_ARE = ["image/jpeg", "image/png", "image/webp", "image/gif"];
// Every turn sends all the images again, and the model sees at most 2.6 million pixels of one.
const KEPT_PIXELS = 4e6;
const KEPT_BYTES = 2e6;

export async function toDataUrl(file, maxPixels) {
  const image = new Image();
  try {
    await new Promise((resolve, reject) => {
      Object.assign(image, { onload: resolve, onerror: reject, src: URL.createObjectURL(file) });
    }).catch(() => {
      throw new Error(`${file.name} is not an image that this browser can read. Save it as JPEG or PNG.`);
    });
    const pixels = image.naturalWidth * image.naturalHeight;
    if (pixels > maxPixels) throw new Error(`${file.name} has over ${maxPixels / 1e6} million pixels. Scale it down.`);
    const isKnown = SENT_AS_THEY_ARE.includes(file.type);
    if (isKnown) await checkWhole(file);
    const isSmall = pixels <= KEPT_PIXELS && file.size <= KEPT_BYTES;
    return isSmall && isKnown ? await read(file) : redraw(image, pixels, file.name);
  } finally {
    URL.revokeObjectURL(image.src);
  }
}

/** An image element shows as much of a damaged file as it can, which the server would refuse. */
async function checkWhole(file) {
  const bitmap = await createImageBitmap(file).catch(() => {
    throw new Error(`${file.name} is cut off or damaged. Copy it again, or save it again as JPEG or PNG.`);
  });
  bitmap.close();
}

function read(file) {
  const reader = new FileReader();
  reader.readAsDataURL(file);
  return new Promise((resolve, reject) => {
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(new Error(`${file.name} cannot be read. Pick it again.`));
  });
}

/** Upright, and on white, as the server would make it. */
function redraw(image, pixels, name) {
  const scaled = (length) => Math.max(1, Math.floor(length * Math.min(1, Math.sqrt(KEPT_PIXELS / pixels))));
  const [width, height] = [image.naturalWidth, image.naturalHeight].map(scaled);
  const canvas = Object.assign(document.createElement("canvas"), { width, height });
  const context = Object.assign(canvas.getContext("2d"), { fillStyle: "white", imageSmoothingQuality: "high" });
  context.fillRect(0, 0, width, height);
  try {
    context.drawImage(image, 0, 0, width, height);
    return canvas.toDataURL("image/jpeg", 0.92);
  } catch {
    // As for an SVG with HTML in it, whose pixels a page may not read.
    throw new Error(`${name} is an image that this browser does not let the page convert. Save it as JPEG or PNG.`);
  }
}
