"""The published formats at full size, from headers over holes, and a trained model through each of them."""

import csv
import math
import re
import shutil

import pytest
from transformers import DiffusionGemmaForBlockDiffusion

from benchmarks.format_sources import Stored, write_safetensors, write_source
from mlx_dgemma import complete, convert, load
from mlx_dgemma.weights.conversion import open_source
from mlx_dgemma.weights.foreign.gguf_header import read_header
from mlx_dgemma.weights.foreign.gguf_metadata import ARCHITECTURES
from mlx_dgemma.weights.foreign.gguf_source import ROPE_TENSOR, gguf_name
from mlx_dgemma.weights.hub import find

from .checkpoints import SHARED, build_checkpoint, needs_shared
from .foreign import write_compressed, write_gguf
from .samples.make import TINY, export_with_modelopt
from .test_counter import counting
from .test_format_scaled import assert_holds_modelopts_decoding

COUNTER, TABLES = SHARED / "counter", SHARED / "hub/quantized"


def read_table(name):
    return list(csv.DictReader((TABLES / name).read_text().splitlines(), delimiter="\t"))


@pytest.fixture(scope="module")
def full_size_gguf(tmp_path_factory):
    return write_source(tmp_path_factory.mktemp("hollow"), "Q4_K_M", 30, hollow=True)


def test_a_dry_run_at_full_size_gives_the_sizes_and_the_macs(full_size_gguf, tmp_path, capsys):
    for quantize, size, mac in ((False, 18.5, 32), (True, 15.7, 24)):
        convert(full_size_gguf, tmp_path / "out", quantize=quantize, dry_run=True)
        forecast = capsys.readouterr().out
        assert "Source: 16.8 GB of GGUF" in forecast
        assert f"Would write {size} GB" in forecast and f"fits Macs with {mac} GB or more" in forecast
        assert ("One with 24 GB holds it after: sudo sysctl iogpu.wired_limit_mb=19456" in forecast) == (mac == 32)


def test_a_dry_run_says_that_images_do_not_fit_a_24_gb_mac(tmp_path, capsys):
    convert(write_source(tmp_path, "google", 30, hollow=True), tmp_path / "out", quantize=True, dry_run=True)
    forecast = capsys.readouterr().out
    assert "of context, and fits Macs with 24 GB or more.\n" in forecast
    assert re.search(r"With images it needs 17\.\d GB, and fits Macs with 32 GB or more. One with 24 GB", forecast)


@needs_shared
def test_every_name_of_the_real_gguf_is_mapped(full_size_gguf):
    rows = [list(row.values()) for row in read_table("gguf.tensors.tsv")]
    with full_size_gguf.open("rb") as file:
        tensors = read_header(file, full_size_gguf, full_size_gguf.stat().st_size, ARCHITECTURES).tensors
    ours = {each.stored_name: ",".join(map(str, reversed(each.shape))) for each in tensors}
    assert ours == {name: dims for name, _, dims, _ in rows}  # so the dry run above accounted for just these
    for stored, name, *_ in rows:
        assert stored == (ROPE_TENSOR if name == "-" else gguf_name(f"{name}.weight" if ".experts." in name else name))


def expand(row):
    """A row of a table of patterns, as tensors. Its count tells which layers have it."""
    pattern, count = row["pattern"], int(row["count"])
    experts = range(128 if "{E}" in pattern else 1)
    layers = {5: range(5, 30, 6), 25: [index for index in range(30) if index % 6 != 5]}.get(count)
    shape = tuple(int(size) for size in row["shape"].split(",") if size)
    size = math.prod(shape) * {"F32": 4, "BF16": 2}.get(row["dtype"], 1)
    names = (pattern.format(L=layer, E=each) for layer in layers or range(count // len(experts)) for each in experts)
    return [Stored(name, row["dtype"], shape, size, b"") for name in names]


@needs_shared
@pytest.mark.parametrize(
    ("table", "repacked", "rounded"), [("nvidia-nvfp4", 60, 0), ("redhat-nvfp4", 150, 0), ("redhat-fp8", 0, 265)]
)
def test_every_name_of_the_real_safetensors_is_mapped_or_dropped(tmp_path, table, repacked, rounded):
    shutil.copyfile(SHARED / "hub/google/config.json", tmp_path / "config.json")
    rows = read_table(f"{table}.tensor-patterns.tsv")
    write_safetensors(tmp_path / "model.safetensors", [each for row in rows for each in expand(row)], hollow=True)
    source = open_source(find(tmp_path))  # refuses a tensor that is missing, or that it has no place for
    assert (len(source.schemes), len(source.inexact), source.config.vision is None) == (repacked, rounded, False)


def assert_counts(folder, dtype="float16"):
    reply = complete(*load(folder, dtype=dtype), "count from 77")
    assert (reply.text, reply.converged, reply.finish_reason) == (counting(77), True, "stop")


@needs_shared
@pytest.mark.parametrize("preset", ["FP8_DYNAMIC", "NVFP4"])
def test_the_counter_counts_after_compressed_tensors(tmp_path, preset):
    write_compressed(COUNTER, tmp_path / "source", preset)
    assert_counts(convert(tmp_path / "source", tmp_path / "default"))
    assert_counts(convert(tmp_path / "source", tmp_path / "q", quantize=True))
    assert_counts(convert(tmp_path / "default", tmp_path / "back", dequantize=True))


@needs_shared
@pytest.mark.parametrize("tag", ["BF16", "Q8_0", "Q5_0", "Q5_1"])
def test_the_counter_counts_after_gguf_with_the_same_tokens(tmp_path, tag):
    """Its rows are too narrow for K-quants. Q5_0, Q5_1 and Q8_0 are what llama.cpp puts in their place."""
    write_gguf(COUNTER, tmp_path / "counter.gguf", tag)
    assert_counts(convert(tmp_path / "counter.gguf", tmp_path / "out"))
    ours, original = (load(folder, lazy=True)[1] for folder in (tmp_path / "out", COUNTER))
    every = [original.decode([token]) for token in range(original.vocabulary.size)]
    for text in (*every, "".join(every), " ".join(every), f"count from 7\n\n{counting(10)}  naïve 🙂"):
        assert ours.encode(text) == original.encode(text)


@pytest.mark.slow
def test_what_modelopt_exports_today_is_repacked_exactly(tmp_path):
    decoded = export_with_modelopt(build_checkpoint(tmp_path / "plain", **TINY, seed=1), tmp_path / "source")
    assert_holds_modelopts_decoding(convert(tmp_path / "source", tmp_path / "out"), decoded)


@pytest.mark.slow
@needs_shared
def test_the_counter_counts_after_modelopt(tmp_path):
    decoded = export_with_modelopt(DiffusionGemmaForBlockDiffusion.from_pretrained(COUNTER), tmp_path / "source")
    for name in ("tokenizer.json", "chat_template.jinja"):
        shutil.copyfile(COUNTER / name, tmp_path / "source" / name)
    assert_holds_modelopts_decoding(convert(tmp_path / "source", tmp_path / "out"), decoded)
    for dtype in ("float32", "bfloat16", "float16"):
        assert_counts(tmp_path / "out", dtype)
