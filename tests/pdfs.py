"""Small PDFs for tests."""

import io

from pypdf import PdfWriter
from pypdf.generic import DecodedStreamObject, DictionaryObject, NameObject


def _names(**entries):
    return DictionaryObject({NameObject(f"/{key}"): value for key, value in entries.items()})


def pdf_of(*pages, password=None):
    """One line of ASCII on each page."""
    writer = PdfWriter()
    font = _names(Type=NameObject("/Font"), Subtype=NameObject("/Type1"), BaseFont=NameObject("/Helvetica"))
    for text in pages:
        page, drawing = writer.add_blank_page(300, 300), DecodedStreamObject()
        drawing.set_data(f"BT /F 12 Tf 10 200 Td ({text}) Tj ET".encode())
        page.replace_contents(drawing)
        page[NameObject("/Resources")] = _names(Font=_names(F=font))
    if password:
        writer.encrypt(password, algorithm="RC4-128")
    writer.write(file := io.BytesIO())
    return file.getvalue()
