"""What every tokenizer's file is read into."""

from dataclasses import dataclass, field
from typing import Annotated, Any, NamedTuple

import msgspec

from narrowcast.errors import InvalidValueError
from narrowcast.io.file import MAX_JSON_BYTES, SourceFile

# GGUF numbers the kinds of token as SentencePiece does.
NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)
SPACE = "\u2581"

TokenId = Annotated[int, msgspec.Meta(ge=0, lt=2**31)]


class AddedToken(msgspec.Struct):
    content: str
    id: TokenId = 0
    special: bool = False
    lstrip: bool = False  # it takes up the blanks before it
    rstrip: bool = False


class Frame(NamedTuple):
    """The tokens that a tokenizer puts around every text."""

    before: tuple[str, ...] = ()
    after: tuple[str, ...] = ()
    between: tuple[str, ...] = ()  # the two texts of a pair


@dataclass
class Vocabulary:
    algorithm: str
    tokens: dict[int, str]
    kinds: dict[int, int] = field(default_factory=dict)  # where not NORMAL
    scores: dict[int, float] | None = None
    merges: list[str] | None = None
    pre: str = "default"
    settings: dict[str, Any] = field(default_factory=dict)  # by their keys under `tokenizer.ggml.`
    unknown: str | None = None  # the token for what has no other
    added: list[AddedToken] = field(default_factory=list)
    frame: Frame | None = None  # if the file says


def unknown_to_llama_cpp(file: SourceFile | str, what: str) -> InvalidValueError:
    return InvalidValueError(
        f"{file}: narrowcast knows no name in llama.cpp for {what}, and a guess would split text wrongly. "
        "Choose another layout, or make a BF16 GGUF with llama.cpp's converter and give that as the source."
    )


def contents(file: SourceFile) -> bytes:
    if file.size > MAX_JSON_BYTES:
        raise file.fault("bad-tokenizer", f"It is larger than {MAX_JSON_BYTES >> 20} MB.", "Download it again.")
    return file.read(0, file.size)
