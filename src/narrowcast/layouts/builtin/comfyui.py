"""ComfyUI: one file, in which each quantized layer carries a marker that names its format."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np

from narrowcast.codec.tensor import QuantizedTensor
from narrowcast.containers.entry import Entry, TensorSpec
from narrowcast.containers.model_files import ModelFiles
from narrowcast.formats.bits import Array, Shape
from narrowcast.formats.format import CHANNEL, ROTATIONS, TENSOR, Format, Scheme
from narrowcast.formats.registry import FORMATS, format_of
from narrowcast.io.file import parse_json
from narrowcast.kernels.shuffles import swapped_nibbles
from narrowcast.layouts.config import OutputConfig, StoredConfig, WrittenModel, bad_config, unsupported
from narrowcast.layouts.fields import Field, Note, codes
from narrowcast.layouts.layout import Arrangement, InputConvention, Layout
from narrowcast.layouts.packings.basic import PLAIN, SCALAR, VECTOR, CodeBytes, Extent
from narrowcast.layouts.packings.swizzle import Swizzled
from narrowcast.layouts.row import RAN, LayoutRow
from narrowcast.layouts.skip_syntax import SkipList, exact
from narrowcast.models.diffusion.encoder_files import for_comfyui
from narrowcast.models.diffusion.encoders import recognize
from narrowcast.models.model_map import ModelMap
from narrowcast.models.names import BUNDLED_DENOISER
from narrowcast.weights.weight import Weight

_MARKER, _HEADER_KEY, _LEGACY_MARKER = ".comfy_quant", "_quantization_metadata", "scaled_fp8"
_MAX_MARKER_BYTES = 1 << 16


@dataclass(frozen=True)
class _Marker(Note):
    tag: str = ""
    rounds_inputs: bool = True

    def text(self, format: Format) -> bytes:
        settings: dict[str, Any] = {"format": self.tag}
        if not self.rounds_inputs:
            settings["full_precision_matrix_mult"] = True
        if format.rotation:
            settings |= {"convrot": True, "convrot_groupsize": format.rotation}
        return json.dumps(settings).encode()

    def shape(self, format: Format, rows: int, cols: int) -> Shape:
        return (len(self.text(format)),)

    def store(self, tensor: QuantizedTensor, matrix_shape: tuple[int, int]) -> Array:
        return np.frombuffer(self.text(tensor.format), np.uint8)


class _HighNibbleFirst(CodeBytes):
    """The first code of each pair is the upper one.

    | c0 c1 | c2 c3 |
    """

    def pack(self, part: Array, extent: Extent) -> Array:
        return swapped_nibbles(part)

    def unpack(self, stored: Array, extent: Extent) -> Array:
        return self.pack(super().unpack(stored, extent), extent)


_CONVROT = FORMATS["int8-convrot"]
_E5M2 = format_of("e5m2", TENSOR, "float32")
_FORMATS = {
    "float8_e4m3fn": [FORMATS["fp8-tensor"], FORMATS["fp8-channel"]],
    "float8_e5m2": [_E5M2],
    "int8_tensorwise": [FORMATS["int8-tensor"], FORMATS["int8-channel"]],
    "nvfp4": [FORMATS["nvfp4"]],
    "mxfp8": [FORMATS["mxfp8"]],
}
_CODES = {"e4m3": "F8_E4M3", "e5m2": "F8_E5M2", "int8": "I8"}
_INPUT = Field(".input_scale", "input_scale", packing=SCALAR)


def _rows(tag: str, format: Format, activations: str, *fields: Field, **options: Any) -> list[LayoutRow]:
    """One row for each kind of activations, since the marker says which."""
    if not fields:
        scales = Field(".weight_scale", "scales", packing=SCALAR if format.block == TENSOR else PLAIN)
        fields = (codes(".weight", _CODES[format.element.name]), scales)
    fields += (_INPUT, Field(".pre_quant_scale", "smoothing", packing=VECTOR, optional=True, written=tag == "nvfp4"))
    options |= {"tag": tag, "runtimes": ("ComfyUI",), "evidence": RAN.format("ComfyUI")}
    rows = []
    for mode in activations.split():
        held = (*fields, _Marker(_MARKER, dtypes=("U8",), tag=tag, rounds_inputs=mode != "none"))
        scale_types = (format.scale_type.name,)
        rows.append(
            LayoutRow(format.element.name, (format.block,), scale_types, held, format.outer, (mode,), **options)
        )
    return rows


def _legacy(element: str) -> LayoutRow:
    scales = Field(".scale_weight", "scales", packing=SCALAR)
    fields = (codes(".weight", _CODES[element]), scales, replace(_INPUT, suffix=".scale_input"))
    return LayoutRow(element, (TENSOR,), ("float32",), fields, writes=False)


class ComfyUi(Layout):
    name = "comfyui"
    rank = 10
    skip_list = SkipList(exact, needed=False)
    naming = "native"
    mixes = True
    fuses = False
    quantizes_any_tensor = True
    holds_bundles = True
    input_convention = InputConvention(fp8_scale=1.0)
    fallbacks: ClassVar[Mapping[str, str]] = {_CONVROT.name: "int8-channel"}
    extras = (".input_scale", ".scale_input")
    rows = (
        # ComfyUI has no dynamic scale for FP8 inputs: without a static one it casts them as they are.
        *_rows("float8_e4m3fn", FORMATS["fp8-tensor"], "none dynamic static"),
        *_rows("float8_e5m2", _E5M2, "none dynamic static"),
        *_rows("int8_tensorwise", FORMATS["int8-tensor"], "dynamic none"),
        *_rows("int8_tensorwise", FORMATS["int8-channel"], "dynamic none"),
        *_rows("int8_tensorwise", _CONVROT, "dynamic none", rotates=True),
        # ComfyUI pads other sizes, and only the model then knows the true one; we do not write what cannot be read.
        *_rows(
            "nvfp4",
            FORMATS["nvfp4"],
            "none dynamic static",
            codes(".weight", "U8", packing=_HighNibbleFirst()),
            Field(".weight_scale", "scales", ("F8_E4M3", "U8"), Swizzled()),
            Field(".weight_scale_2", "outer_scale", packing=SCALAR),
            multiple=(16, 16),
        ),
        *_rows(
            "mxfp8",
            FORMATS["mxfp8"],
            "dynamic none",
            codes(".weight", "F8_E4M3"),
            Field(".weight_scale", "scales", ("F8_E8M0", "U8"), Swizzled()),
            multiple=(32, 32),
        ),
        *_rows("float8_e4m3fn", format_of("e4m3", CHANNEL, "float32"), "none", writes=False),
        *map(_legacy, ("e4m3", "int8")),
    )

    def detects(self, files: ModelFiles) -> bool:
        marked = any(name.endswith((_MARKER, _LEGACY_MARKER)) for name in files.tensors)
        return marked or _HEADER_KEY in files.metadata

    def is_declared(self, files: ModelFiles) -> bool:
        return self.detects(files)

    def stored_config(self, files: ModelFiles) -> StoredConfig:
        tensors = files.tensors
        markers = {
            name.removesuffix(_MARKER): _read(entry) for name, entry in tensors.items() if name.endswith(_MARKER)
        }
        legacy = [entry for name, entry in tensors.items() if name.endswith(_LEGACY_MARKER)]
        if _HEADER_KEY in files.metadata:
            listed = _layers(parse_json(files.metadata[_HEADER_KEY], f"{files.label} ({_HEADER_KEY})"), files.label)
            markers |= {
                name if f"{name}.weight" in tensors else BUNDLED_DENOISER + name: own for name, own in listed.items()
            }
        elif legacy:
            unquantized_inputs = legacy[0].shape == (2,)
            for layer in (name.removesuffix(".scale_weight") for name in tensors if name.endswith(".scale_weight")):
                is_int8 = f"{layer}.weight" in tensors and tensors[f"{layer}.weight"].dtype == "I8"
                tag = "int8_tensorwise" if is_int8 else "float8_e4m3fn"
                markers[layer] = {"format": tag, "full_precision_matrix_mult": unquantized_inputs}
        elif not markers:  # named by --from-layout: the tensors must decide
            every = [
                Scheme(f, mode) for formats in _FORMATS.values() for f in formats for mode in ("dynamic", "static")
            ]
            return StoredConfig.of(files.label, every, unscaled_fp8=True)

        schemes = {}
        for layer, marker in markers.items():
            static = any(layer + suffix in tensors for suffix in self.extras)
            schemes[layer] = _schemes(marker, static, f"{layer}.weight")
        rules = [(layer, own[0]) for layer, own in schemes.items()]
        consumed = [*(entry.name for entry in legacy), *(layer + _MARKER for layer in markers)]
        return StoredConfig(lambda layer: schemes.get(layer, ()), rules=rules, consumed=consumed, unscaled_fp8=True)

    def claims(self, config: Mapping[str, Any]) -> bool:
        return "format_version" in config and "layers" in config

    def read_config(self, given: Mapping[str, Any], subject: str) -> StoredConfig:
        rules = [(name, _schemes(marker, False, name)[0]) for name, marker in _layers(given, subject).items()]
        return StoredConfig.of(subject, [], rules)

    def arrange(self, weights: Sequence[Weight], source: ModelFiles, model: ModelMap) -> Arrangement:
        by_name, arrangement = {weight.name: weight for weight in weights}, Arrangement()
        if found := recognize(by_name):
            arrangement.views, arrangement.added = for_comfyui(found, by_name, source)
        return arrangement

    def shard(self, layers: Sequence[Sequence[TensorSpec]], stem: str, limit: int) -> dict[str, list[TensorSpec]]:
        return {f"{stem}.safetensors": [tensor for tensors in layers for tensor in tensors]}  # it loads no shards

    def write_config(self, written: WrittenModel) -> OutputConfig:
        return OutputConfig()


def _read(marker: Entry) -> dict[str, Any]:
    if marker.nbytes > _MAX_MARKER_BYTES:
        raise bad_config(marker.name, "the marker is far too long")
    return parse_json(marker.read().tobytes(), marker.name)


def _layers(document: Mapping[str, Any], subject: str) -> dict[str, dict[str, Any]]:
    layers = document.get("layers")
    if not isinstance(layers, Mapping):
        raise bad_config(subject, "it has no map of layers")
    return {str(name): dict(own) if isinstance(own, Mapping) else {"format": own} for name, own in layers.items()}


def _schemes(marker: dict[str, Any], static: bool, subject: str) -> list[Scheme]:
    tag, params = str(marker.get("format")).lower(), marker.get("params")
    if tag not in _FORMATS:
        raise unsupported(subject, f"the ComfyUI format '{tag}'")
    mode = "static" if static else "none" if marker.get("full_precision_matrix_mult") else "dynamic"
    settings = (params if isinstance(params, dict) else {}) | marker
    if not settings.get("convrot"):
        return [Scheme(format, mode) for format in _FORMATS[tag]]
    if tag != "int8_tensorwise":
        raise unsupported(subject, f"ComfyUI's convrot rotation in the format '{tag}'")
    size = settings.get("convrot_groupsize", _CONVROT.rotation)
    if size not in ROTATIONS:
        raise bad_config(subject, f"its convrot_groupsize {size!r} is not a power of 4, from 4 to {ROTATIONS[-1]}")
    return [Scheme(replace(_CONVROT, rotation=int(size)), mode)]
