"""Rounding a layer's inputs as an accelerator would before it multiplies."""

import math
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from narrowcast import kernels
from narrowcast.codec.scale_rules import Encoding
from narrowcast.codec.tensor import QuantizedTensor
from narrowcast.errors import InvalidValueError
from narrowcast.formats.format import CHANNEL, TENSOR, Format, block_shape
from narrowcast.formats.registry import FORMATS, format_names, format_of, get_format
from narrowcast.kernels.spec import Coding, ScaleSearch
from narrowcast.layouts.layout import InputConvention
from narrowcast.layouts.registry import LAYOUTS
from narrowcast.torch import device_codec
from narrowcast.torch.arrays import to_numpy

SWITCH_OFF = "Pass quantize_activations=False to run it with its inputs unrounded."


@dataclass(frozen=True)
class InputRounding:
    format: Format
    search: ScaleSearch
    rounding: str
    static: bool  # the layer's input scale is the only scale, or the one on top
    fixed_scale: float | None = None  # the only scale, whatever the inputs are

    @staticmethod
    def of(weights: Format, activations: str, layout: str | None) -> "InputRounding":
        format = _input_format(weights, activations)
        usual = LAYOUTS[layout].input_convention if layout in LAYOUTS else InputConvention()
        if usual.fp8_scale and activations == "dynamic" and weights.block == TENSOR and format.element.name != "int8":
            cast = replace(format, block=TENSOR)
            return InputRounding(cast, Encoding.of(cast, "max").search, "rint", False, usual.fp8_scale)
        rule, rounding = usual.mx_rule if format.scale_type.powers_of_two else "max", "rint"
        if format == FORMATS["mxfp4"]:
            rule, rounding = usual.mxfp4_rule or rule, usual.mxfp4_rounding
        search = Encoding.of(format, rule).search
        if format.element.name == "int8":
            search = search._replace(divisor=usual.int8_reach)
        return InputRounding(format, search, rounding, format.has_tensor_scale)

    def simulate(self, inputs: Tensor, scale: Tensor | None, divides: bool) -> Tensor:
        """The float32 values that `[tokens, in]` inputs are left with. `scale` is the layer's static one."""
        format, search = self.format, self.search
        if format.outer is not None and format.outer != TENSOR:
            block = block_shape(format.outer, *inputs.shape)
            scaled, outer = device_codec.take_out_outer_scales(inputs.float(), block, format.element)
            inner = replace(self, format=replace(format, outer=None)).simulate(scaled, None, False)
            return inner * device_codec.spread(outer, block, inputs.shape)
        if scale is not None and format.outer == TENSOR:
            search = search._replace(outer=float(scale), outer_divides=divides)
        if inputs.device.type == "cpu" and format.block != TENSOR:
            out = self._natively(inputs, search)
        else:
            values, steps = self.split(inputs, scale, divides, search)
            out = values * device_codec.spread(steps, format.block_shape(*inputs.shape), inputs.shape)
        if format.outer == TENSOR and inputs.shape[1] % (format.block[1] or 1) == 0:
            self._round_faint_blocks(inputs, out, 1 / search.outer if search.outer_divides else search.outer)
        return out

    def _round_faint_blocks(self, inputs: Tensor, out: Tensor, outer: float) -> None:
        """Our codec rounds a subnormal scale up. Runtimes round it to nearest, and so may lose the whole block."""
        kind, element = self.format.scale_type, self.format.element
        blocks = inputs.reshape(-1, self.format.block[1] or 1)
        scales = blocks.abs().amax(dim=1).float() / (element.highest * outer)
        if len(faint := (scales < 2.0 ** (1 - kind.bias)).nonzero()[:, 0]):
            steps = (scales[faint, None] / kind.smallest).round() * (kind.smallest * outer)
            units = (blocks[faint] / steps).nan_to_num()
            out.view(blocks.shape)[faint] = device_codec.round_to_element(units, element, self.rounding) * steps

    def split(self, inputs: Tensor, scale: Tensor | None, divides: bool, search: ScaleSearch) -> tuple[Tensor, Tensor]:
        """The value of each input's code, and each block's step."""
        inputs, element, block = inputs.float(), self.format.element, self.format.block_shape(*inputs.shape)
        if self.fixed_scale:
            steps = inputs.new_full((1, 1), self.fixed_scale)
        elif scale is not None and self.format.block == TENSOR:
            steps = scale.reciprocal() if divides else scale
        else:
            steps = device_codec.choose_scales(inputs, Coding(element, block), search)[1]
        scaled = inputs / device_codec.spread(steps, block, inputs.shape)
        return device_codec.round_to_element(scaled, element, self.rounding), steps

    def _natively(self, inputs: Tensor, search: ScaleSearch) -> Tensor:
        format, values = self.format, to_numpy(inputs)
        tokens, cols = values.shape
        coding = Coding(format.element, format.block_shape(tokens, cols), self.rounding)
        codes = np.empty((tokens, format.row_bytes(cols)), np.uint8)
        scales = np.empty(format.grid(tokens, cols), format.scale_type.dtype)
        if not math.isfinite(kernels.active().quantize(values, coding, search, codes, scales)):
            # The finite tokens are rounded as ever, and the others stay visibly broken.
            finite = inputs.isfinite()
            return torch.where(finite, self._natively(torch.where(finite, inputs, 0), search), inputs.float())
        outer = np.full((1, 1), search.outer, np.float32) if format.outer else None
        divisors = frozenset(["outer_scale"] if search.outer_divides else [])
        out = np.empty((tokens, cols), np.float32)
        steps = QuantizedTensor(format, out.shape, codes, scales, outer, divisors=divisors).steps()
        kernels.active().decode(codes, coding, steps, None, out)
        return torch.from_numpy(out)


def _input_format(weights: Format, activations: str) -> Format:
    """`activations` is "dynamic" or "static" for the weights' own kind, or a format's name, perhaps after "static"."""
    width = weights.block[1]
    if activations in ("dynamic", "static") and weights.element.bits >= 4 and not weights.is_fitted:
        element = "e4m3" if weights.element.name == "e4m3fnuz" else weights.element.name
        is_mx = weights.scale_type.powers_of_two and weights.block == (1, 32)
        if weights.outer or (is_mx and activations == "dynamic"):
            return replace(weights, zero_point=False)
        if activations == "static":
            return format_of(element, TENSOR, "float32")
        scale_type = "ue8m0" if weights.scale_type.powers_of_two else "float32"
        return format_of(element, (1, width) if width else CHANNEL, scale_type)
    name = activations.removeprefix("static ")
    if name not in format_names() or get_format(name).is_fitted or get_format(name).rotation:
        raise InvalidValueError(f"Its activations are '{activations}', which narrowcast cannot simulate. {SWITCH_OFF}")
    format = get_format(name)
    if format.fixed or name != activations:
        return format
    return replace(format, block=(1, width or format.block[1]) if format.block[1] else CHANNEL)
