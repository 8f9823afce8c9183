"""What each of its model classes does with the names in a checkpoint."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from narrowcast.formats.format import Scheme
from narrowcast.models.projections import (
    GATE,
    GATE_UP,
    KEY,
    QKV,
    UP,
    VALUE,
    any_expert,
    experts_module,
)
from narrowcast.models.sglang_names import KIMI_ENTRIES, MODULES, Renames, renamed
from narrowcast.runtimes.loadable import Layer, Loadable
from narrowcast.weights.weight import Weight

COMPRESSED, FP8, MODELOPT = ("compressed-tensors",), ("hf-fp8",), ("modelopt",)
GPTQ, AWQ, AUTO_ROUND = ("gptq",), ("awq",), ("auto-round",)


QKV_A, QKVZ, BA = "fused_qkv_a_proj_with_mqa", "in_proj_qkvz", "in_proj_ba"
MEMBERS = {
    QKV: ("q_proj", KEY, VALUE),
    GATE_UP: (GATE, UP),
    QKV_A: ("q_a_proj", "kv_a_proj_with_mqa"),
    QKVZ: ("in_proj_qkv", "in_proj_z"),
    BA: ("in_proj_b", "in_proj_a"),
}
USUAL = (QKV, GATE_UP)  # most matchers take these apart in any model


class SglangArchitecture(NamedTuple):
    """What a class of `models` does with the names in a checkpoint."""

    packed: tuple[str, ...] = ()  # the fused modules whose members its packed_modules_mapping lists
    modules: Renames = ()  # from a stored layer to the name that it asks the config about
    entries: Renames = ()  # what its hf_to_sglang_mapper does to the config's own entries
    dense: str = "(?!)"  # stored layers that it builds without asking
    is_llama: bool = False  # Llama's load_weights reads its language model
    has_gate: bool = True  # or else an up projection is merged with nothing
    fuses_experts: bool = True  # or else each of their layers is a module


_QWEN_ENTRIES = (
    (r"attn\.qkv", "attn.qkv_proj"),
    (r"^model\.visual\.", "visual."),
    (r"^model\.(language_model\.)?", "language_model.model."),
    (r"^lm_head\.", "language_model.lm_head."),
)
_LLAMA = SglangArchitecture(is_llama=True)
_DEEPSEEK = SglangArchitecture((QKV_A,))
_QWEN_3_5 = SglangArchitecture((*USUAL, QKVZ, BA), dense=r"visual\.")

ARCHITECTURES = {
    **dict.fromkeys(("llama", "mistral", "ministral3", "phi3"), _LLAMA),
    **dict.fromkeys(("qwen3", "qwen2_moe", "glm4", "glm4_moe", "granite", "olmo2"), SglangArchitecture()),
    **dict.fromkeys(("qwen2", "qwen3_moe", "qwen3_next", "gemma2", "gemma3_text"), SglangArchitecture(USUAL)),
    **dict.fromkeys(("deepseek_v2", "deepseek_v3", "deepseek_v32", "glm_moe_dsa"), _DEEPSEEK),
    **dict.fromkeys(("qwen3_5", "qwen3_5_text", "qwen3_5_moe", "qwen3_5_moe_text"), _QWEN_3_5),
    **dict.fromkeys(("qwen3_vl", "qwen3_vl_moe"), SglangArchitecture(entries=_QWEN_ENTRIES, dense=r"visual\.")),
    "qwen2_vl": SglangArchitecture((), MODULES["qwen2_vl"], _QWEN_ENTRIES),
    "qwen2_5_vl": SglangArchitecture((GATE_UP, f"self_attn.{QKV}"), MODULES["qwen2_5_vl"], _QWEN_ENTRIES),
    "mixtral": SglangArchitecture((), MODULES["mixtral"], dense="lm_head"),
    "minimax_m2": SglangArchitecture(USUAL, dense="lm_head"),
    "mistral3": SglangArchitecture((), MODULES["mistral3"], is_llama=True),
    "gemma3": SglangArchitecture(USUAL, MODULES["gemma3"], dense=r"lm_head|\.head\."),
    "gemma4_text": SglangArchitecture(USUAL, MODULES["gemma4_text"]),
    "gemma4": SglangArchitecture(USUAL, MODULES["gemma4"], dense=r"patch_embedder\."),
    "llama4": SglangArchitecture(USUAL, dense=r"vision_model\..*\.self_attn\."),
    "gpt_oss": SglangArchitecture(dense=r"\.self_attn\.|lm_head"),
    "kimi_k25": SglangArchitecture((QKV_A,), MODULES["kimi_k25"], KIMI_ENTRIES, dense=r"vision_tower\."),
    "nemotron_h": SglangArchitecture((QKV,), MODULES["nemotron_h"], MODULES["nemotron_h"], has_gate=False),
}
# model_loader.utils picks this class for Mixtral in some layouts.
_PLAIN_MIXTRAL = SglangArchitecture(dense="lm_head", fuses_experts=False)
# Tables, routers and projectors, which none of them quantizes.
_ALWAYS_DENSE = re.compile(
    r"(^|\.)(embed_tokens\w*|embeddings|pos_embed|position_embedding|gate|router|shared_expert_gate|weights_proj)$"
    r"|(multi_modal|mm)_projector\."
)


def kind_of(subject: Loadable) -> str:
    return next(iter(subject.model.kinds), "")


def architecture_of(subject: Loadable) -> SglangArchitecture | None:
    if kind_of(subject) == "mixtral" and subject.layout and subject.layout.name in MODELOPT + AUTO_ROUND:
        return _PLAIN_MIXTRAL
    return ARCHITECTURES.get(kind_of(subject))


def last_part(name: str) -> str:
    return name.rpartition(".")[2]


def fused_name(layer: str) -> str:
    """The module that SGLang merges a layer into, or else the layer itself."""
    for fused, members in MEMBERS.items():
        if last_part(layer) in members:
            return layer.removesuffix(last_part(layer)) + fused
    return layer


def is_draft(subject: Loadable, weight: Weight) -> bool:
    """Such layers are loaded only for speculative decoding."""
    return subject.model.is_in_any_draft(weight.layer)


def served_layers(subject: Loadable) -> Iterator[Layer]:
    return (layer for layer in subject.kinds if not is_draft(subject, layer.weight))


def is_built_dense(architecture: SglangArchitecture, layer: str) -> bool:
    return bool(_ALWAYS_DENSE.search(layer) or re.search(architecture.dense, layer))


def modules_of(subject: Loadable, architecture: SglangArchitecture) -> dict[str, Scheme | None]:
    """Each module that it asks the config about, with the scheme of its tensors."""
    schemes = {layer.weight.layer: layer.scheme for layer in subject.layers}
    firsts: dict[str, Weight] = {}
    for weight in subject.weights:
        is_stack = len(weight.shape) == 3 and experts_module(weight.layer)
        if is_stack or (len(weight.shape) == 2 and weight.name.endswith(".weight")):
            firsts.setdefault(any_expert(weight.layer), weight)

    modules: dict[str, Scheme | None] = {}
    for weight in firsts.values():
        if is_built_dense(architecture, weight.layer) or is_draft(subject, weight):
            continue
        if is_in_fused_indexer(subject, weight.layer) or is_in_fused_experts(subject, weight.layer):
            continue
        experts = experts_module(weight.layer) if architecture.fuses_experts else None
        name = renamed(experts or weight.layer, architecture.modules)
        if name.startswith("layers.") and not architecture.modules:  # an embedding model is stored bare
            name = f"model.{name}"
        is_alone = last_part(name) == UP and not architecture.has_gate
        if not is_alone and (last_part(name) != "kv_a_proj_with_mqa" or subject.model.setting("q_lora_rank")):
            name = fused_name(name)
        modules.setdefault(name, schemes.get(weight.layer))
    return modules


def is_in_fused_indexer(subject: Loadable, layer: str) -> bool:
    """layers.attention.dsa: with GLM-5's rotation, the indexer's keys are part of one dense matrix."""
    settings = ("indexer_rope_interleave", "index_fused_neox_rope")
    return layer.endswith(".indexer.wk") and any(map(subject.model.setting, settings))


def is_in_fused_experts(subject: Loadable, layer: str) -> bool:
    """Whether it is of a shared expert that SGLang would, by default, append to the routed ones."""
    if not re.search(r"\.mlp\.shared_experts?\.", layer):
        return False
    kind, setting = kind_of(subject), subject.model.setting
    if kind == "qwen3_next":
        return bool(setting("shared_expert_intermediate_size") == setting("moe_intermediate_size"))
    is_like_v3 = kind in ("deepseek_v3", "glm_moe_dsa") and setting("n_routed_experts") == 256
    return setting("n_shared_experts") == 1 and (kind == "glm4_moe" or is_like_v3)


def is_mix(subject: Loadable) -> bool:
    return bool(subject.stored_config and subject.stored_config.rules)
