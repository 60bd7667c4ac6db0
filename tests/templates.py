"""Chat templates with the habits of the two published ones, and those themselves where they are at hand."""

from pathlib import Path

import pytest

from .checkpoints import SHARED, needs_shared

_PUBLISHED = {"published newer": "google", "published older": "mlx-community"}
TEMPLATES = ["newer", "older", *(pytest.param(name, marks=needs_shared) for name in _PUBLISHED)]


def source_of(name):
    if name in _PUBLISHED:
        return (SHARED / "hub" / _PUBLISHED[name] / "chat_template.jinja").read_text()
    return f"{{%- set older = {name == 'older'} -%}}" + (Path(__file__).parent / "faulty_template.jinja").read_text()
