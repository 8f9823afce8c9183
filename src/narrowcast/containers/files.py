"""A file of a source, on disk or on the hub, and the tensors inside one."""

import json
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from narrowcast.errors import Fault, FaultError, file_errors
from narrowcast.formats.arrays import Array, DType, Shape

MAX_JSON_BYTES = 256 << 20
MAX_NESTING = 64
_NESTED = (dict, list)

DTYPES: dict[str, DType] = {
    name: np.dtype(dtype)
    for name, dtype in {
        "BOOL": np.bool_,
        "U8": np.uint8,
        "I8": np.int8,
        "U16": np.uint16,
        "I16": np.int16,
        "U32": np.uint32,
        "I32": np.int32,
        "U64": np.uint64,
        "I64": np.int64,
        "F8_E4M3": ml_dtypes.float8_e4m3fn,
        "F8_E4M3FNUZ": ml_dtypes.float8_e4m3fnuz,
        "F8_E5M2": ml_dtypes.float8_e5m2,
        "F8_E5M2FNUZ": ml_dtypes.float8_e5m2fnuz,
        "F8_E8M0": ml_dtypes.float8_e8m0fnu,
        "F16": np.float16,
        "BF16": ml_dtypes.bfloat16,
        "F32": np.float32,
        "F64": np.float64,
        "C64": np.complex64,
    }.items()
}
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}
DENSE_DTYPES = ("F32", "BF16", "F16")


@dataclass(eq=False)
class SourceFile:
    location: str
    size: int
    is_remote: bool = field(default=False, kw_only=True)

    def __str__(self) -> str:
        return self.location

    @staticmethod
    def local(path: Path) -> "SourceFile":
        with file_errors(path, "read"):
            return SourceFile(str(path.absolute()), path.stat().st_size)

    def read_into(self, offset: int, out: memoryview) -> None:
        with file_errors(self, "read"), open(self.location, "rb", buffering=0) as stream:
            stream.seek(offset)
            while out.nbytes:
                count = stream.readinto(out)
                if not count:
                    raise self.fault("truncated", "The file ends early.", "Download or copy it again.")
                out = out[count:]

    def read(self, offset: int, count: int) -> bytes:
        out = bytearray(max(0, min(count, self.size - offset)))
        self.read_into(offset, memoryview(out))
        return bytes(out)

    def fault(self, code: str, cause: str, remedy: str) -> FaultError:
        return FaultError(Fault(code, str(self), cause, remedy))

    def read_json(self) -> dict[str, Any]:
        if self.size > MAX_JSON_BYTES:
            raise self.fault("bad-json", f"It is larger than {MAX_JSON_BYTES >> 20} MB.", "Download or copy it again.")
        return parse_json(self.read(0, self.size), str(self))


def parse_json(text: bytes | str, subject: str) -> dict[str, Any]:
    """A JSON object, in any Unicode encoding, with or without a byte-order mark."""
    try:
        document = json.loads(text.removeprefix("\ufeff") if isinstance(text, str) else text)
        if not isinstance(document, dict):
            raise ValueError("it is not an object")
        require_shallow(document)
    except (ValueError, RecursionError) as error:
        cause = f"It is not valid JSON ({'nested too deeply' if isinstance(error, RecursionError) else error})."
        raise FaultError(Fault("bad-json", subject, cause, "Repair it, or download it again.")) from None
    return document


def require_shallow(document: object) -> None:
    level = [document]
    for _ in range(MAX_NESTING):
        members = (_members(node) for node in level if isinstance(node, _NESTED))
        level = [item for items in members for item in items if isinstance(item, _NESTED)]
        if not level:
            return
    raise ValueError(f"it is nested more than {MAX_NESTING} deep")


def _members(node: dict[Any, Any] | list[Any]) -> Any:
    return node.values() if isinstance(node, dict) else node


def json_bytes(document: object) -> bytes:
    return (json.dumps(document, indent=2) + "\n").encode()


class SubByte(NamedTuple):
    """What a safetensors header says of a tensor with several values in a byte. We hold it as bytes."""

    dtype: str
    shape: Shape


class TensorSpec(NamedTuple):
    name: str
    dtype: str
    shape: Shape
    block_type: str | None = None  # in GGUF: the type of the blocks that these bytes are
    sub_byte: SubByte | None = None

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * DTYPES[self.dtype].itemsize


class Entry(NamedTuple):
    """A tensor's place in a file."""

    name: str
    dtype: str
    shape: Shape
    file: SourceFile
    offset: int
    block_type: str | None = None
    sub_byte: SubByte | None = None

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * DTYPES[self.dtype].itemsize

    def read_into(self, start: int, out: Array) -> Array:
        """Fill a contiguous array from `start` bytes into the tensor."""
        self.file.read_into(self.offset + start, out.reshape(-1).view(np.uint8).data)
        return out

    def read(self) -> Array:
        return self.read_into(0, np.empty(self.shape, DTYPES[self.dtype]))


class Container(NamedTuple):
    """A kind of weight file."""

    suffix: str
    # The tensors and the metadata, after checking every byte range.
    read_header: Callable[[SourceFile], tuple[list[Entry], dict[str, Any]]]
    # A file's first bytes, each tensor's offset in it, and its size.
    build_header: Callable[[Sequence[TensorSpec], Mapping[str, Any]], tuple[bytes, dict[str, int], int]]
