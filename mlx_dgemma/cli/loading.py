"""How a command gets its model."""

from __future__ import annotations

from typing import TYPE_CHECKING

import click

from ..system import cpu
from .common import inform, say
from .memory_flags import given_memory

if TYPE_CHECKING:
    from ..engine.engine import Engine
    from ..text.tokenizer import Tokenizer


def load_model(
    model_path: str, adapter_path: str | None, revision: str | None, dtype: str | None, shard: bool = False
) -> tuple[Engine, Tokenizer]:
    """On a rank other than the first, it returns only once that one's command has ended."""
    from ..api import load

    model, tokenizer = load(
        model_path, adapter_path=adapter_path, revision=revision, dtype=dtype, shard=shard, **given_memory()
    )
    if notice := cpu.slowness_notice():
        inform(notice)
    if shard:
        _lead_or_follow(model)
    return model, tokenizer


def _lead_or_follow(model: Engine) -> None:
    from ..distributed.engine import ShardedEngine
    from ..distributed.watch import follow, leading

    assert isinstance(model, ShardedEngine)
    if model.ranks.leads:
        click.get_current_context().with_resource(leading(model, say))
    else:
        follow(model, say)
