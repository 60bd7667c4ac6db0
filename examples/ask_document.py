"""Ask about a document. Its prefill is kept in FILE.cache, so the next question starts at once.

python examples/ask_document.py FILE QUESTION [MODEL]
"""

import sys
from pathlib import Path

import mlx_dgemma

MODEL = "mlx-community/diffusiongemma-26B-A4B-it-4bit"


def main(file: str, question: str, path: str = MODEL) -> None:
    model, tokenizer = mlx_dgemma.load(path)
    stored = Path(f"{file}.cache")
    cache = mlx_dgemma.PromptCache.load(stored, model) if stored.exists() else mlx_dgemma.PromptCache()
    prompt = f"{Path(file).read_text(encoding='utf-8-sig')}\n\n{question}"
    reply = mlx_dgemma.complete(model, tokenizer, prompt, prompt_cache=cache)
    print(reply.text)
    print(f"{reply.cached_tokens} of {reply.prompt_tokens} tokens came from the cache", file=sys.stderr)
    cache.save(stored, model)


if __name__ == "__main__":
    main(*sys.argv[1:])
