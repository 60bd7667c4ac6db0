"""The text of a PDF."""

import sys

import pytest

from mlx_dgemma.text import documents
from mlx_dgemma.text.documents import NoPdfReaderError, is_pdf, read_pdf

from .pdfs import pdf_of


def test_pages_are_kept_apart():
    content = pdf_of("total: 12", "", "34 items")
    assert is_pdf(content) and read_pdf(content, "a.pdf") == "total: 12\n\n34 items"


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (pdf_of("a")[:200], "a.pdf as a PDF"),
        (pdf_of(""), "may be a scan"),
        (pdf_of("a", password="secret"), "has a password"),
        (pdf_of(*"abcd"), "over 3 pages"),
    ],
    ids=["cut", "scan", "password", "long"],
)
def test_one_that_cannot_be_read_says_why(content, words, monkeypatch, caplog):
    monkeypatch.setattr(documents, "MAX_PDF_PAGES", 3)
    with pytest.raises(ValueError, match=words):
        read_pdf(content, "a.pdf")
    assert not caplog.records


def test_without_the_extra_it_is_named(monkeypatch):
    content = pdf_of("a")
    monkeypatch.setitem(sys.modules, "pypdf", None)
    with pytest.raises(NoPdfReaderError, match=r"pip install '.\[pdf\]'"):
        read_pdf(content, "a.pdf")
