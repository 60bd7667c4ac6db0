"""The parts of an engine that its tasks use."""

from typing import NamedTuple

from ..config.model import ModelConfig
from ..config.tuning import Latencies
from ..model.transformer import Network
from ..text.tokenizer import Tokenizer
from .ledger import Ledger


class Runtime(NamedTuple):
    network: Network
    tokenizer: Tokenizer
    ledger: Ledger
    latencies: Latencies
    prefills_apart: bool

    @property
    def config(self) -> ModelConfig:
        return self.network.config
