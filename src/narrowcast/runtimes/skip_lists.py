"""A config's skip list against the tensors: dense layers that it misses, and entries that match too little or much."""

from collections.abc import Collection, Iterable, Iterator

from narrowcast.codec.threads import collector_paused
from narrowcast.errors import counted
from narrowcast.findings import ERROR, WARNING, Finding
from narrowcast.layouts.config import StoredConfig, rule_patterns
from narrowcast.layouts.skip_syntax import SkipList, Syntax, contained, exact_or_omni_name, is_plain, plainly
from narrowcast.matching import matchers
from narrowcast.matching.pattern_set import PatternError, PatternSet
from narrowcast.models import roles
from narrowcast.models.experts import module_names
from narrowcast.models.names import IN_BLOCK
from narrowcast.models.projections import omni_name
from narrowcast.runtimes.loadable import Loadable
from narrowcast.weights.weight import Weight

_NO_LINEAR = (roles.EMBEDDING, roles.NORM, roles.CONVOLUTION, roles.ADAPTER)
_SKIP_LIST = "config's skip list"


def check_skips(subject: Loadable, runtime: str | None) -> list[Finding]:
    """By the runtime's own syntax, or with none by the layout's usual one."""
    kind, config = subject.layout and subject.layout.skip_list, subject.stored_config
    if not kind or config is None:
        return []
    try:
        with collector_paused():
            return list(_findings(subject, config, kind, runtime))
    except PatternError as error:
        return [Finding.of_fault(error.fault)]


def _findings(subject: Loadable, config: StoredConfig, kind: SkipList, runtime: str | None) -> Iterator[Finding]:
    syntax, label = kind.by_runtime.get(runtime or "", kind.syntax), subject.label
    weights = {weight.layer: weight for weight in subject.weights if not weight.name.endswith(".bias")}
    quantized = {layer.weight.layer: layer.weight.name for layer in subject.layers}

    matches = _layers_by_entry(config.ignored, syntax, weights, label)
    unmatched = [entry for entry in matches if subject.is_whole and not matches[entry]]
    dead = _without_excuse(unmatched, kind, subject, weights)
    plain = [entry for entry in matches if not runtime and is_plain(entry, syntax)]
    holders = _layers_by_entry(plain, contained, quantized, label)

    skipped: set[str] = set()
    for entry, matched in matches.items():
        skipped.update(matched)
        if kind.needed and (hit := next(filter(quantized.get, matched), None)):
            cause = f"It is quantized, but the skip entry '{entry}' makes {runtime or 'a loader'} take it for dense."
            yield Finding.of("skip-matches-quantized", quantized[hit], cause)
        elif holders.get(entry):
            cause = f"It is quantized, but loaders that match by substring would skip it for the entry '{entry}'."
            yield Finding.of("skip-matches-by-substring", quantized[holders[entry][0]], cause)
        if entry in dead:
            yield Finding.of("skip-matches-nothing", entry, "This entry of the skip list matches no layer.")

    named = {name for name, _ in config.rules if not name.startswith("re:")}
    if subject.is_whole and (absent := sorted(name for name in named if name.removesuffix(".linear") not in weights)):
        cause = f"The config quantizes {counted(len(absent), 'layer')} that the checkpoint lacks, such as this one."
        yield Finding.of("declared-but-absent", absent[0], cause)
    if subject.config or config.rules:
        cause = f"It is dense, but {runtime or 'a loader'} will expect it quantized: the config does not skip it."
        unlisted = [weight for layer, weight in weights.items() if layer not in skipped and layer not in quantized]
        for weight in _targets(unlisted, named, config, kind, label):
            if severity := ERROR if weight.layer in named else _severity(subject, weight, kind, runtime):
                yield Finding.of("undeclared-dense", weight.name, cause, severity)


def _layers_by_entry(
    entries: Iterable[str], syntax: Syntax, layers: Collection[str], label: str
) -> dict[str, list[str]]:
    found: dict[str, list[str]] = {entry: [] for entry in entries}
    if not (found and layers):
        return found
    lists = list(found.values())
    patterns = PatternSet(found, plainly(syntax), label, _SKIP_LIST)
    for layer in layers:
        names = (layer, omni_name(layer)) if syntax is exact_or_omni_name else (layer,)
        for position in patterns.matching(*names):
            lists[position].append(layer)
    return found


def _targets(
    weights: list[Weight], named: set[str], config: StoredConfig, kind: SkipList, label: str
) -> Iterator[Weight]:
    """The dense matrices that the config quantizes: by name, by pattern or by default."""
    matrices = [w for w in weights if not w.was_quantized and len(w.shape) == 2 and w.name.endswith(".weight")]
    if not matrices:
        return
    patterns = rule_patterns(config.rules, label)
    within = PatternSet(config.within or [""], lambda start: [matchers.starting_with(start)], label)
    by_default = kind.needed and (config.usual is not None or kind.lists_all)
    for weight in matrices:
        if weight.layer in named or patterns.matching(weight.layer) or (by_default and within.matching(weight.layer)):
            yield weight


def _without_excuse(entries: list[str], kind: SkipList, subject: Loadable, layers: Collection[str]) -> set[str]:
    """A class's name cannot be looked up, a tied head has no tensor, and another runtime may read the entry."""
    entries = [entry for entry in entries if not (entry.isidentifier() and entry[0].isupper())]
    if not entries:
        return set()
    unstored = [roles.OUTPUT_HEAD, f"language_model.{roles.OUTPUT_HEAD}"]
    for weight in subject.weights:
        unstored += module_names(weight, subject.model.family)
    for syntax in (kind.syntax, *kind.by_runtime.values()):
        for names in (unstored, layers):
            matches = _layers_by_entry(entries, syntax, names, subject.label)
            entries = [entry for entry in entries if not matches[entry]]
    return set(entries)


def _severity(subject: Loadable, weight: Weight, kind: SkipList, runtime: str | None) -> str | None:
    role = subject.model.role(weight)
    if role is roles.LINEAR:
        return ERROR
    is_outside = kind.blocks_only and not IN_BLOCK.search(f".{weight.name}")
    if is_outside or any(other.fits(weight.layer) for other in _NO_LINEAR):
        return None
    if role in kind.spared:  # but transformers spares the head only if there is no list
        has_list = subject.stored_config and subject.stored_config.ignored
        return ERROR if runtime == "transformers" and role is roles.HEAD and has_list else None
    return ERROR if role in kind.strict else WARNING
