"""Makes the samples that the tests cannot make for themselves.

`python -m tests.samples.make modelopt` needs the `modelopt` extra, which is too heavy for every run of the tests.
`python -m tests.samples.make format-1` was run once, with the first release, and must not be run with a later one.
That release also made these two, in this folder:

    mlx-dgemma compare --reference format-1 --record trace-1.safetensors --dtype float32 -p Hi \\
        --canvas-length 4 --max-denoising-steps 2
    mlx-dgemma bench --model format-1 -p Hi -m 16 --json bench-1.json

It made `run-1` too, with the command that the test of that run resumes.
"""

import copy
import json
import shutil
import sys
import tempfile
import warnings
from pathlib import Path

import mlx_dgemma

from ..checkpoints import GLOBAL, SLIDING, VISION, build_checkpoint

SAMPLES = Path(__file__).parent
PROMPT, CANVAS = [2, 40, 41], [50, 51]
TINY = {
    "vocab_size": 384,
    "hidden_size": 32,
    "intermediate_size": 32,
    "moe_intermediate_size": 32,
    "num_attention_heads": 2,
    "num_experts": 3,
    "layer_types": [SLIDING, GLOBAL],
    "vision": VISION
    | {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "position_embedding_size": 32},
}


def export_with_modelopt(model, folder):
    """As nvidia's checkpoint was made: NVFP4 experts. Returns ModelOpt's own decoding, by the matrices' paths."""
    import torch
    from safetensors.torch import load_file

    with warnings.catch_warnings(action="ignore"):
        import modelopt.torch.quantization as quantization
        from modelopt.torch.export import export_hf_checkpoint
        from modelopt.torch.quantization.qtensor import NVFP4QTensor

    model = model.to(torch.bfloat16)
    model.config.architectures, model.config.dtype = [type(model).__name__], torch.bfloat16
    tokens = torch.arange(384)[None]
    quantization.quantize(
        model,
        copy.deepcopy(quantization.NVFP4_EXPERTS_ONLY_CFG),
        lambda each: each(input_ids=tokens, decoder_input_ids=tokens[:, :16]),
    )
    export_hf_checkpoint(model, torch.bfloat16, folder)
    stored, decoded = load_file(folder / "model.safetensors"), {}
    for path in (name.removesuffix(".weight_scale_2") for name in stored if name.endswith(".weight_scale_2")):
        codes = stored[f"{path}.weight"]
        decoded[path] = NVFP4QTensor(torch.Size([len(codes), 2 * codes.shape[1]]), torch.float32, codes).dequantize(
            scale=stored[f"{path}.weight_scale"], double_scale=stored[f"{path}.weight_scale_2"], block_sizes={-1: 16}
        )
    return decoded


def make_modelopt(scratch, folder):
    from safetensors.torch import save_file

    save_file(export_with_modelopt(build_checkpoint(scratch, **TINY), folder), folder / "decoded.safetensors")


def make_format_1(scratch, folder):
    build_checkpoint(scratch, **TINY)
    mlx_dgemma.convert(scratch, folder, quantize=True, q_mode="nvfp4", dtype="bfloat16")
    logits = mlx_dgemma.canvas_logits(mlx_dgemma.load(folder, dtype="float32")[0], PROMPT, CANVAS)
    (folder / "logits.json").write_text(json.dumps([round(logit, 5) for logit in logits[-1].tolist()]) + "\n")


if __name__ == "__main__":
    maker, target = {"modelopt": make_modelopt, "format-1": make_format_1}[sys.argv[1]], SAMPLES / sys.argv[1]
    shutil.rmtree(target, ignore_errors=True)
    with tempfile.TemporaryDirectory() as scratch:
        maker(Path(scratch), target)
