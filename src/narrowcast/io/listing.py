"""Listing a folder, and finding the weight files in it by name."""

import itertools
import os
import re
from collections.abc import Collection, Iterable
from pathlib import Path

from narrowcast.errors import Fault, FaultError, file_errors
from narrowcast.io import file_kinds
from narrowcast.io.file import SourceFile

STEMS = ("model", "diffusion_pytorch_model", "quant_model_weights")
INDEX = ".safetensors.index.json"
CONSOLIDATED, PARAMS = "consolidated", "params.json"  # the stem of Mistral's own files, and their config
PIPELINE_INDEX = "model_index.json"
PROJECTOR = "mmproj"  # llama.cpp's word for a vision tower's file, and the start of its name

_SHARD = re.compile(r"(.*-)(\d{1,6})(-of-(\d{1,6})\.(?:safetensors|gguf))")
_MOST_MISSING = 1000  # a name may call for a million
# What is published beside a model's GGUF files, and is no part of its weights.
_GGUF_COMPANION = re.compile(f"{PROJECTOR}|imatrix", re.IGNORECASE)


def find_index(names: Collection[str]) -> str | None:
    top = sorted(name for name in names if "/" not in name and not name.startswith("."))
    standard = [stem + INDEX for stem in STEMS if stem + INDEX in names]
    others = [name for name in top if re.fullmatch(r".*\.safetensors\.index(\.[^.]+)?\.json", name)]
    # Another index belongs to a variant, such as fp16, which counts only where the model itself is absent.
    has_whole = any(f"{stem}.safetensors" in names for stem in STEMS)
    return next(iter(standard or ([] if has_whole else others)), None)


def unindexed_weights(names: Collection[str]) -> list[str]:
    """The weight files of a folder with no index."""
    if whole := [f"{stem}.safetensors" for stem in STEMS if f"{stem}.safetensors" in names]:
        return whole[:1]
    top = sorted(name for name in names if "/" not in name and not name.startswith("."))
    files = [name for name in top if name.endswith(".safetensors")]
    files = [name for name in files if file_kinds.why_left_behind(name) != file_kinds.TRAINING]
    return (
        [name for name in files if series_of(name) and name.startswith(STEMS)]
        or [name for name in files if not name.startswith(CONSOLIDATED)]
        or files
        or gguf_models(top)
    )


def gguf_models(names: Iterable[str]) -> list[str]:
    files = [name for name in names if name.lower().endswith(".gguf")]
    return [name for name in files if not _GGUF_COMPANION.search(name.rpartition("/")[2])] or files


def series_of(name: str) -> tuple[str, str] | None:
    """What the names of all shards of one model have in common."""
    match = _SHARD.fullmatch(name)
    return match and (match[1], match[3])


def whole_name(name: str) -> str:
    """What a part of a split GGUF model would be called if the model were one file. Other names stay."""
    match = _SHARD.fullmatch(name)
    return f"{match[1][:-1]}.gguf" if match and name.endswith(".gguf") else name


def part_name(whole: str, number: int, count: int) -> str:
    """llama.cpp finds the other parts by this pattern. The first is number 1."""
    return f"{whole[: -len('.gguf')]}-{number:05}-of-{count:05}.gguf"


def is_form_of(name: str, whole: str) -> bool:
    """Whether a file is that GGUF model, whole or as one of llama.cpp's parts."""
    part = re.fullmatch(r".*-(\d{5})-of-(\d{5})\.gguf", name)
    return name == whole or (part is not None and name == part_name(whole, int(part[1]), int(part[2])))


def beside(kind: str, whole: str) -> str:
    """The name of a GGUF model's side file, such as its projector."""
    return f"{kind}-{whole}"


def first_of_each_series(names: Iterable[str]) -> list[str]:
    firsts: dict[object, str] = {}
    for name in sorted(names):
        firsts.setdefault(series_of(name) or name, name)
    return list(firsts.values())


def missing_shards(names: Iterable[str]) -> list[str]:
    """Shards that the numbering of the others calls for."""
    present = set(names)
    missing: list[str] = []
    matches = (_SHARD.fullmatch(name) for name in sorted(present))
    for head, digits, tail, total in {(m[1], len(m[2]), m[3], int(m[4])) for m in matches if m}:
        first = 0 if f"{head}{0:0{digits}}{tail}" in present else 1
        series = (f"{head}{number:0{digits}}{tail}" for number in range(first, first + total))
        missing += itertools.islice((name for name in series if name not in present), _MOST_MISSING)
    return sorted(missing)


def list_folder(folder: Path) -> dict[str, SourceFile]:
    """Every file below a folder, through links, by its relative name with forward slashes.

    A private folder, such as `.git/`, is listed as one empty file and is not entered.
    """
    files: dict[str, SourceFile] = {}

    def walk(directory: Path, prefix: str, above: frozenset[str]) -> None:
        real = os.path.realpath(directory)
        if real in above:
            return
        with file_errors(directory, "read"):
            children = sorted(directory.iterdir())
        for path in children:
            name = prefix + path.name
            if path.is_dir() and file_kinds.why_left_behind(f"{name}/") == file_kinds.PRIVATE:
                files[f"{name}/"] = SourceFile(str(path), 0)
            elif path.is_dir():
                walk(path, f"{name}/", above | {real})
            elif path.is_file():
                files[name] = SourceFile.local(path)
            elif not path.exists() and file_kinds.why_left_behind(name) is None:
                remedy = "Restore what it points to, or remove it."
                raise FaultError(Fault("missing-file", str(path), "This link leads nowhere.", remedy))

    walk(folder, "", frozenset())
    return files
