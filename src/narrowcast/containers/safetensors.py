"""The safetensors header. It is ours because the official library can neither stream a write nor give FP8 to NumPy."""

import json
import math
import struct
from collections.abc import Mapping, Sequence
from typing import Any

from narrowcast.containers.files import DTYPES, Container, Entry, SourceFile, TensorSpec
from narrowcast.errors import FaultError

MAX_HEADER_BYTES = 100_000_000  # as in the official library
MAX_AXES = 16

_AGAIN = "Download or copy it again."
_CONVERT = (
    "narrowcast never opens pickles, because they can run code. If you trust this one, load it with transformers "
    "and call save_pretrained, or pass torch.load(path, weights_only=True) to safetensors.torch.save_file."
)
_IMPOSTORS = (
    (b"version https://git-lfs", "This is a Git LFS pointer, not the weights.", "Run 'git lfs pull' in its folder."),
    (b"<", "This is an HTML page, not the weights.", "Download it again; a gated model needs 'hf auth login'."),
    (b"PK\x03\x04", "This is a zipped pickle, not a safetensors file.", _CONVERT),
    (b"\x80", "This is a pickle, not a safetensors file.", _CONVERT),
    (b"GGUF", "This is a GGUF file, not a safetensors file.", "Give it the ending .gguf."),
)


def pickle_error(file: SourceFile) -> FaultError:
    return file.fault("not-safetensors", "The weights are a pickle.", _CONVERT)


def read_header(file: SourceFile) -> tuple[list[Entry], dict[str, str]]:
    """The tensors and the metadata, after checking that every byte range is whole and apart from the others."""
    start = file.read(0, 256)
    length = int.from_bytes(start[:8], "little")
    if length > MAX_HEADER_BYTES or not start[8:].lstrip().startswith(b"{"):
        for magic, cause, remedy in _IMPOSTORS:
            if start.removeprefix(b"\xef\xbb\xbf").lstrip().startswith(magic):
                raise file.fault("not-safetensors", cause, remedy)
        if file.size <= 8:
            raise file.fault("truncated", f"The file is {'truncated' if file.size else 'empty'}.", _AGAIN)
        cause = f"It does not start with a safetensors header of at most {MAX_HEADER_BYTES // 10**6} MB."
        raise file.fault("not-safetensors", cause, _AGAIN)
    if 8 + length > file.size:
        raise file.fault("truncated", "The file is truncated inside its header.", _AGAIN)

    try:
        header = json.loads(file.read(8, length).decode(), object_pairs_hook=_without_duplicates)
        metadata = header.pop("__metadata__", None) or {}
        if not isinstance(metadata, dict) or not all(isinstance(value, str) for value in metadata.values()):
            raise ValueError("its metadata is not a map of strings")
        entries = [_entry(name, fields, file, 8 + length) for name, fields in header.items()]
        end = _end_of_data(entries, 8 + length)
    except (ValueError, RecursionError) as error:
        raise file.fault("bad-header", f"The header is damaged: {error}.", _AGAIN) from None
    if end > file.size:
        cause = f"The file is truncated: it has {file.size:,} of {end:,} bytes."
        raise file.fault("truncated", cause, _AGAIN)
    if end < file.size:
        raise file.fault("bad-header", f"{file.size - end:,} bytes at its end belong to no tensor.", _AGAIN)
    return entries, metadata


def _without_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for name, value in pairs:
        if name in found:
            raise ValueError(f"it has a duplicate entry for '{name}'")
        found[name] = value
    return found


def _counts(value: object) -> bool:
    return isinstance(value, list) and all(type(item) is int and 0 <= item < 2**62 for item in value)


def _entry(name: str, fields: object, file: SourceFile, data_start: int) -> Entry:
    name.encode()  # a lone surrogate is no name
    if not isinstance(fields, dict):
        raise ValueError(f"'{name}' is not described by an object")
    dtype, shape, span = fields.get("dtype"), fields.get("shape"), fields.get("data_offsets")
    if not isinstance(dtype, str) or dtype not in DTYPES:
        raise ValueError(f"'{name}' has the type {dtype!r}, which narrowcast does not read")
    if not (_counts(shape) and _counts(span)):
        raise ValueError(f"'{name}' has an impossible shape or offsets")
    assert isinstance(shape, list) and isinstance(span, list)
    if len(shape) > MAX_AXES or len(span) != 2 or math.prod(filter(None, shape)) >= 2**59:
        raise ValueError(f"'{name}' has an impossible shape or offsets")
    entry = Entry(name, dtype, tuple(shape), file, data_start + span[0])
    if span[1] - span[0] != entry.nbytes:
        raise ValueError(f"'{name}' takes {span[1] - span[0]} bytes, but {dtype} {shape} needs {entry.nbytes}")
    return entry


def _end_of_data(entries: Sequence[Entry], position: int) -> int:
    for offset, size, name in sorted((entry.offset, entry.nbytes, entry.name) for entry in entries):
        if offset != position:
            raise ValueError(f"'{name}' {'overlaps' if offset < position else 'leaves a gap after'} the data before it")
        position += size
    return position


def build_header(tensors: Sequence[TensorSpec], metadata: Mapping[str, str]) -> tuple[bytes, dict[str, int], int]:
    """A file's first bytes, each tensor's offset in it, and its size. Wider types come first, which aligns all."""
    header: dict[str, Any] = {"__metadata__": dict(metadata)}
    position = 0
    for tensor in sorted(tensors, key=lambda tensor: -DTYPES[tensor.dtype].itemsize):
        span = [position, position := position + tensor.nbytes]
        header[tensor.name] = {"dtype": tensor.dtype, "shape": tensor.shape, "data_offsets": span}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-(8 + len(text)) % 64)
    start = 8 + len(text)
    offsets = {tensor.name: start + header[tensor.name]["data_offsets"][0] for tensor in tensors}
    return struct.pack("<Q", len(text)) + text, offsets, start + position


CONTAINER = Container(".safetensors", read_header, build_header)
