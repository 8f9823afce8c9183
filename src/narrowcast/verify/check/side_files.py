"""Whether the tokenizer, the configs and the other files beside the weights are whole."""

import itertools
import json
from collections import Counter
from collections.abc import Iterator, Mapping

import msgspec

from narrowcast.checkpoint.source import Source
from narrowcast.containers import safetensors
from narrowcast.errors import FaultError
from narrowcast.findings import ERROR, WARNING, Finding
from narrowcast.io import file_kinds
from narrowcast.io.file import MAX_JSON_BYTES, SourceFile
from narrowcast.io.listing import PIPELINE_INDEX
from narrowcast.layouts.gguf.vocabularies.sentencepiece_model import is_cut_sentencepiece

_HUB_ERRORS = (b"Entry not found", b"Invalid username", b"Access to model", b"Repository not found")
_TEXT_ENDINGS = (".json", ".txt", ".jinja", ".py", ".tiktoken")


def _is_needed(name: str, source: Source) -> bool:
    """Loaders look into the folders of a pipeline, and into the numbered ones of sentence-transformers."""
    folder, _, rest = name.partition("/")
    is_read = PIPELINE_INDEX in source.side_files or folder[:1].isdigit()
    return file_kinds.is_setting(name) or (is_read and file_kinds.is_setting(rest)) or name.endswith(".py")


def worth_checking(source: Source) -> dict[str, SourceFile]:
    """The side files that loaders read."""
    return {name: file for name, file in source.side_files.items() if _is_needed(name, source)}


def check_side_files(source: Source) -> Iterator[Finding]:
    """Damage is an error in a file that loaders read. One that is still on the hub is passed over."""
    files = {name: file for name, file in source.side_files.items() if not file.is_remote}
    for name, file in files.items():
        severity = ERROR if _is_needed(name, source) or name.endswith(".safetensors") else WARNING
        start = file.read(0, 64)
        if start.startswith(b"version https://git-lfs"):
            yield Finding.of("lfs-pointer", str(file), "This is a Git LFS pointer, not the file itself.", severity)
        elif severity == ERROR and (cause := _damage(name, file, start, files)):
            yield Finding.of("bad-side-file", str(file), cause)
        elif name == "vocab.txt" and type(size := source.components[0].model.setting("vocab_size")) is int:
            lines = file.read(0, MAX_JSON_BYTES).count(b"\n") + 1
            if lines < 0.9 * size:  # the embedding may be padded
                yield Finding.of(
                    "bad-side-file", str(file), f"It has {lines:,} of the config's {size:,} tokens.", WARNING
                )


def _damage(name: str, file: SourceFile, start: bytes, files: Mapping[str, SourceFile]) -> str | None:
    if not file.size:
        return None if name.endswith(".py") else "It is empty."
    if start.lstrip().lower().startswith((b"<!doctype html", b"<html")):
        return "This is an HTML page, not the file itself."
    if start.startswith(_HUB_ERRORS):
        return "This is the hub's error message, not the file itself."
    if name.endswith(".safetensors"):
        return _header_damage(file)
    if file.size > MAX_JSON_BYTES:
        return None
    data = file.read(0, file.size)
    if (name.endswith(_TEXT_ENDINGS) or not any(start)) and data.endswith(bytes(8)):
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
    """Only the lexer is asked, since runtimes add statements of their own."""
    import jinja2

    try:
        tokens = [(kind, value) for _, kind, value in jinja2.Environment().lex(text) if kind != "whitespace"]
    except jinja2.TemplateSyntaxError:
        return True
    counts = Counter(kind.rpartition("_")[2] for kind, _ in tokens)
    counts.update(value for (kind, _), (_, value) in itertools.pairwise(tokens) if kind == "block_begin")
    return counts["begin"] > counts["end"] or any(
        counts[name] > counts[f"end{name}"] for name in ("if", "for", "macro")
    )


def _merges_damage(data: bytes, vocabulary: SourceFile) -> str | None:
    """Nearly every token is a single character or comes from a merge."""
    try:
        tokens = sum(len(token) > 1 and not token.startswith(("<", "[")) for token in vocabulary.read_json())
    except FaultError:  # it has a finding of its own
        return None
    merges = data.count(b"\n") + 1
    return f"It has {merges:,} merges for {tokens:,} tokens, so it is cut." if merges < 0.9 * tokens - 300 else None
