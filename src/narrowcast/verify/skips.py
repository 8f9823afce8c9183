"""A config's skip list against the tensors: dense layers that it misses, and entries that match too little or much."""

import fnmatch
import re
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple, TypeAlias

from narrowcast.checkpoint.source import Component
from narrowcast.layouts.vllm_omni import runtime_name
from narrowcast.layouts.weights import Weight
from narrowcast.recipes import families
from narrowcast.verify.findings import ERROR, WARNING, Finding
from narrowcast.verify.wording import counted

Rule: TypeAlias = Callable[[str, str], object]  # whether an entry matches a layer

_IN_A_BLOCK = re.compile(r"\.\d+\.")
_NO_LINEAR = re.compile("|".join(families.DENSE[kind] for kind in ("embedding", "norm", "convolution", "adapter")))
_PATTERN = re.compile(r"^re:|[*?\[\]()|\\^$+{}]")


def _starts(expression: str, layer: str) -> object:
    try:
        return re.match(expression, layer)
    except (re.error, OverflowError, RecursionError):
        return None


def _exact(entry: str, layer: str) -> object:
    return entry == layer


def _exact_or_regex(entry: str, layer: str) -> object:
    return _starts(entry[3:], layer) if entry.startswith("re:") else entry == layer


def _transformers(entry: str, layer: str) -> object:
    return layer.endswith(entry) or _starts(rf"(?:{entry})(\.|$)", layer)


def _segments(entry: str, layer: str) -> object:
    return f".{entry}." in f".{layer}."


def _loosely(entry: str, layer: str) -> object:
    return _segments(entry, layer) or _starts(rf"(?:{entry})(\.|$)", layer)


def _glob(entry: str, layer: str) -> object:
    return any(fnmatch.fnmatchcase(name, entry) for name in (layer, *layer.split(".")))


def _substring(entry: str, layer: str) -> object:
    return entry in layer or fnmatch.fnmatchcase(layer, entry)


def _fused_name(entry: str, layer: str) -> object:
    return entry in (layer, runtime_name(layer))


class SkipList(NamedTuple):
    rule: Rule
    by_runtime: Mapping[str, Rule] = {}
    # What must be listed if it is dense, besides the blocks' linear layers. Other layers get a warning...
    strict: tuple[str, ...] = ()
    blocks_only: bool = False  # ...unless they lie outside the blocks, which these loaders never quantize
    needed: bool = True


_TOWER = "vision or audio tower"
_EVERY_LINEAR = ("router", "output head", _TOWER)
_SKIP_LISTS = {
    "compressed-tensors": SkipList(_exact_or_regex, strict=_EVERY_LINEAR),
    "modelopt": SkipList(_glob, {"vLLM": _substring}, _EVERY_LINEAR),
    "ascend": SkipList(_exact, strict=(_TOWER,)),
    "hf-fp8": SkipList(_loosely, {"transformers": _transformers, "vLLM": _exact, "SGLang": _segments}, (_TOWER,)),
    "vllm-omni": SkipList(_fused_name, blocks_only=True),
    "auto-round": SkipList(_exact_or_regex, blocks_only=True),
    "gptq": SkipList(_exact_or_regex, blocks_only=True),
    "awq": SkipList(_segments, {"vLLM": _substring}, blocks_only=True),
    "gpt-oss": SkipList(_loosely, needed=False),
    "comfyui": SkipList(_exact, needed=False),
}


def check_skips(component: Component, runtime: str | None) -> Iterator[Finding]:
    layout, declaration = component.layout, component.declaration
    if layout is None or declaration is None or layout.name not in _SKIP_LISTS:
        return
    kind = _SKIP_LISTS[layout.name]
    rule = kind.by_runtime.get(runtime or "", kind.rule)
    weights = {weight.layer: weight for weight in component.weights.values() if not weight.name.endswith(".bias")}
    is_whole = not any(fault.fatal for fault in component.faults)  # or else layers may be absent for other reasons

    skipped: set[str] = set()
    for entry in declaration.ignored:
        # A plain name can match only layers that contain it, or their fused form.
        plain = not _PATTERN.search(entry) and rule is not _fused_name
        near = [layer for layer in weights if entry in layer] if plain else list(weights)
        matched = [layer for layer in near if rule(entry, layer)]
        skipped.update(matched)
        if kind.needed and (hit := _first_quantized(matched, weights)):
            cause = f"It is quantized, but the skip entry '{entry}' makes {runtime or 'a loader'} take it for dense."
            yield Finding.of("skip-matches-quantized", hit, cause)
        elif plain and not runtime and (hit := _first_quantized(near, weights)):
            cause = f"It is quantized, but loaders that match by substring would skip it for the entry '{entry}'."
            yield Finding.of("skip-matches-by-substring", hit, cause)
        if is_whole and not matched and not _is_excused(entry, rule, near, kind):
            yield Finding.of("skip-matches-nothing", entry, "This entry of the skip list matches no layer.")

    named = {name for name, _ in declaration.rules if not name.startswith("re:")}
    if is_whole and (absent := sorted(name for name in named if name.removesuffix(".linear") not in weights)):
        cause = f"The config quantizes {counted(len(absent), 'layer')} that the checkpoint lacks, such as this one."
        yield Finding.of("declared-but-absent", absent[0], cause)
    if layout.config_of(component.bundle) or declaration.rules:
        unlisted = [weight for layer, weight in weights.items() if layer not in skipped]
        yield from _undeclared(component, unlisted, named, kind, runtime)


def _first_quantized(layers: list[str], weights: Mapping[str, Weight]) -> str | None:
    return next((weights[layer].name for layer in layers if weights[layer].scheme), None)


def _undeclared(
    component: Component, unlisted: list[Weight], named: set[str], kind: SkipList, runtime: str | None
) -> Iterator[Finding]:
    """Dense layers that the config quantizes: by name, by pattern or by default."""
    declaration = component.declaration
    assert declaration is not None
    patterns = [name for name, _ in declaration.rules if name.startswith("re:")]
    within = tuple(declaration.within) or ("",)
    by_default = kind.needed and (declaration.usual is not None or component.layout_name == "ascend")
    cause = f"It is dense, but {runtime or 'a loader'} will expect it quantized: the config does not skip it."
    for weight in unlisted:
        if weight.was_quantized or len(weight.shape) != 2 or not weight.name.endswith(".weight"):
            continue
        by_pattern = any(_exact_or_regex(pattern, weight.layer) for pattern in patterns)
        is_target = by_pattern or (by_default and weight.layer.startswith(within))
        if weight.layer in named:
            yield Finding.of("undeclared-dense", weight.name, cause)
        elif is_target and (severity := _severity(component, weight, kind, runtime)):
            yield Finding.of("undeclared-dense", weight.name, cause, severity)


def _is_excused(entry: str, rule: Rule, near: list[str], kind: SkipList) -> bool:
    """A tied head has no tensor, a class's name cannot be looked up, and another runtime may read the entry."""
    is_class = entry.isidentifier() and entry[0].isupper()
    rules = (kind.rule, *kind.by_runtime.values())
    heads = ("lm_head", "language_model.lm_head")
    return is_class or any(
        other(entry, layer) for other in rules for layer in (*heads, *(near if other != rule else ()))
    )


def _severity(component: Component, weight: Weight, kind: SkipList, runtime: str | None) -> str | None:
    assert component.declaration is not None
    reason = component.model.why_dense(weight)
    if reason is None:
        return ERROR
    if _NO_LINEAR.search(f".{weight.layer}.") or (kind.blocks_only and not _IN_A_BLOCK.search(f".{weight.name}")):
        return None
    if component.layout_name == "hf-fp8" and reason in ("output head", "router"):
        # Servers never quantize these under this method; transformers spares the head only if there is no list.
        listed = runtime == "transformers" and reason == "output head" and component.declaration.ignored
        return ERROR if listed else None
    return ERROR if reason in kind.strict else WARNING
