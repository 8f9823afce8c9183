"""A file of a source, on disk or on the hub, and the one reader of JSON."""

import json
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from narrowcast.errors import Fault, FaultError, file_errors
from narrowcast.formats.bits import Array

MAX_JSON_BYTES = 256 << 20
MAX_NESTING = 64
_NESTED = (dict, list)


class TensorReader(Protocol):
    def __call__(self, file: "SourceFile", offset: int, out: memoryview) -> None: ...

    def lend(self, file: "SourceFile", offset: int, count: int) -> AbstractContextManager[Array | None]:
        """The bytes themselves, if it holds them in one piece."""


@dataclass(eq=False)
class SourceFile:
    location: str
    size: int
    is_remote: bool = field(default=False, kw_only=True)
    version: str = field(default="", kw_only=True)  # of a remote one: changes with its contents
    reader: TensorReader | None = field(default=None, kw_only=True)

    def __str__(self) -> str:
        return self.location

    @staticmethod
    def local(path: Path) -> "SourceFile":
        with file_errors(path, "read"):
            return SourceFile(str(path.absolute()), path.stat().st_size)

    def read_into(self, offset: int, out: memoryview) -> None:
        if self.reader:
            self.reader(self, offset, out)
        else:
            self.read_directly(offset, out)

    def lend(self, offset: int, count: int) -> AbstractContextManager[Array | None]:
        return self.reader.lend(self, offset, count) if self.reader else nullcontext()

    def read_directly(self, offset: int, out: memoryview) -> None:
        with file_errors(self, "read"), open(self.location, "rb", buffering=0) as stream:
            stream.seek(offset)
            while out.nbytes:
                count = stream.readinto(out)
                if not count:
                    raise self.fault("truncated", "The file ends early.", "Download or copy it again.")
                out = out[count:]

    def read(self, offset: int, count: int) -> bytes:
        out = bytearray(max(0, min(count, self.size - offset)))
        self.read_directly(offset, memoryview(out))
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
        document = json.loads(text.encode(errors="surrogatepass") if isinstance(text, str) else text)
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
