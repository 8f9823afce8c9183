"""What a component's plan says of itself: to the layout that writes its config, and to the judge of what loads."""

from dataclasses import replace
from typing import Any

from narrowcast.containers.entry import DTYPES, TensorSpec
from narrowcast.containers.model_files import CONFIG_KEYS, PARAMS_KEY
from narrowcast.formats.format import Scheme
from narrowcast.formats.registry import as_it_is_read
from narrowcast.layouts.config import OutputConfig, WrittenModel
from narrowcast.layouts.pieces import warnings_of_order
from narrowcast.models.declaring import to_declare_dense, towers_of
from narrowcast.models.experts import module_names
from narrowcast.models.model_map import ModelMap
from narrowcast.models.projections import looks_like_experts
from narrowcast.models.weight_keys import with_weight_keys
from narrowcast.plan.steps import ComponentPlan
from narrowcast.runtimes.loadable import Layer, Loadable


def output_config(planned: ComponentPlan) -> OutputConfig:
    """Its documents include the model's config."""
    own = planned.layout.write_config(_written_model(planned)) if planned.layout else OutputConfig()
    source = planned.component
    warnings = warnings_of_order(source.model, source.layout, planned.layout, source.weights.values())
    own = replace(own, warnings=[*own.warnings, *warnings])
    config = _cleaned(planned.component.files.config, planned.dtype)
    formats = {step.weight.layer: step.scheme.format for step in planned.steps if step.scheme}
    config = with_weight_keys(config, formats, planned.component.model)

    for key in planned.component.layout.config_keys if planned.component.layout else ():
        config.pop(key, None)
    config |= own.settings
    if planned.dtype and planned.quantizes:
        config.setdefault("dtype", DTYPES[planned.dtype].name)
    if own.quantization_config is not None:
        config["quantization_config"] = own.quantization_config
    documents, files = dict(own.documents), planned.component.files
    if files.is_consolidated:
        config.pop(PARAMS_KEY, None)
        if defaults := files.document("config.json"):  # vLLM takes from it what params.json leaves unsaid
            documents["config.json"] = _cleaned(defaults, planned.dtype)
    return replace(own, documents=documents | {files.config_name: config}) if config else own


def as_loadable(planned: ComponentPlan, written: OutputConfig, is_lone: bool = False) -> Loadable:
    component, layout, layers = planned.component, planned.layout, []
    last: object = None
    for step in planned.steps:
        if step.scheme and step.row:
            if (kind := (step.scheme, step.row, step.fields, bool(step.encoding))) != last:  # runs of them are alike
                dtypes = {field.part: output.dtype for field, output in zip(step.fields, step.outputs, strict=True)}
                scheme = Scheme(as_it_is_read(step.scheme.format), step.scheme.activations)
                last, stored_as = kind, (scheme, step.row, dtypes.get("scales"), bool(step.encoding))
            layers.append(Layer(step.weight, *stored_as))
    config = {**written.documents.get(layout.config_file, {}), **(written.quantization_config or {})} if layout else {}
    stored_config = layout.read_config(config, "The output") if layout and config else None
    weights = [step.weight for step in planned.steps]
    model, metadata = component.model, planned.placement.metadata if planned.placement else written.metadata
    if (planned.dtype or written.settings) and layers:
        model = ModelMap(written.documents[component.files.config_name], component.weights)
    return Loadable(
        component.files.label,
        model,
        layout,
        config,
        stored_config,
        weights,
        layers,
        gpu=planned.gpu,
        has_config_file=not is_lone,
        is_consolidated=component.files.is_consolidated,
        metadata=metadata,
    )


def _written_model(planned: ComponentPlan) -> WrittenModel:
    files, model = planned.component.files, planned.component.model
    tensors: list[TensorSpec] = []
    dense: list[str] = []
    quantized = {}
    for step in planned.steps:
        weight = step.weight
        tensors += step.outputs
        if step.scheme and step.row:
            quantized[weight.layer] = step.scheme, step.row
        elif names := module_names(weight, model.family):
            dense += names
        elif looks_like_experts(weight) or model.may_be_linear(weight):
            dense.append(weight.layer)
    exact, patterns = to_declare_dense(model, list(dict.fromkeys(dense)), quantized)
    reordered = any(step.action == "repack" and "group_index" in step.weight.parts for step in planned.steps)
    kv_cache = bool(planned.cache_steps)
    declared = exact, patterns, kv_cache, towers_of(exact), reordered
    return WrittenModel(files, model, tensors, quantized, *declared, planned.placement, planned.preset)


def _cleaned(config: dict[str, Any], dtype: str | None) -> dict[str, Any]:
    """Without what it says of the source's quantization, and with the new float type."""
    cleaned = {}
    for key, value in config.items():
        if dtype and value and key in ("dtype", "torch_dtype"):
            value = DTYPES[dtype].name
        if key not in CONFIG_KEYS:
            cleaned[key] = _cleaned(value, dtype) if isinstance(value, dict) else value
    return cleaned
