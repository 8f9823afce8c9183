"""The valid checkpoints that SGLang fails on, on an NVIDIA GPU. Comments name modules of its package `sglang.srt`.

SGLang builds each module under a name of its own, and asks the config about that name. It drops most tensors for which
it then has no parameter, so a wrong answer gives wrong weights more often than an error.
"""

import collections
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from narrowcast.findings import WARNING, Finding
from narrowcast.formats.bits import ceil_div
from narrowcast.formats.format import Scheme
from narrowcast.layouts.skip_syntax import Syntax, contained, exact_or_regex, segments
from narrowcast.matching import matchers
from narrowcast.matching.matchers import Matcher
from narrowcast.matching.pattern_set import PatternError, PatternSet
from narrowcast.models import roles
from narrowcast.models.projections import (
    DOWN,
    GATE,
    GATE_UP,
    KEY,
    QKV,
    UP,
    VALUE,
    any_expert,
    experts_module,
    stacked_experts,
)
from narrowcast.runtimes.loadable import Layer, Loadable
from narrowcast.runtimes.runtime import ModelRule, Rule, Runtime, has_partial_blocks, is_expert
from narrowcast.runtimes.transformers import T5
from narrowcast.weights.weight import Weight

_COMPRESSED, _FP8, _MODELOPT = ("compressed-tensors",), ("hf-fp8",), ("modelopt",)
_GPTQ, _AWQ, _AUTO_ROUND = ("gptq",), ("awq",), ("auto-round",)

# The models.

_QKV_A, _QKVZ, _BA = "fused_qkv_a_proj_with_mqa", "in_proj_qkvz", "in_proj_ba"
_MEMBERS = {
    QKV: ("q_proj", KEY, VALUE),
    GATE_UP: (GATE, UP),
    _QKV_A: ("q_a_proj", "kv_a_proj_with_mqa"),
    _QKVZ: ("in_proj_qkv", "in_proj_z"),
    _BA: ("in_proj_b", "in_proj_a"),
}
_USUAL = (QKV, GATE_UP)  # most matchers take these apart in any model
_Renames = tuple[tuple[str, str], ...]  # each a regular expression and its replacement, applied in turn


class _Architecture(NamedTuple):
    """What a class of `models` does with the names in a checkpoint."""

    packed: tuple[str, ...] = ()  # the fused modules whose members its packed_modules_mapping lists
    modules: _Renames = ()  # from a stored layer to the name that it asks the config about
    entries: _Renames = ()  # what its hf_to_sglang_mapper does to the config's own entries
    dense: str = "(?!)"  # stored layers that it builds without asking
    is_llama: bool = False  # Llama's load_weights reads its language model
    fuses_experts: bool = True  # or else each of their layers is a module


_NO_WRAPPER = (r"^(model\.language_model|language_model\.model)\.", "model.")
_TOWER_OUTSIDE = (r"^model\.(?=vision_tower|visual)", "")
_TOWER_OUTPUT = (r"^(vision_tower\..*\.(self_attn|attention))\.o(ut)?_proj$", r"\1.proj")
_QWEN_TOWER = (_NO_WRAPPER, _TOWER_OUTSIDE, (r"\.attn\.qkv$", ".attn.qkv_proj"))
# These give entries names that no module has, so only patterns and the ends of names still match.
_QWEN_ENTRIES = (
    (r"attn\.qkv", "attn.qkv_proj"),
    (r"^model\.visual\.", "visual."),
    (r"^model\.(language_model\.)?", "language_model.model."),
    (r"^lm_head\.", "language_model.lm_head."),
)
_GEMMA_4 = ((r"(?<=\d)\.experts$", ".moe.experts"),)
_GEMMA_4_TOWERS = ((r"audio_tower\.layers", "audio_tower.conformer"), (r"\.((q|k|v|gate|up)_proj)\.linear$", r".\1"))
_BACKBONE = ((r"^backbone\.", "model."),)
_LLAMA = _Architecture(is_llama=True)
_DEEPSEEK = _Architecture((_QKV_A,))
_QWEN_3_5 = _Architecture((*_USUAL, _QKVZ, _BA), dense=r"visual\.")

_ARCHITECTURES = {
    **dict.fromkeys(("llama", "mistral", "ministral3", "phi3"), _LLAMA),
    **dict.fromkeys(("qwen3", "qwen2_moe", "glm4", "glm4_moe", "granite", "olmo2"), _Architecture()),
    **dict.fromkeys(("qwen2", "qwen3_moe", "qwen3_next", "gemma2", "gemma3_text"), _Architecture(_USUAL)),
    **dict.fromkeys(("deepseek_v2", "deepseek_v3", "deepseek_v32", "glm_moe_dsa"), _DEEPSEEK),
    **dict.fromkeys(("qwen3_5", "qwen3_5_text", "qwen3_5_moe", "qwen3_5_moe_text"), _QWEN_3_5),
    **dict.fromkeys(("qwen3_vl", "qwen3_vl_moe"), _Architecture(entries=_QWEN_ENTRIES, dense=r"visual\.")),
    "qwen2_vl": _Architecture((), _QWEN_TOWER, _QWEN_ENTRIES),
    "qwen2_5_vl": _Architecture((GATE_UP, f"self_attn.{QKV}"), _QWEN_TOWER, _QWEN_ENTRIES),
    "mixtral": _Architecture(modules=((r"^model\.", ""),), dense="lm_head"),
    "minimax_m2": _Architecture(_USUAL, dense="lm_head"),
    "mistral3": _Architecture(
        modules=(_NO_WRAPPER, _TOWER_OUTSIDE, _TOWER_OUTPUT, ("^lm_head", "language_model.lm_head")), is_llama=True
    ),
    "gemma3": _Architecture(_USUAL, (_TOWER_OUTPUT,), dense=r"lm_head|\.head\."),
    "gemma4_text": _Architecture(_USUAL, _GEMMA_4),
    "gemma4": _Architecture(_USUAL, _GEMMA_4 + _GEMMA_4_TOWERS, dense=r"patch_embedder\."),
    "llama4": _Architecture(_USUAL, dense=r"vision_model\..*\.self_attn\."),
    "gpt_oss": _Architecture(dense=r"\.self_attn\.|lm_head"),
    "kimi_k25": _Architecture((_QKV_A,), ((r"^language_model\.", ""),), dense=r"vision_tower\."),
    "nemotron_h": _Architecture((QKV,), _BACKBONE, _BACKBONE),
}
# model_loader.utils picks this class for Mixtral in some layouts.
_PLAIN_MIXTRAL = _Architecture(dense="lm_head", fuses_experts=False)
# Tables, routers and projectors, which none of them quantizes.
_ALWAYS_DENSE = re.compile(
    r"(^|\.)(embed_tokens\w*|embeddings|pos_embed|position_embedding|gate|router|shared_expert_gate|weights_proj)$"
    r"|(multi_modal|mm)_projector\."
)


def _kind(subject: Loadable) -> str:
    return next(iter(subject.model.kinds), "")


def _architecture(subject: Loadable) -> _Architecture | None:
    if _kind(subject) == "mixtral" and subject.layout and subject.layout.name in _MODELOPT + _AUTO_ROUND:
        return _PLAIN_MIXTRAL
    return _ARCHITECTURES.get(_kind(subject))


def _renamed(name: str, renames: _Renames) -> str:
    for pattern, replacement in renames:
        name = re.sub(pattern, replacement, name, count=1)
    return name


def _last(name: str) -> str:
    return name.rpartition(".")[2]


def _fused_name(layer: str) -> str:
    """The module that SGLang merges a layer into, or else the layer itself."""
    for fused, members in _MEMBERS.items():
        if _last(layer) in members:
            return layer.removesuffix(_last(layer)) + fused
    return layer


def _is_draft(subject: Loadable, weight: Weight) -> bool:
    """Such layers are loaded only for speculative decoding."""
    return subject.model.is_draft(weight.name) or roles.DRAFT.fits(weight.layer)


def _served(subject: Loadable) -> Iterator[Layer]:
    return (layer for layer in subject.kinds if not _is_draft(subject, layer.weight))


def _is_built_dense(architecture: _Architecture, layer: str) -> bool:
    return bool(_ALWAYS_DENSE.search(layer) or re.search(architecture.dense, layer))


def _modules(subject: Loadable, architecture: _Architecture) -> dict[str, Scheme | None]:
    """Each module that it asks the config about, with the scheme of its tensors."""
    schemes = {layer.weight.layer: layer.scheme for layer in subject.layers}
    firsts: dict[str, Weight] = {}
    for weight in subject.weights:
        is_stack = len(weight.shape) == 3 and experts_module(weight.layer)
        if is_stack or (len(weight.shape) == 2 and weight.name.endswith(".weight")):
            firsts.setdefault(any_expert(weight.layer), weight)

    modules: dict[str, Scheme | None] = {}
    for weight in firsts.values():
        if _is_built_dense(architecture, weight.layer) or _is_draft(subject, weight):
            continue
        if _is_in_fused_indexer(subject, weight.layer) or _is_in_fused_experts(subject, weight.layer):
            continue
        experts = experts_module(weight.layer) if architecture.fuses_experts else None
        name = _renamed(experts or weight.layer, architecture.modules)
        if name.startswith("layers.") and not architecture.modules:  # an embedding model is stored bare
            name = f"model.{name}"
        if _last(name) != "kv_a_proj_with_mqa" or subject.model.setting("q_lora_rank"):
            name = _fused_name(name)
        modules.setdefault(name, schemes.get(weight.layer))
    return modules


def _is_in_fused_indexer(subject: Loadable, layer: str) -> bool:
    """layers.attention.dsa: with GLM-5's rotation, the indexer's keys are part of one dense matrix."""
    settings = ("indexer_rope_interleave", "index_fused_neox_rope")
    return layer.endswith(".indexer.wk") and any(map(subject.model.setting, settings))


def _is_in_fused_experts(subject: Loadable, layer: str) -> bool:
    """Whether it is of a shared expert that SGLang would, by default, append to the routed ones."""
    if not re.search(r"\.mlp\.shared_experts?\.", layer):
        return False
    kind, setting = _kind(subject), subject.model.setting
    if kind == "qwen3_next":
        return bool(setting("shared_expert_intermediate_size") == setting("moe_intermediate_size"))
    is_like_v3 = kind in ("deepseek_v3", "glm_moe_dsa") and setting("n_routed_experts") == 256
    return setting("n_shared_experts") == 1 and (kind == "glm4_moe" or is_like_v3)


# How each layout's config is asked about a module.


class _RefusedError(Exception):
    """SGLang raises an error for this module."""


@dataclass
class _Lookup:
    """One checkpoint's config, as its model's class asks it."""

    subject: Loadable
    architecture: _Architecture
    skipped: list[str] = field(init=False)
    rules: dict[str, Scheme] = field(init=False)

    def __post_init__(self) -> None:
        config = self.subject.stored_config
        assert config is not None
        self.skipped, self.rules = list(config.ignored), dict(config.rules)

    def mapped(self, entries: Iterable[str]) -> list[str]:
        return [_renamed(entry, self.architecture.entries) for entry in entries]

    def matcher(self, entries: Iterable[str], syntax: Syntax) -> Callable[[str], list[int]]:
        return PatternSet(entries, syntax, self.subject.label, "quantization config").matching

    def members(self, module: str, also: tuple[str, ...] = ()) -> list[str]:
        """The layers in a fused module, if the class or the matcher itself knows them."""
        own = _last(module)
        if not module.endswith((*self.architecture.packed, *also)) or own not in _MEMBERS:
            return []
        return [module.removesuffix(own) + member for member in _MEMBERS[own]]

    def is_listed(self, module: str, matches: Callable[[str], object]) -> bool:
        """By its own name, or by those of all its members."""
        return bool(matches(module)) or _agreed(bool(matches(name)) for name in self.members(module, _USUAL)) is True


# Whether the config gives a module the scheme of its tensors, which is None for dense ones.
_Agrees = Callable[[str, Scheme | None], bool]


def _agreed(answers: Iterable[object]) -> object:
    distinct = set(answers)
    if len(distinct) > 1:
        raise _RefusedError
    return next(iter(distinct), None)


def _codes(scheme: Scheme | None) -> object:
    """What a config and a plan say alike of a scheme, whatever type its scales have."""
    return scheme and (scheme.format.element, scheme.format.block)


def _is_experts(module: str) -> bool:
    return _last(module) == "experts"


def _is_head(module: str) -> bool:
    return _last(module) == roles.OUTPUT_HEAD


def _bare(name: str) -> str:
    return re.sub(r"^(model\.language_model|language_model\.model|language_model|model)\.", "", name)


def _ending_or_regex(entry: str) -> Iterator[Matcher]:
    yield from exact_or_regex(entry)
    if not entry.startswith("re:"):
        yield matchers.ending_with(f".{entry}")


def _compressed_tensors(lookup: _Lookup) -> _Agrees:
    """layers.quantization.compressed_tensors: a target is tried on a module's name, its class, and its members."""
    assert lookup.subject.stored_config is not None
    usual, schemes = lookup.subject.stored_config.usual, list(lookup.rules.values())
    skips = lookup.matcher(lookup.mapped(lookup.skipped), _ending_or_regex)
    targets = lookup.matcher(lookup.mapped(lookup.rules), exact_or_regex)

    def is_skipped(name: str) -> object:
        return skips(name) or (_last(name) in (*_MEMBERS[QKV], GATE, UP) and skips(f"{name}.linear"))

    def by_name(name: str) -> object:
        positions = targets(name)
        return _codes(schemes[positions[0]]) if positions else None

    def declared(name: str) -> object:
        if lookup.is_listed(name, is_skipped):
            return None
        if _is_head(name):
            return by_name(name)
        found = by_name(name) or _codes(usual) or _agreed(map(by_name, lookup.members(name)))
        if not found:
            raise _RefusedError
        return found

    def agrees(module: str, scheme: Scheme | None) -> bool:
        # Experts are asked for under these names, whatever the checkpoint calls them.
        names = [f"{module}.0.{own}" for own in (GATE, UP, DOWN)] if _is_experts(module) else [module]
        return _agreed(map(declared, names)) == _codes(scheme)

    return agrees


def _hf_fp8(lookup: _Lookup) -> _Agrees:
    """layers.quantization.fp8: it reads the first list that is there, with and without the usual prefix."""
    config = lookup.subject.config
    given = config.get("ignored_layers", config.get("modules_to_not_convert")) or ()
    entries = lookup.mapped(prefix + entry.removeprefix("model.") for entry in given for prefix in ("", "model."))
    skips = lookup.matcher({entry.rstrip(".") for entry in entries}, segments)
    of_experts = "\n".join(entry for entry in entries if ".experts." in entry)

    def agrees(module: str, scheme: Scheme | None) -> bool:
        is_dense = _is_head(module) or lookup.is_listed(module, skips) or (_is_experts(module) and module in of_experts)
        return is_dense == (scheme is None)

    return agrees


# How a module's name starts, and how else it may start in the table of a ModelOpt mix.
_WRAPPERS = {
    "language_model.model.": ("model.language_model.",),
    "model.language_model.": ("language_model.model.", "model."),
    "model.": ("model.language_model.",),
}


def _whole_or_segment(entry: str) -> Iterator[Matcher]:
    outlines, matches = matchers.glob(entry)
    yield Matcher(outlines, lambda name: any(map(matches, (name, *name.split(".")))))


def _modelopt(lookup: _Lookup) -> _Agrees:
    """layers.quantization.modelopt_quant: a mix leaves dense what its table lacks."""
    entries = lookup.mapped(lookup.skipped)
    if lookup.architecture.entries:
        entries += [entry.removeprefix("language_model.") for entry in entries]
    skips, globs = lookup.matcher(entries, segments), lookup.matcher(entries, _whole_or_segment)
    # One block's entry for any of these skips that layer in every block.
    everywhere = {_last(entry) for entry in entries} & {*_MEMBERS[_QKV_A], "q_b_proj", "kv_b_proj"}
    table: dict[str, Scheme] = {}
    for name, scheme in zip(lookup.mapped(lookup.rules), lookup.rules.values(), strict=True):
        table[name] = scheme
        table.setdefault(experts_module(name) or name, scheme)

    def is_skipped(module: str) -> bool:
        if globs(module) or globs(module.removeprefix("language_model.")):
            return True
        return any(own in _last(module) for own in everywhere) or (
            not _is_experts(module) and lookup.is_listed(module, skips)
        )

    def by_name(name: str) -> object:
        names = [name, _last(name)] if _is_head(name) else [name]
        for start, others in _WRAPPERS.items():
            if name.startswith(start):
                names += [other + name.removeprefix(start) for other in others]
                break
        return next((_codes(table[other]) for other in names if other in table), None)

    def agrees(module: str, scheme: Scheme | None) -> bool:
        if is_skipped(module):
            return scheme is None
        if not table:
            return scheme is not None
        members = lookup.members(module) if _last(module) in lookup.architecture.packed else []
        return (by_name(module) or _agreed(filter(None, map(by_name, members)))) == _codes(scheme)

    return agrees


def _gptq(lookup: _Lookup) -> _Agrees:
    """layers.quantization.gptq: it knows a dense layer by its tensor's name too, but never asks about experts."""
    skips = lookup.matcher(lookup.skipped, exact_or_regex)
    stored: set[str] = set()
    for weight in lookup.subject.weights:
        if len(weight.shape) == 2:
            stored.update(map(_bare, (weight.layer, *lookup.mapped([weight.layer]))))

    def agrees(module: str, scheme: Scheme | None) -> bool:
        if _is_experts(module):
            return scheme is not None
        if _is_head(module):
            return scheme is None or bool(lookup.subject.config.get(roles.OUTPUT_HEAD))
        members = lookup.members(module, (*_USUAL, _QKVZ, _BA))
        if skips(module) or _agreed(bool(skips(name)) for name in members):
            return scheme is None
        is_found = _bare(module) in stored or (bool(members) and all(_bare(name) in stored for name in members))
        return scheme is not None or is_found

    return agrees


def _up_to_a_dot(entry: str) -> Iterator[Matcher]:
    yield Matcher([entry], lambda name: f"{entry.removesuffix('.')}." in f"{name}.")


def _awq(lookup: _Lookup) -> _Agrees:
    """layers.quantization.awq: an entry is any part of a name, though in a fused module it must end at a dot."""
    skips, skips_fused = lookup.matcher(lookup.skipped, contained), lookup.matcher(lookup.skipped, _up_to_a_dot)
    # Where a class lists one parent's fused module, others of that name are not taken apart.
    usual = tuple(own for own in _USUAL if own not in map(_last, lookup.architecture.packed))

    def agrees(module: str, scheme: Scheme | None) -> bool:
        if _is_head(module) and not lookup.subject.config.get(roles.OUTPUT_HEAD):
            return scheme is None
        is_dense = lookup.is_listed(module, skips_fused) if lookup.members(module, usual) else bool(skips(module))
        return is_dense == (scheme is None)

    return agrees


def _auto_round(lookup: _Lookup) -> _Agrees:
    """layers.quantization.auto_round: it drops the wrappers' prefixes, and knows only the class's fused modules."""
    assert lookup.subject.stored_config is not None
    blocks = tuple(map(_bare, lookup.subject.stored_config.within))
    patterns = lookup.matcher((entry for entry in lookup.skipped if entry.startswith("re:")), exact_or_regex)
    exact = {_bare(entry) for entry in lookup.skipped}
    exact.update(filter(None, map(experts_module, list(exact))))
    named = {_bare(name) for name in lookup.rules}

    def is_skipped(name: str) -> bool:
        return _bare(name) in exact or bool(patterns(name) or patterns(f"model.{_bare(name)}"))

    def agrees(module: str, scheme: Scheme | None) -> bool:
        is_inside = _bare(module).startswith(blocks) if blocks else not _is_head(module)
        is_listed = is_skipped(module) or _agreed(map(is_skipped, lookup.members(module))) is True
        return (is_listed or not (is_inside or _bare(module) in named)) == (scheme is None)

    return agrees


_LOOKUPS = {
    "compressed-tensors": _compressed_tensors,
    "hf-fp8": _hf_fp8,
    "modelopt": _modelopt,
    "gptq": _gptq,
    "awq": _awq,
    "auto-round": _auto_round,
}


def _misread_module(subject: Loadable) -> str | None:
    architecture = _architecture(subject)
    if architecture is None or subject.layout is None or subject.stored_config is None:
        return None
    modules = _modules(subject, architecture)
    try:
        agrees = _LOOKUPS[subject.layout.name](_Lookup(subject, architecture))
        for module, scheme in modules.items():
            try:
                if not agrees(module, scheme):
                    return module
            except _RefusedError:
                return module
    except PatternError:  # the check of the skip list reports it
        return None
    return None


# What its models do with some layers.


@dataclass(frozen=True)
class _NamingRule(ModelRule):
    """Its `applies` gives the name of a layer or module at fault."""

    code: str = "runtime-caveat"

    def finding(self, subject: Loadable, runtime: str) -> Finding | None:
        name = self.applies(subject)
        if not name:
            return None
        return Finding.of(self.code, str(name), f"{runtime} {self.text} (such as {name}).", self.severity)


def _layer_rule(
    layouts: tuple[str, ...], text: str, applies: Callable[[Loadable, Layer], object], severity: str | None = None
) -> ModelRule:
    """For a failure that depends on a layer and on its model."""

    def first(subject: Loadable) -> str | None:
        return next((layer.weight.layer for layer in _served(subject) if applies(subject, layer)), None)

    return _NamingRule(layouts, text, first, severity=severity)


def _is_never_quantized(subject: Loadable, layer: Layer) -> bool:
    architecture = _architecture(subject)
    return architecture is not None and _is_built_dense(architecture, layer.weight.layer)


def _loses_block_scales(subject: Loadable, layer: Layer) -> bool:
    """models.llama renames weight_scale_inv, and then finds no parameter of the new name."""
    return _ARCHITECTURES.get(_kind(subject), _Architecture()).is_llama and layer.format.granularity != "tensor"


def _is_left_unordered(subject: Loadable, layer: Layer) -> bool:
    """models.mllama4 reorders each head's rows in a full-width tensor named weight, and in nothing else."""
    if _kind(subject) != "llama4" or not re.search(r"language_model\..*\.[qk]_proj$", layer.weight.layer):
        return False
    rows, head = layer.format.block[0], subject.model.setting("head_dim")
    has_plain_codes = layer.format.element.bits == 8 and layer.row.fields[0].suffix == ".weight"
    return not has_plain_codes or (rows is not None and rows % (head if isinstance(head, int) and head else 128) != 0)


def _cannot_be_absorbed(subject: Loadable, layer: Layer) -> bool:
    """models.deepseek_common decodes kv_b_proj itself, and takes any qweight for AWQ's."""
    if _last(layer.weight.layer) != "kv_b_proj" or subject.layout is None:
        return False
    if layer.format.element.integer:
        return subject.layout.name in _GPTQ + _AUTO_ROUND and "awq" not in layer.row.tag
    return layer.format.element.bits < 8


def _breaks_the_indexer(subject: Loadable, layer: Layer) -> bool:
    """models.deepseek_common decodes it by the blocks of the whole config, or else by 128x128."""
    return _is_in_fused_indexer(subject, layer.weight.layer) and layer.format.name != "fp8-block"


def _is_dense_in_qwen3_next(subject: Loadable, layer: Layer) -> bool:
    is_plain_nvfp4 = layer.format.name == "nvfp4" and not _is_mix(subject)
    return _kind(subject) == "qwen3_next" and is_plain_nvfp4 and _last(layer.weight.layer) in _MEMBERS[QKV]


def _has_partial_mixer(subject: Loadable, layer: Layer) -> bool:
    """Mamba's input layer is five merged ones, and layers.quantization.fp8 wants even the last in whole blocks."""
    return _kind(subject) == "nemotron_h" and _last(layer.weight.layer) == "in_proj" and layer.is_partial(0)


def _are_integer_experts_of(*kinds: str) -> Callable[[Loadable, Layer], bool]:
    return lambda subject, layer: _kind(subject) in kinds and layer.format.element.integer and is_expert(layer)


def _stack_beside_single_experts(subject: Loadable) -> str | None:
    """Once these classes have met a stack, they look for nothing else."""
    if _kind(subject) in ("qwen3_vl_moe", "qwen3_5_moe", "qwen3_5_moe_text") and any(map(is_expert, _served(subject))):
        for weight in subject.weights:
            if stacked_experts(weight) and not _is_draft(subject, weight):
                return weight.layer
    return None


def _unlike_shared_expert(subject: Loadable) -> str | None:
    assert subject.layout is not None
    schemes = {any_expert(layer.weight.layer): layer.scheme for layer in subject.kinds}
    # Some configs tell these classes of a dense shared expert, and it then stays apart.
    notices_dense = _kind(subject) != "glm4_moe" and (
        subject.layout.name in _COMPRESSED or any(scheme.format.name == "nvfp4" for scheme in schemes.values())
    )
    for weight in subject.weights:
        if ".shared_expert" in weight.name and weight.name.endswith(".weight") and not _is_draft(subject, weight):
            shared = schemes.get(weight.layer)
            routed = schemes.get(re.sub(r"shared_experts?", "experts.0", weight.layer))
            is_noticed = notices_dense and (shared is None or routed is None or subject.layout.name in _MODELOPT)
            if _is_in_fused_experts(subject, weight.layer) and shared != routed and not is_noticed:
                return weight.layer
    return None


# Its schemes and kernels.


def _is_mix(subject: Loadable) -> bool:
    return bool(subject.stored_config and subject.stored_config.rules)


def _is_float8(layer: Layer) -> bool:
    return layer.format.element.name == "e4m3"


def _lacks_linear_scheme(layer: Layer) -> bool:
    if is_expert(layer):
        return False
    if layer.scheme.activations == "none":
        return _is_float8(layer) and layer.format.block[1] is not None
    return layer.format.element.name == "int4"


def _lacks_expert_scheme(subject: Loadable, layer: Layer) -> bool:
    if not is_expert(layer):
        return False
    format, activations = layer.format, layer.scheme.activations
    if format.element.integer:
        is_w4a8 = format.element.bits == 4 and format.block == (1, 128) and not format.zero_point
        return activations != "none" and not is_w4a8
    if not _is_float8(layer):
        return False
    if activations == "none" or format.granularity == "group":
        return True
    inputs = {"tensor": "tensor", "channel": "token"}.get(format.granularity)
    return inputs is not None and inputs not in _input_strategies(subject.config, format.granularity)


def _is_fused_static_int8(layer: Layer) -> bool:
    is_static_int8 = layer.format.element.name == "int8" and layer.scheme.activations.startswith("static")
    return is_static_int8 and _fused_name(layer.weight.layer) != layer.weight.layer


def _input_strategies(config: Mapping[str, Any], of_weights: str) -> list[object]:
    """A scheme does not say whether its inputs have a scale for each token or one for all."""
    strategies = []
    for group in (config.get("config_groups") or {}).values():
        weights, inputs = group.get("weights") or {}, group.get("input_activations") or {}
        if weights.get("type") == "float" and weights.get("strategy") == of_weights:
            strategies.append(inputs.get("strategy"))
    return strategies or ["tensor", "token"]


def _are_integer_experts_in_a_mix(subject: Loadable, layer: Layer) -> bool:
    """Their methods look at the format of the whole config, not at their group's."""
    is_packed = layer.row.tag == "pack-quantized"
    return is_expert(layer) and is_packed and subject.config.get("format", layer.row.tag) != layer.row.tag


def _has_unusual_groups(layer: Layer) -> bool:
    return layer.format.element.integer and layer.format.block[1] not in (32, 64, 128, None)


def _lacks_marlin_type(layer: Layer) -> bool:
    """layers.quantization.gptq has no other kernel than Marlin."""
    is_gptq = layer.format.element.integer and "awq" not in layer.row.tag
    return is_gptq and (layer.format.zero_point or layer.format.element.bits < 4)


def _misfits_marlin(subject: Loadable) -> str | None:
    """layers.quantization.marlin_utils has tiles of 64x128. compressed-tensors pads rows, and also has 128x64."""
    assert subject.layout is not None
    rows: collections.Counter[str] = collections.Counter()
    columns = {}
    for layer in _served(subject):
        if layer.format.element.integer and layer.scheme.activations == "none" and not is_expert(layer):
            module = _fused_name(layer.weight.layer)
            rows[module] += layer.weight.matrix_shape[0]
            columns[module] = layer.weight.matrix_shape[1]
    for module, width in columns.items():
        if subject.layout.name in _COMPRESSED:
            fits = width % 128 == 0 or (width % 64 == 0 and ceil_div(rows[module], 64) % 2 == 0)
        else:
            fits = width % 128 == 0 and rows[module] % 64 == 0
        if not fits:
            return module
    return None


def _splits_a_block(layer: Layer) -> bool:
    """Inputs are quantized in whole groups, and a merged matrix must join at a block's edge. Others may end short."""
    name = layer.weight.layer
    is_merged = _last(name) in _MEMBERS or (_fused_name(name) != name and _last(name) != "kv_a_proj_with_mqa")
    return layer.is_partial(1) or (layer.is_partial(0) and is_merged)


def _blocks(subject: Loadable) -> list[Layer]:
    return [layer for layer in subject.kinds if layer.format.name == "fp8-block"]


def _is_mix_without_nvfp4(subject: Loadable) -> bool:
    """configs.model_config takes such a one for DeepSeek's W4A8."""
    return _is_mix(subject) and not any(layer.format.name == "nvfp4" for layer in subject.kinds)


_BLOCKS = ("fp8-block",)
_RULES: list[Rule | ModelRule] = [
    _NamingRule(
        tuple(_LOOKUPS),
        "looks up a module under a name for which the config gives the wrong format, or none",
        _misread_module,
        "runtime-config",
    ),
    _layer_rule((), "always builds some layers dense that are quantized here", _is_never_quantized),
    _layer_rule(
        _FP8, "drops this layout's block scales in Llama's loader; use compressed-tensors", _loses_block_scales
    ),
    _layer_rule((), "reorders Llama 4's query and key rows, but not their scales or packed codes", _is_left_unordered),
    ModelRule(
        (),
        "drops the experts of a text-only Llama 4",
        lambda subject: _kind(subject) == "llama4_text",
        "runtime-caveat",
    ),
    _layer_rule((), "cannot decode kv_b_proj from 4-bit floats or GPTQ's packing; skip it", _cannot_be_absorbed),
    _layer_rule((), "takes this indexer's key layer only dense or in FP8 blocks", _breaks_the_indexer),
    _layer_rule(_MODELOPT, "builds Qwen3-Next's q, k and v dense in NVFP4; skip them", _is_dense_in_qwen3_next),
    _layer_rule(_FP8, "refuses partial blocks down a Mamba input layer", _has_partial_mixer),
    _layer_rule(_COMPRESSED, "takes integer experts only with a gate", _are_integer_experts_of("nemotron_h")),
    _layer_rule(
        _GPTQ + _AWQ + _AUTO_ROUND,
        "may misread integer experts that have no gate",
        _are_integer_experts_of("nemotron_h"),
        WARNING,
    ),
    _layer_rule(
        _AWQ + _AUTO_ROUND,
        "has no kernel for experts with GELU in this layout",
        _are_integer_experts_of("gemma4", "gemma4_text"),
    ),
    _NamingRule((), "drops single experts where other blocks have dense stacks", _stack_beside_single_experts),
    _NamingRule(
        (),
        "needs --disable-shared-experts-fusion for a shared expert that is stored unlike the routed ones",
        _unlike_shared_expert,
        severity=WARNING,
    ),
    Rule(_COMPRESSED, (), "has no linear method for this format with these activations", _lacks_linear_scheme),
    _layer_rule(_COMPRESSED, "has no method for experts in this format with these activations", _lacks_expert_scheme),
    _layer_rule(_COMPRESSED, "takes packed integer experts only if all is so packed", _are_integer_experts_in_a_mix),
    Rule(_COMPRESSED, (), "has room for only one static INT8 input scale in a fused layer", _is_fused_static_int8),
    # With unequal scales, it encodes the members of a fused layer again, and as FP8.
    Rule(_COMPRESSED, ("int8-tensor",), "may misread INT8 with one scale per tensor", severity=WARNING),
    Rule(_COMPRESSED + _GPTQ + _AUTO_ROUND, (), "takes groups of 32, 64 or 128 only", _has_unusual_groups),
    Rule(_AWQ, (), "takes unusual groups only with --dtype float16, and not in experts", _has_unusual_groups, WARNING),
    Rule(_GPTQ + _AUTO_ROUND, (), "takes only symmetric GPTQ in 4 or 8 bits", _lacks_marlin_type),
    Rule(_GPTQ + _AWQ + _AUTO_ROUND, (), "refuses a short last group", has_partial_blocks),
    _NamingRule(_COMPRESSED + _GPTQ + _AUTO_ROUND, "has no integer kernel for some layers' shapes", _misfits_marlin),
    Rule(_COMPRESSED + _FP8, _BLOCKS, "refuses partial blocks across, or down a fused layer", _splits_a_block),
    Rule(
        _COMPRESSED + _FP8,
        _BLOCKS,
        "may have no kernel for blocks of this width",
        lambda layer: layer.format.block[1] not in (32, 64, 128),
        WARNING,
    ),
    ModelRule(_MODELOPT, "takes a mix only if some of it is NVFP4", _is_mix_without_nvfp4),
    ModelRule(_FP8, "needs activation_scheme", lambda subject: "activation_scheme" not in subject.config),
    ModelRule(
        _FP8,
        "expects one scale per tensor, since weight_block_size is absent",
        lambda subject: _blocks(subject) and not subject.config.get("weight_block_size"),
    ),
    ModelRule(
        _FP8,
        "takes blocks only with dynamic activations",
        lambda subject: _blocks(subject) and subject.config.get("activation_scheme") == "static",
    ),
    ModelRule(
        _FP8,
        "copies these exponent bytes into float32 by value",
        lambda subject: any(layer.scale_dtype == "U8" for layer in _blocks(subject)),
    ),
]
SGLANG = Runtime("SGLang", _RULES, version="1.0.1", read_for=tuple(_ARCHITECTURES), serves_diffusion=False, unserved=T5)
