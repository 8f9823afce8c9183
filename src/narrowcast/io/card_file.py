"""A model card as a file: its header, and a last line by which one of ours shows that nobody has edited it."""

import hashlib
import re

CARD = "README.md"
_OPENING = b"<!-- narrowcast card, version 1, sha256 "
_HEADER = re.compile(r"\s*---[ \t]*\n(?:(.*?)\n)??---[ \t]*(?:\n|\Z)", re.DOTALL)


def card_text(data: bytes) -> str:
    return data.decode("utf-8-sig", "replace").replace("\r\n", "\n")


def split_card(text: str) -> tuple[str, str]:
    """The YAML between its first two rules, if it starts so, and the rest."""
    header = _HEADER.match(text)
    return (header[1] or "", text[header.end() :]) if header else ("", text)


def stamped(card: bytes) -> bytes:
    return card + _OPENING + hashlib.sha256(card).hexdigest().encode() + b" -->\n"


def unstamped(data: bytes) -> bytes | None:
    """None, unless the stamp holds."""
    card = data.rpartition(_OPENING)[0]
    return card if stamped(card) == data else None
