"""What its model classes do with some layers."""

import re
from collections.abc import Callable
from dataclasses import dataclass

from narrowcast.findings import Finding
from narrowcast.models.projections import (
    QKV,
    any_expert,
    stacked_experts,
)
from narrowcast.runtimes.loadable import Layer, Loadable
from narrowcast.runtimes.runtime import ModelRule, is_expert
from narrowcast.runtimes.sglang.architectures import (
    ARCHITECTURES,
    AUTO_ROUND,
    COMPRESSED,
    GPTQ,
    MEMBERS,
    MODELOPT,
    SglangArchitecture,
    architecture_of,
    is_built_dense,
    is_draft,
    is_in_fused_experts,
    is_in_fused_indexer,
    is_mix,
    kind_of,
    last_part,
    served_layers,
)


@dataclass(frozen=True)
class NamingRule(ModelRule):
    """Its `applies` gives the name of a layer or module at fault."""

    code: str = "runtime-caveat"

    def finding(self, subject: Loadable, runtime: str) -> Finding | None:
        name = self.applies(subject)
        if not name:
            return None
        return Finding.of(self.code, str(name), f"{runtime} {self.text} (such as {name}).", self.severity)


def layer_rule(
    layouts: tuple[str, ...], text: str, applies: Callable[[Loadable, Layer], object], severity: str | None = None
) -> ModelRule:
    """For a failure that depends on a layer and on its model."""

    def first(subject: Loadable) -> str | None:
        return next((layer.weight.layer for layer in served_layers(subject) if applies(subject, layer)), None)

    return NamingRule(layouts, text, first, severity=severity)


def is_never_quantized(subject: Loadable, layer: Layer) -> bool:
    architecture = architecture_of(subject)
    return architecture is not None and is_built_dense(architecture, layer.weight.layer)


def loses_block_scales(subject: Loadable, layer: Layer) -> bool:
    """models.llama renames weight_scale_inv, and then finds no parameter of the new name."""
    return ARCHITECTURES.get(kind_of(subject), SglangArchitecture()).is_llama and layer.format.granularity != "tensor"


def is_left_unordered(subject: Loadable, layer: Layer) -> bool:
    """models.mllama4 reorders each head's rows in a full-width tensor named weight, and in nothing else."""
    if kind_of(subject) != "llama4" or not re.search(r"language_model\..*\.[qk]_proj$", layer.weight.layer):
        return False
    rows, head = layer.format.block[0], subject.model.setting("head_dim")
    has_plain_codes = layer.format.element.bits == 8 and layer.row.fields[0].suffix == ".weight"
    return not has_plain_codes or (rows is not None and rows % (head if isinstance(head, int) and head else 128) != 0)


def cannot_be_absorbed(subject: Loadable, layer: Layer) -> bool:
    """models.deepseek_common decodes kv_b_proj itself, and takes any qweight for AWQ's."""
    if last_part(layer.weight.layer) != "kv_b_proj" or subject.layout is None:
        return False
    if layer.format.element.integer:
        return subject.layout.name in GPTQ + AUTO_ROUND and "awq" not in layer.row.tag
    return layer.format.element.bits < 8


def breaks_the_indexer(subject: Loadable, layer: Layer) -> bool:
    """models.deepseek_common decodes it by the blocks of the whole config, or else by 128x128."""
    return is_in_fused_indexer(subject, layer.weight.layer) and layer.format.name != "fp8-block"


def is_dense_in_qwen3_next(subject: Loadable, layer: Layer) -> bool:
    is_plain_nvfp4 = layer.format.name == "nvfp4" and not is_mix(subject)
    return kind_of(subject) == "qwen3_next" and is_plain_nvfp4 and last_part(layer.weight.layer) in MEMBERS[QKV]


def has_partial_mixer(subject: Loadable, layer: Layer) -> bool:
    """Mamba's input layer is five merged ones, and layers.quantization.fp8 wants even the last in whole blocks."""
    return kind_of(subject) == "nemotron_h" and last_part(layer.weight.layer) == "in_proj" and layer.is_partial(0)


def are_integer_experts_of(*kinds: str) -> Callable[[Loadable, Layer], bool]:
    return lambda subject, layer: kind_of(subject) in kinds and layer.format.element.integer and is_expert(layer)


def stack_beside_single_experts(subject: Loadable) -> str | None:
    """Once these classes have met a stack, they look for nothing else."""
    if kind_of(subject) in ("qwen3_vl_moe", "qwen3_5_moe", "qwen3_5_moe_text") and any(
        map(is_expert, served_layers(subject))
    ):
        for weight in subject.weights:
            if stacked_experts(weight) and not is_draft(subject, weight):
                return weight.layer
    return None


def unlike_shared_expert(subject: Loadable) -> str | None:
    assert subject.layout is not None
    schemes = {any_expert(layer.weight.layer): layer.scheme for layer in subject.kinds}
    # Some configs tell these classes of a dense shared expert, and it then stays apart.
    notices_dense = kind_of(subject) != "glm4_moe" and (
        subject.layout.name in COMPRESSED or any(scheme.format.name == "nvfp4" for scheme in schemes.values())
    )
    for weight in subject.weights:
        if ".shared_expert" in weight.name and weight.name.endswith(".weight") and not is_draft(subject, weight):
            shared = schemes.get(weight.layer)
            routed = schemes.get(re.sub(r"shared_experts?", "experts.0", weight.layer))
            is_noticed = notices_dense and (shared is None or routed is None or subject.layout.name in MODELOPT)
            if is_in_fused_experts(subject, weight.layer) and shared != routed and not is_noticed:
                return weight.layer
    return None
