"""A last line by which a model card of ours shows that nobody has edited it, and that it may so be replaced."""

import hashlib

CARD = "README.md"
_OPENING = b"<!-- narrowcast card, version 1, sha256 "


def stamped(card: bytes) -> bytes:
    return card + _OPENING + hashlib.sha256(card).hexdigest().encode() + b" -->\n"


def unstamped(data: bytes) -> bytes | None:
    """None, unless the stamp holds."""
    card = data.rpartition(_OPENING)[0]
    return card if stamped(card) == data else None
