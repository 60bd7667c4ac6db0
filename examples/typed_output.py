"""A reply that fits a JSON schema.

python examples/typed_output.py [MODEL]
"""

import json
import sys

import mlx_dgemma

MODEL = "mlx-community/diffusiongemma-26B-A4B-it-4bit"
SCHEMA = {
    "type": "object",
    "properties": {
        "mood": {"enum": ["glad", "cross", "unsure"]},
        "stars": {"type": "integer", "minimum": 1, "maximum": 5},
    },
    "required": ["mood", "stars"],
    "additionalProperties": False,
}


def main(path: str = MODEL) -> None:
    prompt = f"Rate this review as JSON that fits {json.dumps(SCHEMA)}: The soup was cold, and so was the waiter."
    reply = mlx_dgemma.complete(*mlx_dgemma.load(path), prompt, json_schema=SCHEMA, decoding="auto")
    if reply.finish_reason == "length":
        sys.exit("The reply was cut off, so it is not whole JSON.")
    rating = json.loads(reply.text)
    print(rating["mood"], "*" * rating["stars"])


if __name__ == "__main__":
    main(*sys.argv[1:])
