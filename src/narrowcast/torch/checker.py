"""`WeightChecker`: whether a running model holds the weights that it should."""

import hashlib
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from narrowcast.codec.tensor import SLAB_VALUES, QuantizedTensor
from narrowcast.codec.threads import Scratch, thread_count
from narrowcast.errors import InvalidValueError, NarrowcastError, naming_errors
from narrowcast.formats.bits import Array, ceil_div
from narrowcast.formats.format import Block, BlockSize, Scheme
from narrowcast.formats.parts import part_block
from narrowcast.formats.registry import FORMATS
from narrowcast.layouts.live import Reading, Spec, find_reading
from narrowcast.layouts.packings.swizzle import unpack_ue8m0
from narrowcast.models.names import natural_order
from narrowcast.models.roles import LIVE_BUFFERS
from narrowcast.recipes.patterns import Patterns
from narrowcast.torch.layers.linear import QuantLinear
from narrowcast.torch.packed import Packed
from narrowcast.verify.diff.in_memory import as_array
from narrowcast.verify.diff.pairing import match_weights
from narrowcast.verify.diff.pairs import in_rows
from narrowcast.verify.diff.summary import report
from narrowcast.verify.diff.verdicts import Standard
from narrowcast.weights.weight import ArrayWeight, Weight

# These say how to read other tensors, which could not be compared without them.
_STRUCTURAL = ("group_index", "g_idx", "weight_shape")
_BLOCK_SETTINGS = ("block_size", "weight_block_size", "quant_method.quant_config.weight_block_size")
_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


@dataclass(frozen=True, eq=False)
class _Dense(ArrayWeight):
    tensor: Any

    def read(self, index: int, rows: slice, scratch: Scratch) -> Array:
        return as_array(self.tensor.reshape(-1, *self.matrix_shape)[index, rows])


@dataclass(frozen=True, eq=False)
class _Own(Weight):
    packed: Packed

    def read(self, index: int, rows: slice, scratch: Scratch) -> QuantizedTensor:
        return self.packed.rows(rows.start, rows.stop).numpy()


@dataclass(frozen=True, eq=False)
class _Foreign(Weight):
    """Another library's codes and scales."""

    reading: Reading
    tensors: Mapping[str, Tensor]

    def read(self, index: int, rows: slice, scratch: Scratch) -> QuantizedTensor:
        format, (height, cols) = self.reading.format, self.matrix_shape
        parts: dict[str, Any] = {}
        for part, tensor in self.tensors.items():
            tall = part_block(format, part)[0]
            matrix = tensor.reshape(self.count, ceil_div(height, tall or height), -1)[index]
            parts[part] = as_array(matrix[rows.start // tall : ceil_div(rows.stop, tall)] if tall else matrix)
        parts["codes"] = parts["codes"].view(np.uint8)
        if self.reading.packed_exponents:
            parts["scales"] = unpack_ue8m0(parts["scales"], format.grid(height, cols)[1], block_rows=1)
        parts["scales"] = parts["scales"].view(format.scale_type.dtype)
        if "outer_scale" in parts:
            parts["outer_scale"] = parts["outer_scale"].astype(np.float32)
        return QuantizedTensor(format, (rows.stop - rows.start, cols), divisors=self.reading.divisors, **parts)


class WeightChecker:
    """Take a `snapshot`, `scramble` the model, push its weights again, and `compare`: what was missed then shows.

    `skip` takes the patterns of `--skip`. `block_size` is for FP8 blocks whose size the modules do not state.
    """

    def __init__(
        self,
        model: nn.Module,
        *,
        skip: str | Sequence[str] = (),
        block_size: BlockSize | None = None,
        threads: int | None = None,
    ) -> None:
        if not isinstance(model, nn.Module):
            raise InvalidValueError(f"WeightChecker takes a torch.nn.Module, not a {type(model).__name__}.")
        self._model, self._threads = model, thread_count(threads)
        self._skips = Patterns([skip] if isinstance(skip, str) else skip)
        self._blocks = [] if block_size is None else [FORMATS["fp8-block"].with_options(block_size).block]
        self._snapshot: dict[str, Weight] | None = None

    def snapshot(self) -> None:
        """Keep a copy of every parameter and buffer, on the CPU and still packed."""
        self._snapshot = None  # never two copies at once
        copies: dict[int, Tensor] = {}

        def copy(tensor: Tensor) -> Tensor:
            if id(tensor) not in copies:  # tied weights are copied once
                copies[id(tensor)] = _local(tensor).to("cpu", copy=True)
            return copies[id(tensor)]

        self._snapshot = self._weights(copy)

    def scramble(self, *, seed: int = 0) -> None:
        """Overwrite, with finite noise and in place, everything that loading a state dict would restore."""
        generator = torch.Generator().manual_seed(seed)
        chosen = {
            id(tensor): tensor
            for _, module, tensors in self._modules()
            for name, tensor in tensors.items()
            if name not in module._non_persistent_buffers_set and not name.endswith(_STRUCTURAL)
        }
        with torch.inference_mode():
            for tensor in chosen.values():
                _scramble(_local(tensor), generator)

    def compare(self, *, exact: bool = False, allow_tuned: bool = False) -> dict[str, Any]:
        """The model against the snapshot, as the document of `narrowcast diff --json`. Look at its "ok"."""
        standard = Standard(exact, allow_tuned)
        if self._snapshot is None:
            raise NarrowcastError("There is nothing to compare with. Call snapshot() first.")
        return report(match_weights(self._snapshot, self._weights(_local)), standard, self._threads)

    def checksum(self) -> dict[str, Any]:
        """SHA-256 of each weight's values, and of them all. How a quantized weight encodes them does not count."""
        weights, scratch = self._weights(_local), Scratch()
        sums = {name: _checksum(weights[name], scratch) for name in natural_order(weights)}
        return {"version": 1, "checksum": hashlib.sha256(ascii(sums).encode()).hexdigest(), "tensors": sums}

    def _modules(self) -> Iterator[tuple[str, nn.Module, dict[str, Tensor]]]:
        for path, module in self._model.named_modules(remove_duplicate=False):
            prefix, tensors = f"{path}." if path else "", {}
            for name, tensor in (*module._parameters.items(), *module._buffers.items()):
                if tensor is None or _is_left_out(name, tensor) or self._skips.matching([path, prefix + name]):
                    continue
                if cause := _why_unreadable(tensor):
                    raise InvalidValueError(f"{prefix}{name}: {cause}, or leave it out with skip=.")
                tensors[name] = tensor
            yield prefix, module, tensors

    def _weights(self, take: Callable[[Tensor], Tensor]) -> dict[str, Weight]:
        weights: list[Weight] = []
        for prefix, module, given in self._modules():
            tensors = {name: take(tensor) for name, tensor in given.items()}
            weights += self._take_quantized(prefix, module, tensors)
            for name, tensor in tensors.items():
                tensor = tensor.view(torch.uint8) if _spec(tensor).dtype.startswith("float4") else tensor
                weights.append(_Dense(prefix + name, tuple(tensor.shape), tensor, dtype=_spec(tensor).dtype))
        if not weights:  # or else every comparison would pass
            raise InvalidValueError("The model has no parameters or buffers that are not skipped. Skip less.")
        return {weight.name: weight for weight in weights}

    def _take_quantized(self, prefix: str, module: nn.Module, tensors: dict[str, Tensor]) -> Iterator[Weight]:
        """Takes their tensors out of `tensors`. Whatever is left is compared exactly."""
        if isinstance(module, QuantLinear) and "codes" in tensors:
            held = module._packed().without("input_scale")
            if held.parts.keys() <= tensors.keys():
                packed = Packed(
                    held.format, held.shape, {name: tensors.pop(name) for name in held.parts}, held.divisors
                )
                step = held.format.block[0] or 1
                yield _Own(f"{prefix}weight", held.shape, packed, scheme=Scheme(held.format), row_step=step)
        specs, hints = {name: _spec(tensor) for name, tensor in tensors.items()}, self._hints(module)
        for name in specs:
            reading = find_reading(name, specs, hints)
            if reading and all(stored in tensors for stored in reading.parts.values()):
                parts = {part: tensors.pop(stored) for part, stored in reading.parts.items()}
                parts["codes"], step = parts["codes"].view(torch.uint8), reading.format.block[0] or 1
                scheme = Scheme(reading.format)
                yield _Foreign(prefix + reading.name, reading.shape, reading, parts, scheme=scheme, row_step=step)

    def _hints(self, module: nn.Module) -> list[Block]:
        settings = [_setting(module, path) for path in _BLOCK_SETTINGS]
        settings.append(_setting(self._model, "config.quantization_config.weight_block_size"))
        pairs = [size for size in settings if isinstance(size, tuple | list) and len(size) == 2]
        return self._blocks + [(r, c) for r, c in pairs if all(type(side) is int and side > 0 for side in (r, c))]


def _is_left_out(name: str, tensor: Tensor) -> bool:
    return any(mark in name for mark in LIVE_BUFFERS) or bool(getattr(tensor, "_skip_weight_check", False))


def _why_unreadable(tensor: Tensor) -> str | None:
    """Asked of every tensor before any is touched, so that `scramble` never stops halfway."""
    if nn.parameter.is_lazy(tensor):
        return "It has no values yet, being lazy. Run the model once"
    if tensor.is_meta:
        return "It has no values, being on the meta device. Load it"
    if tensor.layout != torch.strided or tensor.is_quantized or hasattr(_local(tensor), "__tensor_flatten__"):
        return "It is sparse, or wraps its values in a type of its own. Store them as plain tensors"
    return None


def _setting(holder: Any, path: str) -> Any:
    for name in path.split("."):
        holder = holder.get(name) if isinstance(holder, Mapping) else getattr(holder, name, None)
    return holder


def _local(tensor: Any) -> Tensor:
    """Of a distributed tensor, this rank's share."""
    local: Tensor = tensor.to_local() if hasattr(tensor, "to_local") else tensor
    return local.detach()


def _spec(tensor: Tensor) -> Spec:
    return Spec(str(tensor.dtype).removeprefix("torch."), tuple(tensor.shape))


def _scramble(tensor: Tensor, generator: torch.Generator) -> None:
    tensor = tensor if tensor.dim() else tensor[None]
    # An expanded axis repeats one place in memory, which can be written only once.
    tensor = tensor[tuple(slice(None) if stride else slice(1) for stride in tensor.stride())]
    if tensor.dtype == torch.bool:
        tensor.logical_not_()
        return
    tensor = torch.view_as_real(tensor) if tensor.is_complex() else tensor
    bits = tensor.view(_BITS[tensor.element_size()])
    for piece in torch.split(bits, max(1, SLAB_VALUES // max(1, math.prod(bits.shape[1:])))) if bits.numel() else ():
        # Bytes from 0x20 to 0x3f make a finite, positive number in every type.
        shape = (*piece.shape[:-1], piece.shape[-1] * piece.element_size())
        noise = torch.randint(0x20, 0x40, shape, generator=generator, dtype=torch.uint8).view(piece.dtype)
        noise = noise.to(piece.device)
        piece.copy_(torch.where(noise == piece, noise ^ 1, noise))


def _checksum(weight: Weight, scratch: Scratch) -> str:
    digest, view = hashlib.sha256(f"{weight.dtype or 'float32'} {weight.shape}".encode()), in_rows(weight) or weight
    with naming_errors(weight.name):
        for index, rows in view.slabs() if weight.size else ():
            slab = view.read(index, rows, scratch)
            if isinstance(slab, QuantizedTensor):
                values = scratch.array("decoded", slab.shape, np.float32)
                slab.decode_into(values)
                slab = np.add(values, np.float32(0), out=values)  # negative zero is zero
            digest.update(slab.reshape(-1).view(np.uint8).data)
    return digest.hexdigest()
