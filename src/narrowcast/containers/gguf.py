"""The GGUF header. It is ours because the gguf package trusts what it reads and cannot write at offsets.

A tensor of blocks is presented as bytes: its last axis counts the bytes of a row, and `block_type` names them.
"""

import re
import struct
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from narrowcast.containers import headers
from narrowcast.containers.entry import Container, Entry, SubByte, TensorSpec
from narrowcast.containers.headers import AGAIN, MAX_AXES, MAX_HEADER_BYTES
from narrowcast.errors import InvalidValueError, NarrowcastError
from narrowcast.formats.bits import round_up
from narrowcast.io.file import MAX_NESTING, SourceFile

ALIGNMENT = 32
ARCHITECTURE_KEY, TOKENIZER_KEY = "general.architecture", "tokenizer.ggml.model"
NO_VOCABULARY = ("none", "no_vocab")  # the values of TOKENIZER_KEY that declare no tokenizer
BYTE_LEVEL, SENTENCEPIECE, WORDPIECE, UNIGRAM = "gpt2", "llama", "bert", "t5"  # the values of the second
_MOST_PARTS = 2**16 - 1
_PIECE = re.compile(r"(\.part(?=0*1of\d+$)|-split-(?=a+$))")  # as publishers name them

_PLAIN_TYPES = {"F32": 0, "F16": 1, "I8": 24, "I16": 25, "I32": 26, "I64": 27, "F64": 28, "BF16": 30}
_PLAIN_NAMES = {number: name for name, number in _PLAIN_TYPES.items()}

_STRING, _ARRAY = 8, 9
_NUMBERS = {
    kind: np.dtype(code)
    for kind, code in enumerate(("u1", "i1", "u2", "i2", "u4", "i4", "f4", "?", None, None, "u8", "i8", "f8"))
    if code
}
_NUMBER_KINDS = {dtype: kind for kind, dtype in _NUMBERS.items()}


class BlockType(NamedTuple):
    name: str
    number: int
    values: int
    nbytes: int


class Stored(bytes):
    """A value of the metadata as a file holds it, type and all, so that it can be written again unchanged."""


def block_type(key: str | int) -> BlockType:
    """By name or by number. The gguf package is imported only here, since that slows every command's start."""
    import gguf

    kind = gguf.GGMLQuantizationType[key] if isinstance(key, str) else gguf.GGMLQuantizationType(key)
    return BlockType(kind.name, kind.value, *gguf.GGML_QUANT_SIZES[kind])


def value_shape(tensor: Entry | TensorSpec) -> tuple[int, ...]:
    if tensor.block_type is None:
        return tensor.shape
    if tensor.sub_byte:
        return tensor.sub_byte.shape
    block = block_type(tensor.block_type)
    return *tensor.shape[:-1], tensor.shape[-1] // block.nbytes * block.values


class _Cursor:
    """Walks a header whose length is not known, in few reads, since the file may be on the hub."""

    def __init__(self, file: SourceFile) -> None:
        self.file, self.data, self.position = file, b"", 0

    def expect(self, count: int) -> None:
        end = self.position + count
        if end > self.file.size:
            cause = "The file is truncated inside its header, or a length in the header is damaged."
            raise self.file.fault("truncated", cause, AGAIN)
        if end > MAX_HEADER_BYTES:
            raise ValueError(f"it is larger than {MAX_HEADER_BYTES // 10**6} MB")

    def take(self, count: int) -> bytes:
        start, end, have = self.position, self.position + count, len(self.data)
        if end > have:
            self.expect(count)
            self.data += self.file.read(have, max(end - have, 3 * have, 1 << 16))
        self.position = end
        return self.data[start:end]

    def count(self, size: int = 8) -> int:
        return int.from_bytes(self.take(size), "little")

    def text(self, errors: str = "strict") -> str:
        return self.take(self.count()).decode(errors=errors)

    def value(self) -> Any:
        kind = self.count(4)
        if kind == _STRING:
            return self.text("replace")
        if kind != _ARRAY:
            number = self.numbers(kind, 1)[0]
            return float(str(number)) if number.dtype.kind == "f" else number.item()  # 1e-06, not 9.99999997e-07
        return self.array(MAX_NESTING)

    def array(self, depth: int) -> Any:
        kind, count = self.count(4), self.count()
        if kind not in (_STRING, _ARRAY):
            return self.numbers(kind, count)
        self.expect(8 * count)
        if kind == _ARRAY and not depth:
            raise ValueError(f"its metadata is nested more than {MAX_NESTING} deep")
        if kind == _ARRAY:
            return [self.array(depth - 1) for _ in range(count)]
        return [self.text("surrogateescape") for _ in range(count)]  # a token may be part of a character

    def numbers(self, kind: int, count: int) -> Any:
        if kind not in _NUMBERS:
            raise ValueError(f"its metadata has a value of the unknown type {kind}")
        return np.frombuffer(self.take(count * _NUMBERS[kind].itemsize), _NUMBERS[kind])


def read_header(file: SourceFile) -> tuple[list[Entry], dict[str, Any]]:
    """The tensors and the metadata, after checking that every byte range is whole and apart from the others."""
    _require_magic(file)
    cursor = _Cursor(file)
    cursor.take(8)
    tensor_count, key_count = cursor.count(), cursor.count()
    try:
        cursor.expect(24 * tensor_count + 13 * key_count)  # the least that each can take
        metadata = headers.unique([(cursor.text(), cursor.value()) for _ in range(key_count)])
        listed = (_entry(cursor) for _ in range(tensor_count))
        entries = headers.unique([(entry.name, entry) for entry in listed])
        alignment = metadata.get("general.alignment", ALIGNMENT)
        if type(alignment) is not int or alignment < 1 or (alignment % 8 and alignment.bit_count() != 1):
            raise ValueError("its alignment is neither a power of two nor a multiple of 8")
        start = round_up(cursor.position, alignment)
        _size_unknown_types(entries, file.size - start)
        end = start + headers.end_of_data(entries.values(), 0, alignment) if entries else cursor.position
    except NarrowcastError:
        raise
    except ValueError as error:
        raise headers.damaged(file, error) from None
    if end > file.size and (piece := _PIECE.search(file.location)):
        whole = file.location[: piece.start()].rpartition("/")[2]
        cause, remedy = (
            "It is the first piece of a file that was cut up.",
            f"Join them: cat {whole}{piece[1]}* > {whole}",
        )
        raise file.fault("unsupported", cause, remedy)
    headers.require_length(file, end, alignment)
    return [entry._replace(offset=start + entry.offset) for entry in entries.values()], metadata


def _size_unknown_types(entries: dict[str, Entry], data_bytes: int) -> None:
    """Each reaches to the next tensor, or to the end of the file."""
    in_order = sorted(entries.values(), key=lambda entry: entry.offset)
    for entry, end in zip(in_order, [*(entry.offset for entry in in_order[1:]), data_bytes], strict=False):
        if entry.sub_byte:
            entries[entry.name] = entry._replace(shape=(max(end - entry.offset, 1),))


def has_magic(file: SourceFile) -> bool:
    return file.read(0, 4) == b"GGUF"


def stored_metadata(file: SourceFile) -> dict[str, Stored]:
    """Of a file whose header is known to be sound."""
    cursor, found = _Cursor(file), {}
    cursor.take(16)
    for _ in range(cursor.count()):
        key, start = cursor.text(), cursor.position
        cursor.value()
        found[key] = Stored(cursor.data[start : cursor.position])
    return found


def _require_magic(file: SourceFile) -> None:
    start = file.read(0, 256)
    if b"GGUF".startswith(start[:4]) and len(start) < 24:
        raise headers.too_short(file)
    if not start.startswith(b"GGUF"):
        if start[8:10] == b'{"':
            raise file.fault("not-gguf", "This is a safetensors file, not a GGUF file.", "Give it that ending.")
        headers.refuse_impostors(file, start, "not-gguf")
        raise file.fault("not-gguf", "It does not start with a GGUF header.", AGAIN)
    if int.from_bytes(start[4:8], "big") in (2, 3):
        raise file.fault("unsupported", "It is big-endian.", "Turn it with the gguf package's gguf-convert-endian.")
    if (version := int.from_bytes(start[4:8], "little")) not in (2, 3):
        raise file.fault("unsupported", f"It is GGUF version {version}; narrowcast reads 2 and 3.", AGAIN)


def _entry(cursor: _Cursor) -> Entry:
    name, axes = cursor.text(), cursor.count(4)
    if axes > MAX_AXES:
        raise ValueError(f"'{name}' has {axes} axes")
    shape = tuple(reversed([cursor.count() for _ in range(axes)]))
    number, offset = cursor.count(4), cursor.count()
    if not headers.is_possible(shape):
        raise ValueError(f"'{name}' has an impossible shape")
    if number in _PLAIN_NAMES:
        return Entry(name, _PLAIN_NAMES[number], shape, cursor.file, offset)
    try:
        block = block_type(number)
    except (ValueError, KeyError):
        # A fork's type, or a newer one. Its size is known once the other tensors' places are.
        return Entry(name, "U8", (0,), cursor.file, offset, f"GGUF-TYPE-{number}", SubByte("U8", shape))
    if not shape or 0 in shape or shape[-1] % block.values:
        raise ValueError(f"'{name}' has the shape {list(shape)}, whose rows are not whole {block.name} blocks")
    return Entry(name, "U8", (*shape[:-1], shape[-1] // block.values * block.nbytes), cursor.file, offset, block.name)


def build_header(tensors: Sequence[TensorSpec], metadata: Mapping[str, Any]) -> tuple[bytes, dict[str, int], int]:
    """A file's first bytes, each tensor's offset in it, and its size."""
    pieces = [b"GGUF", struct.pack("<IQQ", 3, len(tensors), len(metadata))]
    pieces += [_text(key) + _value(value) for key, value in metadata.items()]
    offsets, position = {}, 0
    for tensor in tensors:
        if tensor.block_type is None and tensor.dtype not in _PLAIN_TYPES:
            raise InvalidValueError(f"{tensor.name}: GGUF has no {tensor.dtype} tensors. Choose another layout.")
        number = block_type(tensor.block_type).number if tensor.block_type else _PLAIN_TYPES[tensor.dtype]
        shape = value_shape(tensor)[::-1]
        pieces.append(_text(tensor.name) + struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape, number, position))
        offsets[tensor.name] = position
        position += round_up(tensor.nbytes, ALIGNMENT)
    header = b"".join(pieces)
    header += bytes(-len(header) % ALIGNMENT)
    return header, {name: len(header) + offset for name, offset in offsets.items()}, len(header) + position


def split(
    layers: Sequence[Sequence[TensorSpec]], metadata: Mapping[str, Any], limit: int
) -> list[tuple[list[TensorSpec], Mapping[str, Any]]]:
    """The tensors and the metadata of each part, filled in order up to `limit` bytes with its header.

    A weight is never parted from its scales. The first part has the model's metadata, and may have nothing else.
    """
    whole = [tensor for tensors in layers for tensor in tensors]
    if build_header(whole, metadata)[2] <= limit:
        return [(whole, metadata)]

    def keys(number: int, count: int) -> dict[str, Any]:
        # llama.cpp refuses any other types.
        place = {"split.no": np.uint16(number), "split.count": np.uint16(count)}
        return {**({} if number else metadata), **place, "split.tensors.count": np.int32(len(whole))}

    parts: list[list[TensorSpec]] = [[]]
    filled = build_header([], keys(0, 0))[2] + ALIGNMENT
    for tensors in layers:
        size = sum(_listed_bytes(tensor) + round_up(tensor.nbytes, ALIGNMENT) for tensor in tensors)
        if filled + size > limit:
            parts.append([])
            filled = build_header([], keys(1, 0))[2] + ALIGNMENT
        parts[-1] += tensors
        filled += size
    if len(parts) > _MOST_PARTS:
        raise InvalidValueError(f"GGUF has at most {_MOST_PARTS:,} parts. Give a larger --shard-size.")
    return [(part, keys(number, len(parts))) for number, part in enumerate(parts)]


def _listed_bytes(tensor: TensorSpec) -> int:
    """Its entry in the header: the name, the number of axes, their sizes, the type and the offset."""
    return len(_text(tensor.name)) + 4 + 8 * len(tensor.shape) + 4 + 8


def _text(text: str) -> bytes:
    try:
        data = text.encode(errors="surrogateescape")
    except UnicodeError:
        raise InvalidValueError(f"{text[:40]!a} is not Unicode, so GGUF cannot hold it. Repair the source.") from None
    return len(data).to_bytes(8, "little") + data


def _value(value: Any) -> bytes:
    """Python's numbers get the types that llama.cpp asks for: uint32 and float32."""
    if isinstance(value, Stored):
        return value
    if isinstance(value, str):
        return struct.pack("<I", _STRING) + _text(value)
    if isinstance(value, list):
        return struct.pack("<IIQ", _ARRAY, _STRING, len(value)) + b"".join(map(_text, value))
    if isinstance(value, np.ndarray):
        return struct.pack("<IIQ", _ARRAY, _NUMBER_KINDS[value.dtype], value.size) + value.tobytes()
    dtype = "f4" if type(value) is float else "u4" if type(value) is int and 0 <= value < 2**32 else None
    number = np.array(value, dtype)
    return struct.pack("<I", _NUMBER_KINDS[number.dtype]) + number.tobytes()


CONTAINER = Container(".gguf", read_header, build_header)
