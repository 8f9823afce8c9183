"""MLX, as mlx-lm writes and loads it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any

import msgspec
import numpy as np

from narrowcast.codec.tensor import QuantizedTensor
from narrowcast.containers.model_files import ModelFiles
from narrowcast.errors import Fault, InvalidValueError, some_of
from narrowcast.formats.bits import Array
from narrowcast.formats.format import Format, Scheme
from narrowcast.formats.registry import FORMATS, format_of
from narrowcast.layouts.config import OutputConfig, Positive, StoredConfig, WrittenModel, parse_config, unsupported
from narrowcast.layouts.fields import Field, codes
from narrowcast.layouts.layout import Arrangement, Contents, Counterpart, Layout
from narrowcast.layouts.packings.basic import SCALAR, CodeWords, Extent, as_words
from narrowcast.layouts.reader import read_by_rows
from narrowcast.layouts.row import MODEL, RAN, LayoutRow, standard
from narrowcast.models.mlx import tensors
from narrowcast.models.mlx.architectures import UNKNOWN_ARCHITECTURE, architecture_of
from narrowcast.models.mlx.settings import settings_for
from narrowcast.models.model_map import ModelMap
from narrowcast.models.roles import EMBEDDING, HEAD, ROTARY_TABLE
from narrowcast.weights.rearranged import Recomputed
from narrowcast.weights.weight import Weight

_KEY = "quantization"
_AFFINE, _BITS, _GROUPS = "affine", (4, 8, 6, 5, 3, 2), ((1, 64), (1, 32), (1, 128))
_FLOAT_MODES = {"mxfp4": "mxfp4", "mxfp8": "mxfp8", "nvfp4": "nvfp4-bare"}
_NVFP4_REACH = np.float32(6 * 448)
_NO_TENSOR_SCALE = (
    "MLX's NVFP4 has no tensor scale, so weights below 0.01 lose more, and those below 0.0005 become zero. "
    "affine4 is as small."
)


class _MlxSettings(msgspec.Struct):
    group_size: Positive = 64
    bits: Positive = 4
    mode: str = _AFFINE


class _Words(CodeWords):
    """The canonical bit stream of each row, as 32-bit words.

    4 bits   word 0: [ c7 c6 c5 c4 c3 c2 c1 c0 ]    word 1: [ c15 ... c8 ]
    3 bits   word 0: [ c10[1:0] c9 ... c0 ]         word 1: [ ... c11 c10[2] ]
    """

    def pack(self, part: Array, extent: Extent) -> Array:
        return as_words(part)

    def unpack(self, stored: Array, extent: Extent) -> Array:
        return stored.view(np.uint8)


@dataclass(frozen=True)
class _AddedMinima(Field):
    """A bias is added where a minimum is taken away."""

    def store(self, tensor: QuantizedTensor, matrix_shape: tuple[int, int]) -> Array:
        return -super().store(tensor, matrix_shape)

    def load(self, stored: Array, format: Format, rows: int, cols: int) -> dict[str, Array]:
        return {self.part: -stored.reshape(format.grid(rows, cols)).astype(format.scale_type.dtype)}


@dataclass(frozen=True)
class _LargestMagnitude(Field):
    """It stands for NVFP4's tensor scale."""

    def load(self, stored: Array, format: Format, rows: int, cols: int) -> dict[str, Array]:
        return {self.part: stored.reshape(1, 1).astype(np.float32) / _NVFP4_REACH}


_CODES, _BYTE_SCALES = codes(".weight", "U32", packing=_Words()), Field(".scales", "scales", ("U8",))
_AFFINE_FIELDS = (_CODES, Field(".scales", "scales"), _AddedMinima(".biases", "minima"))
_SHOWN: dict[str, Any] = {"runtimes": ("MLX",), "evidence": RAN.format("mlx-lm")}


class Mlx(Layout):
    name = "mlx"
    rank = 10
    is_recipe = False
    skip_list = None
    config_keys = (_KEY, "quantize_activations")
    mixes = True
    fuses = False
    keeps_scale_types = True
    tables = MappingProxyType({HEAD: (), EMBEDDING: ()})
    quantizes_tables = True
    stand_ins = MappingProxyType({"int4": "affine4", "int8-channel": "affine8", "nvfp4": "nvfp4-bare"})
    rows = (
        *(
            LayoutRow(f"uint{bits}", _GROUPS, (MODEL,), _AFFINE_FIELDS, tag=_AFFINE, roundings=("rint",), **_SHOWN)
            for bits in _BITS
        ),
        *(standard(name, _CODES, _BYTE_SCALES, tag=mode, **_SHOWN) for mode, name in _FLOAT_MODES.items()),
        # Only experts can have a tensor scale.
        standard(
            "nvfp4",
            _CODES,
            _BYTE_SCALES,
            _LargestMagnitude(".global_scale", "outer_scale", packing=SCALAR),
            writes=False,
            **_SHOWN,
        ),
    )

    def config_of(self, files: ModelFiles) -> Mapping[str, Any]:
        config = files.config.get(_KEY)
        return config if isinstance(config, dict) and {"bits", "group_size"} <= config.keys() else {}

    def detects(self, files: ModelFiles) -> bool:
        """A dense model that mlx-lm saved has its names and edits too."""
        is_dense = files.metadata.get("format") == self.name and not files.quantization_config
        return bool(self.config_of(files)) or (is_dense and "model_type" in files.config)

    def is_declared(self, files: ModelFiles) -> bool:
        return self.detects(files)

    def read_config(self, given: Mapping[str, Any], subject: str) -> StoredConfig:
        usual = _schemes(given, subject)
        own = {layer: _schemes(settings, subject) for layer, settings in given.items() if isinstance(settings, dict)}
        return StoredConfig(lambda layer: own.get(layer, usual), usual=usual[0], guessed=not given)

    def read(self, files: ModelFiles) -> Contents:
        contents = read_by_rows(files, self, self.stored_config(files))
        contents.weights = tensors.from_mlx(contents.weights, files.config)
        if architecture_of(files.config) is UNKNOWN_ARCHITECTURE:
            cause = "Its architecture is not among those whose tensors narrowcast has compared with mlx-lm's."
            remedy = "They may keep names or factors that only mlx-lm expects, so try any output before relying on it."
            contents.faults.append(Fault("assumed-config", files.label, cause, remedy, fatal=False))
        return contents

    def read_like(
        self, files: ModelFiles, config: Mapping[str, Any], weights: Mapping[str, Weight]
    ) -> Counterpart | None:
        row, model = architecture_of(files.config), ModelMap(config, weights.keys())
        spelled = {tensors.renamed(name, row.prefixes): name for name in weights}
        own: dict[str, Weight] = {}
        for name, weight in self.read(files).weights.items():
            own[spelled.get(tensors.renamed(name, row.prefixes), name)] = weight
        found = Counterpart(own, {}, [])
        for name, weight in weights.items():
            if name not in own and tensors.is_left_out(name, model) and not model.table_role(weight.layer):
                found.left_out.extend([] if name.endswith(ROTARY_TABLE) else [name])
            elif tensors.adds_one(name, row) and isinstance(norm := own.get(name), Recomputed):
                change = "x + 1" if norm.base.dtype == "F32" else f"x + 1 as {norm.base.dtype}"
                own[name], found.others[name] = norm.base, Recomputed.of(weight, weight.shape, change)
            else:
                found.others[name] = weight
        return found

    def why_dense(self, weight: Weight) -> str | None:
        return "mlx-lm cuts it up as it loads, and would round it again" if tensors.is_cut_on_loading(weight) else None

    def arrange(self, weights: Sequence[Weight], source: ModelFiles, model: ModelMap) -> Arrangement:
        if model.is_diffusion:
            raise InvalidValueError(f"{source.label}: The mlx layout holds only language models. Choose another.")
        kept = [weight for weight in weights if not tensors.is_left_out(weight.name, model)]
        left_out = [weight.name for weight in weights if tensors.is_left_out(weight.name, model)]
        warnings = [f"mlx-lm has no place for these, so they are left out: {some_of(left_out, 3)}."] if left_out else []
        return Arrangement(translated=tensors.to_mlx(kept, model), warnings=warnings)

    def write_config(self, written: WrittenModel) -> OutputConfig:
        groups = sorted(written.groups.items(), key=lambda group: -len(group[1]))
        config: dict[str, Any] = {}
        for (scheme, row), layers in groups:
            settings = {"group_size": scheme.format.block[1], "bits": scheme.format.element.bits, "mode": row.tag}
            config |= dict.fromkeys(layers, settings) if config else settings
        added = {_KEY: config} | settings_for(written.model)
        warnings = [_NO_TENSOR_SCALE] if any(row.tag == "nvfp4" for _, row in written.groups) else []
        return OutputConfig(config, metadata={"format": self.name}, warnings=warnings, settings=added)


def _schemes(given: Mapping[str, Any], subject: str) -> list[Scheme]:
    """What the settings say, then the modes that a layer's tensors alone give away."""
    stated = {key: value for key, value in given.items() if value is not None}  # null stands for the mode's default
    settings = parse_config(stated, _MlxSettings, subject)
    formats = [*map(FORMATS.__getitem__, _FLOAT_MODES.values()), FORMATS["nvfp4"]]
    if settings.mode == _AFFINE and settings.bits in _BITS and (1, settings.group_size) in _GROUPS:
        formats.insert(0, format_of(f"uint{settings.bits}", (1, settings.group_size), "float32"))
    elif settings.mode in _FLOAT_MODES:
        formats.sort(key=lambda format: format.name != _FLOAT_MODES[settings.mode])
    else:
        raise unsupported(subject, f"MLX's {settings.bits}-bit {settings.mode} mode in groups of {settings.group_size}")
    return [Scheme(format) for format in formats]
