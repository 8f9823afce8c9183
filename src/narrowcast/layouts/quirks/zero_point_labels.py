"""Whether GPTQ's zero points are what the config says. Its two versions differ by one, and only the label tells."""

import numpy as np

from narrowcast.containers.entry import DTYPES, Entry
from narrowcast.containers.model_files import ModelFiles
from narrowcast.errors import Fault
from narrowcast.formats.bits import Array, unpack_bits
from narrowcast.layouts.layout import Contents
from narrowcast.layouts.packed import PackedWeight
from narrowcast.layouts.packings.basic import Extent, flip_signedness, signed
from narrowcast.layouts.packings.int32_words import GptqZeros

_CODE = "mislabelled-zero-points"
_COLUMNS = 128  # in a sample, at most
_SURE = 0.05  # steps: the standard error below which the mean of a sample tells the two versions apart
_RELABEL = "Compare it with its source by 'narrowcast diff'. Version 1 has the checkpoint_format gptq, and 2 gptq_v2."


def zero_point_faults(files: ModelFiles, contents: Contents) -> list[Fault]:
    """One tool wrote all layers, so the first group of the first layer of each scheme is enough."""
    if any(fault.fatal for fault in files.faults):
        return []
    first_of_each = {}
    for weight in reversed(contents.weights.values()):
        if isinstance(weight, PackedWeight):
            first_of_each[weight.scheme] = weight
    faults = []
    for weight in first_of_each.values():
        for field, entry in weight.stored:
            if isinstance(field, GptqZeros) and (found := _mismatch(weight, field, entry)):
                faults.append(Fault(_CODE, entry.name, *found, fatal=False))
    return faults


def _mismatch(weight: PackedWeight, field: GptqZeros, entry: Entry) -> tuple[str, str] | None:
    """A cause and a remedy."""
    assert weight.scheme is not None
    format, rows = weight.scheme.format, weight.matrix_shape[0]
    extent = Extent(rows, 1, format.element)
    zeros = field.packing.unpack(_start(entry, field.packing.shape(extent)), extent)
    middle = 1 << (format.element.bits - 1)
    if field.is_overruled(zeros, format):
        cause = f"The config says symmetric, but by its label these give {middle + int(zeros[0, 0])}, not {middle}."
        remedy = (
            "As vLLM does, narrowcast takes the middle. GPTQModel would not; 'narrowcast convert' repairs the file."
        )
        return cause, remedy
    if not format.zero_point and zeros.any():
        cause = f"The config says symmetric, but these are not all {middle}. They are read as stored."
        return cause, "vLLM would ignore them: set sym to false, or use 'narrowcast convert', which does."
    if format.zero_point and _is_off_by(weight, zeros, field.other_version):
        cause = "The weights average a whole step away from zero, so these seem to be of GPTQ's other version."
        return f"{cause} They are read by the label, as loaders do.", _RELABEL
    return None


def _is_off_by(weight: PackedWeight, zeros: Array, step: int) -> bool:
    """Trained weights average close to zero, and so codes average close to their zero points."""
    assert weight.scheme is not None
    format, (rows, cols) = weight.scheme.format, weight.matrix_shape
    element, (field, entry) = format.element, weight.stored[0]
    extent = Extent(rows, min(cols, format.block[1] or cols, _COLUMNS) // 32 * 32, element)
    if not extent.cols:
        return False
    stream = field.packing.unpack(_start(entry, field.packing.shape(extent)), extent)
    codes = signed(unpack_bits(flip_signedness(stream, element), element.bits, extent.cols), element)
    by_row = zeros[:, 0] - codes.mean(axis=1)
    return bool(abs(by_row.mean() - step) < 0.25 and 0 < by_row.std() < _SURE * np.sqrt(rows))


def _start(entry: Entry, shape: tuple[int, ...]) -> Array:
    return entry.read_into(0, np.empty(shape, DTYPES[entry.dtype]))
