"""Asymmetric integers and affine groups."""

import numpy as np
import pytest

import narrowcast as nc
from narrowcast.codec.fitting import grid_search
from narrowcast.codec.zero_points import as_grid
from narrowcast.formats.registry import get_format
from narrowcast.kernels import grids
from narrowcast.kernels.feedback import Panel

from support import weight

ZERO_POINTS = [("int4", {"block_size": size}) for size in (32, 48, 100, 128)] + [("int4-channel", {}), ("int8", {})]
CASES = [(name, options | {"zero_point": True}) for name, options in ZERO_POINTS]
CASES += [(f"affine{bits}", {"block_size": size}) for bits in (2, 3, 4, 5, 6, 8) for size in (32, 128)]


def awkward():
    values = weight(21, 384, dtype=np.float32)
    values[1], values[2], values[3], values[4] = 0, np.abs(values[2]) + 1, -np.abs(values[3]), values[4] * 1e-36
    values[5], values[6] = 0.37, values[6] * 1e-5
    return values


def as_bytes(tensor):
    return {name: part.tobytes() for name, part in tensor.parts.items()}


@pytest.mark.parametrize("scale_type", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize(("name", "options"), CASES)
def test_each_instruction_set_gives_the_bytes_of_the_definition(name, options, scale_type, each_kernels, monkeypatch):
    options = options | {"scale_type": scale_type, "scale_rule": "search"}
    found = nc.quantize(awkward(), name, **options)
    monkeypatch.setenv("NARROWCAST_KERNELS", "reference")
    assert as_bytes(found) == as_bytes(nc.quantize(awkward(), name, **options))


@pytest.mark.parametrize(("name", "options"), CASES)
def test_the_error_is_at_most_half_a_step_without_a_search(name, options):
    values = awkward()
    tensor = nc.quantize(values, name, scale_rule="max", **options)
    steps = tensor.steps().repeat(tensor.format.block[1] or 384, axis=1)[:, :384]
    assert (np.abs(tensor.dequantize() - values) <= steps * 0.501 + np.abs(values) * 1e-6).all()
    if tensor.zero_points is not None:  # GPTQ stores each less one
        assert tensor.zero_points.min() > tensor.format.element.lowest
        assert not tensor.dequantize()[1].any() and (tensor.scales[1] == 1).all()


def test_zero_points_lose_less_on_weights_that_are_off_centre():
    values = weight(64, 256, dtype=np.float32) + 0.03
    errors = [
        np.square(nc.quantize(values, "int4", zero_point=own).dequantize() - values).sum() for own in (False, True)
    ]
    assert errors[1] < 0.7 * errors[0]


@pytest.mark.parametrize("width", [32, 64, 128])
@pytest.mark.parametrize("zero_point", [False, True])
def test_feedback_in_each_instruction_set(width, zero_point, each_kernels, monkeypatch):
    format = get_format("affine4").with_options(width, "bfloat16")
    format = as_grid(nc.quantize(weight(1, 128), "int4", zero_point=True).format, width) if zero_point else format

    def rounded():
        spread = np.triu(weight(128, 128, seed=1, dtype=np.float32), 1)
        panel = Panel(weight(128, 16, dtype=np.float32), spread, np.linspace(0.5, 2, 128, dtype=np.float32))
        ones = np.ones((128 // width, 16), np.float32)
        codes, found = grids.round_panel(panel, grid_search(format, "search", True), ones, ones)
        return [part.tobytes() for part in (codes, *found, panel.values)]

    found = rounded()
    monkeypatch.setenv("NARROWCAST_KERNELS", "reference")
    assert found == rounded()


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("mxfp4", {"zero_point": True}, "cannot have zero points"),
        ("int4", {"zero_point": True, "rounding": "floor"}, "only rounded to nearest"),
        ("affine4", {"block_size": 40}, "multiple of 16"),
        ("affine4", {"block_size": 256}, "384 is not a multiple of 256"),
    ],
)
def test_what_cannot_be_made_is_named(name, options, message):
    with pytest.raises(nc.NarrowcastError, match=message):
        nc.quantize(awkward(), name, **options)


@pytest.mark.parametrize(("name", "options"), [("int4", {"zero_point": True}), ("affine4", {})])
@pytest.mark.parametrize(("value", "message"), [(np.nan, r"\[7, 9\] is NaN"), (3e38, "needs a larger scale")])
def test_a_value_that_no_grid_holds_is_refused(name, options, value, message):
    values = awkward()
    values[7, 9] = value
    with pytest.raises(nc.NarrowcastError, match=message):
        nc.quantize(values, name, **options)
