"""Models that bitsandbytes quantized, against its own decoding."""

import bitsandbytes as bnb
import numpy as np
import pytest
import torch
import transformers

import narrowcast as nc
from narrowcast.torch import load_model

import tiny_models
from support import LAYER, decoded, save, save_llama, stored, to_numpy, to_torch, weight

pytestmark = pytest.mark.filterwarnings("ignore")

DOWN = f"{LAYER}mlp.down_proj.weight"
FOUR_BITS = {"load_in_4bit": True, "bnb_4bit_compute_dtype": torch.bfloat16}
SETTINGS = {
    "nf4": FOUR_BITS | {"bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True},
    "fp4": FOUR_BITS | {"bnb_4bit_quant_type": "fp4", "bnb_4bit_quant_storage": torch.bfloat16},
    "int8": {"load_in_8bit": True},
}


def four_bits(shape, **options):
    """A layer's tensors, and their values in float32."""
    codes, state = bnb.functional.quantize_4bit(to_torch(weight(*shape, dtype=np.float32)), **options)
    tensors = {f"a.weight.{name}": to_numpy(part) for name, part in state.as_dict(packed=True).items()}
    return tensors | {"a.weight": to_numpy(codes)}, to_numpy(bnb.functional.dequantize_4bit(codes, state))


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize(
    ("kind", "shape", "size"), [("nf4", (1024, 320), 64), ("fp4", (1000, 301), 128), ("nf4", (3, 64, 96), 64)]
)
def test_blocks_that_cross_rows_and_slabs(tmp_path, kind, shape, size, nested):
    tensors, expected = four_bits(shape, quant_type=kind, blocksize=size, compress_statistics=nested)
    nc.dequantize_checkpoint(save(tmp_path / "src", tensors), tmp_path / "out", dtype="float32", max_memory="1MB")
    assert stored(tmp_path / "out").keys() == {"a.weight"}
    np.testing.assert_allclose(stored(tmp_path / "out")["a.weight"], expected, rtol=1e-6)


@pytest.mark.parametrize("kind", SETTINGS)
def test_every_command_takes_what_transformers_saved(tmp_path, kind):
    source, theirs, auto = save_llama(tmp_path / "src"), tmp_path / "theirs", transformers.AutoModelForCausalLM
    model = auto.from_pretrained(source, quantization_config=transformers.BitsAndBytesConfig(**SETTINGS[kind]))
    model.save_pretrained(theirs)
    held = model.get_parameter(DOWN)
    if kind == "int8":
        expected = bnb.functional.int8_vectorwise_dequant(held.data, held.SCB)
    else:
        held.quant_state.dtype = torch.float32
        expected = bnb.functional.dequantize_4bit(held.data, held.quant_state)
    np.testing.assert_allclose(decoded(theirs)[DOWN], expected, rtol=1e-6)

    described = nc.inspect_checkpoint(theirs)
    assert described["layout"] == "bitsandbytes" and kind in {tensor["format"] for tensor in described["tensors"]}
    assert nc.check_checkpoint(theirs)["findings"] == []
    assert [own["code"] for own in nc.check_checkpoint(theirs, runtime="vllm")["findings"]] == ["runtime-unverified"]
    assert nc.diff_checkpoints(source, theirs, allow_tuned=True)["ok"]
    assert nc.quantize_checkpoint(theirs, tmp_path / "fp8", "fp8")["quantized_layers"] == 7
    with pytest.raises(nc.NarrowcastError, match=f"its {kind} codes.*--format int{kind[-1]}"):
        nc.convert_checkpoint(theirs, tmp_path / "moved", "compressed-tensors")

    nc.dequantize_checkpoint(theirs, tmp_path / "dense")
    assert stored(tmp_path / "dense").keys() == stored(source).keys()
    tokens = torch.arange(8)[None]
    assert torch.equal(load_model(theirs)(tokens).logits, auto.from_pretrained(tmp_path / "dense")(tokens).logits)


@pytest.mark.parametrize(
    ("lost", "named"),
    [
        (".absmax", r"a\.weight\.absmax: This tensor is missing"),
        (".nested_quant_map", "nested_quant_map: This tensor is missing"),
        (".quant_state.bitsandbytes__nf4", "lacks its quant_state"),
    ],
)
def test_a_lost_tensor_is_named(tmp_path, lost, named):
    tensors, _ = four_bits((64, 64), quant_type="nf4", compress_statistics=True)
    del tensors[f"a.weight{lost}"]
    source = save(tmp_path / "src", tensors, config={"quantization_config": {"quant_method": "bitsandbytes"}})
    with pytest.raises(nc.NarrowcastError, match=named):
        nc.dequantize_checkpoint(source, tmp_path / "out")


@pytest.mark.parametrize("kind", SETTINGS)
def test_conv1d_layers_are_turned_back(tmp_path, kind):
    source, theirs, gpt2 = tiny_models.save("gpt2", tmp_path / "src"), tmp_path / "theirs", transformers.GPT2LMHeadModel
    settings = transformers.BitsAndBytesConfig(**SETTINGS[kind])
    gpt2.from_pretrained(source, quantization_config=settings).save_pretrained(theirs)
    assert nc.check_checkpoint(theirs)["findings"] == []
    assert nc.diff_checkpoints(source, theirs, allow_tuned=True)["ok"]
    nc.dequantize_checkpoint(theirs, tmp_path / "dense")
    values, tokens = decoded(tmp_path / "dense"), torch.arange(8)[None]
    for name, exact in decoded(source).items():  # the square ones too
        assert np.linalg.norm(values[name] - exact) <= 0.15 * np.linalg.norm(exact), name
    assert torch.equal(load_model(theirs)(tokens).logits, gpt2.from_pretrained(tmp_path / "dense")(tokens).logits)
