"""Layouts that must load, and damage that must not."""

import csv
import json
import shutil

import mlx.core as mx
import pytest

import mlx_dgemma
from benchmarks.mac_memory import write_sparse_shard
from benchmarks.shapes import REAL_TEXT, raw_config
from mlx_dgemma import canvas_logits, load
from mlx_dgemma.config.model import parse_config, read_config
from mlx_dgemma.system import device
from mlx_dgemma.weights.layout import build_trees, open_checkpoint, parameters_of

from .checkpoints import SHARED, edit_json, needs_shared, rewrite_tensors

NORM = "model.decoder.norm.weight"


def logits_of(folder, **options):
    return canvas_logits(load(folder, **{"dtype": "float32"} | options)[0], [2, 40, 41], [50, 51])


def assert_loads_lazily(folder, text_gigabytes):
    before = mx.get_active_memory()
    model, _ = load(folder, lazy=True, dtype="bfloat16", resident_experts=1)
    assert mx.get_active_memory() - before < 1e6
    assert round(model.weights.held_bytes() / 1e9, 1) == text_gigabytes
    return model


@needs_shared
@pytest.mark.parametrize(
    ("config", "table", "text_gigabytes"),
    [
        ("google/config.json", "google/tensors.tsv", 50.5),
        ("mlx-community/4bit.config.json", "mlx-community/4bit.tensors.tsv", 15.4),
        ("mlx-community/8bit.config.json", "mlx-community/8bit.tensors.tsv", 26.8),
    ],
)
def test_the_real_layouts_load_lazily_with_every_tensor_accounted_for(tmp_path, config, table, text_gigabytes):
    shutil.copyfile(SHARED / "hub" / config, tmp_path / "config.json")
    if config.startswith("google"):
        for name in ("generation_config.json", "model.safetensors.index.json", "processor_config.json"):
            shutil.copyfile(SHARED / "hub/google" / name, tmp_path / name)
    shards = {}
    for row in csv.DictReader((SHARED / "hub" / table).read_text().splitlines(), delimiter="\t"):
        shape = [int(size) for size in row["shape"].split(",")]
        shards.setdefault(row.get("shard", "model.safetensors"), []).append((row["name"], row["dtype"], shape))
    for name, rows in shards.items():
        write_sparse_shard(tmp_path / name, rows)

    model, checkpoint = assert_loads_lazily(tmp_path, text_gigabytes), open_checkpoint(tmp_path)
    assert len(parameters_of(*build_trees(checkpoint.config, checkpoint.schemes))) == sum(map(len, shards.values()))
    assert model.config.end_tokens == (1, 106, 50)
    assert model.config.text == parse_config(raw_config(REAL_TEXT)).text  # the shapes that the benchmarks count


def test_a_full_size_model_loads_lazily_and_is_refused_where_it_cannot_fit(tmp_path, monkeypatch):
    raw = raw_config(REAL_TEXT)
    (tmp_path / "config.json").write_text(json.dumps(raw))
    tensors = parameters_of(*build_trees(parse_config(raw), {}))
    write_sparse_shard(tmp_path / "model.safetensors", [(name, "BF16", array.shape) for name, array in tensors.items()])
    monkeypatch.setenv("MLX_DGEMMA_MEMORY_GB", "24")
    model = assert_loads_lazily(tmp_path, 50.5)
    with pytest.raises(
        ValueError, match=r"50\.5 GB, more than the memory limit of 24\.0 GB.*--resident-experts.*convert -q"
    ):
        canvas_logits(model, [2], [2])


def test_weights_larger_than_the_working_set_are_refused(pair, monkeypatch):
    monkeypatch.setattr(mx, "device_info", lambda: {"max_recommended_working_set_size": 100_000})
    with pytest.raises(ValueError, match="convert -q"):
        load(pair.folder)


def test_both_spellings_of_the_config_are_read(pair, tmp_path):
    converted = mlx_dgemma.convert(pair.folder, tmp_path / "converted")
    saved, hub = (json.loads((each / "config.json").read_text())["text_config"] for each in (pair.folder, converted))
    assert "per_layer_config" in saved and "global_head_dim" not in saved
    assert "per_layer_config" not in hub and (hub["global_head_dim"], hub["final_logit_softcapping"]) == (32, 30)
    assert read_config(converted) == read_config(pair.folder)


@pytest.mark.parametrize("mode", ["affine", "mxfp4", "nvfp4", "mxfp8"])
@pytest.mark.parametrize("embedding_overridden", [False, True])
def test_two_steps_in_each_of_mlx_communitys_modes(folder, each_path, mode, embedding_overridden):
    """There, overrides carry no mode, and the embedding may be in the build's own."""
    group_size, bits = {"affine": (64, 4), "mxfp4": (32, 4), "nvfp4": (16, 4), "mxfp8": (32, 8)}[mode]
    settings, decoded = {"group_size": group_size, "bits": bits, "mode": mode}, {}

    def quantize(tensors):
        for name in [name for name in tensors if tensors[name].ndim > 1 and "vision_tower" not in name]:
            path, scheme = name.removesuffix(".weight"), {"group_size": group_size, "bits": bits, "mode": mode}
            if ".mlp." in path or (embedding_overridden and "embed_tokens" in path):
                settings[path] = scheme = {"group_size": 64, "bits": 8}
            arrays = mx.quantize(tensors.pop(name), **scheme)
            tensors.update(zip((f"{path}.{part}" for part in ("weight", "scales", "biases")), arrays, strict=False))
            decoded[name] = mx.dequantize(*arrays, **scheme, dtype=mx.float32)

    plain = shutil.copytree(folder, folder.with_name("plain"))
    rewrite_tensors(folder, quantize)
    edit_json(folder / "config.json", lambda config: config.update(quantization=settings, quantization_config=settings))
    rewrite_tensors(plain, lambda tensors: tensors.update(decoded))

    def two_steps(path, dtype):
        stream = mlx_dgemma.stream_generate(*load(path, dtype=dtype), "hi", drafts=True, seed=0)
        return mx.array([next(stream).draft.entropy for _ in range(2)])

    assert mx.abs(two_steps(folder, "float32") - two_steps(plain, "float32")).max() < 1e-3
    assert mx.abs(two_steps(folder, "float16")[0] - two_steps(plain, "float32")[0]).mean() < 0.1


def test_files_with_a_bom_and_crlf_read_like_clean_ones(folder, pair):
    for path in [*folder.glob("*.json"), folder / "chat_template.jinja"]:
        path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    options = {"seed": 0, "max_tokens": 16}
    assert mlx_dgemma.generate(*load(folder, dtype="float32"), "hi", **options) == mlx_dgemma.generate(
        *pair[2:], "hi", **options
    )


def cut_off(folder):
    shard = next(folder.glob("*.safetensors"))
    shard.write_bytes(shard.read_bytes()[:-10])


def tensors(change):
    return lambda folder: rewrite_tensors(folder, change)


def config(**changes):
    return lambda folder: edit_json(folder / "config.json", lambda content: content.update(changes))


def text_config(**changes):
    return lambda folder: edit_json(folder / "config.json", lambda content: content["text_config"].update(changes))


def written(name, content):
    return lambda folder: (folder / name).write_text(content)


def pickled(folder):
    rewrite_tensors(folder, lambda _: None)
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")


def index_of(shard):
    return written("model.safetensors.index.json", json.dumps({"weight_map": {NORM: shard}}))


DAMAGE = {
    "cut off or damaged": cut_off,
    "model-2.safetensors is missing": index_of("model-2.safetensors"),
    "files beside it": index_of("../model.safetensors"),
    f"lacks 1 tensor.*{NORM}": tensors(lambda all: all.pop(NORM)),
    "lacks 1 tensor.*std_bias": tensors(lambda all: all.pop("model.encoder.vision_tower.std_bias")),
    "no place for: extra.weight": tensors(lambda all: all.update({"extra.weight": mx.ones(2)})),
    rf"{NORM}.*shape \(3,\), not \(64,\)": tensors(lambda all: all.update({NORM: mx.ones(3)})),
    f"{NORM}.*type I32": tensors(lambda all: all.update({NORM: mx.ones(64, mx.int32)})),
    "has no 'quantization'": tensors(lambda all: all.update({"model.decoder.embed_tokens.scales": mx.ones(2)})),
    "model_type is 'llama'": config(model_type="llama"),
    "compressed-tensors": config(quantization_config={"quant_method": "compressed-tensors"}),
    "format version 3.*Upgrade": config(mlx_dgemma={"format_version": 3}),
    "malformed": config(text_config=[]),
    "hidden_size": text_config(hidden_size="wide"),
    "hidden_activation": text_config(hidden_activation="silu"),
    "use_bidirectional_attention": text_config(use_bidirectional_attention="all"),
    "config.json is not valid JSON": written("config.json", "{"),
    "t_max": written("generation_config.json", '{"t_max": -1}'),
    "no config.json": lambda folder: (folder / "config.json").unlink(),
    "neither tokenizer.json nor tokenizer.model": lambda folder: (folder / "tokenizer.json").unlink(),
    "Cannot read .*tokenizer.json": written("tokenizer.json", "{}"),
    "never opened": pickled,
}


@pytest.mark.parametrize("words", DAMAGE)
def test_damage_gets_one_clear_error(folder, words):
    DAMAGE[words](folder)
    with pytest.raises((ValueError, OSError), match=words):
        load(folder)


def test_a_checkpoints_code_is_never_run(folder, pair):
    (folder / "custom.py").write_text("raise SystemExit('ran')")
    config(auto_map={"AutoModel": "custom.Model"}, model_file="custom.py")(folder)
    edit_json(
        folder / "tokenizer_config.json", lambda file: file.update(auto_map={"AutoTokenizer": ["custom.T", None]})
    )
    assert mx.array_equal(logits_of(folder), logits_of(pair.folder))


def test_lazy_loading_leaves_the_tokenizer_for_its_first_use(folder):
    (folder / "tokenizer.json").unlink()
    model, tokenizer = load(folder, lazy=True)
    with pytest.raises(FileNotFoundError, match="tokenizer.json"):
        mlx_dgemma.generate(model, tokenizer, "hi")


def test_bad_arguments(pair, tmp_path):
    for path, options, words in [
        (tmp_path / "absent", {}, "no folder"),
        ("", {}, "no folder"),
        (pair.folder / "config.json", {}, "is a file"),
        (pair.folder, {"dtype": "int8"}, "dtype"),
        (pair.folder, {"revision": "main"}, "revision"),
        (None, {}, "folder or a Hub id"),
    ]:
        with pytest.raises((ValueError, TypeError, OSError), match=words):
            load(path, **options)


@pytest.mark.parametrize(
    ("chip", "dtype"),
    [("Apple M1", mx.float16), ("Apple M2 Max", mx.float16), ("Apple M3 Pro", mx.bfloat16), ("Apple M10", mx.bfloat16)],
)
def test_the_default_type_follows_the_chip(monkeypatch, chip, dtype):
    monkeypatch.setattr(mx, "device_info", lambda: {"device_name": chip})
    monkeypatch.setattr(device.cpu, "is_in_use", lambda: False)
    assert device.choose_dtype(None) == dtype
    monkeypatch.setattr(device.cpu, "is_in_use", lambda: True)
    assert device.choose_dtype(None) == mx.float32


def test_loading_wires_nothing_and_bounds_the_buffer_cache(monkeypatch):
    wired, limits = [], []
    monkeypatch.setattr(mx, "set_memory_limit", limits.append)
    monkeypatch.setattr(mx, "device_info", lambda: {"max_recommended_working_set_size": 5})
    monkeypatch.setattr(mx, "set_wired_limit", wired.append)
    mx.set_cache_limit(10**11)
    device.configure_memory.cache_clear()
    device.configure_memory()
    device.configure_memory()
    assert (wired, limits) == ([], [5])
    assert mx.set_cache_limit(device.BUFFER_CACHE_BYTES) == device.BUFFER_CACHE_BYTES
