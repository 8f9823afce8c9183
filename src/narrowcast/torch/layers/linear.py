"""A linear layer whose weights stay packed."""

import math
from dataclasses import replace
from typing import Any, NoReturn, Self

import torch
from torch import Tensor, nn

from narrowcast.codec.quantize import quantize
from narrowcast.codec.tensor import QuantizedTensor
from narrowcast.errors import CheckpointError, InvalidValueError, NarrowcastError, parse_choice
from narrowcast.formats.format import Format
from narrowcast.formats.parts import PARTS
from narrowcast.formats.registry import FORMATS, SHORT_NAMES
from narrowcast.kernels import linear
from narrowcast.torch import device_codec
from narrowcast.torch.layers import matmul
from narrowcast.torch.layers.input_rounding import SWITCH_OFF, InputRounding
from narrowcast.torch.layers.lazy_weight import LazyWeight, inference_only
from narrowcast.torch.packed import Packed

_SIGNATURE = "format"  # an entry of the state dict, without which a look-alike format's codes would load


class _Part(nn.Parameter):
    def requires_grad_(self, mode: bool = True) -> Self:
        if mode:
            raise inference_only()
        return self


class QuantLinear(nn.Module):
    """`y = x @ W.T + bias` with `W` quantized. For inference: gradients reach the inputs and the bias, never `W`.

    `activations` is "none", "dynamic", "static" or a format's name, as on the command line.
    """

    bias: nn.Parameter | None
    format: Format
    _is_plain = False  # its parts are parameters, and its inputs are neither smoothed nor rotated
    _hf_quantized_needs_local_tp = True  # transformers then hands it plain tensors under tensor parallelism
    _is_hf_initialized = True

    def __init__(self, weight: QuantizedTensor, bias: Tensor | None = None, *, activations: str = "none") -> None:
        if not isinstance(weight, QuantizedTensor) or len(weight.shape) != 2:
            raise InvalidValueError("QuantLinear takes one quantized [out, in] matrix, as narrowcast.quantize gives.")
        rows, cols = weight.matrix_shape
        if bias is not None and not (isinstance(bias, Tensor) and bias.is_floating_point() and bias.shape == (rows,)):
            raise InvalidValueError(f"The weight has {rows} rows. Give a bias that is a torch tensor of {rows} floats.")
        modes = ("none", "dynamic", "static", *FORMATS, *SHORT_NAMES)
        self._start(rows, cols, bias)
        self._hold(Packed.of(weight), parse_choice("activations", activations, modes), None)
        self._prepare_rounding()

    @classmethod
    def from_linear(cls, layer: nn.Linear, format: str, *, activations: str = "none", **options: Any) -> "QuantLinear":
        """The options are those of `narrowcast.quantize`."""
        if not isinstance(layer, nn.Linear):
            raise InvalidValueError(f"from_linear takes an nn.Linear, not {type(layer).__name__}.")
        made = cls(quantize(layer.weight, format, **options), layer.bias, activations=activations)
        return made.to(layer.weight.device, layer.weight.dtype)

    @classmethod
    def _awaiting(cls, rows: int, cols: int, bias: Tensor | None, dtype: torch.dtype) -> "QuantLinear":
        """A layer that a loader will give its weights to."""
        layer = cls.__new__(cls)
        layer._start(rows, cols, bias, dtype)
        return layer

    def _start(self, rows: int, cols: int, bias: Tensor | None, dtype: torch.dtype | None = None) -> None:
        super().__init__()
        self.out_features, self.in_features = rows, cols
        self.quantize_activations = True
        self._dtype = dtype or (torch.get_default_dtype() if bias is None else bias.dtype)
        self._held: tuple[str, ...] = ()
        if bias is not None and not isinstance(bias, nn.Parameter):
            bias = nn.Parameter(bias, requires_grad=False)
        self.register_parameter("bias", bias)

    def _hold(self, packed: Packed, activations: str, layout: str | None, offloaded: bool = False) -> None:
        """Offloaded parts are buffers, which accelerate leaves alone; they go to the inputs' device when needed."""
        self.format, self.activations, self._layout = packed.format, activations, layout
        self._shape, self._divisors = packed.shape, packed.divisors
        self._held = tuple(name for name in PARTS if name in packed.parts)
        self._rounding: InputRounding | None = None
        form = linear.form_of(packed.format, *packed.shape, "outer_scale" in packed.divisors)
        self._form = None if "group_index" in packed.parts else form
        self._is_plain = not (offloaded or packed.format.rotation or "smoothing" in packed.parts)
        for name in self._held:
            part = packed.parts[name].contiguous()
            if offloaded:
                self.register_buffer(name, part)
            else:
                self.register_parameter(name, _Part(part, requires_grad=False))

    def _prepare_rounding(self) -> InputRounding | None:
        if self.activations == "none" or not self.quantize_activations:
            return None
        if self._rounding is None:
            rounding = InputRounding.of(self.format, self.activations, self._layout)
            if rounding.static and not _has_input_scale(self._packed()):
                raise CheckpointError(
                    f"Its activations need a measured input scale, which is missing, zero or not finite. {SWITCH_OFF}"
                )
            self._rounding = rounding
        return self._rounding

    def _packed(self) -> Packed:
        holder: dict[str, Any] = self._parameters if "codes" in self._parameters else self._buffers
        return Packed(self.format, self._shape, {name: holder[name] for name in self._held}, self._divisors)

    @property
    def quantized(self) -> QuantizedTensor:
        """The packed weight, on the CPU."""
        return self._packed().numpy()

    @property
    def weight(self) -> Tensor:
        """For code that reads a linear layer's weight. It is decoded only if its values are used."""
        if not self._held:
            placeholder = self._parameters.get("weight")
            return placeholder if placeholder is not None else torch.empty(0, dtype=self._dtype, device="meta")
        return LazyWeight(self, self._shape, self._dtype, self._packed().device)

    def dequantize(self, dtype: torch.dtype | None = None) -> Tensor:
        packed, dtype = self._packed(), dtype or self._dtype
        out = torch.empty(packed.shape, dtype=dtype, device=packed.device)
        for rows, tile in matmul.tiles(self._form, packed, dtype):
            out[rows] = tile
        return out

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def forward(self, input: Tensor) -> Tensor:
        rows, cols = self._shape
        if input.shape[-1:] != (cols,) or not input.is_floating_point():
            raise InvalidValueError(
                f"This layer takes floats with {cols} features, but got {input.dtype} {list(input.shape)}."
            )
        if self._form and self._goes_straight(input) and (target := linear.active()):
            return matmul.fused(target, self._form, self._parameters, input, self._parameters["bias"], input.dtype)
        if input.device.type != "meta" and torch.is_autocast_enabled(input.device.type):
            input = input.to(torch.get_autocast_dtype(input.device.type))
        flat, bias = input.reshape(-1, cols), self._parameters["bias"]
        if torch.is_grad_enabled() and (flat.requires_grad or (bias is not None and bias.requires_grad)):
            out = _Product.apply(flat, bias, self)  # type: ignore[no-untyped-call]
        else:
            out = self._multiply(flat, bias)
        return out.view(*input.shape[:-1], rows)  # type: ignore[no-any-return]

    def _goes_straight(self, inputs: Tensor) -> bool:
        """Whether nothing is to be done before the native kernel. While generating, the rest costs as much as that."""
        if not self._is_plain or torch.is_grad_enabled() or torch.is_autocast_enabled("cpu"):
            return False
        if self.activations != "none" and self.quantize_activations:
            return False
        codes: Any = self._parameters["codes"]
        bias = self._parameters["bias"]
        is_few = 0 < inputs.numel() <= matmul.FUSED_TOKENS * self.in_features and inputs.dtype in matmul.TYPE_INDEX
        return is_few and inputs.is_cpu and codes.is_cpu and (bias is None or bias.dtype is inputs.dtype)

    def _multiply(self, inputs: Tensor, bias: Tensor | None) -> Tensor:
        packed, dtype, where = self._packed(), inputs.dtype, inputs.device
        if inputs.shape[0] == 0 or inputs.is_meta:
            return inputs.new_empty((inputs.shape[0], packed.shape[0]))
        if packed.device != where:
            packed = packed.to(where)
        if "smoothing" in packed.parts:
            inputs, packed = inputs * packed.floats("smoothing"), packed.without("smoothing")
        if size := packed.format.rotation:  # the inputs are rotated as the weights were, and only then rounded
            inputs, packed = device_codec.rotated(inputs, size), replace(packed, format=packed.format.unrotated)
        if rounding := self._prepare_rounding():
            scale, divides = packed.floats("input_scale") if rounding.static else None, "input_scale" in self._divisors
            is_fp8 = rounding.format.element.name == "e4m3" and rounding.format.block[1] is None
            if is_fp8 and matmul.has_scaled_matmul(where) and matmul.suits_scaled_matmul(packed):
                values, steps = rounding.split(inputs, scale, divides, rounding.search)
                return matmul.scaled_matmul(packed, values, steps, bias).to(dtype)
            inputs = rounding.simulate(inputs if dtype in matmul.TYPE_INDEX else inputs.float(), scale, divides)
        is_few = inputs.is_cpu and inputs.shape[0] <= matmul.FUSED_TOKENS and dtype in matmul.TYPE_INDEX
        if is_few and self._form and (target := linear.active()):
            bias = bias if bias is None or bias.dtype in matmul.TYPE_INDEX else bias.float()
            return matmul.fused(target, self._form, packed.parts, inputs, bias, dtype)
        return matmul.tiled(self._form, packed, inputs.to(dtype), bias)

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        if requires_grad:
            raise inference_only()
        return super().requires_grad_(False)

    def _apply(self, fn: Any, recurse: bool = True) -> Self:
        if fn(torch.empty(0, dtype=torch.uint8)).dtype != torch.uint8:
            raise NarrowcastError(
                "Module.type() would cast packed codes. Use Module.to(dtype), which leaves them alone."
            )
        self._dtype = fn(torch.empty(0, dtype=self._dtype)).dtype
        return super()._apply(fn, recurse)  # type: ignore[no-untyped-call,no-any-return]

    def _signature(self) -> bytes:
        format = self.format
        facts = format.element.name, format.block, format.scale_type.name, format.outer, sorted(self._divisors)
        rotation = f" rotated {format.rotation}" if format.rotation else ""
        return f"v1 {' '.join(map(str, facts))}{rotation}".encode()

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if self._held:
            destination[prefix + _SIGNATURE] = torch.tensor(list(self._signature()), dtype=torch.uint8)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any, **options: Any) -> None:
        found = state_dict.pop(prefix + _SIGNATURE, None)
        if prefix + "weight" in state_dict:
            _refuse(prefix, "is dense, but this layer is quantized", "Load it before quantizing the model.")
        if found is not None and bytes(found.tolist()) != self._signature():
            _refuse(prefix, f"is not in this layer's {self.format.label}", "Quantize the model as its source was.")
        super()._load_from_state_dict(state_dict, prefix, *rest, **options)
        self._rounding = None

    def extra_repr(self) -> str:
        sizes = f"in_features={self.in_features}, out_features={self.out_features}, bias={self.bias is not None}"
        return f"{sizes}, format={self.format.label}, activations={self.activations}" if self._held else sizes


class _Product(torch.autograd.Function):
    """Gradients pass straight through the rounding of inputs."""

    @staticmethod
    def forward(context: Any, inputs: Tensor, bias: Tensor | None, layer: QuantLinear) -> Tensor:
        context.layer = layer
        return layer._multiply(inputs.detach(), None if bias is None else bias.detach())

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
        for_inputs, for_bias, _ = context.needs_input_grad
        weights = context.layer.dequantize(gradient.dtype).to(gradient.device) if for_inputs else None
        return None if weights is None else gradient @ weights, gradient.sum(0) if for_bias else None, None


def _has_input_scale(packed: Packed) -> bool:
    if "input_scale" not in packed.parts:
        return False
    scale = packed.floats("input_scale")
    return scale.numel() == 1 and 0 < float(scale) < math.inf


def _refuse(prefix: str, cause: str, remedy: str) -> NoReturn:
    raise InvalidValueError(f"{prefix}weight: The state dict's weight {cause}. {remedy}")
