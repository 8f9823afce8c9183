"""The valid checkpoints that transformers fails on."""

from collections.abc import Callable, Iterable

from narrowcast.errors import InvalidValueError
from narrowcast.findings import WARNING
from narrowcast.formats.format import Format
from narrowcast.layouts.layout import Layout
from narrowcast.layouts.row import LayoutRow
from narrowcast.models import facts, roles
from narrowcast.models.experts import is_stacked_in_transformers
from narrowcast.models.model_map import ModelMap
from narrowcast.models.projections import is_matrix, single_expert, stacked_experts
from narrowcast.runtimes.loadable import Layer, Loadable
from narrowcast.runtimes.runtime import ModelRule, Rule, Runtime, is_expert

DEQUANTIZE_ON_LOAD = "quantization_config=CompressedTensorsConfig(dequantize=True)"
T5 = ("t5", "mt5", "umt5", "longt5", "switch_transformers")

_COMPRESSED, _FP8 = ("compressed-tensors",), ("hf-fp8",)
_CAVEAT = "runtime-caveat"
_DECODED_TO_BFLOAT16 = ("nvfp4", "mxfp4", "mxfp6-e2m3", "mxfp8")
_BAD_FOR_EXPERTS = ("int8-channel", "int8-tensor", "mxfp8", "fp8-block")
# While these load, transformers touches each layer's `.weight`, which packed codes do not have.
_READ_WEIGHT = {*T5, "mamba", "mamba2", "falcon_mamba", "falcon", "gpt_bigcode", "nanochat"}


def _lacks_plain_weights(model: ModelMap, rows: Iterable[LayoutRow]) -> bool:
    return not _READ_WEIGHT.isdisjoint(model.kinds) and any(row.fields[0].suffix == ".weight_packed" for row in rows)


def require_some_loader(label: str, model: ModelMap, rows: Iterable[LayoutRow]) -> None:
    """For a layout that the user did not choose. No other runtime serves T5."""
    if _lacks_plain_weights(model, rows) and any(kind in T5 for kind in model.kinds):
        raise InvalidValueError(
            f"{label}: transformers fails to load T5 with packed codes. Choose an 8-bit format, "
            f"or pass --layout compressed-tensors and load the result with {DEQUANTIZE_ON_LOAD}."
        )


def _is_asymmetric_expert(layer: Layer) -> bool:
    return is_expert(layer) and layer.format.zero_point


def _is_unpacked_expert(layer: Layer) -> bool:
    return is_expert(layer) and layer.row.tag != "pack-quantized"


def _rounds_partial_inputs(layer: Layer) -> bool:
    return layer.scheme.activations != "none" and layer.is_partial(1)


def _misreads_partial_blocks(layer: Layer) -> bool:
    """It takes a block's size from the shapes, which is right only for a single partial one."""
    sizes = zip(layer.weight.matrix_shape, layer.format.block, strict=True)
    return any(block and size > block and size % block for size, block in sizes)


def _unstacks(subject: Loadable) -> bool:
    return subject.layout is not None and unstacks(subject.model, subject.layout)


def unstacks(model: ModelMap, layout: Layout) -> bool:
    """Whether it builds each expert as linear layers in this layout, and so takes no stacks, not even dense ones."""
    return not set(layout.methods).isdisjoint(model.loaders[facts.TRANSFORMERS].language.unstacks)


def _on_experts(formats: tuple[str, ...], text: str, applies: Callable[[Layer], bool]) -> Rule:
    return Rule(_COMPRESSED, formats, text, applies, unless=_unstacks)


def _lacks_stacks(subject: Loadable) -> bool:
    if _unstacks(subject):
        return False
    for layer in subject.kinds:
        if (expert := single_expert(layer.weight.layer)) and is_stacked_in_transformers(expert[0], subject.model):
            return True
    return False


def _keeps_stacks_it_cannot_take(subject: Loadable) -> bool:
    return _unstacks(subject) and any(map(stacked_experts, subject.weights))


def _quantizes_another_module(subject: Loadable) -> bool:
    """Such as a router, whose codes it takes for the values."""
    loader = subject.model.loaders[facts.TRANSFORMERS]
    for layer in subject.kinds:
        place = loader.place(layer.weight.layer)
        if place and place.kind == facts.OTHER and subject.model.role(layer.weight) is not roles.EMBEDDING:
            return True
    return False


def _misnames_experts(subject: Loadable) -> bool:
    loader, names = subject.model.loaders[facts.TRANSFORMERS], subject.model.family.expert_names
    for layer in subject.kinds:
        expert = None if loader.place(layer.weight.layer) else single_expert(layer.weight.layer)
        if expert and expert[2] not in names and loader.place(f"{expert[0]}.0.{names[0]}"):
            return True
    return False


def _expert_formats(subject: Loadable) -> set[Format]:
    return set() if _unstacks(subject) else {layer.format for layer in subject.kinds if is_expert(layer)}


def _drops_dense_parts(subject: Loadable) -> bool:
    """What it merges from several tensors goes through the experts' scheme, which passes dense ones only in FP8."""
    formats = _expert_formats(subject) or {subject.layers[0].format}
    if _unstacks(subject) or all(format.element.name == "e4m3" for format in formats):
        return False
    loader, quantized = subject.model.loaders[facts.TRANSFORMERS], subject.quantized_names
    firsts: dict[str, str] = {}  # by module
    for weight in subject.weights:
        if weight.layer not in quantized and is_matrix(weight) and weight.name.endswith(".weight"):
            place = None if stacked_experts(weight) else loader.place(weight.layer)
            pattern = facts.pattern_of(weight.layer)[0]
            for module in place.modules if place and place.kind in (facts.EXPERTS, facts.OTHER) else ():
                if firsts.setdefault(module, pattern) != pattern:
                    return True
    return False


def needs_bfloat16(model: ModelMap, dtype: str, layout: Layout, formats: Iterable[Format]) -> bool:
    """Whether a config that names bfloat16 is what lets it run a model of another type, at no cost to a scale."""
    is_meant = layout.name in _COMPRESSED and model.loaders[facts.TRANSFORMERS].is_known and dtype != "BF16"
    return is_meant and all(format.name in _DECODED_TO_BFLOAT16 for format in formats)


def _is_not_bfloat16(subject: Loadable) -> bool:
    if all(layer.format.name not in _DECODED_TO_BFLOAT16 for layer in subject.kinds):
        return False
    if declared := subject.model.setting("dtype") or subject.model.setting("torch_dtype"):
        return declared in ("float16", "float32")
    return all(weight.dtype != "BF16" for weight in subject.weights)  # it then goes by the tensors


SHORT_AUTO_ROUND_GROUP = Rule(
    ("auto-round",),
    ("int4",),
    "has no AutoRound kernel for a width that ends in a short group. Give --block-size 32",
    lambda layer: layer.is_partial(1),
)
_RULES: list[Rule | ModelRule] = [
    SHORT_AUTO_ROUND_GROUP,
    _on_experts(("nvfp4",), "drops the experts' tensor scale without an error, and computes noise", is_expert),
    _on_experts(_BAD_FOR_EXPERTS, "fails on, or misreads, experts in this format", _is_unpacked_expert),
    _on_experts(("int4",), "fails on experts with zero points", _is_asymmetric_expert),
    Rule(_COMPRESSED, ("fp8-block",), "fails in the forward pass", _rounds_partial_inputs),
    Rule(_FP8, ("fp8-tensor",), "ignores these scales without an error, and computes noise"),
    Rule(_FP8, ("fp8-block",), "fails on partial blocks, or misreads them silently", _misreads_partial_blocks),
    Rule(("gguf",), ("nvfp4",), "ignores the tensor scales in GGUF, and computes noise"),
    ModelRule((), "takes this model's experts only in dense stacks; give --skip experts", _lacks_stacks, _CAVEAT),
    ModelRule((), "takes this model's experts only one by one in this layout", _keeps_stacks_it_cannot_take, _CAVEAT),
    ModelRule((), "looks for this model's experts under other names, and makes new ones", _misnames_experts, _CAVEAT),
    ModelRule(
        _COMPRESSED + _FP8,
        "misreads quantized layers that are not linear",
        _quantizes_another_module,
        _CAVEAT,
    ),
    ModelRule(
        _COMPRESSED, "decodes all experts in one format", lambda subject: len(_expert_formats(subject)) > 1, _CAVEAT
    ),
    ModelRule(
        _COMPRESSED,
        "fails on dense tensors that it merges, such as experts, unless the format is FP8",
        _drops_dense_parts,
        _CAVEAT,
    ),
    ModelRule(
        _COMPRESSED,
        'decodes this format to bfloat16, so it runs this model only when given dtype="bfloat16"',
        _is_not_bfloat16,
        _CAVEAT,
        WARNING,
    ),
    ModelRule(
        (),
        f"loads this model with packed codes only when given {DEQUANTIZE_ON_LOAD}",
        lambda subject: _lacks_plain_weights(subject.model, (layer.row for layer in subject.kinds)),
        _CAVEAT,
        WARNING,
    ),
]
TRANSFORMERS = Runtime("transformers", _RULES, fuses=False, serves_diffusion=False, is_judged=True)
