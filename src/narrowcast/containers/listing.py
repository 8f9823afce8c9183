"""Sorting a model's files, by name alone, into weights, side files and what is left behind."""

import itertools
import os
import re
from collections.abc import Collection, Iterable
from pathlib import Path

from narrowcast.containers.files import SourceFile
from narrowcast.errors import Fault, FaultError, file_errors

STEMS = ("model", "diffusion_pytorch_model", "quant_model_weights")
INDEX = ".safetensors.index.json"

_SHARD = re.compile(r"(.*-)(\d{1,6})(-of-(\d{1,6})\.safetensors)")
_MOST_MISSING = 1000  # a name may call for a million
_TOOL_FOLDERS = (".git", ".cache", "__pycache__")
SECOND_COPY = "another copy of the weights"
_LEFT_BEHIND = {
    SECOND_COPY: re.compile(
        r"(original|onnx|openvino|coreml|metal)/.*"
        r"|(.*\.)?(onnx|onnx_data|onnx\.data|gguf|tflite|ckpt)"
        r"|(consolidated|(diffusion_)?(pytorch_|tf_|flax_|rust_|openvino_)?model|quant_model_weights?)"
        r"([-.][^/]*)?\.(safetensors|bin|pth?|h5|msgpack|ot|xml|index[^/]*\.json)"
    ),
    "describes the source's quantization": re.compile(
        r"(hf_quant_config|quant(ize|ization)?_config|quant_model_description[^/]*|narrowcast-recipe)\.json"
        r"|recipe\.yaml"
    ),
}


def why_left_behind(name: str) -> str | None:
    """Why a file that is not read as weights is not copied either."""
    return next((reason for reason, pattern in _LEFT_BEHIND.items() if pattern.fullmatch(name)), None)


def find_index(names: Collection[str]) -> str | None:
    top = sorted(name for name in names if "/" not in name)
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
    return (
        [name for name in files if re.search(r"-\d+-of-\d+\.safetensors$", name) and name.startswith(STEMS)]
        or [name for name in files if not name.startswith("consolidated")]
        or files
        or [name for name in top if name.endswith(".gguf")]
    )


def series_of(name: str) -> tuple[str, str] | None:
    match = _SHARD.fullmatch(name)
    return match and (match[1], match[3])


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
    """Every file below a folder, through links, by its relative name with forward slashes."""
    files: dict[str, SourceFile] = {}

    def walk(directory: Path, prefix: str, above: frozenset[str]) -> None:
        real = os.path.realpath(directory)
        if real in above:
            return
        with file_errors(directory, "read"):
            children = sorted(directory.iterdir())
        for path in children:
            if path.is_dir():
                if path.name not in _TOOL_FOLDERS:
                    walk(path, f"{prefix}{path.name}/", above | {real})
            elif path.is_file():
                files[prefix + path.name] = SourceFile.local(path)
            elif not path.exists() and why_left_behind(prefix + path.name) is None:
                remedy = "Restore what it points to, or remove it."
                raise FaultError(Fault("missing-file", str(path), "This link leads nowhere.", remedy))

    walk(folder, "", frozenset())
    return files
