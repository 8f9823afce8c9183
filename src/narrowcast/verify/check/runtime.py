"""One runtime's own rules: which rows of a layout it loads, its known failures, and what its config parser needs."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from narrowcast.checkpoint.source import Component
from narrowcast.errors import CheckpointError, parse_choice
from narrowcast.layouts.builtin.vllm_omni import is_flagged
from narrowcast.layouts.fields import Field
from narrowcast.layouts.layout import Layout
from narrowcast.layouts.packed import PackedWeight
from narrowcast.layouts.registry import LAYOUTS
from narrowcast.layouts.row import SERVERS, LayoutRow
from narrowcast.layouts.runtimes import caveats_met
from narrowcast.models.model_map import fused_group, single_expert
from narrowcast.plan.loaders import DEQUANTIZE_ON_LOAD, layer_of
from narrowcast.verify.check.findings import WARNING, Finding
from narrowcast.weights.weight import Weight

_DIFFUSION_RUNTIMES = ("ComfyUI", "ComfyUI-GGUF", "LightX2V", "MindIE", "vllm-omni")
_GGUF_ONLY = ("llama.cpp", "ComfyUI-GGUF")
_OMNI_KEYS = {
    *("quant_method", "activation_scheme", "ignored_layers", "weight_block_size", "num_bf16_fallback_layers"),
    *("w4a8_fallback_steps", "w4a8_fallback_layers", "require_smooth_scale", "mxfp4_scale_alg"),
}


def get_runtime(name: str) -> str:
    known = (runtime for layout in LAYOUTS.values() for row in layout.rows for runtime in row.runtimes)
    return parse_choice("runtime", name, dict.fromkeys(known))


class ConfigRule(NamedTuple):
    layout: str
    runtimes: tuple[str, ...]
    broken: Callable[[Mapping[str, Any], Component], object]
    text: str


def _has_blocks(component: Component) -> bool:
    return any(w.scheme and w.scheme.format.name == "fp8-block" for w in component.weights.values())


def _stores(component: Component, part: str, *dtypes: str) -> bool:
    stored = (pair for w in component.weights.values() if isinstance(w, PackedWeight) for pair in w.stored)
    return any(field.part == part and entry.dtype in dtypes for field, entry in stored)


def _lacks_nvfp4_keys(config: Mapping[str, Any], _: Component) -> bool:
    own = config.get("quantization")
    keys = {"kv_cache_quant_algo", "group_size", "exclude_modules"}
    return isinstance(own, dict) and own.get("quant_algo") == "NVFP4" and not keys <= own.keys()


def _catch_all_wins(_: Mapping[str, Any], component: Component) -> bool:
    usual = component.stored_config and component.stored_config.usual
    fused = (w.scheme for w in component.weights.values() if w.scheme and fused_group(w.layer) != w.layer)
    return bool(usual) and any(
        usual and (own.format.element, own.format.block) != (usual.format.element, usual.format.block) for own in fused
    )


_CONFIG_RULES = (
    ConfigRule("hf-fp8", SERVERS, lambda config, _: "activation_scheme" not in config, "needs activation_scheme"),
    ConfigRule(
        "hf-fp8",
        SERVERS,
        lambda config, c: _has_blocks(c) and not config.get("weight_block_size"),
        "expects one scale per tensor, since weight_block_size is absent",
    ),
    ConfigRule(
        "hf-fp8",
        SERVERS,
        lambda config, c: _has_blocks(c) and config.get("activation_scheme") == "static",
        "takes blocks only with dynamic activations",
    ),
    ConfigRule(
        "hf-fp8",
        SERVERS,
        lambda _, c: _has_blocks(c) and _stores(c, "scales", "U8"),
        "copies these exponent bytes into float32 by value",
    ),
    ConfigRule(
        "modelopt",
        ("vLLM",),
        _lacks_nvfp4_keys,
        "needs kv_cache_quant_algo, group_size and exclude_modules in hf_quant_config.json, even where null",
    ),
    ConfigRule("compressed-tensors", ("vLLM",), _catch_all_wins, "gives fused layers the catch-all group's scheme"),
    ConfigRule(
        "vllm-omni",
        ("vllm-omni",),
        lambda config, _: not is_flagged(config),
        "quantizes the codes a second time, since the config lacks its is_checkpoint_*serialized flag",
    ),
    ConfigRule(
        "vllm-omni",
        ("vllm-omni",),
        lambda config, _: any(key not in _OMNI_KEYS and not key.endswith("serialized") for key in config),
        "passes every key of the config to a constructor, and does not know some of these",
    ),
    ConfigRule(
        "vllm-omni",
        ("vllm-omni",),
        lambda _, c: _stores(c, "scales", "F8_E8M0"),
        "converts F8_E8M0 scales by value; it needs them as U8",
    ),
)


def check_runtime(component: Component, runtime: str) -> Iterator[Finding]:
    layout, label = component.layout, component.files.label
    quantized = [weight for weight in component.weights.values() if weight.scheme]
    if cause := _wrong_kind(component, runtime):
        yield Finding.of("runtime-unsupported", label, cause)
    elif layout and quantized:
        yield from _caveats(component, layout, quantized, runtime)
        # One weight stands for all that are stored alike, and each cause is given once, with its first tensor.
        kinds = {(weight.scheme, _fields(weight), weight.matrix_shape): weight for weight in reversed(quantized)}
        unloaded = (_unloaded(layout, weight, runtime) for weight in kinds.values())
        yield from {finding.cause: finding for finding in unloaded if finding}.values()
        config = layout.config_of(component.files)
        for rule in _CONFIG_RULES:
            if rule.layout == layout.name and runtime in rule.runtimes and rule.broken(config, component):
                yield Finding.of("runtime-config", label, f"{runtime} {rule.text}.")


def _wrong_kind(component: Component, runtime: str) -> str | None:
    """Why the runtime would not load it, whatever the formats of its layers."""
    layout = component.layout
    if runtime in _GGUF_ONLY and component.layout_name != "gguf":
        return f"{runtime} loads only GGUF files."
    if layout is None or not component.is_quantized:
        return None
    if component.model.is_diffusion and runtime not in _DIFFUSION_RUNTIMES:
        return f"{runtime} is not known to load a quantized diffusion model."
    has_rows = any(weight.scheme for weight in component.weights.values())  # K-quants and unscaled FP8 have none
    if not has_rows and not any(runtime in row.runtimes for row in layout.rows):
        return f"{runtime} is not known to load the {layout.name} layout."
    return None


def _caveats(component: Component, layout: Layout, quantized: list[Weight], runtime: str) -> Iterator[Finding]:
    layers = [layer_of(w, w.scheme)._replace(reordered=_is_reordered(w)) for w in quantized if w.scheme]
    family = component.model.family
    for caveat, layer in caveats_met(layout, layers).items():
        if caveat.runtime == runtime:
            cause = f"{runtime} {caveat.text} ({layer.scheme.format.label})."
            yield Finding.of("runtime-caveat", layer.name, cause, WARNING if caveat.text.startswith("may ") else None)
    single = next((layer.name for layer in layers if single_expert(layer.name)), None)
    if single and family.stacked_experts and (family.unserved_experts or runtime == "transformers"):
        yield Finding.of("runtime-caveat", single, f"{runtime} does not load {family.name} experts one by one.")
    packed = any(field.suffix == ".weight_packed" for weight in quantized for field in _fields(weight))
    if packed and family.reads_weight and runtime == "transformers":
        cause = f"transformers loads {family.name} with packed codes only when given {DEQUANTIZE_ON_LOAD}."
        yield Finding.of("runtime-caveat", component.files.label, cause, WARNING)


def _is_reordered(weight: Weight) -> bool:
    """GPTQ files have a group index even where it only counts upward. Reading drops such a one."""
    if "group_index" not in weight.parts:
        return False
    try:
        return "group_index" in next(weight.scan({"group_index"}))
    except CheckpointError:  # the scan reports it
        return False


def _fields(weight: Weight) -> tuple[Field, ...]:
    return tuple(field for field, _ in weight.stored) if isinstance(weight, PackedWeight) else ()


def _unloaded(layout: Layout, weight: Weight, runtime: str) -> Finding | None:
    assert weight.scheme is not None
    format, rows = weight.scheme.format, _rows_of(layout, weight)
    what = f"{format.label} in the {layout.name} layout"
    if able := [row for row in rows if runtime in row.runtimes]:
        misfits = [row.misfit(format, *weight.matrix_shape) for row in able if row.multiple != (1, 1)]
        if len(misfits) == len(able) and all(misfits):
            return Finding.of("runtime-caveat", weight.name, f"{runtime} cannot take this {what}: its {misfits[0]}.")
        return None
    if not any(row.runtimes for row in rows) and any(runtime in row.runtimes for row in layout.rows):
        return Finding.of("runtime-unknown", weight.name, f"Whether {runtime} loads this form of {what} is not known.")
    return Finding.of("runtime-unsupported", weight.name, f"{runtime} is not known to load {what}.")


def _rows_of(layout: Layout, weight: Weight) -> list[LayoutRow]:
    """The rows of the layout's table that describe the weight most closely."""
    assert weight.scheme is not None
    format, activations = weight.scheme
    names = {field.suffix for field in _fields(weight)}
    rows = [row for row in layout.rows if row.holds(format) and names <= {field.suffix for field in row.fields}]
    rows = [row for row in rows if _fields(weight)[:1] in ((), row.fields[:1])] or rows
    return [row for row in rows if activations in row.activations] or rows
