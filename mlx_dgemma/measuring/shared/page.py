"""A report as one HTML file, with no script and nothing to fetch."""

from collections.abc import Callable
from pathlib import Path

import jinja2

from ...system.files import replacing
from ...text.terminal import printable


def write_page(template: str, path: Path, is_failing: Callable[[str], bool], **values: object) -> None:
    """`template` is a path in `measuring`. The file is its owner's alone, since it quotes prompts and replies."""
    loader = jinja2.FileSystemLoader(Path(__file__).parent.parent)
    environment = jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    environment.tests["failing"] = is_failing
    page = environment.get_template(template).render(values)
    with replacing(path, private=True) as partial:
        partial.write_text(printable(page), encoding="utf-8")
