"""Stock transformers loads a checkpoint, and must hold the weights and give the logits of the dequantized model."""

import functools
import json
import tempfile
from pathlib import Path

import torch
import transformers
from compressed_tensors.quantization import disable_quantization
from transformers.quantizers.base import MODULES_TO_PATCH_FOR_QUANTIZATION

from narrowcast.checkpoint.source import open_source
from narrowcast.models.experts import out_by_in
from narrowcast.models.facts import pattern_of
from narrowcast.models.projections import stacked_experts

from judges import WrongDequantizeError
from judges.tracing import marked_copy, places_of
from support import quantization_config

NAME, VERSION = "transformers", transformers.__version__
# What every architecture is tried in. The popular ones are tried in all.
USUAL = r"compressed-tensors ((fp8-channel|fp8-block|int8-channel(?! with z)|int4)(?! act)|nvfp4)"
USUAL += r"|hf-fp8 fp8-block$|gpt-oss"
POPULAR = {
    *("llama", "mistral", "mixtral", "qwen2", "qwen3", "qwen3_moe", "qwen3_5", "qwen3_5_moe", "qwen2_5_vl", "qwen3_vl"),
    *("gemma2", "gemma3", "gemma3_text", "gemma4", "phi3", "deepseek_v3", "glm4_moe", "gpt_oss", "granite", "mistral3"),
}
TOKENS = torch.arange(24).mul(7).remainder(150).add(10)[None]
TOLERANCE = 0.03  # bfloat16 noise is about 0.01; a lost layer or scale gives far more
ROUNDING = 0.35  # what 4 bits may cost against the source


def warm_up():
    import compressed_tensors.compressors  # noqa: F401


def knows(model_class):
    return hasattr(transformers, model_class)


def is_spoilt_by_auto_round(source):
    """Its loader replaces transformers' classes of experts for good."""
    return any("experts" in name for name in reference(source)[1])


def class_of(folder):
    return getattr(transformers, json.loads(Path(folder, "config.json").read_text())["architectures"][0])


def facts(source):
    with tempfile.TemporaryDirectory() as folder:
        marks = marked_copy(source, folder)
        model = class_of(folder).from_pretrained(folder)

    def describe(path, module):
        if isinstance(module, torch.nn.Linear) and module.weight.ndim == 2:
            return "linear", path
        is_stack = any(parameter.ndim == 3 for parameter in module.parameters(recurse=False))
        return ("experts" if is_stack and not isinstance(module, torch.nn.Conv1d) else "other"), path

    layers = places_of(model, marks, describe)
    tied = model.get_expanded_tied_weights_keys(all_submodels=True)
    heads, unstacks = [], set()
    for path, module in model.named_modules():
        if isinstance(module, torch.nn.Linear) and f"{path}.weight" in tied and not pattern_of(path)[1]:
            heads.append(path)
        patch = MODULES_TO_PATCH_FOR_QUANTIZATION.get(type(module).__name__, {})
        unstacks.update(method.value for method in patch.get("quantization_methods", ()))
    return {
        "layers": layers,
        "prefix": model.base_model_prefix,
        "tied": {type(model).__name__: heads} if heads else {},
        "stacks": _stacks(source),
        "unstacks": sorted(unstacks),
    }


def _stacks(source):
    """Whether each stack of experts that transformers saved holds [in, out] matrices."""
    (component,) = open_source(source).components
    stacks = filter(stacked_experts, component.weights.values())
    return {pattern_of(w.name)[0]: out_by_in(w, component.weights, component.model).transposed for w in stacks}


def _logits(model):
    inputs = {"decoder_input_ids": TOKENS} if model.config.is_encoder_decoder else {}
    with torch.no_grad():
        return model.eval()(input_ids=TOKENS, use_cache=False, **inputs).logits.float()


def _run(folder, runs_on_text, **options):
    """The logits, the weights and the names that the loader made anew."""
    model, loading = class_of(folder).from_pretrained(folder, output_loading_info=True, **options)
    if not runs_on_text and hasattr(getattr(model, "hf_quantizer", None), "compressor"):
        model.hf_quantizer.compressor.decompress_model(model)  # as its first forward pass would
    logits = _logits(model) if runs_on_text else None
    if runs_on_text and hasattr(getattr(model, "hf_quantizer", None), "compressor") and _rounds_inputs(folder):
        # Rounding 4-bit inputs moves a random model's logits so far that a lost scale would hide in it.
        rounded, logits = logits, _logits(model.apply(disable_quantization))
        if not distance(rounded, logits) < 1:
            raise ValueError("with rounded inputs, the logits are unrelated")
    return logits, model.state_dict(), set(loading["missing_keys"])


@functools.lru_cache(maxsize=1)
def reference(source):
    """A model that needs an image or sound to run is judged by its weights alone."""
    try:
        result = _run(source, True)
    except (TypeError, ValueError, AttributeError):
        result = _run(source, False)
    if result[0] is not None and not result[0].isfinite().all():
        raise ValueError("the dense model's logits are not finite")
    if result[2]:
        raise ValueError(f"transformers does not find {min(result[2])} in what it saved")
    return result


def distance(actual, expected, of_rows=torch.median):
    """The relative error of a row: by default the median one, so that one token sent to another expert passes."""
    errors = (actual.float() - expected.float()).norm(dim=-1) / expected.float().norm(dim=-1).clamp(min=1e-12)
    return float(of_rows(errors.nan_to_num(9.0, 9.0)))


def _faults(result, expected, tolerance, of_rows):
    found = [f"{name} is made anew" for name in sorted(result[2])]
    for name, wanted in expected[1].items():
        actual = result[1].get(name)
        if actual is None or actual.shape != wanted.shape or not (wanted.is_floating_point() and wanted.numel()):
            continue
        if actual.element_size() == 1 and f"{name}_scale" in result[1]:  # auto-round keeps its codes; the logits tell
            continue
        if not torch.equal(actual.float(), wanted.float()) and distance(actual, wanted, of_rows) > tolerance:
            found.append(f"{name} has other values")
    return found


def _rounds_inputs(folder):
    return any(group["input_activations"] for group in quantization_config(folder)["config_groups"].values())


def problems(quantized, dequantized, source, **options):
    original, rounds_inputs = reference(source), "act_bits" in quantization_config(quantized)  # as auto-round does
    runs_on_text = original[0] is not None
    expected = _run(dequantized, runs_on_text)
    if faults := _faults(expected, original, ROUNDING, torch.median):
        raise WrongDequantizeError(f"after dequantize, {faults[0]}")
    result = _run(quantized, runs_on_text, **options)
    found = _faults(result, expected, TOLERANCE, torch.max)
    if runs_on_text and (error := distance(result[0], expected[0])) > (ROUNDING if rounds_inputs else TOLERANCE):
        found.append(f"the logits are off by {error:.2f} of their norm")
    return found
