"""GGUF files, written by the `gguf` package."""

import io
import json
import shutil
import struct
import sys
from dataclasses import replace
from pathlib import Path

import gguf
import mlx.core as mx
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from mlx_dgemma import convert, generate, load
from mlx_dgemma.config.sampler import SamplerSettings
from mlx_dgemma.system import cpu, device
from mlx_dgemma.weights import codes, writing
from mlx_dgemma.weights.foreign import gguf_blocks, gguf_files
from mlx_dgemma.weights.foreign.gguf_header import read_header
from mlx_dgemma.weights.foreign.gguf_metadata import ARCHITECTURES
from mlx_dgemma.weights.layout import open_checkpoint
from mlx_dgemma.weights.quantization import EIGHT_BITS, Scheme

from .checkpoints import END_TOKENS, GLOBAL, SLIDING, TEMPLATE
from .foreign import (
    assert_same_weights,
    encode_blocks,
    logits_of,
    read_weights,
    relative_errors,
    save_gguf,
    write_gguf,
)

LAYER = "model.decoder.layers.0"
GATE_UP, DOWN, QUERIES = (
    f"{LAYER}.{path}" for path in ("experts.gate_up_proj", "experts.down_proj", "self_attn.q_proj")
)
EMBEDDING = "model.decoder.embed_tokens"
REPACKED = ["Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "Q4_K", "Q5_K"]


@pytest.fixture(scope="module")
def wide(build_pair):
    """K-quants need rows of 256. As in the real model, the down projections' rows are of another width."""
    return build_pair(hidden_size=256, num_experts=2, layer_types=[SLIDING, GLOBAL]).folder


@pytest.fixture(scope="module")
def q4(wide, tmp_path_factory):
    path = tmp_path_factory.mktemp("gguf") / "model-Q4_K_M.gguf"
    return path, write_gguf(wide, path, "Q4_K_M")


@pytest.fixture(scope="module")
def from_bf16(pair, tmp_path_factory):
    home = tmp_path_factory.mktemp("bf16")
    decoded = write_gguf(convert(pair.folder, home / "source", dtype="bfloat16"), home / "model.gguf", "BF16")
    return convert(home / "model.gguf", home / "converted"), decoded


@pytest.mark.parametrize("kind", REPACKED)
@given(seed=st.integers(0, 2**32), rows=st.integers(1, 3))
def test_repacked_blocks_decode_in_mlx_as_they_do_in_gguf(kind, seed, rows):
    random, block_type = np.random.default_rng(seed), gguf.GGMLQuantizationType[kind]
    blocks = encode_blocks(random.normal(0, 0.05, (rows, 512)).astype(np.float32), block_type, random)
    parts = map(mx.array, gguf_blocks.repack(blocks, kind).values())
    decoded = mx.dequantize(*parts, *gguf_blocks.scheme_of(kind))
    np.testing.assert_array_equal(np.array(decoded), gguf.dequantize(blocks, block_type))


@given(bits=st.sampled_from([2, 3, 4, 5, 6, 8]), data=st.binary(min_size=64, max_size=64))
def test_codes_are_packed_as_mlx_packs_them(bits, data):
    plain = np.frombuffer(data, np.uint8).reshape(2, 32) >> (8 - bits)
    packed = codes.pack(plain, bits)
    parts = mx.array(packed), mx.ones((2, 1)), mx.zeros((2, 1))
    np.testing.assert_array_equal(mx.dequantize(*parts, 32, bits), plain)
    np.testing.assert_array_equal(cpu.dequantize_now(*parts, bits), plain)


@pytest.mark.parametrize(
    ("tag", "gate_up", "down"),
    [("Q4_K_M", 4, 5), ("Q5_K_M", 5, 5), ("Q8_0", 8, 8), ("Q6_K", None, 8), ("Q3_K", None, 4)],
)
def test_codes_are_kept_where_mlx_can_hold_them_and_the_rest_becomes_8_bits(wide, tmp_path, tag, gate_up, down):
    decoded = write_gguf(wide, tmp_path / "model.gguf", tag)
    folder = convert(tmp_path / "model.gguf", tmp_path / "exact", dtype="float32")
    schemes, errors = open_checkpoint(folder).schemes, relative_errors(read_weights(folder), decoded)
    assert schemes[GATE_UP] == (Scheme(32, gate_up, "affine") if gate_up else EIGHT_BITS)
    assert schemes[DOWN] == Scheme(32, down, "affine")
    for name, error in errors.items():
        assert 0 < error < 0.01 if schemes.get(name.removesuffix(".weight")) == EIGHT_BITS else error == 0


def test_scales_take_16_bits_by_default_and_the_report_has_their_error(q4, tmp_path, capsys, each_path):
    folder = convert(q4[0], tmp_path / "out")
    assert {tensor.dtype for tensor in open_checkpoint(folder).tensors.values()} == {"F16", "U32"}
    errors = relative_errors(read_weights(folder), q4[1])
    of_experts = max(error for name, error in errors.items() if ".experts." in name)
    assert 0 < of_experts < 1e-3
    messages = capsys.readouterr().err
    row = next(line for line in messages.splitlines() if line.startswith("Experts"))
    assert row.split()[-2:] == ["5.83", f"{100 * of_experts:.2g}%"]  # (5 + 5 + 6 + 5 + 5 + 9) / 6 bits
    assert f"{100 * errors[f'{EMBEDDING}.weight']:.2g}%, in {EMBEDDING}" in messages
    assert "no form for Q6_K" in messages


def test_on_an_m3_the_default_type_keeps_float16_scales(q4, from_bf16, tmp_path, monkeypatch):
    folder = convert(q4[0], tmp_path / "out")
    assert load(folder, lazy=True)[0].network.dtype == (mx.float32 if cpu.is_in_use() else mx.float16)
    monkeypatch.setattr(device, "chip_name", lambda: "Apple M3 Pro")
    monkeypatch.setattr(cpu, "is_in_use", lambda: False)
    assert load(folder, lazy=True)[0].network.dtype == open_checkpoint(folder).default_dtype("bfloat16") == mx.float16
    assert load(folder, lazy=True, dtype="bfloat16")[0].network.dtype == mx.bfloat16
    assert load(from_bf16[0], lazy=True)[0].network.dtype == mx.bfloat16


def test_quantizing_rounds_only_the_experts_that_have_more_bits(q4, tmp_path):
    schemes = open_checkpoint(convert(q4[0], tmp_path / "q", quantize=True)).schemes
    assert schemes[GATE_UP] == schemes[QUERIES] == Scheme(32, 4, "affine")
    assert (schemes[DOWN], schemes[EMBEDDING]) == (Scheme(64, 4, "affine"), EIGHT_BITS)


def test_the_metadata_gives_the_config_and_what_it_lacks_is_added(pair, from_bf16):
    folder, decoded = from_bf16
    assert_same_weights(folder, decoded)
    checkpoint = open_checkpoint(folder)
    assert {tensor.dtype for tensor in checkpoint.tensors.values()} == {"BF16"}
    assert checkpoint.config == replace(pair.model.config, vision=None, sampler=SamplerSettings(canvas_length=16))
    assert list(checkpoint.config.end_tokens) == END_TOKENS
    assert json.loads((folder / "generation_config.json").read_text())["max_denoising_steps"] == 48
    assert (folder / "chat_template.jinja").read_text() == TEMPLATE


def test_odd_shapes_and_llama_cpps_sampler_keys(build_pair, tmp_path):
    odd = build_pair("odd")
    write_gguf(odd.folder, tmp_path / "odd.gguf", "F32", lambda writer: writer.add_float32("diffusion.eb_t_max", 0.9))
    folder = convert(tmp_path / "odd.gguf", tmp_path / "out")
    assert np.array_equal(logits_of(folder), logits_of(odd.folder))
    assert open_checkpoint(folder).config.sampler.t_max == 0.9


@pytest.fixture(scope="module")
def tokenizer(from_bf16):
    return load(from_bf16[0], lazy=True)[1]


@given(st.lists(st.text(max_size=6) | st.sampled_from([" the", "  ", "\n", "<|turn>", '<|"|>', "<unk>"])).map("".join))
def test_the_tokenizer_equals_the_original(pair, tokenizer, text):
    ids = tokenizer.encode(text)
    assert (ids, tokenizer.encode_text(text)) == (pair.tokenizer.encode(text), pair.tokenizer.encode_text(text))
    assert tokenizer.decode(ids) == pair.tokenizer.decode(ids)


def test_an_image_gets_an_error_that_says_text_only(from_bf16):
    with pytest.raises(ValueError, match="text-only"):
        generate(*load(from_bf16[0]), "What is this?", images=[Image.new("RGB", (32, 32))])


def test_a_split_model_is_found_from_any_part_or_from_its_folder(from_bf16, tmp_path):
    (home := tmp_path / "parts").mkdir()
    write_gguf(from_bf16[0], home / "model-BF16.gguf", "BF16", split_max_tensors=30, small_first_shard=True)
    parts = sorted(home.iterdir())
    assert len(parts) == 4
    for name in ("mmproj-model-F16.gguf", f"._{parts[0].name}"):
        (home / name).write_text("no model")
    for source in (parts[2], home, f"{home}:bf16"):
        assert_same_weights(convert(source, tmp_path / "out", force=True), from_bf16[1])
    parts[1].rename(tmp_path / "moved.gguf")
    with pytest.raises(FileNotFoundError, match=f"{parts[1].name} is missing"):
        convert(parts[0], tmp_path / "other")
    with pytest.raises(ValueError, match="a model in 4 files.*under their own names"):
        convert(tmp_path / "moved.gguf", tmp_path / "other")


@pytest.mark.parametrize("name", ["MY MODEL.GGUF", "sha256-0123", "a:b.gguf"])
def test_a_file_converts_under_any_name(q4, tmp_path, capsys, name):
    convert(shutil.copyfile(q4[0], tmp_path / name), tmp_path / "out", dry_run=True)
    assert "of GGUF (Q4_K" in capsys.readouterr().out


FILES = [
    "m-Q4_K_M.gguf",
    "m-UD-Q4_K_M.gguf",
    "m.f16.GGUF",
    "mmproj-F16.gguf",
    "imatrix.gguf",
    "m-IQ4_XS-imatrix.gguf",
    "a-Q8_0.gguf",
    "b-Q8_0.gguf",
]
PARTS = ["BF16/m-BF16-00001-of-00002.gguf", "BF16/m-BF16-00002-of-00002.gguf"]


def test_a_tag_picks_one_model():
    for tag, chosen in {
        "q4_k_m": FILES[:1],
        "UD-Q4_K_M": FILES[1:2],
        "F16": FILES[2:3],
        "bf16": PARTS,
        "iq4_xs": ["m-IQ4_XS-imatrix.gguf"],
        "b-Q8_0.gguf": FILES[-1:],
        "m-BF16-00002-of-00002.gguf": PARTS,
    }.items():
        assert gguf_files.choose("o/r", FILES + PARTS, tag) == chosen
    for tag, words in {
        None: "several.*--hf-path o/r:Q4_K_M$",
        "Q8_0": "several.*: a-Q8_0, b-Q8_0",
        "Q4": "no GGUF model Q4",
    }.items():
        with pytest.raises((ValueError, OSError), match=words):
            gguf_files.choose("o/r", FILES + PARTS, tag)


@given(stem=st.from_regex(r"[a-z][a-z0-9. -]{0,8}", fullmatch=True), count=st.integers(1, 12), data=st.data())
def test_any_part_names_all_the_parts(stem, count, data):
    parts = [gguf.SHARD_NAME_FORMAT.format(stem, number + 1, count) for number in range(count)]
    assert gguf_files.parts_of(data.draw(st.sampled_from(parts))) == parts


def setting(key, value):
    return lambda writer: setattr(writer.kv_data[0][key], "value", value)


def tensor(name, **changes):
    return lambda writer: writer.tensors[0].update({name: replace(writer.tensors[0][name], **changes)})


def nan_scale(writer):
    writer.tensors[0]["blk.2.ffn_down_exps.weight"].tensor[-1, -1, :2] = np.float16([np.nan]).view(np.uint8)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (setting("general.architecture", "gemma4\x1b[2J"), r"architecture 'gemma4\\x1b"),
        (tensor("token_embd.weight", dtype=99), "token_embd.weight .* unknown block type 99"),
        (tensor("output_norm.weight", dtype=gguf.GGMLQuantizationType.I32), "unknown block type I32"),
        (tensor("blk.1.ffn_down_exps.weight", shape=(7, 64, 64)), r"ffn_down_exps.weight .* \(7, 64, 64\), not \(8,"),
        (lambda writer: writer.tensors[0].pop("blk.1.ffn_down_exps.scale"), "lacks 1 .* blk.1.ffn_down_exps.scale"),
        (lambda writer: writer.add_tensor("output.weight", np.ones(4, np.float32)), "no place for: output.weight"),
        (nan_scale, "blk.2.ffn_down_exps.weight .* NaN"),
        (lambda writer: writer.kv_data[0].pop("diffusion-gemma.expert_count"), "lacks 'diffusion-gemma.expert_count'"),
        (setting("tokenizer.ggml.model", "gpt2"), "tokenizer.ggml.model must be 'gemma4'"),
        (setting("tokenizer.ggml.merges", ["q z"]), "merges holds 'q z'"),
        (tensor("rope_freqs.weight", tensor=np.full(16, 2, np.float32)), "rope_freqs.weight must hold"),
    ],
)
def test_damage_is_refused_before_any_tensor_is_converted(pair, tmp_path, monkeypatch, change, words):
    write_gguf(pair.folder, tmp_path / "model.gguf", "Q8_0", change)
    monkeypatch.delattr(writing, "convert_tensor")
    with pytest.raises(ValueError, match=words):
        convert(tmp_path / "model.gguf", tmp_path / "out")
    assert [path.name for path in tmp_path.iterdir()] == ["model.gguf"]


def test_a_cut_off_file_and_a_header_that_claims_too_much(q4, tmp_path):
    whole, huge = q4[0].read_bytes(), struct.pack("<Q", 2**60)
    tokens = whole.index(b"tokenizer.ggml.tokens") + len(b"tokenizer.ggml.tokens") + 8
    for content, words in [
        (whole[:-100], "cut off or damaged.*would end at byte"),
        (whole[:1000], "cut off or damaged"),
        (whole[:8] + huge + whole[16:], "more than the file holds"),
        (whole[:tokens] + huge + whole[tokens + 8 :], "more than the file holds"),
        (whole[: tokens + 8] + huge + whole[tokens + 16 :], "more than the file holds"),
        (b"", "not a GGUF file"),
        (b"<html>", "not a GGUF file"),
        (whole[:4] + struct.pack(">I", 3) + whole[8:], "big-endian"),
    ]:
        (tmp_path / "model.gguf").write_bytes(content)
        with pytest.raises(ValueError, match=words):
            convert(tmp_path / "model.gguf", tmp_path / "out")
    assert [path.name for path in tmp_path.iterdir()] == ["model.gguf"]


def test_without_the_extra_the_error_names_it(q4, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "gguf", None)
    with pytest.raises(OSError, match=r"pip install '\.\[gguf\]'"):
        convert(q4[0], tmp_path / "out")


ITEMS = [st.integers(-(2**31), 2**31 - 1), st.booleans(), st.text(min_size=1)]
VALUES = st.one_of(*ITEMS, *(st.lists(item, min_size=1, max_size=4) for item in ITEMS))


@given(
    values=st.lists(VALUES, max_size=4),
    shapes=st.lists(st.lists(st.integers(1, 5), min_size=1, max_size=4), min_size=1, max_size=3),
    alignment=st.sampled_from([8, 32, 256]),
    data=st.data(),
)
def test_a_header_reads_as_in_the_gguf_package_and_damage_is_one_error(
    tmp_path_factory, values, shapes, alignment, data
):
    path = tmp_path_factory.getbasetemp() / "any.gguf"
    writer = gguf.GGUFWriter(path, ARCHITECTURES[0])
    writer.add_custom_alignment(alignment)
    for index, value in enumerate(values):
        writer.add_key_value(f"key.{index}", value, gguf.GGUFValueType.get_type(value))
    for index, shape in enumerate(shapes):
        writer.add_tensor(f"tensor.{index}", np.ones(shape, np.float32))
    save_gguf(writer)
    content, theirs = bytearray(path.read_bytes()), gguf.GGUFReader(path)

    def read():
        return read_header(io.BytesIO(content), Path("any.gguf"), len(content), ARCHITECTURES)

    assert read().metadata == {name: each.contents() for name, each in theirs.fields.items() if "GGUF." not in name}
    assert [(each.stored_name, each.shape, each.offset, each.nbytes) for each in read().tensors] == [
        (each.name, each.data.shape, each.data_offset, each.n_bytes) for each in theirs.tensors
    ]
    for place in data.draw(st.lists(st.integers(0, theirs.data_offset - 1), min_size=1, max_size=3)):
        content[place] = data.draw(st.integers(0, 255))
    try:
        assert all(each.offset + each.nbytes <= len(content) for each in read().tensors)
    except ValueError as error:
        assert "any.gguf" in str(error)
