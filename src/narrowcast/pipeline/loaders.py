"""Which runtimes load a planned component, and what to tell the user about those that would not."""

from collections.abc import Iterator

from narrowcast.containers.files import DTYPES
from narrowcast.layouts.fields import Scheme
from narrowcast.layouts.runtimes import Layer, caveats_met
from narrowcast.layouts.storage import MODEL, SERVERS
from narrowcast.layouts.weights import Weight
from narrowcast.matching.outlines import OutlineIndex
from narrowcast.pipeline.steps import Outcome
from narrowcast.recipes.model import as_first_expert, looks_like_experts, single_expert

_LANGUAGE_ONLY = {"transformers", *SERVERS, "TensorRT-LLM", "llama.cpp", "GPTQModel", "AutoAWQ", "vllm-ascend"}
_DIFFUSION_ONLY = {"ComfyUI-GGUF", "vllm-omni"}
DEQUANTIZE_ON_LOAD = "quantization_config=CompressedTensorsConfig(dequantize=True)"


def runtimes_of(outcome: Outcome) -> tuple[list[str], list[str]]:
    """The runtimes that load the result, and the warnings."""
    storages = list(dict.fromkeys(step.storage for step in outcome.steps if step.storage))
    if not storages:
        return [], []
    assert outcome.layout is not None
    model = outcome.component.model
    unsuited = _LANGUAGE_ONLY if model.is_diffusion else _DIFFUSION_ONLY - {outcome.layout.name}
    able = [name for name in storages[0].runtimes if name not in unsuited and all(name in s.runtimes for s in storages)]
    if model.family.transformers_only and "transformers" in able:
        able = ["transformers"]
    failures = [(runtime, text) for runtime, text in _failures(outcome, able) if runtime not in unsuited]
    warnings = [*(f"{runtime} {text}." for runtime, text in failures), *_cautions(outcome)]
    return [name for name in able if name not in dict(failures)], list(dict.fromkeys(warnings))


def lacks_plain_weights(outcome: Outcome) -> bool:
    """Whether transformers will look for a `.weight` that the output does not have."""
    packed = any(step.fields and step.fields[0].suffix == ".weight_packed" for step in outcome.steps)
    return packed and outcome.component.model.family.reads_weight


def layer_of(weight: Weight, scheme: Scheme, encoded: bool = False) -> Layer:
    """`encoded` says that the weight gets new codes, and so loses its group index."""
    expert = looks_like_experts(weight) or single_expert(weight.layer) is not None
    return Layer(weight.layer, scheme, weight.matrix_shape, expert, "group_index" in weight.parts and not encoded)


def _failures(outcome: Outcome, able: list[str]) -> Iterator[tuple[str, str]]:
    assert outcome.layout is not None
    family = outcome.component.model.family
    layers = [layer_of(step.weight, step.scheme, encoded=bool(step.encoding)) for step in outcome.steps if step.scheme]
    for caveat, layer in caveats_met(outcome.layout, layers).items():
        yield caveat.runtime, f"{caveat.text} ({layer.scheme.format.label}, such as {layer.name})"
    if family.stacked_experts and any(single_expert(layer.name) for layer in layers):
        for runtime in able if family.unserved_experts else ["transformers"]:
            yield runtime, f"does not load {family.name} experts that are stored one by one"
    if lacks_plain_weights(outcome):
        yield "transformers", f"loads {family.name} with packed codes only when given {DEQUANTIZE_ON_LOAD}"


def _cautions(outcome: Outcome) -> Iterator[str]:
    assert outcome.layout is not None
    name, model_type = outcome.layout.name, DTYPES[outcome.component.dtype].name
    for scheme, storage in dict.fromkeys((s.scheme, s.storage) for s in outcome.steps if s.scheme and s.storage):
        scales = scheme.format.scale_type
        if MODEL in storage.scale_types and scales.mantissa_bits and model_type not in ("float32", scales.name):
            yield f"Loaders of {name} may round these {scales.name} scales to {model_type}."
        narrowed = outcome.layout.narrows_scales_to
        if narrowed and (scheme.format.outer or (scales.dtype.itemsize > 1 and scales.name != narrowed)):
            yield f"{name} rounds these float scales to {narrowed} as it loads them, by up to 0.4%."
    if outcome.layout.skips_by_substring and (pair := _caught_by_substring(outcome)):
        yield f"Some vLLM versions match skip lists by substring, and would take {pair[1]} for the dense {pair[0]}."
    generates = outcome.component.model.setting("is_encoder_decoder") and not outcome.component.folder
    if name == "compressed-tensors" and generates:
        yield f"To generate with an encoder-decoder model, load it in transformers with {DEQUANTIZE_ON_LOAD}."


def _caught_by_substring(outcome: Outcome) -> tuple[str, str] | None:
    """A dense layer, and a quantized one whose name contains it."""
    matrices = [step for step in outcome.steps if len(step.weight.shape) > 1 and step.weight.name.endswith(".weight")]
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
