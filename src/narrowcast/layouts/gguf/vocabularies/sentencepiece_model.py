"""SentencePiece's own file, which is a protocol buffer."""

import re
import struct
from collections.abc import Iterator
from typing import Any

import numpy as np

from narrowcast.containers.gguf import SENTENCEPIECE, UNIGRAM
from narrowcast.errors import Fault, FaultError
from narrowcast.io.file import SourceFile
from narrowcast.layouts.gguf.vocabularies.vocabulary import (
    Vocabulary,
    contents,
    unknown_to_llama_cpp,
)


def read_sentencepiece(file: SourceFile) -> Vocabulary:
    vocabulary, trainer, normalizer = _read_proto(str(file), contents(file))
    is_bpe, falls_back_to_bytes = trainer.get(3) == 2, trainer.get(35)
    rewrites_text = normalizer.get(2) or normalizer.get(4, True)
    if not is_bpe or not falls_back_to_bytes or rewrites_text:
        raise unknown_to_llama_cpp(file, "a SentencePiece model that normalizes text, or is not BPE with byte fallback")
    return vocabulary


def read_unigram(subject: str, data: bytes) -> Vocabulary:
    """T5's kind of SentencePiece model."""
    vocabulary, trainer, normalizer = _read_proto(subject, data)
    if not vocabulary.tokens or trainer.get(3, 1) != 1:
        raise unknown_to_llama_cpp(subject, "a T5 tokenizer that is no Unigram model")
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
