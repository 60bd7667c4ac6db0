"""Decodes, orients and resizes an image, and cuts it into the vision tower's patches."""

import base64
import hashlib
import io
import math
import os
import threading
import warnings
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image

from ..config.model import VisionConfig
from .patches import Patches

MAX_PIXELS = 170_000_000
MAX_SIDE = 250_000  # scaling takes memory for each row and column, whatever their length
MAX_FILE_BYTES = 1_000_000_000
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM", "ICO", "JPEG2000")
_HEIC_BRANDS = (b"ftypheic", b"ftypheix", b"ftyphevc", b"ftypmif1", b"ftypmsf1")
_BAND_PIXELS = 2_000_000
_MAX_COPIED_PIXELS = 64_000_000
# By EXIF orientation: how to turn the stored picture, whether its columns become rows, and whether the last come first.
_ORIENTATIONS = {
    2: (Image.Transpose.FLIP_LEFT_RIGHT, False, False),
    3: (Image.Transpose.ROTATE_180, False, True),
    4: (Image.Transpose.FLIP_TOP_BOTTOM, False, True),
    5: (Image.Transpose.TRANSPOSE, True, False),
    6: (Image.Transpose.ROTATE_270, True, False),
    7: (Image.Transpose.TRANSVERSE, True, True),
    8: (Image.Transpose.ROTATE_90, True, True),
}

# An LRU cache, since a chat sends all its images again with every turn. Each takes 2 MB, or 8 at the largest budget.
_MAX_CACHED = 128
_MAX_CACHED_BYTES = 256_000_000
_cache: dict[tuple[bytes, VisionConfig], Patches] = {}
_lock = threading.Lock()


def read_image(source: object, config: VisionConfig) -> Patches:
    """`source` is a path, a data URL, the bytes of a file, a PIL image, or what this function gave for one."""
    if isinstance(source, Patches):
        return source
    if isinstance(source, Image.Image):
        return _patchify(_resize(*_decode("the image", source), config), config)
    name, content = _read_bytes(source)
    key = (hashlib.sha256(content).digest(), config)
    with _lock:
        patches = _cache.pop(key, None) or _patchify(_resize(*_decode(name, content), config), config)
        _cache[key] = patches
        while len(_cache) > _MAX_CACHED or sum(each.levels.nbytes for each in _cache.values()) > _MAX_CACHED_BYTES:
            del _cache[next(iter(_cache))]
    return patches


def _read_bytes(source: object) -> tuple[str, bytes]:
    if isinstance(source, bytes | bytearray | memoryview):
        return "the image", bytes(source)
    if not isinstance(source, str | os.PathLike):
        raise TypeError(f"An image must be a path, bytes or a PIL image, not {type(source).__name__}.")
    if isinstance(source, str) and source.startswith("data:"):
        try:
            return "the data URL", base64.b64decode(source.partition(",")[2])
        except ValueError:
            raise ValueError("The image's data URL is not valid base64. Encode the whole file again.") from None
    if isinstance(source, str) and source.startswith(("http://", "https://")):
        raise ValueError(f"Images are not fetched from the web. Download {source} and pass the file.")
    path = Path(source).expanduser()
    if not path.is_file():
        raise FileNotFoundError(f"There is no image file at {path}. Check the path.")
    if path.stat().st_size > MAX_FILE_BYTES:
        raise ValueError(f"{path} is larger than {MAX_FILE_BYTES // 10**9} GB. Scale it down first.")
    return str(path), path.read_bytes()


def _decode(name: str, source: bytes | Image.Image) -> tuple[Image.Image, int]:
    """The picture as it is stored, and its EXIF orientation."""
    formats = _formats_for(name, source) if isinstance(source, bytes) else ()
    try:
        with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
            image = Image.open(io.BytesIO(source), formats=formats) if isinstance(source, bytes) else source
            if image.width * image.height > MAX_PIXELS or max(image.size) > MAX_SIDE:
                raise Image.DecompressionBombError
            image.load()
            orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
    except Image.DecompressionBombError:
        limits = f"{MAX_PIXELS:,} pixels, or {MAX_SIDE:,} on a side"
        raise ValueError(f"Cannot use {name}: it has over {limits}. Scale it down first.") from None
    except Exception as error:  # Pillow's decoders raise many kinds
        cause = "it is not an image in a known format" if isinstance(error, Image.UnidentifiedImageError) else error
        raise ValueError(f"Cannot read {name}: {cause}. Save it again as JPEG or PNG.") from None
    if not image.width or not image.height:
        raise ValueError(f"Cannot use {name}: it has no pixels.")
    return image, orientation


def scaled_size(width: int, height: int, config: VisionConfig) -> tuple[int, int]:
    """The largest of about this shape that the budget of tokens covers. Each token stands for a square of patches."""
    square, budget = config.patch_size * config.pooling_kernel_size, config.max_soft_tokens
    scale = math.sqrt(budget * square**2 / (width * height))
    across, down = (math.floor(scale * side / square) for side in (width, height))
    if not across or not down:  # a strip, which is one token thick
        across, down = (budget, 1) if width > height else (1, budget)
    return across * square, down * square


def _resize(image: Image.Image, orientation: int, config: VisionConfig) -> Image.Image:
    """Upright, in RGB, and at the size that the reference gives it.

    It is converted a band of rows at a time, and a huge image's bands are narrowed at once, so only one full copy is in
    memory. The pixels equal those of one resize, except for a very tall image, whose height Pillow would scale first.
    """
    width, height = image.size[::-1] if orientation in (5, 6, 7, 8) else image.size
    size = scaled_size(width, height, config)
    if max(size) > config.position_embedding_size * config.patch_size:
        raise ValueError(f"A {width} by {height} image is too narrow for this model. Crop or pad it.")
    is_over_one = image.mode == "F" and any(np.nan_to_num(np.asarray(band)).max() > 1 for _, band in _bands(image, 1))
    white = 65_535 if image.mode != "F" else 255 if is_over_one else 1
    narrowed = Image.new("RGB", (width if width * height <= _MAX_COPIED_PIXELS else min(width, size[0]), height))
    for top, band in _bands(image, orientation):
        narrowed.paste(_as_rgb(band, white).resize((narrowed.width, band.height), Image.Resampling.BICUBIC), (0, top))
    return narrowed.resize(size, Image.Resampling.BICUBIC)


def _bands(image: Image.Image, orientation: int) -> Iterator[tuple[int, Image.Image]]:
    """The upright image in bands of rows, each with the index of its first row."""
    transpose, sideways, backwards = _ORIENTATIONS.get(orientation, (None, False, False))
    width, height = image.size[::-1] if sideways else image.size
    rows = max(1, _BAND_PIXELS // width)
    for top in range(0, height, rows):
        bottom = min(top + rows, height)
        start, stop = (height - bottom, height - top) if backwards else (top, bottom)
        band = image.crop((start, 0, stop, width) if sideways else (0, start, width, stop))
        yield top, band if transpose is None else band.transpose(transpose)


def _as_rgb(image: Image.Image, white: int) -> Image.Image:
    """With white behind what is transparent."""
    if image.mode.startswith(("I", "F")):  # Pillow would clip 16-bit and floating-point grey, not scale it
        values = np.nan_to_num(np.asarray(image))
        image = Image.fromarray((values * (255 / white)).round().clip(0, 255).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def _formats_for(name: str, content: bytes) -> tuple[str, ...]:
    if content[4:12] not in _HEIC_BRANDS:
        Image.init()
        return tuple(format for format in _FORMATS if format in Image.OPEN)
    try:
        import pillow_heif
    except ImportError:
        raise ValueError(
            f"Cannot read {name}: HEIC photos need the 'heic' extra. Run: pip install '.[heic]' in mlx_dgemma's "
            "folder, or: pip install pillow-heif"
        ) from None
    pillow_heif.register_heif_opener()
    return ("HEIF",)


def _patchify(image: Image.Image, config: VisionConfig) -> Patches:
    """The reference pads the patches and masks the padding out, so there is none here."""
    side = config.patch_size
    rows, columns = image.height // side, image.width // side
    levels = np.asarray(image).reshape(rows, side, columns, side, 3).swapaxes(1, 2).reshape(rows, columns, -1)
    digest = hashlib.sha256(f"{rows} {columns}".encode() + levels.tobytes()).digest()
    return Patches(levels, rows * columns // config.pooling_kernel_size**2, digest)
