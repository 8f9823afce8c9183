"""The gguf package is the judge of each block's bytes."""

import gguf
import numpy as np
import pytest

import narrowcast as nc
from narrowcast.formats.registry import FORMATS
from narrowcast.layouts.gguf.fitted_blocks import RECORDS, FittedBlocks

from support import relative_error, weight


@pytest.mark.parametrize("kind", RECORDS)
def test_any_bytes_mean_what_ggml_says(kind, each_kernels):
    format, field, theirs = FORMATS[kind.lower()], FittedBlocks(kind=kind), gguf.GGMLQuantizationType[kind]
    values, size = gguf.GGML_QUANT_SIZES[theirs]
    assert format.bits_per_weight == 8 * size / values
    stored = np.random.default_rng(0).integers(0, 256, field.shape(format, 7, 768), np.uint8)
    for offset in RECORDS[kind].floats.values():
        stored.reshape(-1, size)[:, offset + 1] &= 0xBF  # finite
    tensor = nc.QuantizedTensor(format, (7, 768), **field.load(stored, format, 7, 768))
    np.testing.assert_array_equal(tensor.dequantize(), gguf.dequantize(stored, theirs))
    assert field.store(tensor, (7, 768)).tobytes() == stored.tobytes()


@pytest.mark.parametrize("kind", ["Q4_1", "Q5_0", "Q5_1"])
def test_the_search_beats_ggmls_plain_rounding(kind):
    values, theirs = weight(32, 512, dtype=np.float32), gguf.GGMLQuantizationType[kind]
    plain = gguf.dequantize(gguf.quantize(values, theirs), theirs)
    assert relative_error(nc.quantize(values, kind).dequantize(), values) < 0.96 * relative_error(plain, values)


def test_a_row_must_be_whole_blocks():
    with pytest.raises(nc.NarrowcastError, match="576 is not a multiple of 256"):
        nc.quantize(weight(2, 576), "q4_k")
