"""Trains the model of `tests/scribe.py` from nothing: `python -m tests.samples.make_scribe WORK_FOLDER`.

After an interruption, the same command goes on. Another machine rounds differently, and so gets other weights.
The committed ones took two runs: this one, stopped at a save before its end, and then one from that save, on the rows
of the seeds from 2,000,000, with --fine-tune-type full --iters 1500 --learning-rate 2e-3 and the other flags as here.
"""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

from mlx_dgemma.text import markers

from .. import scribe

STEPS, BATCH = 4000, 10
KINDS = ("count", "replace", "count", "replace", "describe")
FIRST_SEED = 1_000_000  # tests draw from the seeds below it
FILES = ("model.safetensors", "config.json", "generation_config.json", "tokenizer.json", "chat_template.jinja")

CONFIG = {
    "architectures": ["DiffusionGemmaForBlockDiffusion"],
    "model_type": "diffusion_gemma",
    "canvas_length": scribe.CANVAS,
    "text_config": {
        "model_type": "diffusion_gemma_text",
        "vocab_size": 416,
        "hidden_size": 64,
        "intermediate_size": 128,
        "moe_intermediate_size": 32,
        "num_experts": 2,
        "top_k_experts": 1,
        "num_hidden_layers": 2,
        "layer_types": ["sliding_attention", "full_attention"],
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "num_global_key_value_heads": 2,
        "head_dim": 16,
        "global_head_dim": 32,
        "sliding_window": scribe.WINDOW,
        "max_position_embeddings": 4096,
        # Short periods, with which a head can single out one distance.
        "rope_parameters": {
            "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
            "full_attention": {"rope_type": "proportional", "rope_theta": 1000.0, "partial_rotary_factor": 0.5},
        },
    },
}


def build_tokenizer() -> Tokenizer:
    """Whole words with the space that follows them, and bytes for all other text."""
    spaced = [*scribe.WORDS, *range(1, scribe.LAST_NUMBER), "count", "to", "replace", "with", "in", "describe"]
    bare = [*scribe.WORDS, str(scribe.LAST_NUMBER), scribe.THOUGHT, "user\n", "model\n", "system\n", "thought\n"]
    syntax = ['{"', '":', ' "', '",', ' ["', '"]', " ", "name", "age", "friends"]
    pieces = [piece.replace(" ", "▁") for piece in [*(f"{word} " for word in spaced), *bare, *syntax]]
    special = ["<pad>", markers.EOS, markers.BOS, markers.TURN, markers.TURN_END, markers.THINK]
    special += [markers.THOUGHT, markers.THOUGHT_END, markers.TOOL, "<tool|>", markers.CALL, markers.CALL_END]
    special += [markers.RESULT, "<tool_response|>", markers.QUOTE]
    names = [*special, *(f"<0x{byte:02X}>" for byte in range(256)), *pieces]
    vocabulary = {name: token for token, name in enumerate(names)}
    tokenizer = Tokenizer(models.BPE(vocabulary, [], byte_fallback=True, ignore_merges=True))
    tokenizer.normalizer = normalizers.Replace(" ", "▁")
    longest_first = "|".join(map(re.escape, sorted(pieces, key=len, reverse=True)))
    tokenizer.pre_tokenizer = pre_tokenizers.Split(Regex(longest_first), "isolated")
    tokenizer.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    tokenizer.add_special_tokens(special)
    return tokenizer


def write_untrained(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    tokenizer = build_tokenizer()
    tokenizer.save(str(folder / "tokenizer.json"), pretty=False)
    ends = [tokenizer.token_to_id(name) for name in markers.ENDS]
    (folder / "config.json").write_text(json.dumps(CONFIG, indent=2))
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": ends, "pad_token_id": 0}))
    content = "{{- message.content | trim -}}"
    thought = "{{- '<|channel>thought\\n' ~ message.reasoning ~ '<channel|>' if message.reasoning else '' -}}"
    template = (Path(__file__).parent.parent / "template.jinja").read_text()
    (folder / "chat_template.jinja").write_text(template.replace(content, f"{thought}\n    {content}"))


def write_rows(path: Path, seeds: range) -> None:
    with path.open("w") as file:
        for seed in seeds:
            kind = KINDS[seed % len(KINDS)]
            prompt, answer = scribe.draw(kind, seed)
            thought = {"reasoning": scribe.THOUGHT} if kind == "count" and seed % 4 == 0 else {}
            messages = [{"role": "user", "content": prompt}, {"role": "assistant", "content": answer} | thought]
            print(json.dumps({"messages": messages}), file=file)


def main(work: Path) -> None:
    write_untrained(work / "untrained")
    end = FIRST_SEED + STEPS * BATCH
    write_rows(work / "train.jsonl", range(FIRST_SEED, end))
    write_rows(work / "valid.jsonl", range(end, end + 50))
    (work / "model").mkdir(exist_ok=True)
    flags = f"""--from-scratch --resume --iters {STEPS} --batch-size {BATCH} --grad-accumulation-steps 1
        --no-grad-checkpoint --optimizer muon --learning-rate 6e-3 --warmup-steps 30 --mask-prompt
        --steps-per-report 50 --steps-per-eval 1000 --save-every 200"""
    paths = ["--model", work / "untrained", "--data", work, "--output", work / "model"]
    subprocess.run([sys.executable, "-m", "mlx_dgemma", "finetune", *paths, *flags.split()], check=True)
    scribe.FOLDER.mkdir(exist_ok=True)
    for name in FILES:
        shutil.copy(work / "model" / name, scribe.FOLDER)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
