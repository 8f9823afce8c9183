"""Fitting a grid of values to each block: the NumPy definition, and the calls to the native kernels that match it.

A block's grid is `code value * step - minimum`. Each trial is first rounded to what the format can store, and is then
judged by the error that it really leaves, so no later rounding can spoil the choice.

With zero points, the minimum is a whole number of steps. That is never 0, which GPTQ's packing could not store.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from narrowcast import kernels
from narrowcast.formats.bits import Array, pack_bits
from narrowcast.formats.elements import SCALE_TYPES, Element, ScaleType
from narrowcast.formats.format import Format
from narrowcast.kernels import _grids, native
from narrowcast.kernels.feedback import Panel

_FLOAT16 = SCALE_TYPES["float16"]


class GridTrial(NamedTuple):
    stretch: float  # of the step
    shift: float = 0  # of the grid's middle, in steps
    from_best: bool = False  # this and the later ones depart from the best so far, and no longer from the plain grid


class GridSearch(NamedTuple):
    """The plain grid spans the block. Without minima, it gives the block's extreme the lowest code."""

    format: Format
    trials: tuple[GridTrial, ...]
    room: float = 1.0  # the largest step that a super-block can hold, over its largest plain one


class Grids(NamedTuple):
    """One entry for each block, as float32. A step is `scale * outer scale`, and likewise for a minimum."""

    scales: Array
    minima: Array
    outer_scale: Array  # ones where the format has no super-blocks
    outer_minimum: Array


def fit(values: Array, search: GridSearch, importance: Array, codes: Array) -> tuple[Grids, float]:
    """Choose the grids and fill `codes`. Also gives the largest magnitude; the rest is void unless that is finite."""
    format = search.format
    if (target := kernels.active_name()) == "reference":
        return _fit(values, search, importance, codes)
    grids = np.empty((4, *format.grid(*values.shape)), np.float32)
    largest = _grids.fit(target, *native.dense_fields(values), importance, *_fields(search), codes, grids)
    return Grids(*grids), largest


def round_panel(panel: Panel, search: GridSearch, outer_scale: Array, outer_minimum: Array) -> tuple[Array, Grids]:
    """As `feedback.round_panel`, under outer scales that are given for each of the panel's blocks."""
    grids = np.ascontiguousarray([outer_scale, outer_minimum, outer_scale, outer_minimum])
    codes = np.empty(panel.values.shape, np.uint8)
    if (target := kernels.active_name()) == "reference":
        _round_panel(panel, search, codes, grids)
    else:
        _grids.round_panel(target, *panel, *_fields(search), codes, grids)
    return codes, Grids(*grids)


def _fields(search: GridSearch) -> tuple[tuple[object, ...], tuple[object, ...]]:
    format, kind = search.format, search.format.scale_type
    width, span = _sizes(format)
    scales = (kind.smallest, kind.largest) if span else (0, 0)
    float_type = native.DENSE_INDEX[(_FLOAT16 if span else kind).dtype]
    fields = width, span, format.minima, format.zero_point, float_type, *scales, search.room, search.trials
    return native.element_fields(format.element), fields


def _sizes(format: Format) -> tuple[int, int]:
    """The values in a block, and the blocks in a super-block."""
    width = format.block[1] or 1
    return width, (format.super_block or 0) // width


def _nearest_code(units: Array, element: Element) -> Array:
    if element.table:
        return np.searchsorted((element.values[1:] + element.values[:-1]) / 2, units, side="right")
    return np.asarray(np.rint(units.clip(element.lowest, element.highest)) + element.bias, np.int64)


def _residual(units: Array, element: Element) -> Array:
    return np.asarray(units - element.values[_nearest_code(units, element) % len(element.values)])


def _nearest_float(values: Array, kind: ScaleType) -> Array:
    values = values.clip(-kind.largest, kind.largest) if kind is _FLOAT16 else values
    return values.astype(kind.dtype).astype(np.float32)


def _as_scale(values: Array, kind: ScaleType = _FLOAT16) -> Array:
    """Never zero. Subnormals go upward, since rounding down would clip much of the block."""
    smallest = np.float32(kind.smallest)
    size = np.abs(values).clip(smallest, np.float32(kind.largest))
    size = np.where(size < 2.0 ** (1 - kind.bias), np.ceil(size / smallest) * smallest, _nearest_float(size, kind))
    return np.asarray(np.copysign(size, values))


class _Plain(NamedTuple):
    size: Array  # the largest magnitude
    step: Array
    middle: Array
    depth: Array  # of the lowest value, below zero


def _plain(blocks: Array, format: Format) -> _Plain:
    """Each block is a column of `blocks`."""
    lowest, highest = blocks.min(axis=0) + np.float32(0), blocks.max(axis=0) + np.float32(0)
    size = np.maximum(np.abs(lowest), np.abs(highest))
    if not format.minima:
        extreme = np.where(-lowest >= highest, lowest, highest)
        return _Plain(size, extreme / np.float32(format.element.lowest), np.zeros_like(size), np.zeros_like(size))
    if format.outer:  # its minima have no sign
        lowest = np.minimum(lowest, np.float32(0))
    if format.zero_point:
        highest = np.maximum(highest, np.float32(0))
        lowest = np.minimum(lowest, np.float32(0) - highest / np.float32(format.element.highest - 1))
    step = (highest - lowest) / np.float32(format.element.highest)
    return _Plain(size, step, (highest + lowest) * np.float32(0.5), np.float32(0) - lowest)


def _outers(plain: _Plain, search: GridSearch) -> tuple[Array, Array]:
    kind, span = search.format.scale_type, _sizes(search.format)[1]
    if not span:
        return np.ones_like(plain.step), np.ones_like(plain.step)
    steps, depths = plain.step.reshape(-1, span), plain.depth.reshape(-1, span)
    widest = np.take_along_axis(steps, np.abs(steps).argmax(axis=1)[:, None], axis=1)[:, 0]
    room, end = np.float32(search.room), np.float32(kind.smallest or kind.largest)
    outers = widest * room / end, depths.max(axis=1) * room / np.float32(kind.largest)
    return _as_scale(outers[0]).repeat(span), _as_scale(outers[1]).repeat(span)


def _stored(step: Array, middle: Array, shift: float, outers: tuple[Array, Array], format: Format) -> Grids:
    """The nearest grid that the format can hold, short of a step of zero."""
    kind = format.scale_type
    if format.outer:
        wanted = step * (np.float32(1) / outers[0])
        scale = np.rint(wanted.clip(kind.smallest, kind.largest))
        scale = np.where(scale == 0, np.where(wanted < 0, np.float32(-1), np.float32(1)), scale)
    else:
        scale = _as_scale(step, kind)
    minimum = np.zeros_like(scale)
    if format.zero_point:
        wanted = (np.float32(format.element.highest / 2) + np.float32(shift)) - middle / scale
        minimum = np.rint(wanted.clip(1, format.element.highest)) * scale
    elif format.minima:
        wanted = scale * outers[0] * (np.float32(format.element.highest / 2) + np.float32(shift)) - middle
        whole = np.rint((wanted * (np.float32(1) / outers[1])).clip(0, kind.largest))
        minimum = whole if format.outer else _nearest_float(wanted, kind)
    return Grids(scale, minimum + np.float32(0), *outers)


def _in_steps(blocks: Array, grid: Grids) -> Array:
    step = grid.scales * grid.outer_scale
    inverse = np.where(step == 0, np.float32(0), np.float32(1) / step)
    return np.asarray(blocks * inverse + grid.minima * grid.outer_minimum * inverse)


def _best(
    blocks: Array, plain: _Plain, outers: tuple[Array, Array], search: GridSearch, cost: Callable[[Array], Array]
) -> Grids:
    """`cost` is given the values in steps. The first of the cheapest trials wins."""
    format, step, middle = search.format, plain.step, plain.middle
    best, least = _stored(step, middle, 0, outers, format), np.full_like(step, np.inf)
    for trial in search.trials:
        if trial.from_best:
            step = best.scales * outers[0]
            middle = step * np.float32(format.element.highest / 2) - best.minima * outers[1]
        grid = _stored(step * np.float32(trial.stretch), middle, trial.shift, outers, format)
        error = cost(_in_steps(blocks, grid)) * np.square(grid.scales * outers[0])
        scales, minima = (np.where(error < least, new, old) for new, old in zip(grid[:2], best[:2], strict=True))
        best, least = Grids(scales, minima, *outers), np.fmin(error, least)
    blank = (1, (format.element.highest + 1) / 2) if format.zero_point else (0, 0)
    scales, minima = (np.where(plain.size == 0, np.float32(own), part) for own, part in zip(blank, best, strict=False))
    return Grids(scales, minima, *outers)


@np.errstate(all="ignore")
def _fit(values: Array, search: GridSearch, importance: Array, codes: Array) -> tuple[Grids, float]:
    format, width = search.format, _sizes(search.format)[0]
    blocks = np.ascontiguousarray(values.astype(np.float32).reshape(-1, width).T)
    plain = _plain(blocks, format)
    weights = np.tile(importance.reshape(-1, width).T, len(values))

    def cost(units: Array) -> Array:
        # The order of a float sum is part of the definition: four running sums, then folded in halves.
        terms = np.square(_residual(units, format.element)) * weights
        sums = np.add.accumulate(terms.reshape(-1, 4, terms.shape[1]))[-1]
        return np.asarray((sums[0] + sums[2]) + (sums[1] + sums[3]))

    best = _best(blocks, plain, _outers(plain, search), search, cost)
    chosen = _nearest_code(_in_steps(blocks, best), format.element)
    codes[:] = pack_bits(chosen.T.reshape(values.shape), format.element.bits)
    return Grids(*(part.reshape(len(values), -1) for part in best)), float(plain.size.max())


@np.errstate(all="ignore")
def _round_panel(panel: Panel, search: GridSearch, codes: Array, grids: Array) -> None:
    element, width = search.format.element, _sizes(search.format)[0]
    for number, start in enumerate(range(0, len(codes), width)):
        stop = start + width

        def rehearse(units: Array, start: int = start, stop: int = stop) -> Array:
            total = np.zeros_like(units[0])
            for own, column in enumerate(range(start, stop)):
                error = _residual(units[own], element)
                units[own + 1 :] -= error * panel.spread[column, column + 1 : stop, None]
                total += np.square(error) * panel.importance[column]
            return np.asarray(total)

        block = panel.values[start:stop]
        best = _best(block, _plain(block, search.format), (grids[2, number], grids[3, number]), search, rehearse)
        grids[:2, number] = best[:2]
        for column in range(start, stop):
            values = panel.values[column]
            codes[column] = _nearest_code(_in_steps(values, best), element)
            values -= (
                element.values[codes[column]] * (best.scales * best.outer_scale) - best.minima * best.outer_minimum
            )
            panel.values[column + 1 :] -= values * panel.spread[column, column + 1 :, None]
