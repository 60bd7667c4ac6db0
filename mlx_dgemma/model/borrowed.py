"""All that the package takes from mlx-lm. It is internal there, so each name has a contract test."""

from mlx_lm.models.switch_layers import SwitchLinear

__all__ = ["SwitchLinear"]
