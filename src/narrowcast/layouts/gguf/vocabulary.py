"""Reading tokenizer.json, SentencePiece's model, tekken.json and vocab.txt, without the libraries that run them."""

import re
import struct
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Annotated, Any, NamedTuple, TypeVar

import msgspec
import numpy as np

from narrowcast.containers.gguf import BYTE_LEVEL, SENTENCEPIECE, UNIGRAM, WORDPIECE
from narrowcast.errors import Fault, FaultError, InvalidValueError
from narrowcast.io.file import MAX_JSON_BYTES, SourceFile
from narrowcast.layouts.gguf.pre_tokenizers import COARSER, COVERING, PRE_TOKENIZERS, unreachable, usual_spelling

# GGUF numbers the kinds of token as SentencePiece does.
NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)
# llama.cpp's names for the algorithms.
SPACE = "\u2581"

TokenId = Annotated[int, msgspec.Meta(ge=0, lt=2**31)]
Decoded = TypeVar("Decoded")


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


class _Piece(msgspec.Struct):
    id: str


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
    prepend_scheme: str | None = None
    prepend: str | None = None
    content: str | None = None
    lowercase: bool = True
    strip_accents: bool | None = None
    clean_text: bool = True
    handle_chinese_chars: bool = True
    precompiled_charsmap: bytes | None = None
    single: list[dict[str, _Piece]] = []
    pair: list[dict[str, _Piece]] = []
    cls: tuple[str, int] = ("", 0)
    sep: tuple[str, int] = ("", 0)

    @property
    def cut(self) -> str:
        if self.type == "ByteLevel" and not self.add_prefix_space:
            return "words" if self.use_regex else "bytes"
        if self.type == "Split" and "Regex" in self.pattern:
            pattern, how = usual_spelling(self.pattern["Regex"]), (self.behavior, self.invert)
            if self.behavior == "Isolated" or (how == ("Removed", True) and pattern in COVERING):
                return pattern
        return "digits" if self.type == "Digits" and self.individual_digits else self.type

    @property
    def prepends_space(self) -> bool:
        if self.type == "Metaspace":
            return self.prepend_scheme != "never" and self.add_prefix_space is not False
        return self.prepend == SPACE


class _Model(msgspec.Struct):
    type: str | None = None
    # These two are nearly all of the file, and are decoded only when they are needed.
    vocab: msgspec.Raw = msgspec.Raw(b"{}")
    merges: msgspec.Raw = msgspec.Raw(b"[]")
    byte_fallback: bool | None = False
    ignore_merges: bool | None = False
    unk_token: str | None = None
    unk_id: TokenId | None = None
    continuing_subword_prefix: str | None = None
    end_of_word_suffix: str | None = None
    max_input_chars_per_word: int | None = None

    @property
    def kind(self) -> str:
        """Older files do not say."""
        if self.type:
            return self.type
        return "Unigram" if self.unk_id is not None else "WordPiece" if self.max_input_chars_per_word else "BPE"


class _Tokenizer(msgspec.Struct):
    model: _Model
    added_tokens: list[AddedToken] = []
    normalizer: _Step | None = None
    pre_tokenizer: _Step | None = None
    post_processor: _Step | None = None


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


def _unknown(file: SourceFile | str, what: str) -> InvalidValueError:
    return InvalidValueError(
        f"{file}: narrowcast knows no name in llama.cpp for {what}, and a guess would split text wrongly. "
        "Choose another layout, or make a BF16 GGUF with llama.cpp's converter and give that as the source."
    )


def _invalid(file: SourceFile, error: Exception) -> FaultError:
    return file.fault("bad-tokenizer", f"It is not a valid tokenizer ({error}).", "Download it again.")


def contents(file: SourceFile) -> bytes:
    if file.size > MAX_JSON_BYTES:
        raise file.fault("bad-tokenizer", f"It is larger than {MAX_JSON_BYTES >> 20} MB.", "Download it again.")
    return file.read(0, file.size)


def _flat(step: _Step | None) -> list[_Step]:
    if step is None or step.type != "Sequence":
        return [step] if step else []
    return [leaf for inner in (*step.normalizers, *step.pretokenizers, *step.processors) for leaf in _flat(inner)]


class TokenizerJson:
    """Opening one is cheap, since that passes over its vocabulary."""

    def __init__(self, file: SourceFile) -> None:
        self._file = file
        document = self._decode(contents(file).removeprefix(b"\xef\xbb\xbf"), _Tokenizer)
        try:
            self._normalizers, self._steps = _flat(document.normalizer), _flat(document.pre_tokenizer)
            self.frame = self._frame(_flat(document.post_processor))
        except RecursionError as error:
            raise _invalid(file, error) from None
        self._model, self.added = document.model, document.added_tokens
        self._cuts = tuple(step.cut for step in self._steps)

    def _decode(self, data: bytes | msgspec.Raw, kind: type[Decoded]) -> Decoded:
        try:
            return msgspec.json.decode(data, type=kind)
        except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
            raise _invalid(self._file, error) from None

    def _tokens(self) -> dict[int, str]:
        return {number: text for text, number in self._decode(self._model.vocab, dict[str, TokenId]).items()}

    def _merges(self) -> list[str]:
        merges = self._decode(self._model.merges, list[str | tuple[str, str]])
        return [merge if isinstance(merge, str) else " ".join(merge) for merge in merges]

    def _frame(self, processors: list[_Step]) -> Frame:
        adding = [step for step in processors if step.type != "ByteLevel"]
        if not adding:
            return Frame()
        step, *others = adding
        if others or step.type not in ("TemplateProcessing", "BertProcessing", "RobertaProcessing"):
            raise _unknown(self._file, "this post-processor")
        if step.type != "TemplateProcessing":
            return Frame(step.cls[:1], step.sep[:1], step.sep[:1] * (2 if step.type == "RobertaProcessing" else 1))
        single, pair = _between_texts(step.single), _between_texts(step.pair)
        if len(single) != 2:
            raise _unknown(self._file, "the tokens that this tokenizer puts around a text")
        return Frame(single[0], single[1], pair[1] if len(pair) == 3 else ())

    def vocabulary(self) -> Vocabulary:
        model = self._model
        if model.kind == "WordPiece":
            vocabulary = self._wordpiece()
        elif model.kind == "Unigram":
            vocabulary = self._unigram()
        elif model.kind != "BPE" or model.continuing_subword_prefix or model.end_of_word_suffix:
            raise _unknown(self._file, f"this {model.kind} tokenizer")
        elif not model.byte_fallback or any(step.type == "ByteLevel" for step in self._steps):
            vocabulary = self._byte_level()
        else:
            vocabulary = self._sentencepiece()
        for step in self._steps:
            if step.type == "Metaspace" and step.prepend_scheme in ("never", "first", "always"):
                vocabulary.settings["metaspace.prepend_scheme"] = step.prepend_scheme
        vocabulary.added, vocabulary.frame = self.added, self.frame
        return vocabulary

    def _byte_level(self) -> Vocabulary:
        skips, tokens = bool(self._model.ignore_merges), self._tokens()
        # Where llama.cpp differs only in skipping merges, `words_cut_otherwise` says whether that matters.
        pre = PRE_TOKENIZERS.get((self._cuts, skips)) or PRE_TOKENIZERS.get((self._cuts, not skips))
        if (self._cuts, skips) in COARSER:
            name, across = COARSER[self._cuts, skips]
            pre = None if re.search(across, "\n".join(self._merged(tokens))) else name
        if pre is None or any(step.type != "NFC" for step in self._normalizers):
            raise _unknown(self._file, "this pre-tokenizer" if pre is None else "this normalizer")
        settings = {"normalizer.nfc": True} if self._normalizers else {}
        return Vocabulary(BYTE_LEVEL, tokens, merges=self._merges(), pre=pre, settings=settings)

    def words_cut_otherwise(self) -> list[str]:
        """The tokens on which llama.cpp will differ, because only one of the two takes a known word whole."""
        skips = bool(self._model.ignore_merges)
        if (self._cuts, skips) in PRE_TOKENIZERS or (self._cuts, not skips) not in PRE_TOKENIZERS:
            return []
        return unreachable(self._merged(self._tokens()), self._merges())

    def _merged(self, tokens: dict[int, str]) -> list[str]:
        added = {token.content for token in self.added}
        return [text for text in tokens.values() if text not in added]

    def _sentencepiece(self) -> Vocabulary:
        """SentencePiece's BPE in another form. llama.cpp merges by score, so an earlier merge gets a higher one."""
        # Gemma's cut at spaces finds none, since its normalizer has replaced them.
        is_replaced = any(step.content == SPACE for step in self._normalizers)
        steps = [step for step in self._steps if not (is_replaced and step.pattern == {"String": " "})]
        marks = [*self._normalizers, *steps]
        if not marks or not all(s.type == "Metaspace" or SPACE in (s.prepend, s.content) for s in marks):
            raise _unknown(self._file, "this pre-tokenizer")
        tokens, merges, unknown = self._tokens(), self._merges(), self._model.unk_token
        ranks = {merge.replace(" ", "", 1): rank for rank, merge in reversed(list(enumerate(merges)))}
        scores = {number: -float(ranks.get(text, len(merges))) for number, text in tokens.items()}
        special = {f"<0x{byte:02X}>": BYTE for byte in range(256)} | {unknown: UNKNOWN}
        kinds = {number: special[text] for number, text in tokens.items() if text in special}
        settings = {"add_space_prefix": any(step.prepends_space for step in marks)}
        return Vocabulary(SENTENCEPIECE, tokens, kinds, scores, merges, settings=settings, unknown=unknown)

    def _wordpiece(self) -> Vocabulary:
        kinds = [step.type for step in (*self._normalizers, *self._steps)]
        if kinds != ["BertNormalizer", "BertPreTokenizer"] or self._model.continuing_subword_prefix != "##":
            raise _unknown(self._file, "this WordPiece tokenizer")
        normalizer = self._normalizers[0]
        if not (normalizer.clean_text and normalizer.handle_chinese_chars):
            raise _unknown(self._file, "this normalizer")
        settings = {"normalizer.lowercase": normalizer.lowercase}
        if normalizer.strip_accents is not None:
            settings["normalizer.strip_accents"] = normalizer.strip_accents
        return Vocabulary(WORDPIECE, self._tokens(), settings=settings, unknown=self._model.unk_token)

    def _unigram(self) -> Vocabulary:
        settings: dict[str, Any] = {"remove_extra_whitespaces": False}
        for step in (*self._normalizers, *self._steps):
            if step.type == "Precompiled" and step.precompiled_charsmap:
                settings["precompiled_charsmap"] = np.frombuffer(step.precompiled_charsmap, np.uint8)
            elif step.type == "Metaspace":
                settings["add_space_prefix"] = step.prepends_space
            elif step.type == "WhitespaceSplit" or (step.type == "Replace" and step.pattern == {"Regex": " {2,}"}):
                settings["remove_extra_whitespaces"] = True
            elif step.type not in ("Precompiled", "Strip"):
                raise _unknown(self._file, f"this Unigram tokenizer, with its step {step.type}")
        if "add_space_prefix" not in settings or self._model.byte_fallback:
            raise _unknown(self._file, "this Unigram tokenizer")
        pieces = self._decode(self._model.vocab, list[tuple[str, float]])
        tokens = {number: text for number, (text, _) in enumerate(pieces)}
        scores = {number: score for number, (_, score) in enumerate(pieces)}
        unknown = -1 if self._model.unk_id is None else self._model.unk_id
        return Vocabulary(UNIGRAM, tokens, {unknown: UNKNOWN}, scores, settings=settings, unknown=tokens.get(unknown))


def _between_texts(template: list[dict[str, _Piece]]) -> list[tuple[str, ...]]:
    """A template's runs of tokens: one more than it has texts."""
    runs: list[tuple[str, ...]] = [()]
    for piece in template:
        if "SpecialToken" in piece:
            runs[-1] += (piece["SpecialToken"].id,)
        else:
            runs.append(())
    return runs


def read_word_list(file: SourceFile) -> Vocabulary:
    """With the special tokens that transformers gives every BERT tokenizer."""
    lines = contents(file).decode(errors="replace").removesuffix("\n").split("\n")
    tokens = {number: line.removesuffix("\r") for number, line in enumerate(lines)}
    special = ("[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]")
    added = [AddedToken(text, number, special=True) for number, text in tokens.items() if text in special]
    frame, settings = Frame(("[CLS]",), ("[SEP]",), ("[SEP]",)), {"normalizer.lowercase": True}
    return Vocabulary(WORDPIECE, tokens, settings=settings, unknown="[UNK]", added=added, frame=frame)


class _TekkenPiece(msgspec.Struct):
    rank: TokenId
    token_bytes: bytes


class _TekkenMarker(msgspec.Struct):
    rank: TokenId
    token_str: str


class _TekkenConfig(msgspec.Struct):
    pattern: str


class _Tekken(msgspec.Struct):
    config: _TekkenConfig
    special_tokens: list[_TekkenMarker]
    vocab: list[_TekkenPiece]


def read_tekken(subject: str, data: bytes, size: int) -> Vocabulary:
    """Mistral's: the special tokens, and then as many pieces as fit `size`. A piece's rank is that of its merges."""
    try:
        document = msgspec.json.decode(data, type=_Tekken)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        cause = f"It is not a Tekken tokenizer that lists its special tokens ({error})."
        raise FaultError(Fault("bad-tokenizer", subject, cause, "Use the model's own tekken.json.")) from None
    pre = PRE_TOKENIZERS.get(((usual_spelling(document.config.pattern), "bytes"), True))
    if pre is None:
        raise _unknown(subject, "this pre-tokenizer")

    # Byte-level tokens are text: a printable byte stands for itself, and the others are numbered from 256.
    hidden = [byte for byte in range(256) if byte <= 32 or 127 <= byte <= 160 or byte == 173]
    spelling = {byte: 256 + number for number, byte in enumerate(hidden)}
    tokens = {marker.rank: marker.token_str for marker in document.special_tokens}
    kinds, ids = dict.fromkeys(tokens, CONTROL), {}
    for piece in sorted(document.vocab, key=lambda piece: piece.rank):
        if len(kinds) + piece.rank < size:
            ids[piece.token_bytes.decode("latin-1").translate(spelling)] = len(kinds) + piece.rank
    merges = []
    for text, number in ids.items():
        tokens[number] = text
        halves = [(text[:cut], text[cut:]) for cut in range(1, len(text))]
        known = sorted((ids[left], ids[right], left, right) for left, right in halves if left in ids and right in ids)
        merges += [f"{left} {right}" for _, _, left, right in known]
    settings = {"unknown_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "add_bos_token": True}
    return Vocabulary(BYTE_LEVEL, tokens, kinds, merges=merges, pre=pre, settings=settings)


def read_sentencepiece(file: SourceFile) -> Vocabulary:
    vocabulary, trainer, normalizer = _read_proto(str(file), contents(file))
    is_bpe, falls_back_to_bytes = trainer.get(3) == 2, trainer.get(35)
    rewrites_text = normalizer.get(2) or normalizer.get(4, True)
    if not is_bpe or not falls_back_to_bytes or rewrites_text:
        raise _unknown(file, "a SentencePiece model that normalizes text, or is not BPE with byte fallback")
    return vocabulary


def read_unigram(subject: str, data: bytes) -> Vocabulary:
    """T5's kind of SentencePiece model."""
    vocabulary, trainer, normalizer = _read_proto(subject, data)
    if not vocabulary.tokens or trainer.get(3, 1) != 1:
        raise _unknown(subject, "a T5 tokenizer that is no Unigram model")
    vocabulary.algorithm = UNIGRAM
    vocabulary.settings["remove_extra_whitespaces"] = bool(normalizer.get(4, True))
    if isinstance(charsmap := normalizer.get(2), bytes) and charsmap:
        vocabulary.settings["precompiled_charsmap"] = np.frombuffer(charsmap, np.uint8)
    for role, number, default in (("unknown", 40, 0), ("eos", 42, 2), ("padding", 43, None)):
        if (token := trainer.get(number, default)) in vocabulary.tokens:
            vocabulary.settings[f"{role}_token_id"] = token
    return vocabulary


def _read_proto(subject: str, data: bytes) -> tuple[Vocabulary, dict[int, Any], dict[int, Any]]:
    """Its pieces, and the settings of its trainer and its normalizer, by their numbers in sentencepiece_model.proto."""
    try:
        fields = list(_fields(data))
        pieces = [dict(_fields(value)) for number, value in fields if number == 1]
        trainer, normalizer = (dict(_fields(dict(fields).get(number, b""))) for number in (2, 3))
        vocabulary = Vocabulary(
            SENTENCEPIECE,
            {number: piece[1].decode() for number, piece in enumerate(pieces)},
            {number: range(7).index(piece[3]) for number, piece in enumerate(pieces) if 3 in piece},
            {number: struct.unpack("<f", piece.get(2, bytes(4)))[0] for number, piece in enumerate(pieces)},
            settings={"add_space_prefix": bool(normalizer.get(3, True))},
        )
    except (ValueError, LookupError, TypeError, AttributeError, struct.error):
        fault = Fault("bad-tokenizer", subject, "It is not a SentencePiece model.", "Download it again.")
        raise FaultError(fault) from None
    return vocabulary, trainer, normalizer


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
