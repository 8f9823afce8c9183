"""The native comparison agrees with its NumPy definition, and that with plain arithmetic."""

import numpy as np
import pytest

from narrowcast.formats.bits import DENSE_TYPES, pack_bits
from narrowcast.formats.elements import ELEMENTS
from narrowcast.formats.format import grid
from narrowcast.kernels import reference
from narrowcast.kernels.compare import Side, Tally, tally_rows, values_of

COUNTS = Tally._fields.index("absolute")


def coded(rng, element, shape, block):
    codes = pack_bits(rng.integers(0, 1 << element.bits, shape), element.bits)
    steps = rng.choice([-1, 1], grid(block, *shape)) * rng.uniform(0.01, 0.02, grid(block, *shape))
    zero_points = rng.integers(-2, 2, steps.shape).astype(np.int8) if element.integer else None
    return Side(codes, shape[1], element, block, steps.astype(np.float32), zero_points, 1e-6)


@pytest.mark.parametrize("name", ELEMENTS)
def test_every_instruction_set_counts_alike(name, each_kernels, monkeypatch):
    rng, pairs = np.random.default_rng(0), []
    for shape, block in (((5, 1101), (1, 16)), ((7, 1030), (3, 24)), ((2, 3), (1, 1)), ((4, 640), (4, 640))):
        side = coded(rng, ELEMENTS[name], shape, block)
        for dtype in DENSE_TYPES.values():
            dense = Side((values_of(side) * rng.normal(1, 0.2, shape)).astype(dtype), shape[1])
            pairs += [(dense, side), (side, dense), (dense, Side(values_of(side), shape[1]))]
        pairs.append((side, coded(rng, ELEMENTS["e2m1"], shape, (1, 32))))
    found = [tally_rows(*pair) for pair in pairs]
    monkeypatch.setenv("NARROWCAST_KERNELS", "reference")
    for pair, rows in zip(pairs, found, strict=True):
        wanted = tally_rows(*pair)
        np.testing.assert_array_equal(rows[:, :COUNTS], wanted[:, :COUNTS])
        np.testing.assert_allclose(rows, wanted, rtol=1e-4, atol=1e-5 * wanted[:, COUNTS].max())


@pytest.mark.parametrize("name", [name for name, element in ELEMENTS.items() if element.writable])
@pytest.mark.parametrize("rounding", ["rint", "round", "floor"])
def test_codes_count_as_off_just_where_encoding_again_changes_them(name, rounding, each_kernels):
    element, rng = ELEMENTS[name], np.random.default_rng(1)
    values = (rng.uniform(-1, 1, (4000, 1)) ** 3 * element.highest).astype(np.float32)
    drawn = (values * rng.normal(1, 0.1, values.shape)).astype(np.float32)
    codes = reference.element_codes(drawn, element, rounding)
    side = Side(pack_bits(codes, element.bits), 1, element, (1, 1), np.ones_like(values))
    off = tally_rows(Side(values, 1), side)[
        :, Tally._fields.index("off_floor" if rounding == "floor" else "off_nearest")
    ]

    def matches(factor):
        return reference.round_to_element(values * np.float32(factor), element, rounding) == element.values[codes]

    near = np.any([matches(factor) for factor in np.linspace(0.983, 1.017, 35)], axis=0)
    inside = np.abs(element.values[codes]) < element.highest
    assert not off[matches(1).ravel()].any()
    assert off[(~near & inside).ravel()].all() and (~near & inside).any()
