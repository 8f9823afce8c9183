"""A vision tower as llama.cpp's projector file: its tensors, and the `clip.*` metadata."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Annotated, Any

import msgspec
import numpy as np

from narrowcast.codec.threads import Scratch
from narrowcast.containers.entry import DENSE_DTYPES
from narrowcast.containers.model_files import ModelFiles
from narrowcast.errors import InvalidValueError
from narrowcast.formats.bits import Array, Shape
from narrowcast.io.listing import PROJECTOR
from narrowcast.layouts.config import Positive
from narrowcast.layouts.gguf.metadata import parse
from narrowcast.models.projectors import towers
from narrowcast.models.projectors.towers import TOWERS, Tower
from narrowcast.weights.placed import Placed
from narrowcast.weights.views import Rows
from narrowcast.weights.weight import View, Weight

_FILE_TYPES = {"F32": 0, "F16": 1, "BF16": 32}
# The key that chooses each activation. llama.cpp's default needs none.
_ACTIVATIONS = {
    **dict.fromkeys(("gelu_pytorch_tanh", "gelu_new", "gelu"), "clip.use_gelu"),
    "silu": "clip.use_silu",
    "quick_gelu": None,
}
_Index = Annotated[int, msgspec.Meta(ge=0)]
_Colours = tuple[float, float, float]


class _VisionConfig(msgspec.Struct):
    """What the tensors' shapes do not tell. The defaults are those of transformers."""

    num_attention_heads: Positive | None = None
    num_heads: Positive | None = None
    hidden_act: str | None = None
    layer_norm_eps: float = 1e-6
    image_size: Positive | None = None
    fullatt_block_indexes: tuple[_Index, ...] = (7, 15, 23, 31)
    deepstack_visual_indexes: tuple[_Index, ...] = (8, 16, 24)
    rope_parameters: dict[str, Any] | None = None


class _MultimodalConfig(msgspec.Struct):
    vision_config: _VisionConfig = msgspec.field(default_factory=_VisionConfig)
    scale_factor: Positive = 2
    mm_tokens_per_image: Positive = 256


class _ImageSize(msgspec.Struct):
    longest_edge: Positive | None = None


class _ImageProcessor(msgspec.Struct):
    image_mean: _Colours | None = None
    image_std: _Colours | None = None
    size: _ImageSize | int | None = None


@dataclass(frozen=True, eq=False)
class Excerpt(View):
    """In float32: every `stride`-th matrix of its base from `first` on, from some column on, plus `shift`."""

    first: int = 0
    stride: int = 1
    column: int = 0
    shift: float = 0.0

    @staticmethod
    def of(base: Weight, shape: Shape, **which: Any) -> "Excerpt":
        stored = base.stored_bytes * math.prod(shape) // max(base.size, 1)
        return Excerpt(base.name, shape, base, dtype="F32", stored_bytes=stored, **which)

    def read(self, index: int, rows: slice, scratch: Scratch) -> Array:
        values = self.base.values(self.first + index * self.stride, rows, scratch)
        values = values[:, self.column : self.column + self.shape[-1]].astype(np.float32)
        return values + np.float32(self.shift) if self.shift else values

    def locate(self, index: int, row: int, column: int) -> tuple[str, list[int]]:
        return self.base.locate(self.first + index * self.stride, row, self.column + column)


def place_projector(weights: Mapping[str, Weight], source: ModelFiles) -> tuple[list[Placed], dict[str, Any]] | None:
    """None where the tower has no row, or no tensors. Weights that are not the tower's are passed over."""
    tower = TOWERS.get(str(source.config.get("model_type")))
    own = [weight for weight in weights.values() if tower and tower.holds(weight.name)]
    if tower is None or not own:
        return None
    config = parse(source.config, _MultimodalConfig, f"{source.label}/config.json")
    _require_fixed_settings(tower, config.vision_config, source)

    sizes: Counter[str] = Counter()
    for weight in own:
        if weight.dtype in DENSE_DTYPES and not weight.decoded:
            sizes[weight.dtype] += weight.size
    usual = max(sizes, key=sizes.__getitem__, default="BF16")
    placed = []
    for weight in own:
        for name, view in _tensors(weight, tower, config.vision_config):
            dense_type = _dense_type(name, view.shape, tower, usual)
            options = {"dense_type": dense_type, "side_file": PROJECTOR, "keeps_rows": not isinstance(view, Excerpt)}
            placed.append(Placed.of(name, view, [weight], **options))

    general = {
        "general.architecture": "clip",
        "general.type": PROJECTOR,
        "general.file_type": _FILE_TYPES[usual],
        "general.quantization_version": 2,
    }
    return placed, general | _metadata(tower, config, {weight.name: weight.shape for weight in placed}, source)


def projector_warnings(source: ModelFiles) -> Iterator[str]:
    """For a source whose projector is written."""
    processor = _image_processor(source)
    if processor.image_mean is None or processor.image_std is None:
        yield (
            "No preprocessor_config.json says how images are normalized, so the projector has the mean and the "
            "deviation of this architecture's published models. Put the model's own file beside it."
        )


def _not_followed(source: ModelFiles, what: str) -> InvalidValueError:
    return InvalidValueError(f"{source.label}: llama.cpp cannot run a vision tower with {what}. Choose another layout.")


def _require_fixed_settings(tower: Tower, vision: _VisionConfig, source: ModelFiles) -> None:
    given = source.config.get("vision_config", {}) | (vision.rope_parameters or {})
    for key, only in tower.fixed.items():
        if given.get(key, only) != only:
            raise _not_followed(source, f"{key} {given[key]}")


def _tensors(weight: Weight, tower: Tower, vision: _VisionConfig) -> Iterator[tuple[str, Weight]]:
    name, shape = tower.gguf_name(weight.name), weight.shape
    if name and name.startswith(towers.DEEP_MERGER):  # llama.cpp numbers these by the block that feeds them
        number, _, rest = name.removeprefix(towers.DEEP_MERGER).partition(".")
        blocks = dict(enumerate(vision.deepstack_visual_indexes))
        name = f"{towers.DEEP_MERGER}{blocks[int(number)]}.{rest}" if int(number) in blocks else None
    if name is None or not shape:
        raise InvalidValueError(
            f"{weight.name}: llama.cpp's {tower.projector} projector has no such tensor. Choose another layout."
        )

    if name == towers.PATCHES and len(shape) == 5 and shape[2] == 2:  # one 2-D convolution for each frame
        for frame, suffix in enumerate(("", ".1")):
            yield name + suffix, Excerpt.of(weight, (*shape[:2], *shape[3:]), first=frame, stride=2)
    elif towers.FUSED in name and tower.separates_attention:
        height = shape[0] // 3
        for third, part in enumerate(towers.SEPARATE):
            own, start = name.replace(towers.FUSED, part), third * height
            if len(shape) == 1:
                yield own, Excerpt.of(weight, (height,), column=start)
            else:
                yield own, Rows.of(weight.name, weight, 0, range(start, start + height))
    elif name == towers.SHIFTED_NORM:
        yield name, Excerpt.of(weight, shape, shift=1.0)
    else:
        yield name, weight


def _dense_type(name: str, shape: Shape, tower: Tower, usual: str) -> str:
    if name == towers.TRANSPOSED:
        return "F16"
    if name.startswith(towers.PATCHES):  # ggml convolves in F16 or F32
        return "F16" if usual == "F16" and tower not in (towers.GEMMA3, towers.IDEFICS3) else "F32"
    return "F32" if len(shape) == 1 or name == towers.POSITIONS else usual


def _image_processor(source: ModelFiles) -> _ImageProcessor:
    """transformers 5 keeps it inside the processor's config, and earlier versions in a file of its own."""
    inner = (source.document("processor_config.json") or {}).get("image_processor")
    settings = (source.document("preprocessor_config.json") or {}) | (inner if isinstance(inner, dict) else {})
    return parse(settings, _ImageProcessor, f"{source.label}/preprocessor_config.json")


def _metadata(tower: Tower, config: _MultimodalConfig, shapes: dict[str, Shape], source: ModelFiles) -> dict[str, Any]:
    vision, processor = config.vision_config, _image_processor(source)
    needed = {towers.PATCHES: 4, towers.WIDENING: 2, tower.last: 2}
    if tower not in (towers.QWEN2, towers.QWEN25):
        needed[towers.POSITIONS] = 2
    for name, axes in needed.items():
        if len(shapes.get(name, ())) != axes or 0 in shapes[name]:
            raise InvalidValueError(
                f"{source.label}: Its vision tower has no tensor that fits llama.cpp's {name}. Download it again."
            )
    activation = vision.hidden_act or tower.activation
    if activation not in _ACTIVATIONS:
        raise _not_followed(source, f"the activation {activation}")

    width, _, patch, _ = shapes[towers.PATCHES]
    blocks = len({name.split(".")[2] for name in shapes if name.startswith(towers.BLOCK)})
    # A tower with no table of positions takes any size, and llama.cpp only warms up at this one.
    side = math.isqrt(shapes[towers.POSITIONS][0]) if towers.POSITIONS in shapes else None
    image = vision.image_size or (side * patch if side else 560)
    values: dict[str, Any] = {
        "projection_dim": shapes[tower.last][tower.last == towers.TRANSPOSED],
        "image_size": image,
        "patch_size": patch,
        "embedding_length": width,
        "feed_forward_length": shapes[towers.WIDENING][0],
        "block_count": blocks,
        "attention.head_count": vision.num_attention_heads or vision.num_heads or tower.heads,
        "attention.layer_norm_epsilon": vision.layer_norm_eps,
        "image_mean": np.array(processor.image_mean or tower.mean, "f4"),
        "image_std": np.array(processor.image_std or tower.deviation, "f4"),
    }

    if tower is towers.GEMMA3:
        if (pooling := image // patch // math.isqrt(config.mm_tokens_per_image)) not in (0, 4):  # 4 is the default
            values["projector.scale_factor"] = pooling
    elif tower is towers.IDEFICS3:
        values["projector.scale_factor"] = config.scale_factor
        longest = processor.size.longest_edge if isinstance(processor.size, _ImageSize) else None
        values["preproc_image_size"] = longest or image
    elif tower is towers.QWEN2:
        values["feed_forward_length"] = values["projection_dim"]  # as in every file there is; llama.cpp never uses it
    elif tower is towers.QWEN25:
        full = sorted(block for block in vision.fullatt_block_indexes if block < blocks)
        period = min(vision.fullatt_block_indexes, default=blocks) + 1
        if full != list(range(period - 1, blocks, period)):
            raise _not_followed(source, f"full attention in the blocks {full}, which are not evenly spaced")
        values["n_wa_pattern"] = period
    else:
        values["spatial_merge_size"] = 2
        is_deep = [f"{towers.DEEP_MERGER}{block}.norm.weight" in shapes for block in range(blocks)]
        values["is_deepstack_layers"] = np.array(is_deep)

    metadata: dict[str, Any] = {"clip.has_vision_encoder": True, "clip.projector_type": tower.projector}
    if key := _ACTIVATIONS[activation]:
        metadata[key] = True
    return metadata | {f"clip.vision.{key}": value for key, value in values.items()}
