"""The safetensors header. It is ours because the official library can neither stream a write nor give FP8 to NumPy."""

import functools
import json
import math
import struct
from collections.abc import Mapping, Sequence

from narrowcast.containers import headers
from narrowcast.containers.entry import DTYPES, Container, Entry, SubByte, TensorSpec
from narrowcast.containers.headers import AGAIN, MAX_HEADER_BYTES
from narrowcast.errors import Fault, FaultError
from narrowcast.formats.bits import Shape
from narrowcast.io.file import SourceFile

_SUB_BYTE_BITS = {"F4": 4, "F6_E2M3": 6, "F6_E3M2": 6}
_CONVERT = (
    "narrowcast never opens pickles, because they can run code. If you trust this one, load it with transformers "
    "and call save_pretrained, or pass torch.load(path, weights_only=True) to safetensors.torch.save_file."
)
_PICKLE_STARTS = (b"PK\x03\x04", b"\x80")  # zipped, and bare
_IMPOSTORS = ((b"GGUF", "This is a GGUF file, not a safetensors file.", "Give it the ending .gguf."),)


def pickle_error(file: SourceFile) -> FaultError:
    cause = "This is a pickle, not a safetensors file."
    return FaultError(Fault("not-safetensors", str(file), cause, _CONVERT, may_be_sound=True))


def read_header(file: SourceFile) -> tuple[list[Entry], dict[str, str]]:
    """The tensors and the metadata, after checking that every byte range is whole and apart from the others."""
    start = file.read(0, 256)
    length = int.from_bytes(start[:8], "little")
    if length > MAX_HEADER_BYTES or not start[8:].lstrip().startswith(b"{"):
        if start.startswith(_PICKLE_STARTS):
            raise pickle_error(file)
        headers.refuse_impostors(file, start, "not-safetensors", _IMPOSTORS)
        if file.size <= 8:
            raise headers.too_short(file)
        cause = f"It does not start with a safetensors header of at most {MAX_HEADER_BYTES // 10**6} MB."
        raise file.fault("not-safetensors", cause, AGAIN)
    if 8 + length > file.size:
        raise file.fault("truncated", "The file is truncated inside its header.", AGAIN)

    try:
        header = json.loads(file.read(8, length).decode(), object_pairs_hook=headers.unique)
        metadata = header.pop("__metadata__", None) or {}
        if not isinstance(metadata, dict) or not all(isinstance(value, str) for value in metadata.values()):
            raise ValueError("its metadata is not a map of strings")
        entries = [_entry(name, fields, file, 8 + length) for name, fields in header.items()]
        end = headers.end_of_data(entries, 8 + length)
    except FaultError:
        raise
    except (ValueError, RecursionError) as error:
        raise headers.damaged(file, error) from None
    headers.require_length(file, end)
    return entries, metadata


def _are_counts(items: list[object]) -> bool:
    for item in items:  # noqa: SIM110 (a generator takes twice as long, and headers list a million tensors)
        if type(item) is not int or not 0 <= item < 2**62:
            return False
    return True


def _entry(name: str, fields: object, file: SourceFile, data_start: int) -> Entry:
    name.encode()  # a lone surrogate is no name
    if not isinstance(fields, dict):
        raise ValueError(f"'{name}' is not described by an object")
    dtype, shape, span = fields.get("dtype"), fields.get("shape", 0), fields.get("data_offsets", 0)
    if not isinstance(dtype, str):
        raise ValueError(f"'{name}' has no type")
    if dtype not in DTYPES and dtype not in _SUB_BYTE_BITS:
        cause = f"'{name}' has the type {dtype!r}, which narrowcast does not know."
        raise file.fault("unsupported", cause, "Upgrade narrowcast, or save that tensor in another type.")
    is_counted = type(shape) is list and type(span) is list and len(span) == 2 and _are_counts(shape + span)
    if not (is_counted and (kind := _kind(dtype, tuple(shape)))):
        raise ValueError(f"'{name}' has an impossible shape or offsets")
    (dtype, shape, size), (start, stop) = kind, span
    entry = Entry(name, dtype, shape, file, data_start + start)
    if dtype in _SUB_BYTE_BITS:
        size = (entry := _as_bytes(entry)).nbytes
    if stop - start != size:
        raise ValueError(f"'{name}' takes {stop - start} bytes, but {dtype} {list(shape)} needs {size}")
    return entry


@functools.lru_cache(maxsize=1024)
def _kind(dtype: str, shape: Shape) -> tuple[str, Shape, int] | None:
    """With its bytes, if it is possible. A million tensors have a few types and shapes, which they then share."""
    if not headers.is_possible(shape):
        return None
    return dtype, shape, TensorSpec("", dtype, shape).nbytes if dtype in DTYPES else 0


def _as_bytes(entry: Entry) -> Entry:
    """Row by row where rows are whole bytes, so that a layout finds packed codes as it does in U8."""
    bits, (*rows, cols) = _SUB_BYTE_BITS[entry.dtype], entry.shape or (1,)
    if cols * bits % 8:
        rows, cols = [], math.prod(entry.shape)
    if cols * bits % 8:
        raise ValueError(f"'{entry.name}' does not fill a whole number of bytes")
    return entry._replace(dtype="U8", shape=(*rows, cols * bits // 8), sub_byte=SubByte(entry.dtype, entry.shape))


def build_header(tensors: Sequence[TensorSpec], metadata: Mapping[str, str]) -> tuple[bytes, dict[str, int], int]:
    """A file's first bytes, each tensor's offset in it, and its size. Wider types come first, which aligns all."""
    header: dict[str, object] = {"__metadata__": dict(metadata)}
    offsets, position = {}, 0
    for tensor in sorted(tensors, key=lambda tensor: -DTYPES[tensor.dtype].itemsize):
        declared, end = tensor.sub_byte or tensor, position + tensor.nbytes
        header[tensor.name] = {"dtype": declared.dtype, "shape": declared.shape, "data_offsets": (position, end)}
        offsets[tensor.name], position = position, end
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-(8 + len(text)) % 64)
    start = 8 + len(text)
    return struct.pack("<Q", len(text)) + text, {name: start + own for name, own in offsets.items()}, start + position


CONTAINER = Container(".safetensors", read_header, build_header)
