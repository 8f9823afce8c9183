"""Which of the files beside a model's weights are its own, and so travel with it."""

import math
import re
from collections.abc import Collection, Mapping

from narrowcast.containers import safetensors
from narrowcast.containers.model_files import CONFIG_KEYS, PARAMS_KEY, ModelFiles
from narrowcast.errors import FaultError
from narrowcast.io import file_kinds, listing
from narrowcast.io.file import SourceFile
from narrowcast.io.file_kinds import SECOND_COPY

OTHER_MODEL = "weights that are no part of the model"

# Weights that a model needs beside its own: its other stages, and sentence-transformers' numbered modules.
_COMPANION = re.compile(
    r"^\d+_(?-i:[A-Z])\w+/|(?<![a-z])(vae|umt5|t5[-_]?xxl|clip|encoder|projector|linear|head|tokenizer|vocoder|codec)(?![a-z])"
    r"|speaker|spk|voice|campplus|training_args",
    re.IGNORECASE,
)
_WHOLE_MODEL = re.compile(r"(^|[-_./])(ema|weights?|model|checkpoint|consolidated|best|last|final|fp16|fp32|bf16)[-_.]")
_ARCHIVE = re.compile(r"\.(zip|tar|tgz|gz|xz|zst|7z|rar)$")
_LARGE_SHARE = 0.1  # of the weights' size


def left_behind(
    others: Mapping[str, SourceFile], files: ModelFiles | None, listed: Collection[str] = ()
) -> dict[str, str]:
    """The files that do not travel, and why. Outside a pipeline's models `files` is None, and `listed` names those."""
    reasons = {}
    by_series: dict[object, list[str]] = {}
    for name in others:
        if reason := file_kinds.why_left_behind(name):
            reasons[name] = reason
        elif name == listing.PARAMS and _declares_quantization(others[name]):
            reasons[name] = file_kinds.QUANTIZATION
        elif (file_kinds.may_hold_weights(name) or _ARCHIVE.search(name)) and name.partition("/")[0] not in listed:
            by_series.setdefault(listing.series_of(name) or name, []).append(name)

    copies = set()
    for names in by_series.values():
        if reason := _why_not_own(names[0], [others[name] for name in names], files):
            reasons |= dict.fromkeys(names, reason)
            copies.add(names[0].rpartition("/")[0])
    copies |= {name.rpartition("/")[0] for name, reason in reasons.items() if reason == SECOND_COPY}
    # A folder whose weights all stay behind is another model's, with its config and its tokenizer.
    for folder in copies - {""}:
        inside = [name for name in others if name.startswith(f"{folder}/") and name not in reasons]
        is_model = f"{folder}/config.json" in others or any(name.endswith(".index.json") for name in inside)
        if is_model and not any(map(file_kinds.may_hold_weights, inside)):
            reasons |= dict.fromkeys(inside, SECOND_COPY)
    for name in others.keys() - reasons.keys():
        if name.endswith(".index.json") and any(other.startswith(name.partition(".")[0]) for other in reasons):
            reasons[name] = SECOND_COPY
    return dict(sorted(reasons.items()))


def _declares_quantization(params: SourceFile) -> bool:
    """Mistral publishes both forms in one folder. This file describes the copy that stays behind."""
    try:
        return any(map(params.read_json().get, (PARAMS_KEY, *CONFIG_KEYS)))
    except FaultError:
        return False


def _why_not_own(name: str, series: list[SourceFile], files: ModelFiles | None) -> str | None:
    if files is None:
        return OTHER_MODEL
    if name.endswith(".safetensors"):
        try:
            return _why_not_own_tensors(name, series, files)
        except FaultError:  # its name must decide
            pass
    share = sum(file.size for file in series) / max(files.weight_bytes, 1)
    if _COMPANION.search(name) and not math.isclose(share, 1, rel_tol=0.02):
        return None
    return SECOND_COPY if share > _LARGE_SHARE or _WHOLE_MODEL.search(name.lower()) else None


def _why_not_own_tensors(name: str, series: list[SourceFile], files: ModelFiles) -> str | None:
    entries, metadata = safetensors.read_header(series[0])
    if "narrowcast.statistics_version" in metadata:
        return "calibration statistics"
    # Under other names or in another type, a copy still has the same matrices.
    shapes = {entry.shape for entry in files.tensors.values()}
    values = sum(math.prod(entry.shape) for entry in entries)
    own_values = sum(math.prod(entry.shape) for entry in files.tensors.values())
    share = values * sum(file.size for file in series) / series[0].size / max(own_values, 1)
    alike = sum(entry.shape in shapes for entry in entries)
    modules = {name.rpartition(".")[0] for name in files.tensors}
    shared = sum(entry.name.rpartition(".")[0] in modules for entry in entries)
    if 2 * shared > len(entries) and (share > _LARGE_SHARE or not _COMPANION.search(name)):
        return SECOND_COPY
    return SECOND_COPY if 0.8 < share < 1.25 and 2 * alike > len(entries) else None
