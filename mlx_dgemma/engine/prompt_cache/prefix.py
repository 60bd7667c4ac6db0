"""What a snapshot was computed from, and how much of that another prompt shares."""

from dataclasses import dataclass

import numpy as np

from ...text.prompt import Prompt

# A prompt ends in a few tokens that open the reply, and that a template may drop once the reply is history.
_OPENING_TOKENS = 32


@dataclass(frozen=True, eq=False)
class Prefix:
    owner: object  # the model's identity
    tokens: np.ndarray
    images: tuple[tuple[int, int, bytes], ...]  # each one's start, stop and digest
    history: int  # how many of the tokens come before the prompt's last turn

    @classmethod
    def of(cls, owner: object, prompt: Prompt, length: int, last_turn: int) -> "Prefix":
        images = tuple((each.start, each.stop, each.patches.digest) for each in prompt.images if each.start < length)
        return cls(owner, prompt.tokens[:length].copy(), images, min(length, last_turn))

    def __len__(self) -> int:
        return len(self.tokens)

    def shared_with(self, other: "Prefix") -> int:
        """How many tokens have the same keys in both. An image's rows see each other, so it counts whole or not."""
        if self.owner is not other.owner:
            return 0
        length = min(len(self), len(other))
        differing = np.flatnonzero(self.tokens[:length] != other.tokens[:length])
        shared = int(differing[0]) if differing.size else length
        unshared = set(self.images) ^ set(other.images) | {image for image in self.images if image[1] > shared}
        return min([shared, *(start for start, _, _ in unshared)])

    def led_to(self, later: "Prefix") -> bool:
        """Whether `later` is the same conversation, a turn or a tool's result further on."""
        shared = self.shared_with(later)
        return shared >= self.history and (later.history > self.history or shared >= len(self) - _OPENING_TOKENS)
