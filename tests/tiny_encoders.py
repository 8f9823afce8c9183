"""Text encoders small enough to run, and what has narrowcast take them for the real ones."""

import base64
import io
import json
import re
from dataclasses import replace
from unittest import mock

from narrowcast.layouts.gguf.pre_tokenizers import PRE_TOKENIZERS
from narrowcast.models.diffusion import encoders

SIZES = encoders.Extents(depth=2, width=256, inner=512, vocabulary=384)
BY_NAME = {encoder.name: encoder for encoder in encoders.ENCODERS}
PROMPT = "a red fox sleeps under the old bridge, 狐"


def shrunk(name, **settings):
    """Within it, narrowcast knows that one encoder, at `SIZES`."""
    real = BY_NAME[name]
    settings = real.settings and real.settings | settings
    return mock.patch.object(encoders, "ENCODERS", [replace(real, sizes=SIZES, settings=settings)])


def shapes_of(name, sizes=SIZES, prefix=None):
    """Those of its language model."""
    encoder, (depth, width, inner, vocabulary) = BY_NAME[name], sizes
    build, prefix = encoder.build, encoder.prefixes[0] if prefix is None else prefix
    queries, keys = (128 * encoder.settings.get(f"num_{kind}_heads", 2) for kind in ("attention", "key_value"))
    by_pattern = {
        r"[qk]_norm": (128,),
        r"norm": (width,),
        r"relative": (32, 4),
        r"q_proj": (queries, width),
        r"[kv]_proj": (keys, width),
        r"o_proj": (width, queries),
        r"down_proj|\.wo": (width, inner),
        r"_proj|\.wi": (inner, width),
        r"SelfAttention": (width, width),
    }
    final = "encoder.final_layer_norm" if "T5" in name else "norm"
    shapes = {prefix + build.embedding: (vocabulary, width), f"{prefix}{final}.weight": (width,)}
    for block in range(depth):
        for own in (*build.last_block, *[encoders.T5_POSITIONS] * ("T5" in name and not block)):
            shape = next(shape for pattern, shape in by_pattern.items() if re.search(pattern, own))
            shapes[f"{prefix}{build.blocks}{block}.{own}"] = shape[:1] if own.endswith(".bias") else shape
    return shapes


def sentencepiece_model():
    """As UMT5's: Unigram, with bytes for what has no piece."""
    import sentencepiece

    words = ["a", "red", "fox", "sleeps", "under", "the", "old", "bridge", "while", "quick", "dogs", "jump"]
    lines = [" ".join(words[start:] + words[:start]) for start in range(len(words))]
    ids, written = {"pad_id": 0, "eos_id": 1, "bos_id": 2, "unk_id": 3}, io.BytesIO()
    options = {"byte_fallback": True, "hard_vocab_limit": False, "normalization_rule_name": "identity"}
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(lines), model_writer=written, vocab_size=320, minloglevel=2, **ids, **options
    )
    return written.getvalue()


def tekken_model():
    special = [{"rank": rank, "token_str": text} for rank, text in enumerate(("<unk>", "<s>", "</s>"))]
    pieces = [bytes([byte]) for byte in range(256)] + [b"ed", b"red"]
    pieces += [b"x" + bytes([byte]) for byte in range(SIZES.vocabulary - len(special) - len(pieces))]
    vocab = [{"rank": rank, "token_bytes": base64.b64encode(piece).decode()} for rank, piece in enumerate(pieces)]
    pattern = next(steps[0] for (steps, _), name in PRE_TOKENIZERS.items() if name == "tekken")
    config = {"default_vocab_size": len(special) + len(vocab), "pattern": pattern}
    return json.dumps({"config": config, "vocab": vocab, "special_tokens": special}).encode()


# By the tensor that holds it: its file's name, and what makes the contents.
TOKENIZERS = {
    encoders.SENTENCEPIECE: ("spiece.model", sentencepiece_model),
    encoders.TEKKEN: ("tekken.json", tekken_model),
}
