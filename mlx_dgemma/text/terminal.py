"""Text that is safe to show in a terminal."""

import re

# Control characters but tab and newline, the overrides of text direction, and what UTF-8 cannot encode.
_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """Each character is judged alone, so a stream may be cut anywhere."""
    return _UNSAFE.sub("", text)
