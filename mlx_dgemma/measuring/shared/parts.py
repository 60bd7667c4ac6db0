"""Splitting a step's time between attention, the experts, the sampler and so on."""

import time

ATTENTION, DENSE, EXPERTS = "attention", "dense MLP", "router and experts"
LOGITS, SAMPLER, CONDITIONING, OTHER = "logits", "sampler", "self-conditioning", "other"
PARTS = (ATTENTION, DENSE, EXPERTS, LOGITS, SAMPLER, CONDITIONING, OTHER)


class PartClock:
    """Adds the time since the last `switch` to the current part. Synchronize the device before each switch."""

    def __init__(self) -> None:
        self.running = False
        self._seconds = dict.fromkeys(PARTS, 0.0)
        self._part, self._since = OTHER, 0.0

    def start(self) -> None:
        self.running, self._part, self._since = True, OTHER, time.perf_counter()

    def switch(self, part: str) -> None:
        now = time.perf_counter()
        if self.running:
            self._seconds[self._part] += now - self._since
        self._part, self._since = part, now

    def ms_per_step(self, steps: int) -> dict[str, float]:
        return {part: 1e3 * seconds / steps for part, seconds in self._seconds.items()}
