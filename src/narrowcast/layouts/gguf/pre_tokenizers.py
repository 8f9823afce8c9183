"""llama.cpp's names for the ways in which byte-level tokenizers cut text into words."""

import itertools
from collections.abc import Iterable, Sequence

_CONTRACTIONS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_BLANKS = r"|\s*[\r\n]+|\s+(?!\S)|\s+"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"

_LLAMA3 = _CONTRACTIONS + "|" + _LEAD + r"\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*" + _BLANKS
_QWEN2 = _LLAMA3.replace("{1,3}", "")
_QWEN35 = _CONTRACTIONS + "|" + _LEAD + r"[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*" + _BLANKS
_SIGNS = r"| ?[^\s\p{L}\p{N}]+[\r\n/]*" + _BLANKS
_TEKKEN = rf"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*|\p{{N}}{_SIGNS}"
_GPT4O = rf"{_LEAD}{_UPPER}*{_LOWER}+{_CONTRACTIONS}?|{_LEAD}{_UPPER}+{_LOWER}*{_CONTRACTIONS}?|\p{{N}}{{1,3}}{_SIGNS}"
_THOUSANDS = r"\d{1,3}(?=(?:\d{3})*\b)"

_CASED_LETTERS = (
    "A-Za-z\xb5\xc0-\xd6\xd8-\xf6\xf8-\u01ba\u01bc-\u01bf\u01c4-\u0293\u0295-\u02af\u0370-\u0373\u0376\u0377"
    "\u037b-\u037d\u037f\u0386\u0388-\u038a\u038c\u038e-\u03a1\u03a3-\u03f5\u03f7-\u0481\u048a-\u052f\u0531-\u0556"
    "\u10a0-\u10c5\u13a0-\u13f5\u13f8-\u13fd\u1c90-\u1cba\u1cbd-\u1cbf\u1d00-\u1d2b\u1d6b-\u1d77\u1d79-\u1d9a"
    "\u1e00-\u1f15\u1f18-\u1f1d\u1f20-\u1f45\u1f48-\u1f4d\u1f50-\u1f57\u1f59\u1f5b\u1f5d\u1f5f-\u1f7d\u1f80-\u1fb4"
    "\u1fb6-\u1fbc\u1fbe\u1fc2-\u1fc4\u1fc6-\u1fcc\u1fd0-\u1fd3\u1fd6-\u1fdb\u1fe0-\u1fec\u1ff2-\u1ff4\u1ff6-\u1ffc"
    "\u2102\u2107\u210a-\u2113\u2115\u2119-\u211d\u2124\u2126\u2128\u212a-\u212d\u212f-\u2134\u2139\u213c-\u213f"
    "\u2145-\u2149\u214e\u2183\u2184\u2c00-\u2c7b\u2c7e-\u2ce4\u2ceb-\u2cee\u2cf2\u2cf3\ua640-\ua66d\ua680-\ua69b"
    "\ua722-\ua76f\ua771-\ua787\ua78b-\ua78e\uab70-\uabbf\ufb00-\ufb06\ufb13-\ufb17\uff21-\uff3a\uff41-\uff5a"
    "\U00010400-\U0001044f\U000104b0-\U000104d3\U000104d8-\U000104fb\U00010c80-\U00010cb2\U00010cc0-\U00010cf2"
    "\U000118a0-\U000118df\U0001e900-\U0001e943"
)
_DEEPSEEK2 = (
    r"[\r\n]",
    rf"\s?[{_CASED_LETTERS}]+",
    "\\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+",
    r"\s+$",
    "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+",
)
_DEEPSEEK3 = (
    r"\p{N}{1,3}",
    "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+",
    r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*"""
    + _BLANKS,
)

# By the steps, and whether a word that is in the vocabulary skips merging. A step is a pattern, or `words` (GPT-2's
# pattern), `digits` (each on its own) or `bytes` (no cut).
PRE_TOKENIZERS = {
    (("words",), False): "gpt-2",
    (("digits", "words"), False): "smollm",
    ((_LLAMA3, "bytes"), True): "llama-bpe",
    ((_LLAMA3, "bytes"), False): "dbrx",
    ((_QWEN2, "bytes"), False): "qwen2",
    ((_QWEN35, "bytes"), False): "qwen35",
    ((_TEKKEN, "bytes"), True): "tekken",
    ((_GPT4O, "bytes"), False): "gpt-4o",
    ((*_DEEPSEEK2, r"\p{N}+", "bytes"), False): "deepseek-llm",
    ((*_DEEPSEEK3, "bytes"), False): "deepseek-v3",
}
# Under these names llama.cpp leaves out a cut, which changes nothing as long as no token has this pattern across it.
COARSER: dict[tuple[tuple[str, ...], bool], tuple[str, str]] = {
    ((*_DEEPSEEK2, "digits", "bytes"), False): ("deepseek-llm", "[0-9][0-9]"),
    ((_THOUSANDS, _GPT4O, "bytes"), False): ("tiny_aya", "[a-z][A-Z]"),
}
# These leave no text unmatched, so keeping only their matches is the same as isolating them.
COVERING = (_LLAMA3, _QWEN2, _QWEN35, _TEKKEN, _GPT4O)

# Names that cut text just the same, and that llama.cpp's own files of some models have: by how `model_type` starts.
_SYNONYMS = {
    "gpt-2": {"olmo": "olmo", "roberta": "roberta-bpe"},
    "smollm": {"granite": "refact", "cohere": "command-r", "aya": "command-r", "starcoder": "starcoder"},
    "llama-bpe": {"lfm2": "lfm2"},  # not glm4, under which older builds merge a word that is in the vocabulary
    "gpt-4o": {"llama4": "llama4", "minimax": "minimax-m2"},
}
_SPELLINGS = {"\r": r"\r", "\n": r"\n", "(?:'[sS]|'[tT]|'[rR][eE]|'[vV][eE]|'[mM]|'[lL][lL]|'[dD])": _CONTRACTIONS}


def usual_spelling(pattern: str) -> str:
    for other, usual in _SPELLINGS.items():
        pattern = pattern.replace(other, usual)
    return pattern


def name_for(name: str, model_type: str) -> str:
    return next((own for start, own in _SYNONYMS.get(name, {}).items() if model_type.startswith(start)), name)


def unreachable(words: Iterable[str], merges: Sequence[str]) -> list[str]:
    """The words that merging does not make one token. Only for them does it matter whether merging is skipped."""
    ranks = {merge: rank for rank, merge in enumerate(merges)}
    none, found = len(merges), []
    for word in words:
        pieces = list(word)
        pairs = [ranks.get(f"{left} {right}", none) for left, right in itertools.pairwise(pieces)]
        while pairs and (best := min(pairs)) < none:
            at = pairs.index(best)
            pieces[at] += pieces.pop(at + 1)
            del pairs[at]
            if at:
                pairs[at - 1] = ranks.get(f"{pieces[at - 1]} {pieces[at]}", none)
            if at < len(pairs):
                pairs[at] = ranks.get(f"{pieces[at]} {pieces[at + 1]}", none)
        if pairs:
            found.append(word)
    return found
