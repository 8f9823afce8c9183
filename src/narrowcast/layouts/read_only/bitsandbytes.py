"""bitsandbytes, which is only read. Its blocks run on from one row into the next, so its layers are decoded."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import msgspec
import numpy as np

from narrowcast.codec.threads import Scratch
from narrowcast.containers.entry import DENSE_DTYPES, DTYPES, Entry
from narrowcast.containers.model_files import ModelFiles
from narrowcast.errors import BadCodesError, Fault, FaultError
from narrowcast.formats.bits import Array, ceil_div
from narrowcast.io.file import parse_json
from narrowcast.layouts.config import Positive, StoredConfig, parse_config, unsupported
from narrowcast.layouts.layout import Contents, Layout
from narrowcast.layouts.reader import read_contents
from narrowcast.layouts.strays import REPAIR, unclaimed
from narrowcast.models.families import is_conv1d
from narrowcast.weights.views import Transposed
from narrowcast.weights.weight import Weight

_STATE, _ROW_MAXIMA = ".quant_state.bitsandbytes__", ".SCB"
_MOST_STATE_BYTES = 1 << 16


class _State(msgspec.Struct):
    quant_type: str
    blocksize: Positive
    shape: tuple[Positive, ...]
    nested_blocksize: Positive | None = None
    nested_offset: float = 0.0


@dataclass(frozen=True, eq=False)
class _FourBit(Weight):
    """Each value is a table's entry times its block's `absmax`, which may be coded in the same way in turn.

    | c0 c1 | c2 c3 | ...    the whole tensor in one run, with the first code in the high half
    """

    tensors: Mapping[str, Entry]  # by what follows the weight's name
    state: _State

    @property
    def entries(self) -> Sequence[Entry]:
        return list(self.tensors.values())

    def read(self, index: int, rows: slice, scratch: Scratch) -> Array:
        height, cols = self.matrix_shape
        start, stop = (index * height + rows.start) * cols, (index * height + rows.stop) * cols
        pairs = self.tensors[""].read_into(start // 2, np.empty(ceil_div(stop, 2) - start // 2, np.uint8))
        codes = np.stack([pairs >> 4, pairs & 15], axis=-1).ravel()[start % 2 :][: stop - start]
        size = self.state.blocksize
        maxima = self._maxima(start // size, ceil_div(stop, size))
        values = self._floats(".quant_map").take(codes) * _spread(maxima, size, start, stop)
        return _finite(values).reshape(-1, cols)

    def _maxima(self, start: int, stop: int) -> Array:
        stored, size = _items(self.tensors[".absmax"], start, stop), self.state.nested_blocksize
        if size is None:
            return stored.astype(np.float32)
        outer = _items(self.tensors[".nested_absmax"], start // size, ceil_div(stop, size)).astype(np.float32)
        centred = self._floats(".nested_quant_map").take(stored) * _spread(outer, size, start, stop)
        return np.asarray(centred + np.float32(self.state.nested_offset))

    def _floats(self, ending: str) -> Array:
        return self.tensors[ending].read().astype(np.float32).ravel()


@dataclass(frozen=True, eq=False)
class _EightBit(Weight):
    """Each row's codes times its largest magnitude, over 127."""

    codes: Entry
    maxima: Entry

    @property
    def entries(self) -> Sequence[Entry]:
        return self.codes, self.maxima

    def read(self, index: int, rows: slice, scratch: Scratch) -> Array:
        cols = self.matrix_shape[1]
        codes = _items(self.codes, rows.start * cols, rows.stop * cols).reshape(-1, cols)
        maxima = _items(self.maxima, rows.start, rows.stop).astype(np.float32)
        return _finite(codes * maxima[:, None] * np.float32(1 / 127))


class Bitsandbytes(Layout):
    name = "bitsandbytes"
    methods = ("bitsandbytes", "bitsandbytes-4bit", "bitsandbytes-8bit")
    rank = 80
    is_recipe = False
    skip_list = None
    rows = ()

    def claims(self, config: Mapping[str, Any]) -> bool:
        """Early configs name no method."""
        return super().claims(config) or ("quant_method" not in config and "load_in_8bit" in config)

    def detects(self, files: ModelFiles) -> bool:
        if files.quantization_config:
            return super().detects(files)
        return any(_STATE in name or name.endswith(_ROW_MAXIMA) for name in files.tensors)

    def is_declared(self, files: ModelFiles) -> bool:
        return True

    def stored_config(self, files: ModelFiles) -> StoredConfig:
        """Each layer describes itself."""
        return StoredConfig(lambda _: ())

    def read(self, files: ModelFiles) -> Contents:
        rest, weights, faults = dict(files.tensors), {}, []
        for name in files.tensors:
            take = _take_four_bits if _STATE in name else _take_eight_bits if name.endswith(_ROW_MAXIMA) else None
            try:
                if take:
                    weight = take(rest.pop(name), rest)
                    weights[weight.name] = _as_in_the_model(weight, files.config.get("model_type"))
            except FaultError as error:
                faults.append(error.fault)
        dense = read_contents(replace(files, tensors=rest), None, None)
        faults += [
            Fault("missing-scale", fault.subject, "It belongs to a layer that lacks its quant_state or SCB.", REPAIR)
            for fault in dense.faults
            if fault.fatal
        ]
        weights = dense.weights | weights
        return Contents(weights, faults=faults or list(unclaimed(weights)))


def _as_in_the_model(weight: Weight, kind: object) -> Weight:
    """transformers stores a Conv1D layer as it does a linear one, so its dense form is turned."""
    if len(weight.shape) != 2 or not is_conv1d(weight.layer, kind):
        return weight
    return Transposed.of(replace(weight, shape=weight.shape[::-1], transposed=True))


def _take_four_bits(described: Entry, rest: dict[str, Entry]) -> Weight:
    name = described.name.partition(_STATE)[0]
    endings = ("", ".absmax", ".quant_map", ".nested_absmax", ".nested_quant_map")
    tensors = {ending: rest.pop(name + ending) for ending in endings if name + ending in rest}
    if described.nbytes > _MOST_STATE_BYTES:
        raise FaultError(Fault("bad-config", described.name, "It is far too large for a layer's settings.", REPAIR))
    state = parse_config(parse_json(described.read().tobytes(), described.name), _State, described.name)
    if state.quant_type not in ("nf4", "fp4") or len(state.shape) < 2:
        raise unsupported(name, f"bitsandbytes' {state.quant_type} on the shape {list(state.shape)}")

    size = math.prod(state.shape)
    counts = {".absmax": ceil_div(size, state.blocksize), ".quant_map": 16}
    if state.nested_blocksize:
        counts |= {".nested_absmax": ceil_div(counts[".absmax"], state.nested_blocksize), ".nested_quant_map": 256}
    for ending, count in counts.items():
        is_coded = ending == ".absmax" and state.nested_blocksize
        _require(tensors.get(ending), name + ending, count, ("U8",) if is_coded else DENSE_DTYPES)
    # For sharded training the same bytes are stored under a float type.
    codes = tensors.get("")
    width = DTYPES[codes.dtype].itemsize if codes else 1
    _require(codes, name, ceil_div(size, 2 * width), ("U8", "I8", *DENSE_DTYPES))
    options = _decoded(state.quant_type, described, *tensors.values())
    return _FourBit(name, state.shape, tensors, state, **options)


def _take_eight_bits(maxima: Entry, rest: dict[str, Entry]) -> Weight:
    name = maxima.name.removesuffix(_ROW_MAXIMA) + ".weight"
    codes, order = rest.pop(name, None), rest.pop(f"{name}_format", None)
    if order and order.read().any():
        raise unsupported(name, "bitsandbytes' INT8 in the tiles of a GPU")
    if codes is None or codes.dtype != "I8" or len(codes.shape) != 2 or not codes.nbytes:
        raise FaultError(Fault("orphan-scale", maxima.name, "It has no matrix of INT8 codes beside it.", REPAIR))
    _require(maxima, maxima.name, codes.shape[0], DENSE_DTYPES)
    return _EightBit(name, codes.shape, codes, maxima, **_decoded("int8", codes, maxima))


def _decoded(kind: str, *entries: Entry) -> dict[str, Any]:
    return {"dtype": "F32", "decoded": True, "stored_as": kind, "stored_bytes": sum(own.nbytes for own in entries)}


def _require(entry: Entry | None, name: str, count: int, dtypes: tuple[str, ...]) -> None:
    if entry is None:
        raise FaultError(Fault("missing-scale", name, "This tensor is missing.", REPAIR))
    if entry.dtype not in dtypes or math.prod(entry.shape) != count:
        cause = f"It is {entry.dtype} {list(entry.shape)}, but its layer needs {count} of {dtypes[0]}."
        raise FaultError(Fault("bad-shape", name, cause, REPAIR))


def _items(entry: Entry, start: int, stop: int) -> Array:
    out = np.empty(stop - start, DTYPES[entry.dtype])
    return entry.read_into(start * out.itemsize, out)


def _spread(by_block: Array, size: int, start: int, stop: int) -> Array:
    """One for each item from `start` to `stop`, given those of the blocks that they lie in."""
    ends = np.minimum((start // size + 1 + np.arange(len(by_block))) * size, stop)
    return by_block.repeat(np.diff(ends, prepend=start))


def _finite(values: Array) -> Array:
    if not np.isfinite(values).all():
        raise BadCodesError("It decodes to NaN or infinity, so a scale is damaged.", REPAIR)
    return values
