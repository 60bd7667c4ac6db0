"""The vision tower against `transformers`, and pictures as people have them."""

import base64
import io
import sys
from dataclasses import replace
from itertools import product

import mlx.core as mx
import numpy as np
import pillow_heif
import pytest
import torch
from PIL import Image, ImageOps
from transformers.models.gemma4.image_processing_pil_gemma4 import (
    Gemma4ImageProcessorPil,
    get_aspect_ratio_preserving_size,
)

import mlx_dgemma
from mlx_dgemma import canvas_logits, complete, stream_generate
from mlx_dgemma.config.tuning import Variants
from mlx_dgemma.engine import prefill
from mlx_dgemma.model.transformer import softcapped
from mlx_dgemma.text import images as image_reading
from mlx_dgemma.text.images import read_image
from mlx_dgemma.text.patches import IMAGE_TOKENS
from mlx_dgemma.text.prompt import build_prompt

from .checkpoints import ID, SOFT_TOKENS, VISION, rewrite_tensors
from .lazy_passes import predict
from .oracle import TOLERANCE, dequantized_reference, largest_difference, random_ids, reference_logits

CANVAS = random_ids(1, 16)
PROCESSOR = Gemma4ImageProcessorPil(patch_size=VISION["patch_size"], max_soft_tokens=SOFT_TOKENS)


def noise(width, height):
    return Image.fromarray(np.random.default_rng(width).integers(0, 256, (height, width, 3), dtype=np.uint8))


def saved(image, format="PNG", **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def reference_input(pictures, budget=SOFT_TOKENS):
    processed = PROCESSOR(images=pictures, return_tensors="pt", max_soft_tokens=budget)
    ids = [2, 40, 41]
    for count in processed["num_soft_tokens_per_image"]:
        ids += [ID["<|image>"], *[ID["<|image|>"]] * int(count), ID["<image|>"], 50, 51]
    kinds = (torch.tensor([ids]) == ID["<|image|>"]).long()
    return ids, {name: processed[name] for name in ("pixel_values", "image_position_ids")} | {
        "mm_token_type_ids": kinds
    }


@pytest.mark.parametrize("sizes", [[(90, 60)], [(50, 130), (200, 40)]], ids=["one", "two"])
@pytest.mark.parametrize("chunk", [1024, 20])
def test_logits_with_images(pair, each_path, monkeypatch, sizes, chunk):
    # 20 is less than an image, which must stay whole.
    monkeypatch.setattr(pair.model.network, "variants", Variants(prefill_chunk=chunk))
    pictures = [noise(*size) for size in sizes]
    ids, inputs = reference_input(pictures)
    ours = canvas_logits(pair.model, ids, CANVAS, images=pictures)
    assert largest_difference(ours, reference_logits(pair.reference, ids, CANVAS, **inputs)) < TOLERANCE
    causal_only = reference_logits(pair.reference, ids, CANVAS, **inputs | {"mm_token_type_ids": None})
    assert largest_difference(ours, causal_only) > 10 * TOLERANCE


@pytest.mark.parametrize("budget", [140, *(pytest.param(each, marks=pytest.mark.slow) for each in (280, 560, 1120))])
def test_logits_at_another_budget(pair, budget):
    ids, inputs = reference_input([noise(90, 60)], budget)
    built = build_prompt(pair.model.config, pair.tokenizer, ids, images=[noise(90, 60)], image_tokens=budget)
    ours = softcapped(predict(pair.model.network, prefill.prefill(pair.model.network, built), mx.array(CANVAS)), 30.0)
    assert largest_difference(ours, reference_logits(pair.reference, ids, CANVAS, **inputs)) < TOLERANCE


def test_every_shape_is_scaled_as_the_processor_scales_it(pair):
    drawn = np.random.default_rng(0).integers(50, 9000, 60).tolist()
    sides = [*range(1, 50), 70, 71, 140, 279, 280, 281, 1120, 1121, 250_000, *drawn]
    for budget, patch in product(IMAGE_TOKENS, (4, 16)):
        config = replace(pair.model.config.vision, max_soft_tokens=budget, patch_size=patch, pooling_kernel_size=3)
        for width, height in product(sides, repeat=2):
            expected = get_aspect_ratio_preserving_size(height, width, patch, budget * 9, 3)[::-1]
            assert image_reading.scaled_size(width, height, config) == expected, (width, height, budget)


def test_pixels_at_every_budget_are_the_processors_and_are_told_apart(pair):
    digests = set()
    for budget in IMAGE_TOKENS:
        options = {"images": [saved(noise(90, 60))], "image_tokens": budget}
        (image,) = build_prompt(pair.model.config, pair.tokenizer, "What?", **options).images
        theirs = PROCESSOR(images=[noise(90, 60)], max_soft_tokens=budget)
        assert image.patches.tokens == theirs["num_soft_tokens_per_image"][0]
        count = image.patches.tokens * 9
        np.testing.assert_array_equal(image.patches.pixels.reshape(count, -1), theirs["pixel_values"][0][:count])
        digests.add(image.patches.digest)  # by which the prompt cache knows an image
    assert len(digests) == 5
    with pytest.raises(ValueError, match="70 or 140 or 280 or 560 or 1120, not 300"):
        build_prompt(pair.model.config, pair.tokenizer, "What?", image_tokens=300)


def test_logits_with_an_image_after_quantizing(pair, tmp_path):
    folder = mlx_dgemma.convert(pair.folder, tmp_path / "4bit", quantize=True)
    ids, inputs = reference_input([noise(90, 60)])
    ours = canvas_logits(mlx_dgemma.load(folder, dtype="float32")[0], ids, CANVAS, images=[noise(90, 60)])
    theirs = reference_logits(dequantized_reference(pair.reference.config, folder), ids, CANVAS, **inputs)
    assert largest_difference(ours, theirs) < TOLERANCE


@pytest.mark.parametrize("size", [(90, 60), (33, 500), (1, 1)])
def test_pixels_equal_the_processors(pair, size):
    patches, theirs = read_image(noise(*size), pair.model.config.vision), PROCESSOR(images=[noise(*size)])
    rows, columns, _ = patches.pixels.shape
    np.testing.assert_array_equal(
        patches.pixels.reshape(rows * columns, -1), theirs["pixel_values"][0][: rows * columns]
    )
    assert list(theirs["image_position_ids"][0][rows * columns - 1]) == [columns - 1, rows - 1]
    assert patches.tokens == theirs["num_soft_tokens_per_image"][0]


@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_large_picture_is_scaled_in_bands_to_the_processors_pixels(pair, monkeypatch, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    content = saved(noise(310, 170), exif=exif)
    theirs = PROCESSOR(images=[ImageOps.exif_transpose(Image.open(io.BytesIO(content)))])["pixel_values"][0]

    copies, new = [], Image.Image._new
    monkeypatch.setattr(image_reading, "_BAND_PIXELS", 4000)
    monkeypatch.setattr(image_reading, "_MAX_COPIED_PIXELS", 4000)
    monkeypatch.setattr(Image.Image, "_new", lambda self, core: copies.append(core.size) or new(self, core))
    ours = read_image(content, pair.model.config.vision).pixels.reshape(-1, theirs.shape[1])
    np.testing.assert_array_equal(ours, theirs[: len(ours)])
    assert max(width * height for width, height in copies) < 310 * 170 / 2


def test_large_activations_stay_finite_beside_a_float16_model(folder, each_path):
    norm = "model.encoder.vision_tower.encoder.layers.0.post_feedforward_layernorm.weight"
    rewrite_tensors(folder, lambda tensors: tensors.update({norm: tensors[norm] * 1e5}))
    features = {}
    for dtype in ("float32", "float16"):
        model, _ = mlx_dgemma.load(folder, dtype=dtype)
        features[dtype] = model.network.vision()(mx.array(read_image(noise(90, 60), model.config.vision).pixels))
    assert mx.abs(features["float16"] - features["float32"]).max() < 0.2
    ids, _ = reference_input([noise(90, 60)])
    assert mx.isfinite(canvas_logits(model, ids, CANVAS, images=[noise(90, 60)])).all()


def test_every_way_to_pass_an_image_gives_the_same_prompt(pair, tmp_path):
    picture, path = noise(90, 60), tmp_path / "Photo 1.PNG"
    path.write_bytes(content := saved(picture))
    url = "data:image/png;base64," + base64.b64encode(content).decode()

    def prompt(given, **options):
        built = build_prompt(pair.model.config, pair.tokenizer, given, **options)
        return built.tokens.tolist(), [(image.start, image.patches.digest) for image in built.images]

    def message(part):
        return [{"role": "user", "content": [part, {"type": "text", "text": "What?"}]}]

    expected = prompt("What?", images=[picture])
    placeholders = "<|image|>" * read_image(picture, pair.model.config.vision).tokens
    assert (
        pair.tokenizer.decode(expected[0])
        == f"<bos><|turn>user\n<|image>{placeholders}<image|>What?<turn|>\n<|turn>model\n"
    )
    for source in (path, str(path), content, url):
        assert prompt("What?", images=[source]) == expected
    assert prompt(message({"type": "image", "image": picture})) == expected
    assert prompt(message({"type": "image_url", "image_url": {"url": url}})) == expected
    assert prompt(message({"type": "image"}), images=[path]) == expected
    assert prompt("<bos><|turn>user\n<|image|>What?<turn|>\n<|turn>model\n", raw=True, images=[path]) == expected
    assert prompt(expected[0], images=[path]) == expected


def halves(mode, left, right):
    image = Image.new(mode, (64, 32), left)
    image.paste(Image.new(mode, (32, 32), right), (32, 0))
    return image


def rotated_by_the_camera():
    exif = Image.Exif()
    exif[0x0112] = 6
    return saved(halves("RGB", "gray", "white").transpose(Image.Transpose.ROTATE_90), "JPEG", exif=exif, quality=95)


def heic():
    file = io.BytesIO()
    pillow_heif.from_pillow(halves("RGB", "gray", "white")).save(file, quality=95)
    return file.getvalue()


def palette_with_a_transparent_entry():
    image = halves("P", 0, 1)
    image.putpalette([128, 128, 128, 0, 0, 0])
    return saved(image, transparency=1)


PHOTOS = {
    "EXIF rotation": rotated_by_the_camera,
    "alpha": lambda: saved(halves("RGBA", "gray", (0, 0, 0, 0))),
    "grey with alpha": lambda: saved(halves("LA", (128, 255), (0, 0))),
    "palette": palette_with_a_transparent_entry,
    "grey": lambda: saved(halves("L", 128, 255)),
    "CMYK": lambda: saved(halves("RGB", "gray", "white").convert("CMYK"), "JPEG", quality=95),
    "16-bit": lambda: saved(halves("I;16", 128 * 257, 65_535)),
    "float TIFF": lambda: saved(halves("F", 0.5, 1.0), "TIFF"),
    "WebP": lambda: saved(halves("RGB", "gray", "white"), "WEBP", lossless=True),
    "GIF": lambda: saved(halves("L", 128, 255), "GIF"),
    "HEIC": heic,
}


@pytest.mark.parametrize("kind", PHOTOS)
def test_photos_as_people_have_them(pair, kind):
    vision = pair.model.config.vision
    clean = read_image(halves("RGB", "gray", "white"), vision)
    assert np.abs(read_image(PHOTOS[kind](), vision).pixels - clean.pixels).mean() < 0.01


def test_heic_without_the_extra_names_it(pair, monkeypatch):
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    with pytest.raises(ValueError, match="'heic' extra"):
        read_image(heic() + b"\0", pair.model.config.vision)


@pytest.mark.parametrize(
    ("source", "words"),
    [
        (b"not a picture", "not an image"),
        (saved(noise(80, 80))[:900], "truncated"),
        (b"P5 20000 20000 255\n", "170,000,000 pixels"),
        (b"P5 13100 13100 255\n", "170,000,000 pixels"),
        (b"P5 1 300000 255\n", "250,000 on a side"),
        ("missing.png", "no image file"),
        ("https://example.invalid/cat.png", "not fetched"),
        ("data:image/png;base64,A", "base64"),
        (42, "path, bytes or a PIL image"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_unusable_image_is_refused_at_the_call(pair, source, words):
    assert image_reading.MAX_PIXELS < 13_100**2
    with pytest.raises((ValueError, TypeError, OSError), match=words):
        stream_generate(*pair[2:], "What?", images=[source])


def test_images_and_placeholders_must_match(pair):
    picture, one_part = noise(20, 20), [{"role": "user", "content": [{"type": "image"}]}]
    for prompt, options in [
        (one_part, {"images": [picture, picture]}),
        (one_part, {}),
        ([{"role": "user", "content": "<|image|>"}], {"images": [picture]}),
        ("<|image|><|image|>", {"raw": True, "images": [picture]}),
        ([2, 40], {"images": [picture]}),
        ([2, ID["<|image|>"]], {"images": [picture]}),
    ]:
        with pytest.raises(ValueError, match="placeholder"):
            stream_generate(*pair[2:], prompt, **options)


def test_the_tower_loads_on_the_first_image(pair):
    model, tokenizer = mlx_dgemma.load(pair.folder)
    complete(model, tokenizer, "hi", max_tokens=1)
    text_only = model.weights.held_bytes()
    assert model.network._vision is None
    complete(model, tokenizer, "hi", max_tokens=1, images=noise(20, 20))
    assert model.weights.held_bytes() > text_only


def test_a_text_only_checkpoint_says_so(folder):
    rewrite_tensors(folder, lambda tensors: [tensors.pop(name) for name in list(tensors) if "vision" in name])
    with pytest.raises(ValueError, match="text-only"):
        complete(*mlx_dgemma.load(folder), "hi", images=[noise(20, 20)])
