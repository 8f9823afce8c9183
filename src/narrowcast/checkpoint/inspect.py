"""`narrowcast.inspect_checkpoint`: what a checkpoint holds, from its headers."""

import math
from typing import Any

from narrowcast.checkpoint.source import Component, open_source
from narrowcast.codec.threads import collector_paused
from narrowcast.containers.entry import DTYPES
from narrowcast.io.locating import Location
from narrowcast.weights.weight import DenseWeight, Weight


@collector_paused()
def inspect_checkpoint(src: Location, *, from_layout: str | None = None) -> dict[str, Any]:
    """The document that `narrowcast inspect --json` prints."""
    source = open_source(src, from_layout).require_sound(only_headers=True)
    components = [_component(component) for component in source.components]
    tensors = [tensor for component in components for tensor in component.pop("tensors")]
    layouts = [component["layout"] for component in components if component["layout"] != "dense"]
    return {
        "source": source.label,
        "layout": ", ".join(dict.fromkeys(layouts)) or "dense",
        "bytes": source.weight_bytes,
        **_totals(tensors),
        "components": components,
        "warnings": [str(fault) for fault in source.faults],
        "tensors": tensors,
    }


def _component(component: Component) -> dict[str, Any]:
    tensors = [_tensor(component.prefix, weight) for weight in component.weights.values()]
    kinds: dict[tuple[Any, ...], list[dict[str, Any]]] = {}
    for weight, tensor in zip(component.weights.values(), tensors, strict=True):
        kinds.setdefault((weight.scheme, weight.dtype, tensor["format"]), []).append(tensor)
    config = component.files.config
    return {
        "name": component.folder,
        "model_type": config.get("model_type") or config.get("_class_name"),
        "layout": component.layout_name,
        "files": component.files.weight_files,
        "kv_cache_scales": len(component.contents.kv_scales),
        "formats": [
            {key: value for key, value in group[0].items() if key not in ("name", "shape", "bytes")}
            | {"count": len(group), "bytes": sum(tensor["bytes"] for tensor in group), **_totals(group)}
            for group in kinds.values()
        ],
        "tensors": tensors,
    }


def _tensor(prefix: str, weight: Weight) -> dict[str, Any]:
    scheme = weight.scheme
    described = {
        "name": prefix + weight.name,
        "shape": list(weight.shape),
        "format": scheme.format.name if scheme else weight.stored_as or DTYPES[weight.dtype or ""].name,
        "quantized": weight.was_quantized,
        "block": list(scheme.format.block) if scheme else None,
        "scale_type": scheme.format.scale_type.name if scheme else None,
        "zero_points": scheme is not None and scheme.format.zero_point,
        "activations": scheme.activations if scheme else None,
        "parameters": weight.size,
        "bytes": weight.stored_bytes,
    }
    if isinstance(weight, DenseWeight) and weight.entry.sub_byte:
        dtype, shape = weight.entry.sub_byte
        described |= {"shape": list(shape), "format": dtype.lower(), "parameters": math.prod(shape)}
    return described


def _totals(tensors: list[dict[str, Any]]) -> dict[str, Any]:
    parameters = sum(tensor["parameters"] for tensor in tensors)
    bits = 8 * sum(tensor["bytes"] for tensor in tensors) / max(parameters, 1)
    return {"parameters": parameters, "bits_per_weight": round(bits, 3)}
