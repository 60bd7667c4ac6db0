"""The examples use only what users may: the names in `mlx_dgemma.__all__`, and the command line."""

import ast
from pathlib import Path

import pytest

import mlx_dgemma

EXAMPLES = Path(__file__).parent.parent / "examples"
PUBLIC = {"mlx_dgemma", *(f"mlx_dgemma.{name}" for name in mlx_dgemma.__all__)}
OURS = ("mlx_dgemma", "tests", "benchmarks")


def internal_names(source):
    names = set()
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.Import(names=aliases):
                names |= {alias.name for alias in aliases}
            case ast.ImportFrom(module=module, names=aliases):
                names |= {f"{module}.{alias.name}" for alias in aliases}
            case ast.Attribute(value=ast.Name(id="mlx_dgemma"), attr=name):
                names.add(f"mlx_dgemma.{name}")
            case ast.Attribute(attr=name) if name.startswith("_") and not name.endswith("__"):
                names.add(name)
    return {name for name in names - PUBLIC if name.partition(".")[0] in OURS or name.startswith("_")}


def test_no_example_uses_an_internal_name():
    found = {path.name: internal_names(path.read_text()) for path in EXAMPLES.rglob("*.py")}
    assert "score.py" in found and {name: used for name, used in found.items() if used} == {}


@pytest.mark.parametrize(
    "source",
    [
        "import mlx_dgemma.cli",
        "from mlx_dgemma import api",
        "from mlx_dgemma.api import generate",
        "mlx_dgemma.text.markers",
        "reply._ordered",
    ],
)
def test_each_way_to_reach_one_is_seen(source):
    assert internal_names(source)
