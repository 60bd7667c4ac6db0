"""What the server's flags set, and the fixed limits."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any, NamedTuple

from ..config.sampler import SamplerConfig

if TYPE_CHECKING:  # --help reads this module
    from ..engine.calibration import Calibration
    from ..engine.engine import Engine
    from ..text.tokenizer import Tokenizer

MAX_BODY_BYTES = 64_000_000
# Agents keep sending every screenshot until they compact, also those that have given way to notes.
MAX_HISTORY_BYTES = 256_000_000
MAX_NESTING = 64
MAX_VALUES = 500_000  # in a body; about twice the token ids that a context holds
MAX_COUNTED_TOKENS = 1_000_000  # about four times the real context
MAX_IMAGES = 32  # in a prompt
MAX_MESSAGES = 16_384
MAX_TOOLS = 512
MAX_CHOICES = 16
MAX_STOPS = 64
MAX_STOP_CHARACTERS = 1000
MAX_STEPS = 1024
MAX_TEMPLATE_PARTS = 4096
DEFAULT_MAX_QUEUE = 64
DEFAULT_MAX_QUEUE_GB = 1


@dataclass(frozen=True, kw_only=True)
class Settings:
    model_name: str
    host: str
    api_key: str | None
    allowed_hosts: tuple[str, ...]
    allowed_origins: tuple[str, ...]
    batch_size: int
    max_queue: int
    max_queue_bytes: int
    # Defaults for requests.
    max_tokens: int | None
    think: bool
    decoding: str
    causal_options: Mapping[str, Any]  # temperature, top_p and the like
    sampler: SamplerConfig
    calibrations: tuple["Calibration", ...] = ()  # each for a set of questions of its own
    started: datetime = field(default_factory=lambda: datetime.now(UTC).replace(microsecond=0))


class Served(NamedTuple):
    model: "Engine"
    tokenizer: "Tokenizer"
    settings: Settings
