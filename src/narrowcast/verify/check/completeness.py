"""Whether a model has all its weights, in the number and the sizes that its config gives."""

import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress

from narrowcast.checkpoint.source import Component
from narrowcast.errors import InvalidValueError
from narrowcast.findings import ERROR, WARNING, Finding
from narrowcast.formats.bits import Shape
from narrowcast.models import roles
from narrowcast.models.census import Census, Place, scope_of, take_census
from narrowcast.models.diffusion.renaming import NATIVE
from narrowcast.models.experts import out_by_in, stack_experts
from narrowcast.models.inventory import Group
from narrowcast.models.names import BLOCK_OR_EXPERT
from narrowcast.models.projections import stacked_experts
from narrowcast.weights.weight import Weight

_TIE = "tie_word_embeddings"
_DRAFT_COUNTS = ("num_nextn_predict_layers", "num_mtp_layers", "mtp_num_hidden_layers", "num_mtp_modules")
_NO_PARAMETER = re.compile(roles.NO_PARAMETER)
_ONLY_SOME_BLOCKS = re.compile(roles.ONLY_SOME_BLOCKS)
_CLASSIFIER = re.compile(roles.CLASSIFIERS)
_MOST_LISTED = 1000


def check_completeness(component: Component) -> Iterator[Finding]:
    if any(fault.fatal for fault in component.faults):  # its layers may be absent for that reason
        return
    shapes = {name: _as_loaded(weight, component) for name, weight in component.weights.items()}
    model = component.model
    # A file for ComfyUI carries its source's config, whose inventory has the other set of names.
    is_renamed = model.naming == NATIVE and model.config.get("_class_name") in model.family.diffusers_classes
    census = None if is_renamed else take_census(component.files.config, shapes)
    if census is None:
        yield from _unlike_blocks(shapes)
        yield from _lone_biases(shapes)
        return
    findings = list(_lengths(census))
    absent = _in_blocks_that_need_them(census, model.family.in_some_blocks)
    sized = census, shapes
    if absent or component.model.family.stacked_experts:  # a stack may be there as single experts
        with suppress(InvalidValueError):
            weights = stack_experts(component.weights.values(), component.model)
            stacked = {weight.name: _as_loaded(weight, component) for weight in weights}
            absent = [entry for entry in absent if census.name_of(*entry) not in stacked]
            sized = take_census(component.files.config, stacked) or census, stacked
    # Where every block lacks several layers, this is more likely a variant of the architecture than a damaged copy.
    kinds = {pattern.rpartition(".")[0] for pattern, place in absent if place and not census.found[pattern]}
    is_sure = len(kinds) < 2 and not census.is_stand_in and "auto_map" not in census.config
    for pattern, place in absent:
        yield _missing(census, pattern, place, is_sure)
    findings += _sizes(*sized)
    findings += _absent_lists(census, ERROR if is_sure else WARNING)
    findings += _absent_classifier(census, shapes)
    yield from (finding if len(kinds) < 2 else finding._replace(severity=WARNING) for finding in findings)
    yield from _unlike_blocks(census.unknown if census.knows_blocks else shapes, with_gaps=False)


def _missing(census: Census, pattern: str, place: Place, is_sure: bool) -> Finding:
    name, others = census.name_of(pattern, place), census.found[pattern]
    if others:
        cause = f"It is absent, although the checkpoint has {next(iter(others.values()))}."
    elif pattern in census.inventory.tied:
        cause = "It is absent, and the config does not tie it."
    else:
        cause = f"It is absent, and {census.inventory.model_class} needs it."
    return Finding.of("missing-weight", name, cause, ERROR if is_sure or others else WARNING)


def _lengths(census: Census) -> Iterator[Finding]:
    """Too few or too many blocks or experts. Those past the end are then no longer counted."""
    for module, formula in census.inventory.lists.items():
        by_parent: dict[Place, set[int]] = defaultdict(set)
        for place in census.members[module]:
            by_parent[place[:-1]].add(place[-1])
        stated = census.evaluate(formula) if formula else None
        for parent, numbers in sorted(by_parent.items()):
            count, name = stated[0] if stated else max(numbers) + 1, census.name_of(module, parent)
            said = f"The config has {_spelled(stated[1])}" if stated else f"It is numbered up to {count - 1:,}"
            if lacking := count - sum(number < count for number in numbers):
                first = next(number for number in range(count) if number not in numbers)
                cause = f"{said}, and the checkpoint lacks {lacking:,} of them, such as this one."
                yield Finding.of("missing-weight", f"{name}.{first}", cause)
            extra = {(*parent, number) for number in numbers if number >= count}
            if extra and not _are_drafts(census, module, extra):
                cause = f"{said}, and the checkpoint has {len(extra):,} more, such as this one."
                yield Finding.of(
                    "extra-layers", f"{name}.{min(extra)[-1]}", cause, WARNING if census.is_stand_in else None
                )
            census.members[module] -= extra


def _absent_lists(census: Census, severity: str) -> Iterator[Finding]:
    """Whole towers, of which not one block is left."""
    if census.is_stand_in or not (census.is_own_class or census.has_own_names):
        return
    for module, formula in census.inventory.lists.items():
        if "*" in module or census.members[module] or not formula or _may_have_another_name(census, module):
            continue
        inside = [group for group in census.inventory.groups if scope_of(group.tensors[0]) == module and group.needed]
        is_shared = any(pattern not in census.inventory.own for group in inside for pattern in group.tensors)
        group = next(group for group in census.inventory.groups if module in group.tensors)
        is_always_built = group.tensors == [module]  # or else it comes and goes with other tensors
        if is_always_built and (is_shared or (inside and census.is_own_class)) and (stated := census.evaluate(formula)):
            cause = f"The config has {_spelled(stated[1])}, and the checkpoint has none of them."
            yield Finding.of("missing-weight", census.name_of(module, ()), cause, severity)


def _absent_classifier(census: Census, names: Iterable[str]) -> Iterator[Finding]:
    model_class = re.search(r"\w+For\w*(Classification|QuestionAnswering)", str(census.config.get("architectures")))
    if model_class and not any(map(_CLASSIFIER.search, names)):
        yield Finding.of("missing-weight", "classifier", f"{model_class[0]} needs a head, and there is none.", WARNING)


def _are_drafts(census: Census, module: str, places: set[Place]) -> bool:
    """Layers for speculative decoding follow the last one. They are declared, or have tensors of their own."""
    declared = (census.setting(f"{nest}{key}") for key in _DRAFT_COUNTS for nest in ("", "text_config."))
    if "*" not in module and any(type(count) is int and count >= len(places) for count in declared):
        return True
    strange = [pair for pair in census.unknown.values() if scope_of(pair[0]) == module]
    usual = {pattern for pattern, place in strange if place not in places}
    return places <= {place for pattern, place in strange if pattern not in usual}


def _in_blocks_that_need_them(census: Census, optional: str) -> list[tuple[str, Place]]:
    """The absent tensors. A block may lack the optional ones, but only all of them."""
    having: set[Place] = set()
    for pattern, found in census.found.items():
        if re.search(optional, pattern):
            having.update(found)
    return [
        (pattern, place) for pattern, place in _absent(census) if place in having or not re.search(optional, pattern)
    ]


def _absent(census: Census) -> Iterator[tuple[str, Place]]:
    stand_ins = {original for copy, original in census.inventory.tied.items() if census.found[copy]}
    for group in census.inventory.groups:
        if group.if_set and group.if_set[0].endswith(_TIE):
            yield from _absent_head(census, group)
            continue
        places = _places_of(census, group)
        is_known = census.knows_blocks or not (census.is_stand_in or scope_of(group.tensors[0]))
        for pattern in group.tensors if is_known else ():
            is_special = pattern in census.inventory.own or pattern in census.inventory.tied
            is_shared = not is_special or (census.is_own_class and census.has_own_names)
            is_expected = is_shared and not _may_have_another_name(census, pattern)
            if census.found[pattern] or (is_expected and not (pattern in stand_ins and "head" not in pattern)):
                yield from ((pattern, place) for place in sorted(places - census.found[pattern].keys())[:_MOST_LISTED])
            elif is_expected and _is_untied(census):
                yield from ((pattern, place) for place in places)


def _places_of(census: Census, group: Group) -> set[Place]:
    """Where a group's tensors should be."""
    members = census.members[scope_of(group.tensors[0])]
    having = {place for pattern in group.tensors for place in census.found[pattern]} & members
    # A switch that the config leaves out may follow from another setting, so its default proves nothing.
    is_needed = census.setting(group.if_set[0]) is group.if_set[1] if group.if_set else group.needed
    # A list whose length follows from no setting may have blocks of kinds that were never built.
    is_irregular = any(
        formula is None and f"{name}.*." in group.tensors[0] for name, formula in census.inventory.lists.items()
    )
    if group.blocks == "some" or is_irregular or not (having or is_needed):
        return having
    return having | {place for place in members if group.blocks == "all" or place[-1] == 0}


def _is_untied(census: Census) -> bool:
    """Multimodal configs often say both, and then mean that it is tied."""
    said = [own.get(_TIE) for own in (census.config, *census.config.values()) if isinstance(own, Mapping)]
    return False in said and True not in said


def _absent_head(census: Census, group: Group) -> Iterator[tuple[str, Place]]:
    is_unsaid = _TIE not in str(census.config) and "text_config" not in census.config and not census.is_stand_in
    is_causal = "ForCausalLM" in str(census.config.get("architectures"))
    if not (_is_untied(census) or (is_unsaid and group.needed)) or not census.has_own_names:
        return
    if census.is_own_class or (census.is_stand_in and is_causal):
        renamed = any("head" in name or name.startswith("output") for name in census.unknown)
        for pattern in group.tensors:
            is_head = pattern.endswith(".weight") and roles.TOKEN_TABLE not in pattern and "*" not in pattern
            if is_head and not census.found[pattern] and not renamed:
                yield pattern, ()


def _as_loaded(weight: Weight, component: Component) -> Shape:
    """Some loaders turn a stack of experts that was published the other way round."""
    if component.model.family.turned_by_shape and stacked_experts(weight):
        return weight.count, *out_by_in(weight, component.weights, component.model).matrix_shape
    return weight.shape


def _may_have_another_name(census: Census, pattern: str) -> bool:
    """Whether a tensor that the inventory does not know lies near the place of one that is absent throughout."""
    is_list = pattern in census.inventory.lists
    parent = (pattern if is_list else pattern.rpartition(".")[0]).rpartition(".")[0].removesuffix(".*")
    for other, _ in census.unknown.values():
        is_near = other.startswith(parent) and (scope_of(other) == scope_of(pattern) or "*" in pattern or is_list)
        if is_near and not _NO_PARAMETER.search(other):
            return True
    return False


def _sizes(census: Census, shapes: Mapping[str, Shape]) -> Iterator[Finding]:
    """A setting is contradicted by a layer that has another size in every block."""
    blamed: list[set[str]] = []
    for size in sorted(census.inventory.sizes, key=lambda size: len(size.times)):
        if (stated := census.evaluate(size)) is None or any(keys <= stated[1].keys() for keys in blamed):
            continue
        wrong, right = [], 0
        for pattern, axis in size.axes:
            names = list(census.found[pattern].values())
            if any(shapes[name][axis : axis + 1] == (stated[0],) for name in names):
                right += 1
            elif names:
                wrong.append((names[0], axis))
        # A stand-in's settings may mean something else, so only its width and vocabulary are trusted.
        if wrong and not (census.is_stand_in and (right or size.times not in (["hidden_size"], ["vocab_size"]))):
            blamed.append(set(stated[1]))
            name, axis = wrong[0]
            cause = f"Its shape is {list(shapes[name])}, but with {_spelled(stated[1])} axis {axis} is {stated[0]:,}."
            yield Finding.of("wrong-size", name, cause, WARNING if census.is_stand_in else None)


def _spelled(settings: Mapping[str, int]) -> str:
    return " and ".join(f"{key} {value:,}" for key, value in settings.items())


def _unlike_blocks(names: Iterable[str], with_gaps: bool = True) -> Iterator[Finding]:
    """With no inventory to go by: one block that lacks a layer which all the others have, or a gap in the numbers."""
    lists: dict[str, dict[int, set[str]]] = defaultdict(lambda: defaultdict(set))
    for name in names:
        matches = list(BLOCK_OR_EXPERT.finditer(name))
        if matches and "lora" not in name:
            held = lists[name[: matches[-1].start(1)]][int(matches[-1][1])]
            if not _ONLY_SOME_BLOCKS.search(name):
                held.add(name[matches[-1].end() :])
    for module, blocks in lists.items():
        fullest = max(blocks.values(), key=len)
        odd = [number for number, held in blocks.items() if held != fullest]
        if len(fullest) < 3 or len(odd) > 1:
            continue
        lacking = sorted(fullest - blocks[odd[0]]) if odd and blocks[odd[0]] < fullest else []
        if len({name.rpartition(".")[0] for name in lacking}) == 1:
            for name in lacking:
                cause = "It is absent, although every other block has its like."
                yield Finding.of("missing-weight", f"{module}{odd[0]}.{name}", cause, WARNING)
        if with_gaps and max(blocks) + 1 - len(blocks) in range(1, len(blocks) // 2 + 1):
            first = next(number for number in range(max(blocks)) if number not in blocks)
            cause = f"It is absent, although the blocks are numbered up to {max(blocks):,}."
            yield Finding.of("missing-weight", f"{module}{first}", cause, WARNING)


def _lone_biases(shapes: Mapping[str, Shape]) -> Iterator[Finding]:
    """In a block, a module with nothing but a bias has lost its weight."""
    biases = [name for name, shape in shapes.items() if name.endswith(".bias") and len(shape) == 1]
    if not (biases := [name for name in biases if name.removesuffix("bias") + "weight" not in shapes]):
        return
    modules = Counter(
        module for name in shapes for module in itertools.accumulate(name.split(".")[:-1], "{}.{}".format)
    )
    for name in biases:
        if modules[module := name.removesuffix(".bias")] == 1 and BLOCK_OR_EXPERT.search(name):
            yield Finding.of("missing-weight", f"{module}.weight", "It is absent, although its bias is there.", WARNING)
