"""Checkpoints from each layout's own producer decode to the values that producer gives."""

import numpy as np
import pytest

import narrowcast as nc

from support import BF16, DATA, FIXTURES, decoded, needs_shared, stored

FOLDERS = sorted(path for path in FIXTURES.glob("*/*/") if path.name != "source")


def assert_decodes(folder, values, rows=slice(None)):
    expected = stored(folder.with_name(f"{folder.name}.expected.safetensors"))
    assert expected
    for name, wanted in expected.items():
        actual = values[name][..., rows, :]
        if folder.name.startswith("llmcompressor"):  # it decodes in bfloat16
            actual = actual.astype(BF16).astype(np.float32)
        # ModelOpt has no decoder for its INT4. Its simulation divides by the scale's reciprocal.
        tolerance = 1e-6 if folder.name.startswith("modelopt-int4") else 0
        np.testing.assert_allclose(actual, wanted, rtol=tolerance, err_msg=name)


@pytest.mark.parametrize("folder", sorted((DATA / "producers").glob("*/")), ids=lambda path: path.name)
def test_kept_samples(folder):
    assert_decodes(folder, decoded(folder), slice(None, None, 16))


@needs_shared
def test_no_fixture_is_missed():
    assert len(FOLDERS) == 34


@needs_shared
@pytest.mark.parametrize("folder", FOLDERS, ids=lambda path: path.name)
def test_fixture(folder, tmp_path):
    assert_decodes(folder, decoded(folder))
    nc.dequantize_checkpoint(folder, tmp_path / "out", dtype="float32")
    written, source = stored(tmp_path / "out"), stored(folder.with_name("source"))
    assert_decodes(folder, written)
    assert {name: w.shape for name, w in written.items()} == {name: w.shape for name, w in source.items()}
