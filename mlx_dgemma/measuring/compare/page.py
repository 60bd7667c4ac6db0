"""A report as one HTML file, with no script and nothing to fetch."""

from pathlib import Path

import jinja2

from ...system.files import replacing
from ...text.terminal import printable
from . import plots, tables
from .report import Report


def write_page(report: Report, path: Path) -> None:
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    environment.tests["failing"] = lambda cell: cell.startswith(tables.FAILS)
    template = environment.from_string(Path(__file__).with_name("page.html").read_text(encoding="utf-8"))
    page = template.render(report=report, tables=tables, plots=plots)
    with replacing(path, private=True) as partial:
        partial.write_text(printable(page), encoding="utf-8")
