"""The names under which loaders look a layer up in a config, which are often not those of its tensors."""

import re
from collections.abc import Collection, Iterable

from narrowcast.matching.matchers import expression
from narrowcast.matching.pattern_set import PatternSet
from narrowcast.models import roles, sglang_names
from narrowcast.models.facts import EXPERTS, TRANSFORMERS, VLLM
from narrowcast.models.model_map import ModelMap
from narrowcast.models.names import IN_BLOCK, unwrapped
from narrowcast.models.projections import EXPERT_PROJECTIONS, GATE, UP, merged_name, single_expert

_TOWER = re.compile(rf"(?:^|\.)({roles.TOWERS})\.")
_DRAFT_HEAD = (".shared_head.head", ".head")  # as it is stored, and as vLLM's draft models look it up


def looked_up_as(model: ModelMap, layer: str, runtime: str) -> list[str]:
    """The names that one loader gives a layer. An expert keeps its number, in the module that holds them all."""
    place = model.loaders[runtime].place(layer)
    if place is None:
        return [layer]
    expert = single_expert(layer)
    if expert is None:
        return list(place.modules)
    tail = f".{expert[1]}.{expert[2]}"
    return [module.removesuffix(tail) + tail for module in place.modules]


def in_sglang(model: ModelMap, layer: str) -> str:
    """Before it is fused. It asks for w1, w2 and w3 under the usual names."""
    if expert := single_expert(layer):
        layer = f"{expert[0]}.{expert[1]}.{EXPERT_PROJECTIONS.get(expert[2], expert[2])}"
    return sglang_names.renamed(layer, sglang_names.MODULES.get(model.kinds[0], ()))


def found_only_by_pattern(model: ModelMap, layer: str) -> list[str]:
    """Its names in a loader that spoils the config's exact entries."""
    if not model.kinds or model.kinds[0] not in sglang_names.SPOILS_ENTRIES or single_expert(layer):
        return []
    name = in_sglang(model, layer)
    return list(dict.fromkeys([name, merged_name(name)]))


def every_name(model: ModelMap, layer: str) -> list[str]:
    """Its own first, and then those that any runtime may give it."""
    if model.family.usual_names:
        usual = sglang_names.renamed(layer, model.family.usual_names)
        # With a vision tower, vLLM builds the language model under a prefix.
        names = [start + name for start in ("", "language_model.") for name in (usual, merged_name(usual))]
        return list(dict.fromkeys([layer, *names]))
    if model.is_diffusion or not model.kinds:
        return [layer]
    names = [layer, *looked_up_as(model, layer, TRANSFORMERS), *looked_up_as(model, layer, VLLM)]
    names.append(in_sglang(model, layer))
    if expert := single_expert(layer):
        if expert[2] == UP and _has_no_gate(model, expert[0]):  # servers still ask about a third layer
            names += [name.removesuffix(UP) + third for name in names for third in (GATE, "None")]
    else:
        names += [merged_name(name) for name in names]
    if layer.endswith(_DRAFT_HEAD[0]):
        names.append(layer.replace(*_DRAFT_HEAD))
    return list(dict.fromkeys(names))


def is_asked_about(layer: str) -> bool:
    """Of a block's experts, loaders look up only the first."""
    expert = single_expert(layer)
    return expert is None or expert[1] == 0


def _has_no_gate(model: ModelMap, experts: str) -> bool:
    loader = model.loaders[VLLM]
    gate, up = (loader.place(f"{experts}.0.{name}") for name in (GATE, UP))
    return up is not None and up.kind == EXPERTS and (gate is None or gate.kind != EXPERTS)


def dense_names(model: ModelMap, layers: Iterable[str]) -> list[str]:
    """Dense layers under every name, with the modules of dense experts. Loaders ask about a block's first expert."""
    names = []
    for layer in layers:
        if not is_asked_about(layer):
            names.append(layer)
            continue
        for name in every_name(model, layer):
            names.append(name)
            if model.kinds and (renamed := single_expert(name)):
                names.append(renamed[0])
    return list(dict.fromkeys(names))


def tied_heads(model: ModelMap) -> list[str]:
    """Layers that a loader builds although they may have no tensor, in any class of this architecture."""
    heads = []
    for of_one_class in model.loaders[TRANSFORMERS].outer.tied.values():
        heads += of_one_class
    return heads


def to_declare_dense(model: ModelMap, dense: list[str], quantized: Collection[str]) -> tuple[list[str], list[str]]:
    """The layers to declare dense: by exact name, and as patterns for the classes that rename them in other ways."""
    is_transformers = "model_type" in model.config and not model.is_diffusion
    exact = dense_names(model, dense) + tied_heads(model)
    if is_transformers and not any(name.endswith(roles.OUTPUT_HEAD) for name in (*dense, *quantized)):
        exact.append(roles.OUTPUT_HEAD)
    taken = set(quantized)
    for layer in quantized:
        if not single_expert(layer):
            taken.update(every_name(model, layer))
    exact = [name for name in dict.fromkeys(exact) if name not in taken]

    architectures, towers = model.config.get("architectures"), towers_of(exact)
    is_causal = isinstance(architectures, list) and all(str(name).endswith("ForCausalLM") for name in architectures)
    # vLLM takes the names of such experts' layers for those of stacks, and renames them, but leaves a pattern alone.
    patterns = [rf"{re.escape(name)}\..*" for name in exact if model.family.never_single and name.endswith(".experts")]
    if not is_transformers or (is_causal and not towers):
        return exact, patterns
    patterns += [rf"(.*\.)?{tower}\..*" for tower in towers]
    patterns.append(r"(?!(.*\.)?\d+\.).*")  # all outside the blocks, including heads that the file lacks
    for layer in dense:
        if IN_BLOCK.search(layer) and not _TOWER.search(layer):
            patterns.append(rf"(.*\.)?{re.escape(unwrapped(layer))}$")
    patterns = list(dict.fromkeys(patterns))
    declared = PatternSet(patterns, lambda text: [expression(text)], "The output", "skip list")
    too_wide = set(declared.matching(*taken))
    return exact, [text for position, text in enumerate(patterns) if position not in too_wide]


def towers_of(layers: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(match[1] for layer in layers if (match := _TOWER.search(layer))))
