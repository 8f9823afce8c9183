"""The commands on one layer of each producer that the tests do not install."""

import numpy as np
import pytest

import narrowcast as nc

from support import DATA, decoded, relative_error, stored

SAMPLES = {
    "autoawq-gemv": "awq",
    "autoawq-gemv-fast": "awq",
    "autoawq-marlin": "gptq",
    "llm-awq-int4": "awq",
    "gptqmodel-int4-asymmetric": "awq",
    "gptqmodel-int16-words": "gptq",
    "fbgemm-fp8": "compressed-tensors",
    "quark-fp8": "compressed-tensors",
    "quark-int4-order": "compressed-tensors",
    "quark-mxfp4": "compressed-tensors",
    "quark-uint4": "awq",
}


@pytest.mark.parametrize(("sample", "layout"), SAMPLES.items())
def test_the_commands_keep_its_values(tmp_path, sample, layout):
    folder = DATA / "producers" / sample
    ((name, expected),) = stored(folder.with_name(f"{sample}.expected.safetensors")).items()
    nc.convert_checkpoint(folder, tmp_path / "moved", layout)
    np.testing.assert_array_equal(decoded(tmp_path / "moved")[name][::16], expected)
    nc.dequantize_checkpoint(folder, tmp_path / "dense", dtype="float32")
    np.testing.assert_array_equal(stored(tmp_path / "dense")[name][::16], expected)
    nc.quantize_checkpoint(folder, tmp_path / "int8", "int8")
    assert relative_error(decoded(tmp_path / "int8")[name][::16], expected) < 0.02
    assert nc.diff_checkpoints(folder, tmp_path / "moved")["ok"]
