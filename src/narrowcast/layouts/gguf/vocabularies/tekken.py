"""Mistral's tekken.json."""

import msgspec

from narrowcast.containers.gguf import BYTE_LEVEL
from narrowcast.errors import Fault, FaultError
from narrowcast.layouts.gguf.pre_tokenizers import PRE_TOKENIZERS, usual_spelling
from narrowcast.layouts.gguf.vocabularies.vocabulary import CONTROL, TokenId, Vocabulary, unknown_to_llama_cpp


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
        raise unknown_to_llama_cpp(subject, "this pre-tokenizer")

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
