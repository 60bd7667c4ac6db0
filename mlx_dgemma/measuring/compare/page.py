"""A comparison as a page."""

from pathlib import Path

from ..shared.page import write_page
from . import plots, tables
from .report import Report


def write_report_page(report: Report, path: Path) -> None:
    write_page(
        "compare/page.html", path, lambda cell: cell.startswith(tables.FAILS), report=report, tables=tables, plots=plots
    )
