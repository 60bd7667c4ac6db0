"""The settings that decide a run's weights. The defaults are DeepMind's recipe."""

import math
from dataclasses import asdict, dataclass

from ..config.checks import require_bool, require_choice, require_int, require_number

FINE_TUNE_TYPES = ("lora", "full")
OPTIMIZERS = ("adamw", "muon")
MAX_RANK = 1024

BETAS = (0.95, 0.99)
MAX_GRADIENT_NORM = 1.0
FINAL_RATE_SHARE = 0.1


@dataclass(frozen=True, kw_only=True)
class Recipe:
    fine_tune_type: str = "lora"
    from_scratch: bool = False
    lora_rank: int = 8
    lora_scale: float = 1.0
    iters: int = 2000
    batch_size: int = 1
    grad_accumulation_steps: int = 2
    optimizer: str = "adamw"
    learning_rate: float = 1.5e-4
    warmup_steps: int = 100
    weight_decay: float = 1e-4
    mask_prompt: bool = False
    grad_checkpoint: bool = True
    seed: int = 0

    def __post_init__(self) -> None:
        require_choice("--fine-tune-type", self.fine_tune_type, FINE_TUNE_TYPES)
        require_choice("--optimizer", self.optimizer, OPTIMIZERS)
        require_bool("--grad-checkpoint", self.grad_checkpoint)
        require_int("--lora-rank", self.lora_rank, 1, MAX_RANK)
        require_int("--iters", self.iters)
        require_int("--batch-size", self.batch_size, 1, 1 << 16)
        require_int("--grad-accumulation-steps", self.grad_accumulation_steps, 1, 1 << 16)
        require_int("--warmup-steps", self.warmup_steps, 0)
        require_int("--seed", self.seed, 0)
        require_number("--lora-scale", self.lora_scale)
        require_number("--learning-rate", self.learning_rate)
        require_number("--weight-decay", self.weight_decay, allow_zero=True)
        if require_bool("--from-scratch", self.from_scratch) and self.is_lora:
            raise ValueError("--from-scratch trains every weight, so it does not go with --fine-tune-type lora.")
        if self.optimizer == "muon" and self.is_lora:
            raise ValueError("--optimizer muon is for whole matrices. Add --fine-tune-type full, or leave it out.")

    @property
    def is_lora(self) -> bool:
        return self.fine_tune_type == "lora"

    def rate(self, steps_done: int) -> float:
        """A linear warm-up, then a cosine down to a tenth."""
        if steps_done < self.warmup_steps:
            return self.learning_rate * (steps_done + 1) / self.warmup_steps
        progress = (steps_done - self.warmup_steps) / (self.iters - self.warmup_steps)
        height = (1 + math.cos(math.pi * progress)) / 2
        return self.learning_rate * (FINAL_RATE_SHARE + (1 - FINAL_RATE_SHARE) * height)


@dataclass(frozen=True, kw_only=True)
class Intervals:
    """How a run is watched and saved. None of it changes the weights, so a resumed run may choose anew."""

    steps_per_report: int = 10
    steps_per_eval: int = 200
    val_examples: int = 50
    save_every: int = 100

    def __post_init__(self) -> None:
        for name, value in asdict(self).items():
            require_int(flag_of(name), value)


def flag_of(name: str) -> str:
    return "--" + name.replace("_", "-")
