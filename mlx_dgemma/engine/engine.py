"""What `load` returns first."""

from ..model.transformer import Network

Engine = Network
