"""`load_model`: the transformers or diffusers model of a checkpoint in any layout, with its weights packed."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch

from narrowcast.checkpoint.source import Component, Source, open_source
from narrowcast.codec.tensor import dense_type
from narrowcast.containers.entry import DTYPES
from narrowcast.errors import InvalidValueError
from narrowcast.extras import require
from narrowcast.io.locating import Location
from narrowcast.models.model_map import ModelMap
from narrowcast.torch.loading.configs import document_of, hub_arguments, without_quantization
from narrowcast.torch.loading.consolidated import as_transformers_has_it
from narrowcast.torch.loading.request import BaseNarrowcastConfig, LoadRequest
from narrowcast.torch.loading.session import STRATEGIES, unknown_model

# Options of `from_pretrained` that would be ignored or overridden, since narrowcast finds and reads the files.
_INSTEAD = {
    "torch_dtype": "Give it as dtype.",
    "revision": "Give the source as org/name@revision.",
    "token": "Log in to the hub, or set HF_TOKEN.",
    "cache_dir": "Set HF_HUB_CACHE.",
    "local_files_only": "Set HF_HUB_OFFLINE=1.",
    "trust_remote_code": "For a model with code of its own, use from_pretrained with NarrowcastConfig.",
    **dict.fromkeys(("subfolder", "variant", "gguf_file"), "Give the path of that folder or file as the source."),
    **dict.fromkeys(("force_download", "state_dict"), "Leave it out."),
    **dict.fromkeys(("output_loading_info", "ignore_mismatched_sizes"), "Weights that do not fit are an error."),
}


def load_model(
    src: Location,
    *,
    dtype: torch.dtype | str | None = None,
    device_map: Any = None,
    config: Any = None,
    quantize_activations: bool = True,
    quantization_config: BaseNarrowcastConfig | None = None,
    from_layout: str | None = None,
    **options: Any,
) -> Any:
    """Load a model, or a diffusers pipeline, without ever holding its quantized weights dense.

    `config` is for a source that has none: a config object, a dict, or the path of a config.json or its folder.
    `quantization_config` quantizes a dense source while it loads, and must agree with a quantized one.
    Further options go to transformers' `from_pretrained`; diffusers models take `max_memory` and `offload_folder`.
    """
    for name, value in options.items():
        if name in _INSTEAD and value:
            raise InvalidValueError(f"load_model takes no {name}. {_INSTEAD[name]}")
    options = {name: value for name, value in options.items() if name not in _INSTEAD}
    if not isinstance(quantization_config, BaseNarrowcastConfig | None):
        raise InvalidValueError(
            f"quantization_config is a {type(quantization_config).__name__}. Give one such as NarrowcastConfig('fp8')."
        )
    source = open_source(src, from_layout).require_sound()
    request = quantization_config.request if quantization_config else LoadRequest(None)
    request = replace(request, quantize_activations=quantize_activations and request.quantize_activations)
    wanted = None if dtype in (None, "auto") else getattr(torch, dense_type(dtype).name)
    if source.components[0].folder:
        if config is not None or quantization_config or isinstance(device_map, Mapping) or device_map in STRATEGIES:
            raise InvalidValueError(
                f"{source.label} is a pipeline, but a config, a quantization config or a map over devices is for one "
                "model. Load each component's folder on its own, and pass the models to the pipeline's from_pretrained."
            )
        return _pipeline(source, wanted, device_map, request, options)
    if source.components[0].files.is_consolidated:
        source.components[0] = as_transformers_has_it(source.components[0])
    document = _known_config(source.components[0], config)
    if config is not None:
        source.components[0].model = ModelMap(document, source.components[0].weights.keys())
    model = _model(source.fetch_and_warn().components[0], document, wanted, device_map, request, options)
    if "generation_config.json" in source.side_files and getattr(model, "generation_config", None) is not None:
        document = source.side_files["generation_config.json"].read_json()
        model.generation_config = type(model.generation_config).from_dict(document)
    return model


def load_component(component: Component, dtype: torch.dtype) -> Any:
    """One model of a source that is open already, with its inputs unrounded."""
    request = replace(LoadRequest(None), quantize_activations=False)
    return _model(component, _known_config(component, None), dtype, None, request, {})


def _pipeline(source: Source, dtype: torch.dtype | None, device: Any, request: LoadRequest, options: Any) -> Any:
    # Given to DiffusionPipeline itself, optional components would be ignored.
    name = source.side_files["model_index.json"].read_json().get("_class_name")
    if (kind := getattr(require("diffusers"), str(name), None)) is None:
        raise unknown_model(source.label, name, "diffusers")
    documents = {component: _known_config(component, None) for component in source.components if component.layout}
    source.fetch(source.side_files.values()).fetch_and_warn()
    models = {c.folder: _model(c, document, dtype, device, request, options) for c, document in documents.items()}
    dtype = dtype or next((model.dtype for model in models.values()), None)
    pipeline = kind.from_pretrained(**hub_arguments(source), dtype=dtype, **models)
    return pipeline if device is None else pipeline.to(device)


def _known_config(component: Component, config: Any) -> dict[str, Any]:
    """The model's config, once it is clear that a library can build it."""
    label = component.files.label
    document = without_quantization(component.files.config if config is None else document_of(config))
    if "model_type" not in document and "_class_name" not in document:
        raise InvalidValueError(
            f"{label}: No config says what kind of model this is. Pass config= with the path of its config.json."
        )
    transformers = require("transformers")
    if "model_type" in document and document["model_type"] not in transformers.CONFIG_MAPPING:
        raise unknown_model(label, document["model_type"], "transformers")
    if "model_type" not in document and not hasattr(require("diffusers"), str(document["_class_name"])):
        raise unknown_model(label, document["_class_name"], "diffusers")
    return document


def _model(
    component: Component, document: Any, dtype: torch.dtype | None, device_map: Any, request: LoadRequest, options: Any
) -> Any:
    dtype = dtype or getattr(torch, DTYPES[component.dtype].name)
    if "model_type" in document:
        from narrowcast.torch.integrations import for_transformers

        return for_transformers.load(component, document, dtype, device_map, request, options)
    from narrowcast.torch.integrations import for_diffusers

    return for_diffusers.load(component, document, dtype, device_map, request, options)
