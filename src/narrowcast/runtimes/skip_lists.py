"""A config's skip list against the tensors: dense layers that it misses, and entries that match too little or much."""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TypeAlias

from narrowcast.codec.threads import collector_paused
from narrowcast.errors import counted
from narrowcast.findings import ERROR, WARNING, Finding
from narrowcast.layouts.config import StoredConfig, rule_patterns
from narrowcast.layouts.row import SERVERS
from narrowcast.layouts.skip_syntax import (
    SkipList,
    Syntax,
    contained,
    exact,
    exact_or_omni_name,
    exact_or_regex,
    is_plain,
    plainly,
)
from narrowcast.matching import matchers
from narrowcast.matching.pattern_set import PatternError, PatternSet
from narrowcast.models import roles
from narrowcast.models.declaring import every_name, looked_up_as
from narrowcast.models.facts import DENSE, EXPERTS, LINEAR, OTHER, TRANSFORMERS, UNKNOWN, VLLM
from narrowcast.models.names import IN_BLOCK
from narrowcast.models.projections import DOWN, merged_name, omni_name, single_expert, stacked_experts
from narrowcast.models.sglang_names import renamed
from narrowcast.models.weight_keys import BUILT_DENSE_KEY
from narrowcast.runtimes.diffusion.diffusers import DIFFUSERS
from narrowcast.runtimes.loadable import Loadable
from narrowcast.runtimes.own_loaders import own_loader
from narrowcast.runtimes.runtime import is_expert
from narrowcast.weights.weight import Weight

_NO_LINEAR = (roles.EMBEDDING, roles.NORM, roles.CONVOLUTION, roles.ADAPTER)
_SKIP_LIST = "config's skip list"
_Names: TypeAlias = Mapping[str, list[str]]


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
    own = own_loader(subject, runtime or VLLM)
    syntax, label = (runtime and own.syntax) or kind.by_runtime.get(runtime or "", kind.syntax), subject.label
    if own.entries:
        config = replace(config, ignored=[renamed(entry, own.entries) for entry in config.ignored])
    weights, quantized, loader = subject.by_layer, subject.quantized_names, runtime or "a loader"
    names = _names(subject, runtime, weights, quantized) if config.ignored or config.rules else {}
    entries, skipped = _without_later_experts(config.ignored, weights.keys() - quantized.keys())
    asked = [layer for layer in weights if layer not in skipped]
    matches = _layers_by_entry(entries, syntax, asked, label, names)
    unmatched = [entry for entry in matches if subject.is_whole and not matches[entry]]
    dead = _without_excuse(unmatched, kind, subject, weights)
    plain = [entry for entry in matches if not runtime and is_plain(entry, syntax)]
    holders = _layers_by_entry(plain, contained, quantized, label)

    for entry, matched in matches.items():
        skipped.update(matched)
        if kind.needed and (hit := next(filter(quantized.get, matched), None)):
            cause = f"It is quantized, but the skip entry '{entry}' makes {loader} take it for dense."
            yield Finding.of("skip-matches-quantized", quantized[hit], cause)
        elif holders.get(entry):
            cause = f"It is quantized, but loaders that match by substring would skip it for the entry '{entry}'."
            yield Finding.of("skip-matches-by-substring", quantized[holders[entry][0]], cause)
        if entry in dead:
            yield Finding.of("skip-matches-nothing", entry, "This entry of the skip list matches no layer.")

    named = {name for name, _ in config.rules if not name.startswith("re:")}
    absent = {name for name in named if name.removesuffix(".linear") not in weights}
    if subject.is_whole and (absent := absent and absent - subject.other_names):
        cause = f"The config quantizes {counted(len(absent), 'layer')} that the checkpoint lacks, such as this one."
        yield Finding.of("declared-but-absent", min(absent), cause)
    if subject.config or config.rules:
        unlisted = [weight for layer, weight in weights.items() if layer not in skipped and layer not in quantized]
        biased = {name.removesuffix(f".{roles.ROUTER_BIAS}") for name in weights if name.endswith(roles.ROUTER_BIAS)}
        unlisted = [weight for weight in unlisted if not (weight.layer in biased and roles.ROUTER.fits(weight.layer))]
        for weight in _targets(unlisted, named, config, kind, label):
            if severity := ERROR if weight.layer in named else _severity(subject, weight, kind, runtime):
                cause = f"It is dense, but {loader} will expect it quantized: the config does not skip it."
                if weight.layer not in (own_names := names.get(weight.layer, [weight.layer])):
                    cause += f" There its name is {own_names[0]}."
                yield Finding.of("undeclared-dense", weight.name, cause, severity)
    if runtime in subject.model.loaders and kind.needed:
        yield from _unlisted_heads(subject, config, syntax, weights, runtime)
        yield from _untargeted(subject, config, names, runtime)
    if runtime == VLLM and kind.strict and config.usual:
        yield from _unlisted_stacks(subject, config, syntax)


def _without_later_experts(entries: Sequence[str], dense: Collection[str]) -> tuple[list[str], set[str]]:
    """A list may spell out thousands of dense experts. Each block's first is matched for all; these are the others."""
    rest, experts = [], set()
    for entry in entries:
        name = entry.removeprefix("re:").replace("\\", "").rstrip("$")
        if name in dense and (expert := single_expert(name)) and expert[1]:
            experts.add(name)
        else:
            rest.append(entry)
    return rest, experts


def _names(
    subject: Loadable, runtime: str | None, layers: Collection[str], quantized: Collection[str]
) -> dict[str, list[str]]:
    """Those under which the runtime looks up each layer that has others. Without one, any excuses a dense layer."""
    model, found = subject.model, {}
    is_literal = runtime == TRANSFORMERS and subject.layout is not None and not subject.layout.entries_are_renamed
    if model.is_diffusion:
        asked = () if runtime == DIFFUSERS.name else layers
        return {layer: [layer, omni_name(layer)] for layer in asked if omni_name(layer) != layer}
    for layer in layers if model.kinds or model.family.usual_names else ():
        expert = single_expert(layer) if "experts." in layer else None
        if expert and expert[1]:
            continue
        if runtime in model.loaders and not model.family.usual_names:
            own = looked_up_as(model, layer, runtime)
            is_unknown = model.loaders[runtime].is_known and model.loaders[runtime].place(layer) is None
            if runtime == TRANSFORMERS and is_unknown and model.table_role(layer) is roles.HEAD:
                own = [layer, roles.OUTPUT_HEAD]  # it has no facts if it was tied as the class was recorded
            if runtime == VLLM and not model.loaders[VLLM].is_known and not expert:
                own = [layer, merged_name(layer)]  # a list may name the fused module
            names = own if is_literal and not expert else list(dict.fromkeys([layer, *own]))
        else:
            names = [layer] if layer in quantized else every_name(model, layer)
        if names != [layer]:
            found[layer] = names
    return found


def _unlisted_heads(
    subject: Loadable, config: StoredConfig, syntax: Syntax, layers: Collection[str], runtime: str
) -> Iterator[Finding]:
    """A tied head has no tensor, but the loader builds a layer for it, and would quantize that."""
    model, classes = subject.model, subject.model.config.get("architectures")
    heads = model.loaders[runtime].outer.tied.get(str(classes[0]), []) if isinstance(classes, list) and classes else []
    if not heads or config.usual is None or not config.ignored or config.within:
        return
    listed = _layers_by_entry(config.ignored, syntax, heads, subject.label)
    stored = {name for layer in layers if not IN_BLOCK.search(layer) for name in looked_up_as(model, layer, runtime)}
    for head in set(heads).difference(stored, *listed.values()):
        cause = f"It is tied to a dense weight, but {runtime} will expect it quantized: the config does not skip it."
        yield Finding.of("undeclared-dense", head, cause)


def _unlisted_stacks(subject: Loadable, config: StoredConfig, syntax: Syntax) -> Iterator[Finding]:
    """vLLM quantizes a block's experts unless the list has their module, or the first of them."""
    model, names = subject.model, {}
    for weight in subject.weights:
        known = None if weight.was_quantized or model.is_draft(weight.name) else stacked_experts(weight)
        if known and (place := model.loaders[VLLM].place(weight.layer)) and place.kind == EXPERTS:
            modules = (known[0], *place.modules)
            names[weight.name] = [name for module in modules for name in (module, f"{module}.0.{DOWN}")]
    listed = _layers_by_entry(config.ignored, syntax, names, subject.label, names)
    for name in sorted(set(names).difference(*listed.values())):
        cause = "These experts are dense, but vLLM will expect them quantized: the config does not skip them."
        yield Finding.of("undeclared-dense", name, cause)


def _untargeted(subject: Loadable, config: StoredConfig, names: _Names, runtime: str) -> Iterator[Finding]:
    """Where a config names the layers that it quantizes, a loader builds all the others dense."""
    if config.usual is not None or not config.rules:
        return
    named, patterns = {name for name, _ in config.rules}, rule_patterns(config.rules, subject.label)
    for layer in subject.kinds:
        own = names.get(layer.weight.layer, [layer.weight.layer])
        if named.isdisjoint(own) and not patterns.matching(*own) and not is_expert(layer):
            cause = f"It is quantized, but {runtime} calls it {own[-1]}, and the config gives that no scheme."
            yield Finding.of("undeclared-quantized", layer.weight.name, cause)


def _layers_by_entry(
    entries: Iterable[str], syntax: Syntax, layers: Collection[str], label: str, others: _Names | None = None
) -> dict[str, list[str]]:
    found: dict[str, list[str]] = {entry: [] for entry in entries}
    if not (found and layers):
        return found
    # Most lists are of whole names, which need no index.
    whole = {entry for entry in found if syntax in (exact, exact_or_regex) and not entry.startswith("re:")}
    rest = {entry: own for entry, own in found.items() if entry not in whole}
    lists, patterns = list(rest.values()), PatternSet(rest, plainly(syntax), label, _SKIP_LIST)
    for layer in layers:
        names = others[layer] if others and layer in others else [layer]
        if syntax is exact_or_omni_name:
            names = [layer, omni_name(layer)]
        for name in whole.intersection(names):
            found[name].append(layer)
        for position in patterns.matching(*names) if rest else ():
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
    tensors = {weight.name for weight in subject.weights}
    entries = [entry for entry in entries if entry not in tensors]
    unstored = subject.other_names.union(map(omni_name, layers) if subject.model.is_diffusion else ())
    entries = [entry for entry in entries if entry not in unstored and entry not in layers]
    for syntax in (kind.syntax, *kind.by_runtime.values()):
        for names in (unstored, layers):
            matches = _layers_by_entry(entries, syntax, names, subject.label)
            entries = [entry for entry in entries if not matches[entry]]
    return set(entries)


def _severity(subject: Loadable, weight: Weight, kind: SkipList, runtime: str | None) -> str | None:
    role = subject.model.role(weight)
    takers = {name for row in subject.layout.rows for name in row.runtimes} if subject.layout else set()
    loaders = [name for name in subject.model.loaders if name == runtime or name in takers]
    # Of any other runtime, we know only what these do.
    answers = [_builds_dense(subject, weight, kind, name) for name in ([runtime] if runtime in loaders else loaders)]
    if role.is_built_dense or (True in answers and False not in answers and runtime in (None, *loaders, *SERVERS)):
        return None
    severity = _severity_by_role(subject, weight, kind, runtime)
    return WARNING if severity and runtime is None and _is_spared_by_its_class(subject, weight, VLLM) else severity


def _builds_dense(subject: Loadable, weight: Weight, kind: SkipList, runtime: str) -> bool | None:
    """Whether a loader takes it dense without an entry. None where that is not known."""
    model, place = subject.model, subject.model.loaders[runtime].place(weight.layer)
    if model.role(weight) is roles.HEAD:
        return runtime == VLLM and kind.names_linear_class
    if _is_spared_by_its_class(subject, weight, runtime):
        return True
    return None if place is None or place.kind == UNKNOWN else place.kind in (DENSE, OTHER)


def _is_spared_by_its_class(subject: Loadable, weight: Weight, runtime: str) -> bool:
    modules = subject.model.setting(BUILT_DENSE_KEY) if runtime == VLLM else None
    if isinstance(modules, list) and any(f".{module}." in weight.layer for module in modules):
        return True
    return re.search(own_loader(subject, runtime).dense, weight.layer) is not None


def _severity_by_role(subject: Loadable, weight: Weight, kind: SkipList, runtime: str | None) -> str | None:
    role = subject.model.role(weight)
    if role is roles.LINEAR:
        return ERROR
    is_outside = (kind.blocks_only or subject.model.is_diffusion) and not IN_BLOCK.search(f".{weight.name}")
    place = subject.model.loaders[runtime].place(weight.layer) if runtime in subject.model.loaders else None
    is_linear = role is roles.HEAD or (place is not None and place.kind == LINEAR)  # even if named as an embedding
    if is_outside or (not is_linear and any(other.fits(weight.layer) for other in _NO_LINEAR)):
        return None
    is_spared = role is not roles.TOWER and any(other.fits(weight.layer) for other in kind.spared)
    if role in kind.spared or is_spared:  # but transformers spares the head only if there is no list
        has_list = subject.stored_config and subject.stored_config.ignored
        return ERROR if runtime == "transformers" and role is roles.HEAD and has_list else None
    return ERROR if role in kind.strict or (is_linear and kind.names_linear_class) else WARNING
