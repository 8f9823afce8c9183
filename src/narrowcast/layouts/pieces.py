"""Weights that their makers store in pieces, which no row of a layout's table describes."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from narrowcast.containers.entry import Entry
from narrowcast.containers.model_files import ModelFiles
from narrowcast.errors import InvalidValueError
from narrowcast.formats.bits import ceil_div
from narrowcast.formats.format import Scheme
from narrowcast.formats.registry import FORMATS, format_of
from narrowcast.layouts.config import StoredConfig, WrittenModel
from narrowcast.layouts.fields import Field, scale_type_of
from narrowcast.layouts.layout import Layout
from narrowcast.layouts.packed import PackedWeight
from narrowcast.layouts.row import LayoutRow
from narrowcast.models.model_map import ModelMap
from narrowcast.models.projections import QKV
from narrowcast.weights.rearranged import Gathered
from narrowcast.weights.weight import Weight

_TABLE_SHARD = re.compile(r"(.*embedding)\.shard_\d+")
_TABLE_FORMATS = (FORMATS["fp8-tensor"], FORMATS["nvfp4"])


def blocks_by_rank(files: ModelFiles, row: LayoutRow, config: StoredConfig) -> Iterator[Weight]:
    """Fused projections that were quantized rank by rank, so that each rank's rows end in a short block.

    No one grid of blocks covers such a matrix, so it is read as the values that its pieces decode to.
    """
    fused = [name.removesuffix(".weight") for name in files.tensors if name.endswith(f".{QKV}.weight")]
    if not fused or (ranks := _ranks(ModelMap(files.config, ()))) < 2:
        return
    for layer in fused:
        schemes = [scheme for scheme in config.schemes(layer) if row.holds(scheme.format)]
        stored = _stored(row, layer, files.tensors)
        if not (schemes and stored) or any(len(entry.shape) != 2 or entry.shape[0] % ranks for _, entry in stored):
            continue
        pieces = []
        for rank in range(ranks):
            shares = [(field, _share(entry, rank, ranks)) for field, entry in stored]
            pieces.append(_if_it_fits(layer, row, schemes[0], shares))
        first = pieces[0]
        if first and first.scheme and first.shape[0] % first.row_step:
            whole = Gathered.of(list(filter(None, pieces)), np.arange(ranks * first.shape[0]))
            yield replace(whole, stored_as=f"{first.scheme.format.name} in {ranks} pieces")


def require_one_reading(written: WrittenModel, block_rows: int) -> None:
    """One grid of blocks for such a projection must not have the shape that the ranks' grids would have."""
    ranks = _ranks(written.model)
    for tensor in written.tensors if ranks > 1 else ():
        layer = tensor.name.removesuffix(".weight")
        if layer.endswith(f".{QKV}") and layer in written.quantized:
            rows, share = tensor.shape[0], tensor.shape[0] // ranks
            if share % block_rows and ranks * ceil_div(share, block_rows) == ceil_div(rows, block_rows):
                raise InvalidValueError(
                    f"{layer}: Loaders would take its blocks to start again every {share} rows. "
                    f"Keep it dense with --skip {QKV}, or choose another format."
                )


def warnings_of_order(
    model: ModelMap, before: Layout | None, after: Layout | None, weights: Iterable[Weight]
) -> list[str]:
    """vLLM takes such a projection's rows rank by rank in one layout, and as all queries, keys and values elsewhere."""
    if _ranks(model) < 2 or bool(before and before.orders_by_rank) == bool(after and after.orders_by_rank):
        return []
    for weight in weights:
        if weight.layer.endswith(f".{QKV}"):
            return [
                f"{weight.layer} and its like keep the order of their rows, which vLLM reads rank by rank only in "
                "hf-fp8, so it would misread this output. Check the order in the runtime that you use."
            ]
    return []


def _ranks(model: ModelMap) -> int:
    ranks = model.family.qkv_ranks and model.setting(model.family.qkv_ranks)
    return ranks if type(ranks) is int else 1


def table_shards(files: ModelFiles, rows: Sequence[LayoutRow]) -> Iterator[Weight]:
    """The shards of an embedding that is too large for one tensor. They share the table's tensor scale."""
    for name in files.tensors:
        shard = _TABLE_SHARD.fullmatch(name.removesuffix(".weight")) if ".shard_" in name else None
        if shard is None:
            continue
        for format in _TABLE_FORMATS:
            row = next(row for row in rows if row.holds(format))
            stored = _stored(row, shard[0], files.tensors, shard[1])
            if stored and (weight := _if_it_fits(shard[0], row, Scheme(format), stored)):
                yield weight
                break


def _stored(row: LayoutRow, layer: str, tensors: Mapping[str, Entry], parent: str = "") -> list[tuple[Field, Entry]]:
    """The tensors that decide a layer's values, some of which may be its parent's. Empty if one is absent."""
    stored = []
    for field in row.fields:
        if field.part == "input_scale" or field.optional:
            continue
        entry = tensors.get(layer + field.suffix) or tensors.get(parent + field.suffix)
        if entry is None or entry.dtype not in field.dtypes:
            return []
        stored.append((field, entry))
    return stored


def _share(entry: Entry, rank: int, ranks: int) -> Entry:
    shape = entry.shape[0] // ranks, entry.shape[1]
    return entry._replace(shape=shape, offset=entry.offset + rank * (entry.nbytes // ranks))


def _if_it_fits(layer: str, row: LayoutRow, scheme: Scheme, stored: list[tuple[Field, Entry]]) -> PackedWeight | None:
    (codes, entry), (_, scales), *_ = stored
    format = scheme.format
    if len(entry.shape) != 2 or 0 in entry.shape:
        return None
    shape = codes.packing.matrix_shape(entry.shape, format.element)
    for field, own in stored:
        expected = field.shape(format, *shape)
        if own.shape != expected and (expected or own.shape != (1,)):
            return None
    format = format_of(format.element.name, format.block, scale_type_of(scales.dtype, format), format.outer)
    return PackedWeight(
        f"{layer}.weight",
        shape,
        tuple(stored),
        row,
        scheme=scheme._replace(format=format),
        row_step=format.block[0] or 1,
        parts=frozenset(field.part for field, _ in stored),
        stored_bytes=sum(own.nbytes for _, own in stored),
    )
