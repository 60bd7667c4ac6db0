"""The two kinds of tokenizer file, behind one interface in which text is never read as a marker."""

import re
from pathlib import Path
from typing import Protocol

import sentencepiece
import tokenizers

from . import markers

_BYTE_PIECE = re.compile("<0x([0-9A-F]{2})>")


class Vocabulary(Protocol):
    size: int
    markers: dict[str, int]
    prefix: list[int]  # what `add_special_tokens` puts first

    def encode(self, text: str) -> list[int]: ...

    def decode(self, ids: list[int]) -> str: ...

    def piece(self, token: int) -> str:
        """The token's entry in the file, such as `▁the`, or `<0x0A>` for a byte."""


def fallback_byte(piece: str) -> bytes | None:
    """The byte that a byte-fallback piece stands for, or None for any other piece."""
    return bytes.fromhex(match[1]) if (match := _BYTE_PIECE.fullmatch(piece)) else None


class _JsonVocabulary:
    def __init__(self, path: Path) -> None:
        self._tokenizer = tokenizer = tokenizers.Tokenizer.from_str(path.read_text(encoding="utf-8-sig"))
        tokenizer.no_truncation()
        tokenizer.no_padding()
        tokenizer.encode_special_tokens = True
        self.size = tokenizer.get_vocab_size()
        self.prefix = tokenizer.encode("").ids
        self.markers = {name: token for name in markers.KNOWN if (token := tokenizer.token_to_id(name)) is not None}
        self.markers |= {
            added.content: token for token, added in tokenizer.get_added_tokens_decoder().items() if added.special
        }

    def encode(self, text: str) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=False).ids

    def decode(self, ids: list[int]) -> str:
        return self._tokenizer.decode(ids, skip_special_tokens=False)

    def piece(self, token: int) -> str:
        return self._tokenizer.id_to_token(token) or ""


class _SentencePieceVocabulary:
    def __init__(self, path: Path) -> None:
        self._model = model = sentencepiece.SentencePieceProcessor(model_file=str(path))
        self.size = model.vocab_size()
        self.prefix: list[int] = []  # the template writes <bos>, as with the Hub's tokenizer.json
        self.markers = {name: token for name in markers.KNOWN if (token := model.piece_to_id(name)) != model.unk_id()}
        self.markers |= {model.id_to_piece(token): token for token in range(self.size) if model.is_control(token)}

    def encode(self, text: str) -> list[int]:
        return self._model.encode(text)

    def decode(self, ids: list[int]) -> str:
        return self._model.decode([token for token in ids if token < self.size])

    def piece(self, token: int) -> str:
        return self._model.id_to_piece(token) if token < self.size else ""


def read_vocabulary(folder: Path) -> Vocabulary:
    for name, kind in (("tokenizer.json", _JsonVocabulary), ("tokenizer.model", _SentencePieceVocabulary)):
        if (folder / name).is_file():
            try:
                return kind(folder / name)
            except Exception as error:  # tokenizers raises nothing narrower
                raise ValueError(f"Cannot read {folder / name} ({error}). Fetch it again.") from None
    raise FileNotFoundError(
        f"{folder} has neither tokenizer.json nor tokenizer.model. Copy one from the model that these weights are for."
    )
