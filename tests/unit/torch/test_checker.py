"""`WeightChecker` on dense models, on our own layers, and on modules laid out as serving engines lay them out."""

import copy

import numpy as np
import pytest
import torch
from torch import nn

import narrowcast as nc
from narrowcast.torch import QuantLinear, WeightChecker

from support import FP8, to_torch, weight


def module(**tensors):
    made = nn.Module()
    for name, tensor in tensors.items():
        made.register_buffer(name, tensor if isinstance(tensor, torch.Tensor) else to_torch(tensor))
    return made


def fp8(values, name="weight", **options):
    q = nc.quantize(values, "fp8-block", **options)
    return {name: q.codes.view(FP8), f"{name}_scale_inv": q.scales}


def deep_gemm(values):
    """Exponents four to a word, a row for each row of the weight, column-major."""
    q = nc.quantize(values, "fp8-block", scale_type="ue8m0")
    exponents = q.scales.view(np.uint8).repeat(128, axis=-2)[..., : values.shape[-2], :]
    exponents = np.pad(exponents, [(0, 0)] * (values.ndim - 1) + [(0, -exponents.shape[-1] % 4)])
    words = torch.from_numpy(np.ascontiguousarray(exponents).view(np.int32))
    return {"weight": q.codes.view(FP8), "weight_scale_inv": words.mT.contiguous().mT}


def engine(values):
    nvfp4, mxfp4, int8 = (nc.quantize(values[:, :256], name) for name in ("nvfp4", "mxfp4", "int8"))
    own = QuantLinear(nvfp4, torch.ones(len(values)))
    parts = {
        "block": module(**fp8(values), input_scale=np.float32(2)),
        "packed": module(**deep_gemm(values)),
        "experts": module(**fp8(np.stack([values, values * 2]), "w13_weight")),
        "nvfp4": module(weight=nvfp4.codes, weight_scale=nvfp4.scales, weight_scale_2=nvfp4.outer_scale.reshape(())),
        "mxfp4": module(up_blocks=mxfp4.codes.reshape(1, -1, 8, 16), up_scales=mxfp4.scales.view(np.uint8)[None]),
        "int8": module(weight=int8.codes.view(np.int8), weight_scale=int8.scales.ravel()),
        "other": module(steps=np.int64([2**60]), mask=np.array([True]), empty=np.zeros((0, 2), np.float32)),
    }
    return nn.ModuleDict(copy.deepcopy(parts) | {"own": own, "conv": nn.Conv2d(4, 4, 3), "norm": nn.LayerNorm(8)})


W = weight(201, 700)


def verdicts(report):
    return {tensor["name"]: tensor["verdict"] for tensor in report["tensors"]}


def test_an_update_that_misses_one_tensor(each_kernels):
    model = engine(W)
    state, checker = copy.deepcopy(model.state_dict()), WeightChecker(model)
    checker.snapshot()
    before, random = checker.checksum(), torch.get_rng_state()
    checker.scramble()
    scrambled = checker.compare()
    assert [tensor["name"] for tensor in scrambled["tensors"] if tensor["ok"]] == ["other.empty"]
    assert "not-finite" not in [tensor["cause"] for tensor in scrambled["tensors"]]
    assert checker.checksum() != before and torch.equal(torch.get_rng_state(), random)

    model.load_state_dict({k: v for k, v in state.items() if k != "packed.weight_scale_inv"}, strict=False)
    assert [tensor["name"] for tensor in checker.compare()["tensors"] if not tensor["ok"]] == ["packed.weight"]
    model.load_state_dict(state)
    assert checker.compare(exact=True)["verdict"] == "identical" and checker.checksum() == before


def test_weights_are_paired_with_their_scales():
    checker = WeightChecker(engine(W), skip=["conv", "norm", "other"])
    checker.snapshot()
    assert {tensor["name"]: tensor["actual_format"] for tensor in checker.compare()["tensors"]} == {
        "block.weight": "fp8-block",
        "block.input_scale": "float32",
        "packed.weight": "fp8-block",
        "experts.w13_weight": "fp8-block",
        "nvfp4.weight": "nvfp4",
        "mxfp4.up": "mxfp4",
        "int8.weight": "int8-channel",
        "own.weight": "nvfp4",
        "own.bias": "float32",
    }


@pytest.mark.parametrize("name", ["block", "packed", "nvfp4", "int8", "own"])
def test_the_values_are_read_rightly(name):
    values = W if name in ("block", "packed") else W[:, :256]
    model = nn.ModuleDict({"layer": module(weight=values)})
    checker = WeightChecker(model, skip=["bias", "input_scale"])
    checker.snapshot()
    model["layer"] = engine(W)[name]
    assert verdicts(checker.compare()) == {"layer.weight": "within-rounding"}


def test_a_requantized_weight_is_within_rounding_and_a_misread_one_is_named():
    values = np.stack([W, W[::-1]])
    model = nn.ModuleDict({"layer": module(**fp8(values))})
    checker = WeightChecker(model)
    checker.snapshot()
    model["layer"] = module(**deep_gemm(values))
    assert checker.compare()["verdict"] == "within-rounding" and not checker.compare(exact=True)["ok"]
    model["layer"] = module(**fp8(values))
    model["layer"].weight_scale_inv.reciprocal_()
    assert checker.compare()["tensors"][0]["cause"] == "scale-inverted"


def test_a_checksum_is_of_values():
    def checksum(**tensors):
        return WeightChecker(module(**tensors)).checksum()["checksum"]

    plain = fp8(W, scale_type="ue8m0")
    assert checksum(**plain) == checksum(**deep_gemm(W)) != checksum(**fp8(W))
    assert checksum(a=W) != checksum(b=W) != checksum(b=W.reshape(700, 201))


def test_blocks_are_never_guessed():
    layer = module(**fp8(W[:192, :192], block_size=96))

    def formats(**options):
        checker = WeightChecker(layer, **options)
        checker.snapshot()
        return [tensor["actual_format"] for tensor in checker.compare()["tensors"]]

    assert formats() == ["float8_e4m3fn", "float32"]  # 96 or 128; so each tensor must be equal
    assert formats(block_size=96) == ["fp8-block"]
    layer.weight_block_size = [96, 96]
    assert formats() == ["fp8-block"]


def test_what_no_update_restores_is_left_alone():
    model = nn.ModuleDict(
        {"embed": nn.Embedding(8, 4), "head": nn.Linear(4, 8), "rope": module(inv_freq=torch.ones(4))}
    )
    model["head"].weight = model["embed"].weight
    model["head"].bias._skip_weight_check = True
    model.register_buffer("table", torch.ones(3), persistent=False)
    bias, checker = model["head"].bias.clone(), WeightChecker(model)
    checker.snapshot()
    checker.scramble()
    assert verdicts(checker.compare()) == {
        "embed.weight": "different",
        "head.weight": "different",
        "table": "identical",
    }
    assert model["rope"].inv_freq.eq(1).all() and torch.equal(model["head"].bias, bias)
    model["embed"](torch.tensor([1])).sum().backward()  # it can still be trained


def test_bytes_are_taken_for_fp4_only_under_fp4_blocks():
    layer = module(weight=np.full((4, 64), 0x22, np.uint8), weight_scale=np.ones((4, 1), np.float32))
    checker = WeightChecker(layer)
    checker.snapshot()
    layer.weight[0, 0] += 16  # one step of a 4-bit code, and sixteen of an 8-bit one
    assert verdicts(checker.compare()) == {"weight": "different", "weight_scale": "identical"}


def test_gate_and_up_exchanged_in_an_engines_experts():
    values = weight(2, 512, 128)
    model = nn.ModuleDict({"experts": module(**fp8(values, "w13_weight"))})
    checker = WeightChecker(model)
    checker.snapshot()
    model["experts"] = module(**fp8(np.roll(values, 256, axis=1), "w13_weight"))
    assert checker.compare()["tensors"][0]["cause"] == "gate-up-exchanged"


def test_odd_tensors_are_scrambled_too():
    model = module(wide=torch.arange(8).expand(4, -1), turned=torch.ones(4, 8).T, one=torch.tensor(True))
    model.turned._skip_weight_check = False
    checker = WeightChecker(model)
    checker.snapshot()
    checker.scramble()
    assert verdicts(checker.compare()) == dict.fromkeys(("wide", "turned", "one"), "different")


@pytest.mark.parametrize("odd", [module(weight=torch.eye(2).to_sparse()), nn.LazyLinear(2)], ids=["sparse", "lazy"])
def test_a_tensor_that_cannot_be_read_is_refused_before_any_is_scrambled(odd):
    model = nn.Sequential(module(first=torch.ones(2)), odd)
    with pytest.raises(nc.NarrowcastError, match=r"1\.weight: .* skip="):
        WeightChecker(model).scramble()
    assert model[0].first.eq(1).all()


def test_misuse():
    with pytest.raises(nc.NarrowcastError, match="no parameters"):
        WeightChecker(nn.Linear(2, 2), skip="*").snapshot()
    with pytest.raises(nc.NarrowcastError, match="snapshot"):
        WeightChecker(nn.Linear(2, 2)).compare()
    with pytest.raises(nc.NarrowcastError, match=r"weight: .* meta"):
        WeightChecker(nn.Linear(2, 2, device="meta")).snapshot()
    with pytest.raises(nc.NarrowcastError, match="Module"):
        WeightChecker({})
