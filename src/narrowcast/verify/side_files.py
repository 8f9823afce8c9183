"""Whether the tokenizer, the configs and the other files beside the weights are whole."""

import json
import re
from collections import Counter
from collections.abc import Iterator, Mapping

import msgspec

from narrowcast.checkpoint.source import Source
from narrowcast.containers import file_kinds, safetensors
from narrowcast.containers.files import MAX_JSON_BYTES, SourceFile
from narrowcast.errors import FaultError
from narrowcast.layouts.gguf.vocabulary import is_cut_sentencepiece
from narrowcast.verify.findings import ERROR, WARNING, Finding

_TEXT_ENDINGS = (".json", ".txt", ".jinja", ".py", ".tiktoken")
_STATEMENT = re.compile(r"\{%[-+]?\s*(end)?(if|for|macro)\b")


def _is_needed(name: str) -> bool:
    return file_kinds.is_setting(name) or file_kinds.is_setting(name.partition("/")[2]) or name.endswith(".py")


def worth_checking(source: Source) -> dict[str, SourceFile]:
    """The side files that loaders read."""
    return {name: file for name, file in source.side_files.items() if _is_needed(name)}


def check_side_files(source: Source) -> Iterator[Finding]:
    """Damage is an error in a file that loaders read. One that is still on the hub is passed over."""
    files = {name: file for name, file in source.side_files.items() if not file.is_remote}
    for name, file in files.items():
        severity = ERROR if _is_needed(name) or name.endswith(".safetensors") else WARNING
        start = file.read(0, 64)
        if start.startswith(b"version https://git-lfs"):
            yield Finding.of("lfs-pointer", str(file), "This is a Git LFS pointer, not the file itself.", severity)
        elif severity == ERROR and (cause := _damage(name, file, start, files)):
            yield Finding.of("bad-side-file", str(file), cause)


def _damage(name: str, file: SourceFile, start: bytes, files: Mapping[str, SourceFile]) -> str | None:
    if not file.size:
        return None if name.endswith(".py") else "It is empty."
    if start.lstrip().lower().startswith((b"<!doctype html", b"<html")):
        return "This is an HTML page, not the file itself."
    if name.endswith(".safetensors"):
        return _header_damage(file)
    if file.size > MAX_JSON_BYTES:
        return None
    data = file.read(0, file.size)
    if name.endswith(_TEXT_ENDINGS) and data.endswith(bytes(8)):
        return "It ends in zero bytes, as a download does that was cut short."
    if name.endswith(".json"):
        return _json_damage(data)
    if name.endswith(".jinja") and _is_cut_template(data.decode(errors="replace")):
        return "It ends inside a statement, so it is cut."
    if name.endswith((".model", ".spm")) and is_cut_sentencepiece(data):
        return "It is a SentencePiece model that is cut."
    if name.endswith("merges.txt") and (vocabulary := files.get(name.removesuffix("merges.txt") + "vocab.json")):
        return _merges_damage(data, vocabulary)
    return None


def _header_damage(file: SourceFile) -> str | None:
    try:
        safetensors.read_header(file)
    except FaultError as error:
        return None if error.fault.code == "unsupported" else error.fault.cause
    return None


def _json_damage(data: bytes) -> str | None:
    try:
        msgspec.json.decode(data, type=msgspec.Raw)  # builds nothing, which matters for a tokenizer of 30 MB
    except (ValueError, RecursionError):
        try:
            json.loads(data)  # as loaders do, which allows NaN
        except (ValueError, RecursionError) as error:
            return f"It is not valid JSON ({error}), so it may be cut."
    return None


def _is_cut_template(text: str) -> bool:
    code = re.sub(r"\{#.*?#\}", "", text, flags=re.DOTALL)
    if code.rfind("{%") > code.rfind("%}") or code.rfind("{{") > code.rfind("}}"):
        return True
    counts = Counter(bool(end) for end, _ in _STATEMENT.findall(code))
    return counts[False] > counts[True]


def _merges_damage(data: bytes, vocabulary: SourceFile) -> str | None:
    """Nearly every token is a single character or comes from a merge."""
    try:
        tokens = sum(len(token) > 1 and not token.startswith(("<", "[")) for token in vocabulary.read_json())
    except FaultError:  # it has a finding of its own
        return None
    merges = data.count(b"\n") + 1
    return f"It has {merges:,} merges for {tokens:,} tokens, so it is cut." if merges < 0.9 * tokens - 300 else None
