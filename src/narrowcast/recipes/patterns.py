"""Patterns that pick layers by name.

After `re:` comes a regular expression, anchored at the start. Anything else is a name or a glob that must cover whole
dotted segments, anywhere in the name and in any letter case: `mlp.gate` picks neither `mlp.gate_proj` nor
`shared_mlp.gate`. A layer's `.weight` may be spelled out.
"""

import fnmatch
import re
from collections.abc import Iterable

from narrowcast.errors import InvalidValueError
from narrowcast.layouts.vllm_omni import runtime_name

# What vLLM calls the layers that it fuses.
_FUSED_NAMES = {
    "q_proj": "qkv_proj",
    "k_proj": "qkv_proj",
    "v_proj": "qkv_proj",
    "gate_proj": "gate_up_proj",
    "up_proj": "gate_up_proj",
}


class Patterns:
    """Many patterns at once. Plain names are looked up, so a long list costs no more than a short one."""

    def __init__(self, patterns: Iterable[str]) -> None:
        self._plain: dict[str, list[int]] = {}
        self._globs: list[tuple[int, re.Pattern[str]]] = []
        self._expressions: list[tuple[int, re.Pattern[str]]] = []
        for index, pattern in enumerate(patterns):
            if pattern.startswith("re:"):
                self._expressions.append((index, _expression(pattern)))
                continue
            segments = pattern.strip().strip(".").lower().removesuffix(".weight")
            if not segments:
                raise InvalidValueError(
                    "A layer pattern is empty. Give a name, a glob, or 're:' and a regular expression."
                )
            # A multimodal model's list must still hold when only its language model is loaded.
            for spelling in {segments, segments.replace("model.language_model.", "model.")}:
                if any(mark in spelling for mark in "*?["):
                    self._globs.append((index, re.compile(fnmatch.translate(f"*.{spelling}.*"))))
                else:
                    self._plain.setdefault(spelling, []).append(index)

    def matching(self, names: Iterable[str]) -> list[int]:
        """The positions, in order, of the patterns that pick any of a layer's names."""
        found: set[int] = set()
        for name in names if self._plain or self._globs or self._expressions else ():
            found.update(
                i for i, pattern in self._expressions if pattern.match(name) or pattern.match(f"{name}.weight")
            )
            found.update(index for index, glob in self._globs if glob.match(f".{name.lower()}."))
            segments = name.lower().split(".") if self._plain else []
            for start in range(len(segments)):
                for stop in range(start + 1, len(segments) + 1):
                    found.update(self._plain.get(".".join(segments[start:stop]), ()))
        return sorted(found)


def with_runtime_names(*names: str) -> list[str]:
    """A layer's names, and those of the fused module that a runtime makes it part of."""
    parent, dot, last = names[0].rpartition(".")
    fused = parent + dot + _FUSED_NAMES[last] if last in _FUSED_NAMES else runtime_name(names[0])
    return list(dict.fromkeys([*names, fused]))


def _expression(pattern: str) -> re.Pattern[str]:
    try:
        return re.compile(pattern.removeprefix("re:"))
    except (re.error, OverflowError, RecursionError) as error:
        raise InvalidValueError(f"The pattern '{pattern}' is no regular expression ({error}). Repair it.") from None
