"""Reading tokenizer.json and SentencePiece's tokenizer.model, without the libraries that run them."""

import re
import struct
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Annotated, Any

import msgspec

from narrowcast.errors import InvalidValueError
from narrowcast.io.file import MAX_JSON_BYTES, SourceFile

# GGUF numbers the kinds of token as SentencePiece does.
NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)
SPACE = "\u2581"

TokenId = Annotated[int, msgspec.Meta(ge=0, lt=2**31)]

_CONTRACTIONS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|"
_BLANKS = r"|\s*[\r\n]+|\s+(?!\S)|\s+"
_LLAMA3 = _CONTRACTIONS + r"[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*" + _BLANKS
_QWEN2 = _LLAMA3.replace("{1,3}", "")
_TEKKEN = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+|"
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*|"
    r"\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*" + _BLANKS
)
# llama.cpp's name for each way to cut text into words: the steps, and whether a word in the vocabulary skips merging.
PRE_TOKENIZERS = {
    (("words",), False): "gpt-2",
    (("digits", "words"), False): "smollm",
    ((_LLAMA3, "bytes"), True): "llama-bpe",
    ((_LLAMA3, "bytes"), False): "dbrx",
    ((_QWEN2, "bytes"), False): "qwen2",
    ((_TEKKEN, "bytes"), True): "tekken",
}


class AddedToken(msgspec.Struct):
    content: str
    id: TokenId = 0
    special: bool = False


class _Step(msgspec.Struct):
    """Any normalizer, pre-tokenizer or post-processor."""

    type: str
    normalizers: list["_Step"] = []
    pretokenizers: list["_Step"] = []
    processors: list["_Step"] = []
    pattern: dict[str, str] = {}
    behavior: str | None = None
    invert: bool = False
    individual_digits: bool = False
    add_prefix_space: bool | None = None
    use_regex: bool = True
    prepend_scheme: str = "always"
    prepend: str | None = None
    content: str | None = None
    single: list[dict[str, dict[str, Any]]] = []

    @property
    def cut(self) -> str:
        if self.type == "ByteLevel" and not self.add_prefix_space:
            return "words" if self.use_regex else "bytes"
        # The known patterns leave no text unmatched, so keeping only their matches is the same as isolating them.
        if self.type == "Split" and (self.behavior, self.invert) in (("Isolated", False), ("Removed", True)):
            return self.pattern.get("Regex", self.type)
        return "digits" if self.type == "Digits" and self.individual_digits else self.type


class _Model(msgspec.Struct):
    type: str = "BPE"
    vocab: dict[str, TokenId] | list[Any] = {}
    merges: list[str | tuple[str, str]] = []
    byte_fallback: bool = False
    ignore_merges: bool = False
    unk_token: str | None = None
    continuing_subword_prefix: str | None = None
    end_of_word_suffix: str | None = None


class _Tokenizer(msgspec.Struct):
    model: _Model
    added_tokens: list[AddedToken] = []
    normalizer: _Step | None = None
    pre_tokenizer: _Step | None = None
    post_processor: _Step | None = None


@dataclass
class Vocabulary:
    tokens: dict[int, str]
    kinds: dict[int, int] = field(default_factory=dict)  # where not NORMAL
    scores: dict[int, float] | None = None  # SentencePiece has scores, byte-level BPE has merges
    merges: list[str] | None = None
    pre: str = "default"
    space_prefix: bool = False
    added: list[AddedToken] = field(default_factory=list)
    frame: tuple[str | None, str | None] | None = None  # the tokens put before and after every text, if the file says


def _unknown(file: SourceFile, what: str) -> InvalidValueError:
    return InvalidValueError(
        f"{file}: narrowcast knows no name in llama.cpp for {what}, and a guess would split text wrongly. "
        "Choose another layout, or make a BF16 GGUF with llama.cpp's converter and give that as the source."
    )


def contents(file: SourceFile) -> bytes:
    if file.size > MAX_JSON_BYTES:
        raise file.fault("bad-tokenizer", f"It is larger than {MAX_JSON_BYTES >> 20} MB.", "Download it again.")
    return file.read(0, file.size)


def _flat(step: _Step | None) -> list[_Step]:
    if step is None or step.type != "Sequence":
        return [step] if step else []
    return [leaf for inner in (*step.normalizers, *step.pretokenizers, *step.processors) for leaf in _flat(inner)]


def read_json(file: SourceFile) -> Vocabulary:
    try:
        tokenizer = msgspec.json.decode(contents(file).removeprefix(b"\xef\xbb\xbf"), type=_Tokenizer)
        steps, normalizers = _flat(tokenizer.pre_tokenizer), _flat(tokenizer.normalizer)
        frame = _frame(_flat(tokenizer.post_processor), file)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise file.fault("bad-tokenizer", f"It is not a valid tokenizer ({error}).", "Download it again.") from None
    model = tokenizer.model
    if (
        model.type != "BPE"
        or isinstance(model.vocab, list)
        or model.continuing_subword_prefix
        or model.end_of_word_suffix
    ):
        raise _unknown(file, f"this {model.type} tokenizer")
    tokens = {number: text for text, number in model.vocab.items()}
    vocabulary = Vocabulary(tokens, added=tokenizer.added_tokens, frame=frame)
    merges = [merge if isinstance(merge, str) else " ".join(merge) for merge in model.merges]

    if not model.byte_fallback or any(step.type == "ByteLevel" for step in steps):
        pre = PRE_TOKENIZERS.get((tuple(step.cut for step in steps), model.ignore_merges))
        if pre is None or any(step.type != "NFC" for step in normalizers):
            raise _unknown(file, "this pre-tokenizer" if pre is None else "this normalizer")
        vocabulary.pre, vocabulary.merges = pre, merges
        return vocabulary

    # SentencePiece in another form. llama.cpp merges by score, so an earlier merge gets a higher one.
    marks = [*normalizers, *steps]
    if not marks or not all(s.type == "Metaspace" or SPACE in (s.prepend, s.content) for s in marks):
        raise _unknown(file, "this pre-tokenizer")
    vocabulary.space_prefix = any(
        s.prepend or (s.type == "Metaspace" and s.prepend_scheme != "never" and s.add_prefix_space is not False)
        for s in marks
    )
    ranks = {merge.replace(" ", "", 1): rank for rank, merge in reversed(list(enumerate(merges)))}
    vocabulary.scores = {number: -float(ranks.get(text, len(merges))) for number, text in tokens.items()}
    special = {f"<0x{byte:02X}>": BYTE for byte in range(256)} | {model.unk_token: UNKNOWN}
    vocabulary.kinds = {number: special[text] for number, text in tokens.items() if text in special}
    return vocabulary


def _frame(processors: list[_Step], file: SourceFile) -> tuple[str | None, str | None]:
    if any(step.type not in ("ByteLevel", "TemplateProcessing") for step in processors):
        raise _unknown(file, "this post-processor")
    pieces = [piece.get("SpecialToken", {}).get("id") for step in processors for piece in step.single] or [None]
    if pieces.count(None) != 1 or any(pieces[1:-1]) or not all(isinstance(piece, str | None) for piece in pieces):
        raise _unknown(file, "the tokens that this tokenizer puts around a text")
    return pieces[0], pieces[-1]


def read_sentencepiece(file: SourceFile) -> Vocabulary:
    """Field numbers are those of sentencepiece_model.proto."""
    data = contents(file)
    try:
        fields = list(_fields(data))
        pieces = [dict(_fields(value)) for number, value in fields if number == 1]
        trainer, normalizer = (dict(_fields(dict(fields).get(number, b""))) for number in (2, 3))
        vocabulary = Vocabulary(
            {number: piece[1].decode() for number, piece in enumerate(pieces)},
            {number: range(7).index(piece[3]) for number, piece in enumerate(pieces) if 3 in piece},
            {number: struct.unpack("<f", piece.get(2, bytes(4)))[0] for number, piece in enumerate(pieces)},
            space_prefix=bool(normalizer.get(3, True)),
        )
    except (ValueError, LookupError, TypeError, AttributeError, struct.error):
        raise file.fault("bad-tokenizer", "It is not a SentencePiece model.", "Download it again.") from None
    is_bpe, falls_back_to_bytes = trainer.get(3) == 2, trainer.get(35)
    rewrites_text = normalizer.get(2) or normalizer.get(4, True)
    if not is_bpe or not falls_back_to_bytes or rewrites_text:
        raise _unknown(file, "a SentencePiece model that normalizes text, or is not BPE with byte fallback")
    return vocabulary


def is_cut_sentencepiece(data: bytes) -> bool:
    """Its pieces come first, and the trainer's settings after them. Other formats share its file name."""
    if not re.match(rb"\n[\x00-\x7f]\n", data):
        return False
    try:
        return 2 not in {number for number, _ in _fields(data)} or data.endswith(bytes(8))
    except (ValueError, LookupError):
        return True


def _fields(message: bytes) -> Iterator[tuple[int, Any]]:
    """The numbers and values of a protocol buffer: integers, or bytes."""
    position = 0

    def varint() -> int:
        nonlocal position
        value = 0
        for shift in range(0, 70, 7):
            byte, position = message[position], position + 1
            value |= (byte & 0x7F) << shift
            if byte < 0x80:
                return value
        raise ValueError

    while position < len(message):
        number, wire_type = divmod(varint(), 8)
        if wire_type == 0:
            yield number, varint()
            continue
        size = varint() if wire_type == 2 else {1: 8, 5: 4}[wire_type]
        if (position := position + size) > len(message):
            raise ValueError
        yield number, message[position - size : position]
