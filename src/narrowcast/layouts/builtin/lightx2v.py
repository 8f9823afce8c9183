"""LightX2V: no config, one scheme for the whole model, and block scales in the 128x4 swizzle."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np

from narrowcast.codec.tensor import QuantizedTensor
from narrowcast.containers.entry import Entry, TensorSpec
from narrowcast.containers.model_files import ModelFiles, metadata_key
from narrowcast.formats.bits import Array
from narrowcast.formats.format import Scheme
from narrowcast.formats.registry import FORMATS
from narrowcast.layouts.config import OutputConfig, StoredConfig, WrittenModel, unsupported
from narrowcast.layouts.fields import Field, Note, codes
from narrowcast.layouts.layout import Arrangement, Layout
from narrowcast.layouts.packings.basic import SCALAR
from narrowcast.layouts.packings.swizzle import Swizzled
from narrowcast.layouts.row import LOADED, LayoutRow, standard
from narrowcast.models.model_map import ModelMap
from narrowcast.models.names import BUNDLED_DENOISER, DENOISER_PREFIX, SAVED_BLOCK
from narrowcast.weights.weight import Weight

_SCHEME_KEY = metadata_key("dit_quant_scheme")
_PREFIXES = {"LTX-2": BUNDLED_DENOISER}  # by family; it reads the others with none


@dataclass(frozen=True)
class _Alpha(Note):
    """The product of both tensor scales, as multipliers."""

    def store(self, tensor: QuantizedTensor, matrix_shape: tuple[int, int]) -> Array:
        alpha = np.ones((), np.float64)
        for name in ("outer_scale", "input_scale"):
            scale = getattr(tensor, name).reshape(())
            alpha = alpha / scale if name in tensor.divisors else alpha * scale
        return np.asarray(alpha, np.float32)


@dataclass(frozen=True)
class _ScaleFromAlpha(Field):
    def combine(self, parts: dict[str, Array]) -> None:
        parts["outer_scale"] = parts["outer_scale"] * parts["input_scale"]


@dataclass(frozen=True)
class _InputMaximum(Field):
    def combine(self, parts: dict[str, Array]) -> None:
        parts["input_scale"] = parts["input_scale"] / np.float32(6 * 448)


@dataclass(frozen=True)
class _Required(Field):
    needed = True


_SHOWN = {"runtimes": ("LightX2V",), "evidence": LOADED.format("LightX2V")}
_BYTES = codes(".weight", "U8")
_EXPONENTS = Field(".weight_scale", "scales", ("F8_E8M0",), Swizzled())
_NVFP4 = (_BYTES, Field(".weight_scale", "scales", ("F8_E4M3",), Swizzled()))
_GLOBAL = Field(".weight_global_scale", "outer_scale", packing=SCALAR, divides=True)
_INPUT = Field(".input_global_scale", "input_scale", packing=SCALAR, divides=True)


def _options(tag: str, activations: str = "dynamic", multiple: tuple[int, int] = (1, 1)) -> dict[str, Any]:
    return {"tag": tag, "activations": (activations,), "multiple": multiple} | _SHOWN


def _channel(element: str, dtype: str, tag: str) -> LayoutRow:
    fields = (codes(".weight", dtype), Field(".weight_scale", "scales"))
    return LayoutRow(element, ("channel",), ("bfloat16", "float32", "float16"), fields, **_options(tag))


_SCHEMES = {
    "int8": Scheme(FORMATS["int8-channel"], "dynamic"),
    "fp8": Scheme(FORMATS["fp8-channel"], "dynamic"),
    "mxfp4": Scheme(FORMATS["mxfp4"], "dynamic"),
    "mxfp6-mxfp8": Scheme(FORMATS["mxfp6-e3m2"], "mxfp8"),
    "mxfp8": Scheme(FORMATS["mxfp8"], "dynamic"),
    "nvfp4": Scheme(FORMATS["nvfp4"], "static"),
}


class LightX2V(Layout):
    name = "lightx2v"
    rank = 90
    is_recipe = False
    skip_list = None
    naming = "native"
    naming_by_family: ClassVar = dict.fromkeys(("Flux", "Flux 2", "Z-Image"), "diffusers")
    fuses = False
    narrows_scales_to = "bfloat16"
    rows = (
        _channel("int8", "I8", "int8"),
        _channel("e4m3", "F8_E4M3", "fp8"),
        standard("mxfp4", _BYTES, _EXPONENTS, **_options("mxfp4", multiple=(128, 128))),
        standard("mxfp6-e3m2", _BYTES, _EXPONENTS, **_options("mxfp6-mxfp8", "mxfp8", (128, 128))),
        standard("mxfp8", _BYTES, _EXPONENTS, **_options("mxfp8", multiple=(128, 32))),
        # Its loader needs only alpha and the input scale; the weight's own keeps reading back exact.
        standard(
            "nvfp4", *_NVFP4, _GLOBAL, _INPUT, _Alpha(".alpha", packing=SCALAR), **_options("nvfp4", "static", (32, 32))
        ),
        standard(
            "nvfp4", *_NVFP4, _GLOBAL, _InputMaximum(".input_absmax", "input_scale", packing=SCALAR), writes=False
        ),
        standard(
            "nvfp4",
            *_NVFP4,
            _ScaleFromAlpha(".alpha", "outer_scale", packing=SCALAR),
            _Required(".input_global_scale", "input_scale", packing=SCALAR, divides=True),
            writes=False,
        ),
    )

    def detects(self, files: ModelFiles) -> bool:
        if files.quantization_config:
            return False
        layers = _layers(files)
        if layers and all(scale.dtype == "F8_E4M3" for _, scale in layers):
            return any(name.endswith((".weight_global_scale", ".alpha")) for name in files.tensors)
        return bool(layers) and any(_fits_all(row, layers) for row in self.rows if not row.outer)

    def is_declared(self, files: ModelFiles) -> bool:
        return _named_scheme(files) is not None

    def stored_config(self, files: ModelFiles) -> StoredConfig:
        if said := _named_scheme(files):
            # After the format may come the kernel that runs it, as in fp8-sgl.
            tag = next((tag for tag in _SCHEMES if tag.partition("-")[0] == said.partition("-")[0]), None)
            if tag is None or re.search(r"-(b|g|block|group)\d", said):
                raise unsupported(files.label, f"LightX2V's scheme '{said}'")
            return StoredConfig.of(files.label, [_SCHEMES[tag]])
        # Padding lets a narrow layer fit two of the MX formats, so the others are asked too.
        layers = _layers(files)
        tags = [row.tag for row in self.rows if row.writes and _fits_all(row, layers)]
        # And in a real model each layer's input is another's output.
        heights = {weight.shape[0] for weight, _ in layers if weight.shape}
        tags = [tag for tag in tags if len(layers) > 1 and _widths(layers, tag) <= heights] or tags
        remedy = 'Put a config.json beside it that names the scheme, such as {"dit_quant_scheme": "mxfp4"}.'
        return StoredConfig.of(files.label, [_SCHEMES[tag] for tag in tags or _SCHEMES], way_to_choose=remedy)

    def arrange(self, weights: Sequence[Weight], source: ModelFiles, model: ModelMap) -> Arrangement:
        arrangement = Arrangement()
        for weight in weights:
            if (name := stored_name(weight.name, model)) != weight.name:
                arrangement.views[weight.name] = replace(weight, name=name)
        return arrangement

    def shard(self, layers: Sequence[Sequence[TensorSpec]], stem: str, limit: int) -> dict[str, list[TensorSpec]]:
        files: dict[str, list[TensorSpec]] = {}
        for tensors in layers:
            block = SAVED_BLOCK.search(tensors[0].name)
            files.setdefault(f"block_{block[1]}.safetensors" if block else "non_block.safetensors", []).extend(tensors)
        return files

    def write_config(self, written: WrittenModel) -> OutputConfig:
        ((_, row),) = written.groups
        return OutputConfig(metadata={_SCHEME_KEY: row.tag})


def stored_name(name: str, model: ModelMap) -> str:
    if not model.family.blocks:
        return name
    return _PREFIXES.get(model.family.name, "") + DENOISER_PREFIX.sub("", name)


def _named_scheme(files: ModelFiles) -> str | None:
    said = str(files.metadata.get(_SCHEME_KEY) or files.config.get("dit_quant_scheme") or "default").lower()
    return None if said.startswith("default") else said


def _layers(files: ModelFiles) -> list[tuple[Entry, Entry]]:
    pairs = ((entry, files.tensors.get(name + "_scale")) for name, entry in files.tensors.items())
    return [(weight, scale) for weight, scale in pairs if scale and weight.name.endswith(".weight")]


def _widths(layers: list[tuple[Entry, Entry]], tag: str) -> set[float]:
    return {weight.shape[1] * 8 / _SCHEMES[tag].format.element.bits for weight, _ in layers}


def _fits_all(row: LayoutRow, layers: list[tuple[Entry, Entry]]) -> bool:
    format, (code_field, scale_field, *_) = _SCHEMES[row.tag].format, row.fields

    def fits(weight: Entry, scale: Entry) -> bool:
        if len(weight.shape) != 2 or weight.dtype not in code_field.dtypes or scale.dtype not in scale_field.dtypes:
            return False
        shape = code_field.packing.matrix_shape(weight.shape, format.element)
        return scale.shape == scale_field.shape(format, *shape) and shape[1] % row.multiple[1] == 0

    return all(fits(*layer) for layer in layers)
