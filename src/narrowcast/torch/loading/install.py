"""Putting packed layers in the place of a model's dense parameters, around whatever loads the rest of it."""

import copy
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
from torch import nn

from narrowcast.errors import naming_errors
from narrowcast.formats.bits import Array
from narrowcast.plan.steps import Step
from narrowcast.torch.layers.experts import QuantExpert, QuantExperts
from narrowcast.torch.layers.linear import QuantLinear
from narrowcast.torch.loading import parallel
from narrowcast.torch.loading.encoding import StepEncoder
from narrowcast.torch.loading.offload import Spill
from narrowcast.torch.loading.slots import WHOLE, Slot, SlotPiece
from narrowcast.torch.packed import Packed


class Installation:
    """A loader calls `vacate` on an empty model, loads the dense tensors as it would, and then calls `fill`."""

    def __init__(
        self, model: nn.Module, slots: Sequence[Slot], layout: str | None, quantize_activations: bool = True
    ) -> None:
        self.model, self.slots = model, slots
        self._layout, self._quantize_activations = layout, quantize_activations
        self._encoder = StepEncoder(step for slot in slots for step in slot.steps)
        self._dtypes = {slot.name: model.get_parameter(slot.name).dtype for slot in slots}
        self._hidden: Any = None
        self._spill: Spill | None = None
        self._spilled: list[tuple[QuantLinear, Packed, Step]] = []

    def vacate(self) -> None:
        """Each slot keeps an empty parameter for a parallel plan to shard, which no state dict shows."""
        for slot in self.slots:
            self._replace_owner(slot)

        def hide(_: nn.Module, state: dict[str, Any], prefix: str, __: object) -> None:
            for slot in self.slots:
                state.pop(prefix + slot.name, None)

        self._hidden = self.model.register_state_dict_post_hook(hide)  # type: ignore[no-untyped-call]

    def show_sizes(self) -> None:
        """Make those parameters as large as the packed weights, for whoever shares out memory."""
        for slot in self.slots:
            owner, attribute = self._owner(slot)
            size = sum(step.output_bytes or step.weight.stored_bytes for step in slot.steps)
            empty = torch.empty(size, dtype=torch.uint8, device="meta")
            owner._parameters[attribute] = nn.Parameter(empty, requires_grad=False)

    def drop_placeholders(self) -> None:
        for slot in self.slots:
            owner, attribute = self._owner(slot)
            owner._parameters.pop(attribute, None)

    def fill(self, device_map: Mapping[str, Any] | None, offload_folder: str | None = None) -> None:
        devices = {str(device) for device in (device_map or {}).values()}
        with ExitStack() as stack:
            if "disk" in devices:
                self._spill = stack.enter_context(Spill(offload_folder or _offload_folder(self.model)))
            for slot in self.slots:
                device = _device_of(slot.name, device_map or {})
                waits_on_cpu = str(device) == "cpu" and bool(devices - {"cpu", "disk"})  # and runs on an accelerator
                self._fill(slot, device, offloaded=device == "disk" or waits_on_cpu)
            for layer, receipt, step in self._spilled:
                assert self._spill is not None
                self._give(layer, self._spill.read(receipt), step, offloaded=True)
        self._hidden.remove()

    def replace_in_place(self) -> None:
        """For a model that has its weights. Each is let go as soon as its packed form exists."""
        for slot in self.slots:
            if not self.model.get_parameter(slot.name).detach().abs().amax().isfinite():
                self._encode(slot)  # to raise its error while the model is still whole
        for slot in self.slots:
            device, made = self.model.get_parameter(slot.name).device, self._encode(slot)
            self._replace_owner(slot)
            self._fill(slot, device, offloaded=False, made=made)

    def _encode(self, slot: Slot) -> dict[SlotPiece, Packed]:
        return {piece: self._encoder.matrix(*piece) for pieces in slot.experts.values() for piece in pieces.values()}

    def _owner(self, slot: Slot) -> tuple[nn.Module, str]:
        path, _, attribute = slot.name.rpartition(".")
        return self.model.get_submodule(path), attribute

    def _replace_owner(self, slot: Slot) -> None:
        owner: Any = self._owner(slot)[0]
        if slot.is_stack:
            if hasattr(config := getattr(owner, "config", None), "_experts_implementation"):
                # Only the module's own loop takes one expert at a time. A copy of the config keeps it chosen.
                owner.config = copy.copy(config)
                owner.config._experts_implementation_internal = "eager"
            owner._is_hf_initialized = True
            return
        layer = QuantLinear._awaiting(slot.shape[0], slot.shape[1], owner.bias, self._dtypes[slot.name])
        layer._parameters["weight"], layer.training = owner.weight, owner.training
        for hooks in (name for name in vars(owner) if name.startswith("_forward_")):
            setattr(layer, hooks, getattr(owner, hooks))
        if hasattr(owner, "_hf_hook"):
            from accelerate.hooks import add_hook_to_module  # type: ignore[import-untyped]

            add_hook_to_module(layer, owner._hf_hook)
        parent, _, name = slot.name.removesuffix(".weight").rpartition(".")
        setattr(self.model.get_submodule(parent), name, layer)

    def _fill(self, slot: Slot, device: Any, offloaded: bool, made: Mapping[SlotPiece, Packed] | None = None) -> None:
        owner, attribute = self._owner(slot)
        with naming_errors(slot.name):
            share = parallel.local_indices(owner._parameters.pop(attribute, None))

        def load(layer: QuantLinear, piece: SlotPiece, rows: Array | None, cols: Array | None) -> QuantLinear:
            packed = made[piece] if made else self._encoder.matrix(*piece)
            if rows is not None and cols is not None:
                with naming_errors(piece.step.weight.name):
                    packed = parallel.take(packed, rows, cols)
            if device == "disk" and self._spill:
                self._spilled.append((layer, self._spill.write(packed), piece.step))
            else:
                self._give(layer, packed.to(device), piece.step, offloaded)
            return layer

        if isinstance(owner, QuantLinear):
            load(owner, slot.experts[0][WHOLE], *(share or (None, None)))
            return
        numbers, rows, cols = share or (np.arange(slot.shape[0]), None, None)
        rows, cols = (cols, rows) if slot.transposed else (rows, cols)
        experts = []
        for pieces in (slot.experts[number] for number in numbers.tolist()):
            layers = {}
            for position, (name, piece) in enumerate(pieces.items()):
                layer = QuantLinear._awaiting(*piece.step.weight.matrix_shape, None, self._dtypes[slot.name])
                own = None if rows is None else _rows_of_piece(rows, position, len(pieces), layer.out_features, slot)
                layers[name] = load(layer, piece, own, cols)
            experts.append(QuantExpert(layers, slot.interleaved, slot.transposed))
        owner.add_module(attribute, QuantExperts(experts).train(owner.training))

    def _give(self, layer: QuantLinear, packed: Packed, step: Step, offloaded: bool) -> None:
        assert step.scheme is not None
        layer._hold(packed, step.scheme.activations, self._layout, offloaded)
        layer.quantize_activations = self._quantize_activations
        for hook in _hooks(layer):
            hook.offload_buffers = False  # accelerate has no copy of ours to fetch
        with naming_errors(step.weight.name):
            layer._prepare_rounding()


def _rows_of_piece(rows: Array, position: int, count: int, height: int, slot: Slot) -> Array:
    """Of rows of the `count` pieces joined, those that lie in the piece at `position`, by its own numbering."""
    pieces, own = (rows % count, rows // count) if slot.interleaved else np.divmod(rows, height)
    return np.asarray(own[pieces == position])


def _device_of(name: str, device_map: Mapping[str, Any]) -> Any:
    segments = name.split(".")
    prefixes = (".".join(segments[:count]) for count in range(len(segments), -1, -1))
    return next((device_map[prefix] for prefix in prefixes if prefix in device_map), "cpu")


def _hooks(module: nn.Module) -> list[Any]:
    hook = getattr(module, "_hf_hook", None)
    return [] if hook is None else list(getattr(hook, "hooks", [hook]))


def _offload_folder(model: nn.Module) -> str | None:
    """Loaders do not tell a quantizer this, but they tell accelerate."""
    for hook in (hook for module in model.modules() for hook in _hooks(module)):
        if folder := getattr(getattr(getattr(hook, "weights_map", None), "dataset", None), "save_folder", None):
            return str(folder)
    return None
