"""Quantizing a model that is already in memory."""

import functools
from typing import Any, TypeVar

from torch import nn
from torch.nn.parameter import is_lazy

from narrowcast.errors import InvalidValueError, naming_errors
from narrowcast.torch.layers.linear import QuantLinear
from narrowcast.torch.loading.configs import config_of
from narrowcast.torch.loading.install import Installation
from narrowcast.torch.loading.live_weights import TensorWeight, component_of
from narrowcast.torch.loading.planning import decide, nothing_to_quantize
from narrowcast.torch.loading.request import LoadRequest, Names
from narrowcast.torch.loading.save import enable_saving
from narrowcast.torch.loading.slots import Places

Module = TypeVar("Module", bound=nn.Module)


def quantize_model(
    model: Module,
    spec: Any,
    *,
    layout: str | None = None,
    skip: Names = None,
    quantize_activations: bool = True,
    **options: Any,
) -> Module:
    """Quantize a model's linear layers and experts in place, as `narrowcast quantize` would its checkpoint.

    `spec` is a recipe or its file, and `options` are those of `narrowcast.build_quant_config`. Returns the model.
    """
    label = type(model).__name__
    request = LoadRequest.of(spec, layout=layout, skip=skip, quantize_activations=quantize_activations, **options)
    require_module(model)
    if isinstance(model, nn.Linear):
        raise InvalidValueError("A lone nn.Linear cannot be replaced in place. Use QuantLinear.from_linear.")
    component = component_of(label, config_of(model), _weights_of(model), None)
    decision = decide(component, Places(model, component.model.family), request, kept_in_float32(model))
    if request.config is None:
        return model
    if not decision.slots or decision.layout is None:
        raise nothing_to_quantize(label)
    Installation(model, decision.slots, decision.layout.name, quantize_activations).replace_in_place()
    enable_saving(model, decision.layout)
    return model


def _weights_of(model: nn.Module) -> list[TensorWeight]:
    weights = []
    for name, value in model.named_parameters(remove_duplicate=False):
        if not value.is_floating_point():
            continue
        if value.is_meta or is_lazy(value) or hasattr(value, "placements"):
            raise InvalidValueError(
                f"{name}: This weight is offloaded, sharded or not loaded. "
                "Quantize while loading instead, with NarrowcastConfig."
            )
        weights.append(TensorWeight.of(name, functools.partial(model.get_parameter, name)))
    return weights


def require_module(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise InvalidValueError(
            f"A {type(model).__name__} is no torch module. Of a pipeline, pass one model, such as pipeline.transformer."
        )


def kept_in_float32(model: nn.Module) -> list[str]:
    lists = (getattr(model, name, None) or () for name in ("_keep_in_fp32_modules", "_keep_in_fp32_modules_strict"))
    return [name for names in lists for name in ([names] if isinstance(names, str) else names)]


def set_activation_quantization(model: nn.Module, enabled: bool) -> None:
    """Whether layers round their inputs as their checkpoint declares. Off, only the weights are quantized."""
    require_module(model)
    for name, layer in model.named_modules():
        if isinstance(layer, QuantLinear):
            layer.quantize_activations = enabled
            with naming_errors(name or "QuantLinear"):
                layer._prepare_rounding()
