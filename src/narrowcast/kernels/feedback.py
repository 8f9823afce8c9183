"""Rounding a panel of columns with error feedback: the NumPy definition, and the native kernel that matches it."""

from typing import NamedTuple

import numpy as np

from narrowcast import kernels
from narrowcast.formats.bits import Array
from narrowcast.formats.elements import ROUNDINGS
from narrowcast.kernels import _feedback, native, reference
from narrowcast.kernels.spec import Coding, ScaleSearch

PANEL_WIDTH, ROW_MULTIPLE = 128, 16


class Panel(NamedTuple):
    """Up to PANEL_WIDTH columns of a matrix, transposed, in the order in which they are rounded."""

    values: Array  # [width, rows]; each becomes its rounding error
    spread: Array  # [width, width]: the share of a column's error that each later one takes
    importance: Array  # [width]: the cost of a column's squared error


def round_panel(panel: Panel, coding: Coding, search: ScaleSearch, steps: Array | None = None) -> tuple[Array, Array]:
    """The unpacked codes, and float32 scales: `steps` if there is one for each value, else each block's best."""
    width, rows = panel.values.shape
    group = coding.block[1] if steps is None else 0
    scales = np.empty((width // group, rows), np.float32) if steps is None else steps
    codes = np.empty((width, rows), np.uint8)
    if (target := kernels.active_name()) == "reference":
        _round_panel(panel, group, coding, search, scales, codes)
    else:
        element, rounding = native.element_fields(coding.element), ROUNDINGS.index(coding.rounding)
        _feedback.round_panel(target, *panel, group, element, rounding, native.search_fields(search), scales, codes)
    return codes, scales


@np.errstate(all="ignore")
def _round_panel(panel: Panel, group: int, coding: Coding, search: ScaleSearch, scales: Array, codes: Array) -> None:
    for column, values in enumerate(panel.values):
        if not group:
            step = scales[column]
        elif column % group == 0:
            scales[column // group] = _best_scale(panel, slice(column, column + group), coding, search)
            step = _step(scales[column // group], search)
        codes[column] = reference.element_codes(values / step, coding.element, coding.rounding)
        _settle(panel.values, panel.spread, column, step, coding)


def _settle(values: Array, spread: Array, column: int, step: Array, coding: Coding) -> None:
    """Turn a column into its error, and hand that to the later ones."""
    values[column] -= reference.round_to_element(values[column] / step, coding.element, coding.rounding) * step
    values[column + 1 :] -= values[column] * spread[column, column + 1 :, None]


def _best_scale(panel: Panel, columns: slice, coding: Coding, search: ScaleSearch) -> Array:
    """Each candidate is rehearsed with its feedback, so the errors compared are those that would be left."""
    block = panel.values[columns]
    sizes = np.abs(block).max(axis=0)
    sign = np.where(search.follows_sign & (block.min(axis=0) > -sizes), np.float32(-1), np.float32(1))
    best = plain = reference.plain_scales(sizes, search)
    least, unit = np.full_like(plain, np.inf), np.float32(1) / _step(plain, search)
    for offset in search.offsets:
        candidate = reference.neighbour_scales(plain, offset, search)
        trial, cost = block.copy(), np.zeros_like(plain)
        for column, importance in enumerate(panel.importance[columns]):
            _settle(trial, panel.spread[columns, columns], column, _step(sign * candidate, search), coding)
            cost += np.square(trial[column] * unit) * importance
        best, least = np.where(cost < least, candidate, best), np.fmin(cost, least)
    return np.asarray(sign * best)


def _step(scale: Array, search: ScaleSearch) -> Array:
    outer = np.float32(search.outer)
    return np.asarray(scale / outer if search.outer_divides else scale * outer)
