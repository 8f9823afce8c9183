"""tokenizer.json, of the tokenizers library."""

import re
from typing import Any, TypeVar

import msgspec
import numpy as np

from narrowcast.containers.gguf import BYTE_LEVEL, SENTENCEPIECE, UNIGRAM, WORDPIECE
from narrowcast.errors import FaultError
from narrowcast.io.file import SourceFile
from narrowcast.layouts.gguf.pre_tokenizers import COARSER, COVERING, PRE_TOKENIZERS, unreachable, usual_spelling
from narrowcast.layouts.gguf.vocabularies.vocabulary import (
    BYTE,
    SPACE,
    UNKNOWN,
    AddedToken,
    Frame,
    TokenId,
    Vocabulary,
    contents,
    unknown_to_llama_cpp,
)

Decoded = TypeVar("Decoded")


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


def _invalid(file: SourceFile, error: Exception) -> FaultError:
    return file.fault("bad-tokenizer", f"It is not a valid tokenizer ({error}).", "Download it again.")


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
            raise unknown_to_llama_cpp(self._file, "this post-processor")
        if step.type != "TemplateProcessing":
            return Frame(step.cls[:1], step.sep[:1], step.sep[:1] * (2 if step.type == "RobertaProcessing" else 1))
        single, pair = _between_texts(step.single), _between_texts(step.pair)
        if len(single) != 2:
            raise unknown_to_llama_cpp(self._file, "the tokens that this tokenizer puts around a text")
        return Frame(single[0], single[1], pair[1] if len(pair) == 3 else ())

    def vocabulary(self) -> Vocabulary:
        model = self._model
        if model.kind == "WordPiece":
            vocabulary = self._wordpiece()
        elif model.kind == "Unigram":
            vocabulary = self._unigram()
        elif model.kind != "BPE" or model.continuing_subword_prefix or model.end_of_word_suffix:
            raise unknown_to_llama_cpp(self._file, f"this {model.kind} tokenizer")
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
            raise unknown_to_llama_cpp(self._file, "this pre-tokenizer" if pre is None else "this normalizer")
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
            raise unknown_to_llama_cpp(self._file, "this pre-tokenizer")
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
            raise unknown_to_llama_cpp(self._file, "this WordPiece tokenizer")
        normalizer = self._normalizers[0]
        if not (normalizer.clean_text and normalizer.handle_chinese_chars):
            raise unknown_to_llama_cpp(self._file, "this normalizer")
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
                raise unknown_to_llama_cpp(self._file, f"this Unigram tokenizer, with its step {step.type}")
        if "add_space_prefix" not in settings or self._model.byte_fallback:
            raise unknown_to_llama_cpp(self._file, "this Unigram tokenizer")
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
