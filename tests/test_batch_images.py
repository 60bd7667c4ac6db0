"""What `batch_generate` holds of its prompts' images."""

import weakref

from PIL import Image

from mlx_dgemma import batch_generate
from mlx_dgemma.text import images

from .runners import Watching, give_runner


def test_only_the_images_of_replies_under_way_are_held(pair, monkeypatch):
    alive, most, patchify = weakref.WeakSet(), [], images._patchify
    monkeypatch.setattr(images, "_patchify", lambda *given: (alive.add(made := patchify(*given)), made)[1])

    class Counting(Watching):
        def run(self, network, works):
            most.append(len(alive))
            outcomes = super().run(network, works)
            self.turns.clear()
            return outcomes

    give_runner(monkeypatch, Counting())
    prompts = [
        [{"role": "user", "content": [{"type": "image", "image": Image.new("RGB", (30, 30), n)}]}] for n in range(8)
    ]
    replies = batch_generate(*pair[2:], prompts, batch_size=1, max_tokens=1, decoding="causal", seed=0)
    assert len(replies.texts) == 8 and 1 <= max(most) <= 3
