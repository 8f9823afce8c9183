"""`load_model`: the transformers or diffusers model of a checkpoint in any layout, with its weights packed."""

import os
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from narrowcast.checkpoint.source import Component, Location, open_source
from narrowcast.codec.tensor import dense_type
from narrowcast.containers.files import DTYPES, SourceFile
from narrowcast.errors import CheckpointError, InvalidValueError
from narrowcast.extras import require
from narrowcast.recipes import naming
from narrowcast.recipes.model import Model
from narrowcast.torch.planning import Request
from narrowcast.torch.quantizing import kept_in_float32
from narrowcast.torch.session import Session, Settings

_QUANTIZATION_KEYS = ("quantization_config", "compression_config")
_STRATEGIES = ("auto", "balanced", "balanced_low_0", "sequential")


def load_model(
    src: Location,
    *,
    dtype: torch.dtype | str | None = None,
    device_map: Any = None,
    config: Any = None,
    quantize_activations: bool = True,
    quantization_config: Settings | None = None,
    from_layout: str | None = None,
    **options: Any,
) -> Any:
    """Load a model, or a diffusers pipeline, without ever holding its quantized weights dense.

    `config` is for a source that has none: a config object, a dict, or the path of a config.json or its folder.
    `quantization_config` quantizes a dense source while it loads, and must agree with a quantized one.
    Further options go to transformers' `from_pretrained`; diffusers models take `max_memory` and `offload_folder`.
    """
    source = open_source(src, from_layout).require_sound()
    request = quantization_config.request if quantization_config else Request(None)
    request = replace(request, quantize_activations=quantize_activations and request.quantize_activations)
    wanted = None if dtype in (None, "auto") else getattr(torch, dense_type(dtype).name)
    if not source.components[0].folder:
        model = _load(source.components[0], config, wanted, device_map, request, options)
        if "generation_config.json" in source.side_files and getattr(model, "generation_config", None) is not None:
            document = source.side_files["generation_config.json"].read_json()
            model.generation_config = type(model.generation_config).from_dict(document)
        return model
    if config is not None or quantization_config or isinstance(device_map, Mapping) or device_map in _STRATEGIES:
        raise InvalidValueError(
            f"{source.label} is a pipeline, but a config, a quantization config or a map over devices is for one "
            "model. Load each component's folder on its own, and pass the models to the pipeline's from_pretrained."
        )
    # Given to DiffusionPipeline itself, optional components would be ignored.
    name = source.side_files["model_index.json"].read_json().get("_class_name")
    if (kind := getattr(require("diffusers"), str(name), None)) is None:
        raise _unknown(source.label, name, "diffusers")
    models = {c.folder: _load(c, None, wanted, device_map, request, options) for c in source.components if c.layout}
    folder, (hub_id, _, revision) = Path(src).expanduser(), source.label.partition("@")
    location = {"revision": revision or None} if not folder.is_dir() else {}
    wanted = wanted or next((model.dtype for model in models.values()), None)
    pipeline = kind.from_pretrained(hub_id if location else folder, dtype=wanted, **location, **models)
    return pipeline if device_map is None else pipeline.to(device_map)


def _load(
    component: Component, config: Any, dtype: torch.dtype | None, device_map: Any, request: Request, options: Any
) -> Any:
    label = component.bundle.label
    document = _without_quantization(component.bundle.config if config is None else _document(config))
    if "model_type" not in document and "_class_name" not in document:
        raise InvalidValueError(
            f"{label}: No config says what kind of model this is. Pass config= with the path of its config.json."
        )
    if config is not None:
        component.model = Model(document, component.weights.keys())
    dtype = dtype or getattr(torch, DTYPES[component.dtype].name)
    loader = _transformers_model if "model_type" in document else _diffusers_model
    return loader(component, document, dtype, device_map, request, **options)


def _document(config: Any) -> dict[str, Any]:
    if isinstance(config, str | os.PathLike):
        path = Path(config).expanduser()
        return SourceFile.local(path / "config.json" if path.is_dir() else path).read_json()
    if not isinstance(config, Mapping) and not hasattr(config, "to_dict"):
        raise InvalidValueError(f"config is a {type(config).__name__}. Give a model's config, a dict or a path.")
    return dict(config if isinstance(config, Mapping) else config.to_dict())


def _without_quantization(config: dict[str, Any]) -> dict[str, Any]:
    kept = ((key, value) for key, value in config.items() if key not in _QUANTIZATION_KEYS)
    return {key: _without_quantization(value) if isinstance(value, dict) else value for key, value in kept}


def _transformers_model(
    component: Component, document: dict[str, Any], dtype: Any, device_map: Any, request: Request, **options: Any
) -> Any:
    library, label = require("transformers"), component.bundle.label
    from narrowcast.torch.for_transformers import Handover, NarrowcastConfig

    if document["model_type"] not in library.CONFIG_MAPPING:
        raise _unknown(label, document["model_type"], "transformers")
    config = library.CONFIG_MAPPING[document["model_type"]].from_dict(document)
    named = (getattr(library, str(name), None) for name in document.get("architectures") or ())
    kind = next(filter(None, named), None) or library.MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config), None)
    if kind is None:
        raise _unknown(label, document.get("architectures") or document["model_type"], "transformers")
    quantization = NarrowcastConfig(None)
    quantization.request = request
    quantization._handover = handover = Handover(component, options.get("offload_folder"))
    model, report = kind.from_pretrained(
        None,
        config=config,
        state_dict=handover.state_dict,
        quantization_config=quantization,
        dtype=dtype,
        device_map=device_map,
        output_loading_info=True,
        ignore_mismatched_sizes=True,  # to raise an error of ours below
        **options,
    )
    _require_complete(label, report["missing_keys"], [entry[0] for entry in report["mismatched_keys"]])
    model.name_or_path = model.config.name_or_path = label
    return model


def _diffusers_model(
    component: Component,
    document: dict[str, Any],
    dtype: Any,
    device_map: Any,
    request: Request,
    max_memory: Any = None,
    offload_folder: str | None = None,
) -> Any:
    library, accelerate, label = require("diffusers"), require("accelerate"), component.bundle.label
    require("transformers")
    from narrowcast.torch.for_transformers import Deferred

    kind = getattr(library, str(document["_class_name"]), None)
    if not isinstance(kind, type) or not issubclass(kind, library.ModelMixin):
        raise _unknown(label, document["_class_name"], "diffusers")
    with accelerate.init_empty_weights():
        model = kind.from_config(document)  # type: ignore[attr-defined]
    wide = set(kept_in_float32(model))
    for name, parameter in model.named_parameters():
        if parameter.is_floating_point():
            parameter.data = parameter.data.to(dtype if wide.isdisjoint(name.split(".")) else torch.float32)

    rename = _to_diffusers(component)
    session = Session(model, component, request, lambda name: (rename(name), False))
    expected = model.state_dict()
    dense = {rename(name): weight for name, weight in component.weights.items() if name not in session.taken}
    packed = {slot.name for slot in session.installation.slots}
    _require_complete(
        label,
        expected.keys() - dense.keys(),
        [name for name in expected.keys() & dense.keys() - packed if expected[name].numel() != dense[name].size],
    )
    if device_map in _STRATEGIES:
        session.installation.show_sizes()
        whole = model._get_no_split_modules(device_map)
        device_map = accelerate.infer_auto_device_map(model, max_memory, no_split_module_classes=whole)
    elif device_map is not None and not isinstance(device_map, Mapping):
        device_map = {"": device_map}
    session.installation.drop_placeholders()
    values = {name: Deferred(dense[name])[...].to(old.dtype).reshape(old.shape) for name, old in expected.items()}
    model.load_state_dict(values, assign=True)
    if device_map is not None:
        if "disk" in device_map.values() and offload_folder is None:
            raise InvalidValueError(f"{label}: The device map leaves weights on disk. Give an offload_folder for them.")
        accelerate.dispatch_model(model, dict(device_map), offload_dir=offload_folder)
    session.finish(device_map, offload_folder)
    return model.eval()


def _to_diffusers(component: Component) -> Callable[[str], str]:
    family = component.model.family
    if naming.naming_of(component.weights, family) != "native":
        return str
    if not family.names:
        raise InvalidValueError(
            f"{component.bundle.label}: This {family.name} model has its authors' tensor names, and narrowcast has no "
            "map from them to those of diffusers. Start from the model's diffusers checkpoint."
        )
    return lambda name: naming.rename(name, family, "diffusers") or name


def _require_complete(label: str, missing: Collection[str], mismatched: Collection[str]) -> None:
    for names, cause in ((mismatched, "have another shape than the config gives them"), (missing, "are missing")):
        if names:
            raise CheckpointError(
                f"{label}: {len(names)} of the model's weights {cause}, such as {min(names)}. "
                "Check that the config belongs to these weights, or download the model again."
            )


def _unknown(label: str, kind: object, library: str) -> InvalidValueError:
    return InvalidValueError(
        f"{label}: This version of {library} has no model {kind}. Upgrade it. For a model with code of its own, "
        "use from_pretrained with NarrowcastConfig."
    )
