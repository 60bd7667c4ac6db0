"""The autoregressive peer of benchmarks/peers.py. mlx-vlm is no dependency, so its half is not run here."""

import json
import shutil

import mlx.core as mx
from mlx.utils import tree_flatten
from mlx_lm.models import llama

from benchmarks.peers_worker import measure
from mlx_dgemma.measuring.shared.results import Measurement, summarize


def test_mlx_lm_answers_the_same_messages(pair, tmp_path):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = {"model_type": "llama", "vocab_size": 380, "rms_norm_eps": 1e-6, **sizes}
    mx.random.seed(0)
    weights = dict(tree_flatten(llama.Model(llama.ModelArgs(**config)).parameters()))
    mx.save_safetensors(str(tmp_path / "model.safetensors"), weights)
    (tmp_path / "config.json").write_text(json.dumps(config))
    for name in ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja"):
        shutil.copyfile(pair.folder / name, tmp_path / name)
    messages = [{"role": "user", "content": "Hi"}]
    job = {
        "runner": "mlx-lm",
        "model": str(tmp_path),
        "max_tokens": 5,
        "prompts": [{"name": "a", "messages": messages}],
    }

    mx.disable_compile()  # on the CPU, mlx-lm's compiled activation would run a C++ compiler
    try:
        reply = Measurement(**measure(job)["replies"][0])
    finally:
        mx.enable_compile()
    assert reply.prompt_tokens == len(pair.tokenizer.apply_chat_template(messages, add_generation_prompt=True))
    assert reply.steps == 5 and summarize([reply]).steps_per_canvas is None
