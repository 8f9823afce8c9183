"""A config's skip list against the tensors: dense layers that it misses, and entries that match too little or much."""

import contextlib
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import NamedTuple, TypeAlias

from narrowcast.checkpoint.source import Component
from narrowcast.codec.threads import collector_paused
from narrowcast.layouts.builtin.vllm_omni import runtime_name
from narrowcast.layouts.layout import rule_patterns
from narrowcast.matching import matchers
from narrowcast.matching.matchers import InvalidExpressionError, Matcher
from narrowcast.matching.pattern_set import PatternError, PatternSet
from narrowcast.models import families
from narrowcast.verify.check.findings import ERROR, WARNING, Finding
from narrowcast.verify.diff.wording import counted
from narrowcast.weights.weight import Weight

# The ways in which an entry may match a layer, cheapest first.
Rule: TypeAlias = Callable[[str], Iterable[Matcher]]

_SKIP_LIST = "config's skip list"
_IN_A_BLOCK = re.compile(r"\.\d+\.")
_NO_LINEAR = re.compile("|".join(families.DENSE[kind] for kind in ("embedding", "norm", "convolution", "adapter")))
_PATTERN = re.compile(r"^re:|[*?\[\]()|\\^$+{}]")


def _starts(expression: str) -> Iterator[Matcher]:
    with contextlib.suppress(InvalidExpressionError):  # it then matches nothing
        yield matchers.expression(expression)


def _starts_with_segments(entry: str) -> Iterable[Matcher]:
    whole_name = matchers.escaped_name(entry)
    return [whole_name] if whole_name else _starts(rf"(?:{entry})(\.|$)")


def _exact(entry: str) -> Iterator[Matcher]:
    yield matchers.equal_to(entry)


def _exact_or_regex(entry: str) -> Iterator[Matcher]:
    yield matchers.expression(entry[3:]) if entry.startswith("re:") else matchers.equal_to(entry)


def _transformers(entry: str) -> Iterator[Matcher]:
    yield matchers.ending_with(entry)
    yield from _starts_with_segments(entry)


def _segments(entry: str) -> Iterator[Matcher]:
    yield Matcher([entry], lambda layer: f".{entry}." in f".{layer}.")


def _loosely(entry: str) -> Iterator[Matcher]:
    yield from _segments(entry)
    yield from _starts_with_segments(entry)


def _glob(entry: str) -> Iterator[Matcher]:
    outlines, matches = matchers.glob(entry)
    yield Matcher(outlines, lambda layer: matches(layer) or any(map(matches, layer.split("."))))


def _held(entry: str) -> Iterator[Matcher]:
    yield matchers.containing(entry)


def _substring(entry: str) -> Iterator[Matcher]:
    yield from _held(entry)
    yield matchers.glob(entry)


def _fused_name(entry: str) -> Iterator[Matcher]:
    """As `_exact`, but it is also tried on the name that the runtime gives a layer."""
    return _exact(entry)


def _is_plain(entry: str, rule: Rule) -> bool:
    return rule is not _fused_name and not _PATTERN.search(entry)


def _plainly(rule: Rule) -> Rule:
    """A plain name can match only layers that contain it, so the rule need not compile it for any other."""

    def read(entry: str) -> Iterable[Matcher]:
        if not _is_plain(entry, rule):
            return rule(entry)
        return [Matcher([entry], lambda layer: entry in layer and any(way.matches(layer) for way in rule(entry)))]

    return read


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
    try:
        with collector_paused():
            findings = list(_check_skips(component, runtime))
    except PatternError as error:
        findings = [Finding.of_fault(error.fault)]
    return iter(findings)


def _check_skips(component: Component, runtime: str | None) -> Iterator[Finding]:
    layout, stored_config = component.layout, component.stored_config
    if layout is None or stored_config is None or layout.name not in _SKIP_LISTS:
        return
    kind = _SKIP_LISTS[layout.name]
    rule = kind.by_runtime.get(runtime or "", kind.rule)
    weights = {weight.layer: weight for weight in component.weights.values() if not weight.name.endswith(".bias")}
    is_whole = not any(fault.fatal for fault in component.faults)  # or else layers may be absent for other reasons

    subject = component.files.label

    matches = _layers_by_entry(stored_config.ignored, _plainly(rule), weights, subject, fused=rule is _fused_name)
    dead = _without_excuse(
        [entry for entry in matches if is_whole and not matches[entry]], rule, kind, weights, subject
    )
    plain = [entry for entry in matches if not runtime and _is_plain(entry, rule)]
    quantized = [layer for layer, weight in weights.items() if weight.scheme]
    holders = _layers_by_entry(plain, _held, quantized, subject)

    skipped: set[str] = set()
    for entry, matched in matches.items():
        skipped.update(matched)
        if kind.needed and (hit := _first_quantized(matched, weights)):
            cause = f"It is quantized, but the skip entry '{entry}' makes {runtime or 'a loader'} take it for dense."
            yield Finding.of("skip-matches-quantized", hit, cause)
        elif hit := _first_quantized(holders.get(entry, []), weights):
            cause = f"It is quantized, but loaders that match by substring would skip it for the entry '{entry}'."
            yield Finding.of("skip-matches-by-substring", hit, cause)
        if entry in dead:
            yield Finding.of("skip-matches-nothing", entry, "This entry of the skip list matches no layer.")

    named = {name for name, _ in stored_config.rules if not name.startswith("re:")}
    if is_whole and (absent := sorted(name for name in named if name.removesuffix(".linear") not in weights)):
        cause = f"The config quantizes {counted(len(absent), 'layer')} that the checkpoint lacks, such as this one."
        yield Finding.of("declared-but-absent", absent[0], cause)
    if layout.config_of(component.files) or stored_config.rules:
        unlisted = [weight for layer, weight in weights.items() if layer not in skipped]
        yield from _undeclared(component, unlisted, named, kind, runtime)


def _layers_by_entry(
    entries: Iterable[str], rule: Rule, layers: Collection[str], subject: str, fused: bool = False
) -> dict[str, list[str]]:
    found: dict[str, list[str]] = {entry: [] for entry in entries}
    if not (found and layers):
        return found
    lists = list(found.values())
    patterns = PatternSet(found, rule, subject, _SKIP_LIST)
    for layer in layers:
        names = (layer, runtime_name(layer)) if fused else (layer,)
        for position in patterns.matching(*names):
            lists[position].append(layer)
    return found


def _first_quantized(layers: list[str], weights: Mapping[str, Weight]) -> str | None:
    return next((weights[layer].name for layer in layers if weights[layer].scheme), None)


def _undeclared(
    component: Component, unlisted: list[Weight], named: set[str], kind: SkipList, runtime: str | None
) -> Iterator[Finding]:
    """Dense layers that the config quantizes: by name, by pattern or by default."""
    stored_config = component.stored_config
    assert stored_config is not None
    subject = component.files.label
    patterns = rule_patterns(stored_config.rules, subject)
    within = PatternSet(stored_config.within or [""], lambda start: [matchers.starting_with(start)], subject)
    by_default = kind.needed and (stored_config.usual is not None or component.layout_name == "ascend")
    cause = f"It is dense, but {runtime or 'a loader'} will expect it quantized: the config does not skip it."
    for weight in unlisted:
        if weight.was_quantized or len(weight.shape) != 2 or not weight.name.endswith(".weight"):
            continue
        is_target = patterns.matching(weight.layer) or (by_default and within.matching(weight.layer))
        if weight.layer in named:
            yield Finding.of("undeclared-dense", weight.name, cause)
        elif is_target and (severity := _severity(component, weight, kind, runtime)):
            yield Finding.of("undeclared-dense", weight.name, cause, severity)


def _without_excuse(entries: list[str], rule: Rule, kind: SkipList, layers: Collection[str], subject: str) -> set[str]:
    """A tied head has no tensor, a class's name cannot be looked up, and another runtime may read the entry."""
    entries = [entry for entry in entries if not (entry.isidentifier() and entry[0].isupper())]
    for other in (kind.rule, *kind.by_runtime.values()):
        heads = set(PatternSet(entries, other, subject, _SKIP_LIST).matching("lm_head", "language_model.lm_head"))
        entries = [entry for position, entry in enumerate(entries) if position not in heads]
        if other is not rule:
            matches = _layers_by_entry(entries, _plainly(other), layers, subject)
            entries = [entry for entry in entries if not matches[entry]]
    return set(entries)


def _severity(component: Component, weight: Weight, kind: SkipList, runtime: str | None) -> str | None:
    assert component.stored_config is not None
    reason = component.model.why_dense(weight)
    if reason is None:
        return ERROR
    if _NO_LINEAR.search(f".{weight.layer}.") or (kind.blocks_only and not _IN_A_BLOCK.search(f".{weight.name}")):
        return None
    if component.layout_name == "hf-fp8" and reason in ("output head", "router"):
        # Servers never quantize these under this method; transformers spares the head only if there is no list.
        listed = runtime == "transformers" and reason == "output head" and component.stored_config.ignored
        return ERROR if listed else None
    return ERROR if reason in kind.strict else WARNING
