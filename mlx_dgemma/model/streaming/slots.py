"""Which of a layer's experts are resident, and which give way. It knows neither arrays nor files."""

from collections.abc import Collection, Sequence

import numpy as np

# A use counts for this much less with each pass. On a published routing trace, that has a few more hits than LRU.
_DECAY = 0.97


class SlotTable:
    """An expert is entered only once its read is whole, so the table is true wherever a pass is broken off."""

    def __init__(self, experts: int, size: int = 0) -> None:
        self.size = size
        self.slot_of: dict[int, int] = {}  # by expert
        self._uses = np.zeros(experts)

    def note_pass(self, experts: Sequence[int]) -> None:
        self._uses *= _DECAY
        self._uses[experts] += 1

    def vacate(self, count: int, spared: Collection[int], filling: Collection[int] = ()) -> list[int]:
        """Up to `count` empty slots other than those `filling`. The least used experts give way, unless `spared`.

        A pass spares all that it needs. So a scan of more experts than fit hits in every slot, where LRU never hits.
        """
        if not count:
            return []
        empty = sorted(set(range(self.size)).difference(self.slot_of.values(), filling))[:count]
        victims = [expert for expert in reversed(self.most_used()) if expert not in spared]
        return empty + [self.slot_of.pop(expert) for expert in victims[: count - len(empty)]]

    def most_used(self) -> list[int]:
        """The resident experts, in that order."""
        return sorted(self.slot_of, key=self._uses.tolist().__getitem__, reverse=True)
