"""Which runtimes load a planned component, and what to tell the user about those that would not."""

from collections.abc import Iterator

from narrowcast.containers.entry import DTYPES
from narrowcast.formats.format import Scheme
from narrowcast.layouts.row import MODEL, SERVERS
from narrowcast.layouts.runtimes import Layer, caveats_met
from narrowcast.matching.outlines import OutlineIndex
from narrowcast.models.model_map import as_first_expert, looks_like_experts, single_expert
from narrowcast.plan.steps import ComponentPlan
from narrowcast.weights.weight import Weight

_LANGUAGE_ONLY = {"transformers", *SERVERS, "TensorRT-LLM", "llama.cpp", "GPTQModel", "AutoAWQ", "vllm-ascend"}
_DIFFUSION_ONLY = {"ComfyUI-GGUF", "vllm-omni"}
DEQUANTIZE_ON_LOAD = "quantization_config=CompressedTensorsConfig(dequantize=True)"


def runtimes_of(planned: ComponentPlan) -> tuple[list[str], list[str]]:
    """The runtimes that load the result, and the warnings."""
    rows = list(dict.fromkeys(step.row for step in planned.steps if step.row))
    if not rows:
        return [], []
    assert planned.layout is not None
    model = planned.component.model
    unsuited = _LANGUAGE_ONLY if model.is_diffusion else _DIFFUSION_ONLY - {planned.layout.name}
    able = [name for name in rows[0].runtimes if name not in unsuited and all(name in s.runtimes for s in rows)]
    if model.family.transformers_only and "transformers" in able:
        able = ["transformers"]
    failures = [(runtime, text) for runtime, text in _failures(planned, able) if runtime not in unsuited]
    warnings = [*(f"{runtime} {text}." for runtime, text in failures), *_cautions(planned)]
    return [name for name in able if name not in dict(failures)], list(dict.fromkeys(warnings))


def lacks_plain_weights(planned: ComponentPlan) -> bool:
    """Whether transformers will look for a `.weight` that the output does not have."""
    packed = any(step.fields and step.fields[0].suffix == ".weight_packed" for step in planned.steps)
    return packed and planned.component.model.family.reads_weight


def layer_of(weight: Weight, scheme: Scheme, encoded: bool = False) -> Layer:
    """`encoded` says that the weight gets new codes, and so loses its group index."""
    expert = looks_like_experts(weight) or single_expert(weight.layer) is not None
    return Layer(weight.layer, scheme, weight.matrix_shape, expert, "group_index" in weight.parts and not encoded)


def _failures(planned: ComponentPlan, able: list[str]) -> Iterator[tuple[str, str]]:
    assert planned.layout is not None
    family = planned.component.model.family
    layers = [layer_of(step.weight, step.scheme, encoded=bool(step.encoding)) for step in planned.steps if step.scheme]
    for caveat, layer in caveats_met(planned.layout, layers).items():
        yield caveat.runtime, f"{caveat.text} ({layer.scheme.format.label}, such as {layer.name})"
    if family.stacked_experts and any(single_expert(layer.name) for layer in layers):
        for runtime in able if family.unserved_experts else ["transformers"]:
            yield runtime, f"does not load {family.name} experts that are stored one by one"
    if lacks_plain_weights(planned):
        yield "transformers", f"loads {family.name} with packed codes only when given {DEQUANTIZE_ON_LOAD}"


def _cautions(planned: ComponentPlan) -> Iterator[str]:
    assert planned.layout is not None
    name, model_type = planned.layout.name, DTYPES[planned.component.dtype].name
    for scheme, row in dict.fromkeys((s.scheme, s.row) for s in planned.steps if s.scheme and s.row):
        scales = scheme.format.scale_type
        if MODEL in row.scale_types and scales.mantissa_bits and model_type not in ("float32", scales.name):
            yield f"Loaders of {name} may round these {scales.name} scales to {model_type}."
        narrowed = planned.layout.narrows_scales_to
        if narrowed and (scheme.format.outer or (scales.dtype.itemsize > 1 and scales.name != narrowed)):
            yield f"{name} rounds these float scales to {narrowed} as it loads them, by up to 0.4%."
    if planned.layout.skips_by_substring and (pair := _caught_by_substring(planned)):
        yield f"Some vLLM versions match skip lists by substring, and would take {pair[1]} for the dense {pair[0]}."
    generates = planned.component.model.setting("is_encoder_decoder") and not planned.component.folder
    if name == "compressed-tensors" and generates:
        yield f"To generate with an encoder-decoder model, load it in transformers with {DEQUANTIZE_ON_LOAD}."


def _caught_by_substring(planned: ComponentPlan) -> tuple[str, str] | None:
    """A dense layer, and a quantized one whose name contains it."""
    matrices = [step for step in planned.steps if len(step.weight.shape) > 1 and step.weight.name.endswith(".weight")]
    # One expert stands for all of its block, which keeps the pairs few.
    layers = {as_first_expert(step.weight.layer): step.scheme for step in matrices}
    dense = [layer for layer, scheme in layers.items() if scheme is None]
    index = OutlineIndex()
    for number, part in enumerate(dense):
        index.add(part, number)
    for layer, scheme in layers.items():
        for number in index.fitting(layer) if scheme else ():
            if dense[number] in layer:
                return dense[number], layer
    return None
