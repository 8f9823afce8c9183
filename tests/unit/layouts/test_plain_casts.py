import ml_dtypes
import numpy as np
import pytest

import narrowcast as nc

from support import FP8, decoded, save, weight

NAMES = [f"blocks.0.self_attn.{letter}.weight" for letter in "qkvo"]


@pytest.mark.parametrize("dtype", [FP8, ml_dtypes.float8_e5m2])
def test_a_cast_is_quantized_as_its_values_would_be(tmp_path, dtype):
    cast = {name: weight(64, 256, seed=seed, dtype=dtype) for seed, name in enumerate(NAMES)}
    cast |= {
        "blocks.0.self_attn.q.bias": weight(64, dtype=dtype),
        "patch_embedding.weight": weight(8, 4, 2, 2, dtype=dtype),
    }
    wide = {name: values.astype(ml_dtypes.bfloat16) for name, values in cast.items()}
    for name, tensors in (("cast", cast), ("wide", wide)):
        nc.quantize_checkpoint(save(tmp_path / name, tensors), tmp_path / f"{name}.gguf", "q4_0")
    for name, values in decoded(tmp_path / "wide.gguf").items():
        np.testing.assert_array_equal(decoded(tmp_path / "cast.gguf")[name], values)
    assert nc.check_checkpoint(tmp_path / "cast")["findings"] == []


def test_codes_without_their_scales_are_no_cast(tmp_path):
    source = save(tmp_path / "src", {name: weight(64, 256, dtype=FP8, scale=60) for name in NAMES})
    with pytest.raises(nc.NarrowcastError, match="codes without their scales"):
        nc.quantize_checkpoint(source, tmp_path / "out.gguf", "q4_0")


def test_a_scale_of_an_unknown_name_makes_it_no_cast(tmp_path):
    tensors = {NAMES[0]: weight(64, 256, dtype=FP8), "blocks.0.self_attn.q.my_scaler": np.ones(1, np.float32)}
    with pytest.raises(nc.NarrowcastError, match=r"self_attn\.q"):
        nc.quantize_checkpoint(save(tmp_path / "src", tensors), tmp_path / "out.gguf", "q4_0")
