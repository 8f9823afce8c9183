"""A diffusers denoiser whose linear layers read their weights from the checkpoint as they are called."""

from dataclasses import dataclass
from typing import Any

import diffusers
import torch
from accelerate import init_empty_weights  # type: ignore[import-untyped, unused-ignore]
from torch import nn

from narrowcast.checkpoint.source import Component
from narrowcast.errors import InvalidValueError
from narrowcast.models.names import DENOISER_PREFIX
from narrowcast.torch.integrations.for_diffusers import with_diffusers_names
from narrowcast.torch.layers.lazy_weight import LazyWeight
from narrowcast.torch.loading.configs import without_quantization
from narrowcast.torch.loading.in_place import kept_in_float32
from narrowcast.torch.loading.live_weights import read_dense
from narrowcast.torch.loading.session import unknown_model
from narrowcast.weights.weight import Weight

_CPU_ROOM = 1 << 30


class Room:
    """Bytes on the device, for weights that then need not be read again at every step."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        # A processor takes far longer to multiply by a weight than to read it. A GPU does not.
        self.left = torch.cuda.mem_get_info(device)[1] // 2 if device.type == "cuda" else _CPU_ROOM


@dataclass
class _OnDisk:
    weight: Weight
    room: Room
    kept: torch.Tensor | None = None

    def dequantize(self, dtype: torch.dtype | None = None) -> torch.Tensor:
        if self.kept is not None:
            return self.kept
        values = read_dense(self.weight).to(self.room.device).to(dtype)
        if values.nbytes <= self.room.left:
            self.room.left -= values.nbytes
            self.kept = values
        return values


class StreamedDenoiser:
    """The model that `source` describes, with the weights of `component`. Making one reads headers only."""

    def __init__(self, source: Component, component: Component) -> None:
        self.folder, self.label = source.folder, component.files.label
        self.model = _empty_model(source)
        self.linears = {name: own for name, own in self.model.named_modules() if isinstance(own, nn.Linear)}
        self.weights: dict[str, Weight] = {}
        for name, weight in with_diffusers_names(component).weights.items():
            if not component.model.is_bundled(name):
                self.weights[DENOISER_PREFIX.sub("", name)] = weight
        remedy = "Download it again." if component is source else f"Give a quantized copy of {source.files.label}."
        for name, expected in self.model.state_dict().items():
            if misfit := _misfit(self.weights.get(name), expected):
                needs = f"{type(self.model).__name__} needs {name}, of shape {list(expected.shape)}"
                raise InvalidValueError(f"{self.label}: {needs}, but {misfit}. {remedy}")

    def unused_matrices(self) -> set[str]:
        used = self.model.state_dict()
        return {name for name, weight in self.weights.items() if len(weight.shape) > 1 and name not in used}

    def load(self, dtype: torch.dtype, room: Room) -> None:
        """Read all but the linear layers' weights."""
        wide = set(kept_in_float32(self.model))
        for name, expected in self.model.state_dict().items():
            if name not in self.weights:
                continue
            path, _, attribute = name.rpartition(".")
            owner, own_type = self.model.get_submodule(path), expected.dtype
            if expected.is_floating_point():
                own_type = dtype if wide.isdisjoint(name.split(".")) else torch.float32
            value: torch.Tensor
            if path in self.linears and attribute == "weight":
                value = LazyWeight(_OnDisk(self.weights[name], room), tuple(expected.shape), own_type, room.device)
            else:
                value = read_dense(self.weights[name]).to(room.device, own_type).reshape(expected.shape)
            (owner._parameters if attribute in owner._parameters else owner._buffers)[attribute] = value
        for owner in self.model.modules():
            for attribute, buffer in list(owner.named_buffers(recurse=False)):
                owner._buffers[attribute] = buffer.to(room.device)


def _empty_model(source: Component) -> Any:
    document = without_quantization(source.files.config)
    kind: Any = getattr(diffusers, str(document.get("_class_name")), None)
    if not isinstance(kind, type) or not issubclass(kind, diffusers.ModelMixin):
        raise unknown_model(source.files.label, document.get("_class_name"), "diffusers")
    with init_empty_weights(include_buffers=False):
        return kind.from_config(document).eval().requires_grad_(False)  # type: ignore[no-untyped-call]


def _misfit(weight: Weight | None, expected: torch.Tensor) -> str | None:
    if weight is None:
        return "it is not in the files" if expected.is_meta else None
    # GGUF and native checkpoints may drop or add axes of tables and convolutions.
    fits = weight.shape == tuple(expected.shape) if expected.ndim == 2 else weight.size == expected.numel()
    return None if fits else f"it has the shape {list(weight.shape)}"
