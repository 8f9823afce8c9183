import itertools

import numpy as np
import pytest
import torch

import narrowcast as nc
from narrowcast import kernels
from narrowcast.calibration.passes.feedback import round_matrix, searched_width
from narrowcast.calibration.passes.metric import Metric, gram
from narrowcast.calibration.passes.search import SharedEncoder
from narrowcast.calibration.sizing.allocation import Option, allocate
from narrowcast.codec.fitting import grid_search
from narrowcast.codec.scale_rules import Encoding
from narrowcast.formats.registry import FORMATS
from narrowcast.kernels import grids
from narrowcast.kernels.feedback import Panel, round_panel
from narrowcast.kernels.spec import Coding

from support import weight, whole_blocks


def correlated(count, size, seed):
    random = np.random.default_rng(seed)
    mixing = random.normal(size=(size, size)) * np.geomspace(1, 0.02, size)[:, None]
    return torch.tensor(random.normal(size=(count, size)) @ mixing * random.lognormal(0, 1, size), dtype=torch.float32)


def encoder_for(name, values, **options):
    format, largest = FORMATS[name], float(np.abs(values).max())
    scale = largest / format.element.highest if format.granularity == "tensor" else 1.75 * largest
    return SharedEncoder(Encoding.of(format, **options), scale if format.has_tensor_scale else None)


def fed_back(name, values, inputs, gradients=None):
    metric = Metric(gram(inputs), searched_width(FORMATS[name], values.shape[1]))
    return round_matrix(torch.tensor(values), encoder_for(name, values), metric, gradients)


def output_error(tensor, values, inputs):
    return float(np.square((tensor.dequantize() - values) @ inputs.numpy().T).sum())


@pytest.mark.parametrize("rounding", ["rint", "round", "floor"])
@pytest.mark.parametrize("name", ["nvfp4", "mxfp4", "mxfp6-e3m2", "q4_0", "q8_0", "fp8-channel"])
def test_every_instruction_set_rounds_a_panel_as_numpy_does(name, rounding, monkeypatch):
    encoding = Encoding.of(FORMATS[name], "search", rounding)
    width = encoding.format.block[1]
    values = weight(64, 32, dtype=np.float32)
    values[:32, 3] = 0
    metric = Metric(gram(correlated(256, 64, 1)), width or 1)
    search = encoding.search._replace(outer=2000.0, outer_divides=True) if name == "nvfp4" else encoding.search
    results = set()
    for target in kernels.AVAILABLE:
        monkeypatch.setenv("NARROWCAST_KERNELS", target)
        panel = Panel(values.copy(), metric.spread.numpy(), metric.importance.numpy())
        steps = None if width else np.full(values.shape, 3e-4, np.float32)
        codes, scales = round_panel(panel, Coding(encoding.format.element, (1, width or 1), rounding), search, steps)
        results.add((codes.tobytes(), scales.tobytes(), panel.values.tobytes()))
    assert len(results) == 1


@pytest.mark.parametrize("name", [name for name, format in FORMATS.items() if format.is_fitted])
def test_every_instruction_set_fits_a_panel_as_numpy_does(name, monkeypatch):
    format, values = FORMATS[name], weight(64, 32, dtype=np.float32)
    values[:32, 3] = 0
    metric = Metric(gram(correlated(256, 64, 1)), format.block[1])
    outer = 0.01 / format.scale_type.largest if format.outer else 1
    outers = np.full((2, 64 // format.block[1], 32), outer, np.float32)
    results = set()
    for target in kernels.AVAILABLE:
        monkeypatch.setenv("NARROWCAST_KERNELS", target)
        panel = Panel(values.copy(), metric.spread.numpy(), metric.importance.numpy())
        codes, found = grids.round_panel(panel, grid_search(format, "search", True), *outers)
        results.add((codes.tobytes(), found.scales.tobytes(), found.minima.tobytes(), panel.values.tobytes()))
    assert len(results) == 1


@pytest.mark.parametrize("name", ["mxfp4", "q4_0", "int4"])
def test_independent_inputs_leave_nothing_to_feed_back(name):
    values = weight(20, 256, dtype=np.float32)
    tensor = fed_back(name, values, torch.eye(256))
    assert np.array_equal(tensor.dequantize(), nc.quantize(values, name).dequantize())


@pytest.mark.parametrize("name", FORMATS)
def test_feedback_lowers_the_error_on_inputs_that_it_has_not_seen(name):
    values, (seen, unseen) = weight(40, 256, dtype=np.float32), correlated(4096, 256, 2).chunk(2)
    tensor = fed_back(name, values, seen)
    assert tensor.format == FORMATS[name]
    assert output_error(tensor, values, unseen) < 0.6 * output_error(nc.quantize(values, name), values, unseen)


@pytest.mark.parametrize(
    "name", ["nvfp4", "mxfp4", "mxfp4-dualscale", "mxfp6-e2m3", "int4", "q4_0", "q4_k", "q6_k", "iq4_nl"]
)
def test_weighted_search_lowers_the_error(name):
    share = (
        1 if name == "mxfp6-e2m3" else 0.97
    )  # its three candidates are an octave apart, and one is nearly always best
    values, inputs = weight(40, cols := whole_blocks(name, 272), dtype=np.float32), correlated(1024, cols, 3)
    tensor = encoder_for(name, values).weighted(values, inputs.square().mean(0).numpy())
    assert output_error(tensor, values, inputs) < share * output_error(nc.quantize(values, name), values, inputs)


@pytest.mark.parametrize("name", ["nvfp4", "fp8-block"])
def test_rows_make_up_for_each_other_where_the_model_looks(name):
    values, inputs, gradients = weight(192, 128, dtype=np.float32), correlated(1024, 128, 4), correlated(1024, 192, 5)
    losses = [
        np.square(gradients.numpy() @ (fed_back(name, values, inputs, given).dequantize() - values) @ inputs.numpy().T)
        for given in (gram(gradients), None)
    ]
    assert losses[0].sum() < 0.8 * losses[1].sum()


@pytest.mark.parametrize("inputs", [torch.zeros(4, 64), torch.ones(1, 64)], ids=["zeros", "one token"])
def test_degenerate_inputs_still_give_a_close_weight(inputs):
    values = weight(8, 64, dtype=np.float32)
    assert np.linalg.norm(fed_back("nvfp4", values, inputs).dequantize() - values) < 0.15 * np.linalg.norm(values)


def test_gram_and_its_inverse():
    inputs = correlated(5000, 70, 6)
    exact = inputs.double().T @ inputs.double()
    assert (gram(inputs) - exact).norm() < 1e-5 * exact.norm()
    damped = exact + 0.1 * exact.diagonal().mean() * torch.eye(70)
    quotient = Metric(gram(inputs), damping=0.1).divide_agreed(inputs[:5] / 2, inputs[:5] / 2)
    assert (quotient.double() @ damped - inputs[:5]).norm() < 1e-3 * inputs[:5].norm()


@pytest.mark.parametrize("bits", [24, 30, 36, 44])
def test_allocation_matches_trying_every_choice(bits):
    costs = np.random.default_rng(bits).lognormal(size=6)
    options = {str(i): [Option(4, cost, None), Option(8, cost / 200, None)] for i, cost in enumerate(costs)}
    fitting = (choice for choice in itertools.product(*options.values()) if sum(o.bits for o in choice) <= bits)
    assert tuple(allocate(options, bits).values()) == min(fitting, key=lambda choice: sum(o.loss for o in choice))
