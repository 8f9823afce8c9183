"""Telling the checkpoint in an output folder from whatever else its owner keeps there."""

import filecmp
import os
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any

from narrowcast.errors import FaultError, InvalidValueError, some_of
from narrowcast.io import file_kinds, listing
from narrowcast.io.card_file import CARD, unstamped
from narrowcast.io.file import SourceFile
from narrowcast.io.listing import PIPELINE_INDEX, PROJECTOR, STEMS

RECIPE_FILE = "narrowcast-recipe.json"
_OUR_NOTES = (RECIPE_FILE, file_kinds.TRANSFORMS_FILE)

_STANDARD = re.compile(rf"({'|'.join(STEMS)})(-\d+-of-\d+)?\.safetensors(\.index\.json)?")
_ALSO_STANDARD = re.compile(
    rf"({'|'.join(STEMS)})(-\d{{5}}-of-\d{{5}})?\.gguf|(gptq_model-\d+bit[\w-]*|consolidated)\.safetensors"
)
_MODEL_KEYS = {"model_type", "architectures", "_class_name", "quantization_config"}
_LOADED = re.compile(r"(\.safetensors|pytorch_model[^/]*\.bin)$")
# All that a new repository holds.
_BARE = re.compile(r"\..*|(README|LICEN[CS]E)(\.\w+)?", re.IGNORECASE)
_WEIGHT_ENDINGS = (".safetensors", ".gguf")


@dataclass(frozen=True)
class Arrivals:
    """What a run brings to its output folder."""

    names: Collection[str] = ()
    side_files: Collection[str] = ()  # those of them that were only copied along
    inputs: Collection[Path] = ()  # other files that the run reads, such as its recipe
    sources: Collection[Path] = ()  # the files of the model that it reads
    source_card: SourceFile | None = None


@dataclass
class Occupants:
    """Names are relative, with forward slashes. A folder that stays whole is given once, and ends in a slash."""

    replaced: list[str] = field(default_factory=list)
    kept: list[str] = field(default_factory=list)
    preferred: list[str] = field(default_factory=list)  # kept in the place of a side file with other contents

    def warnings(self) -> Iterator[str]:
        for name in self.preferred:
            yield f"{name} differs from the new one and may be yours, so it was kept. Delete it to get a new one."
        if weights := [name for name in self.kept if _LOADED.search(name)]:
            yield f"Kept beside the new weights, where a loader may take them too: {some_of(weights, 6)}."
        if projectors := [name for name in self.kept if name.startswith(f"{PROJECTOR}-")]:
            yield f"Kept, though it may not be the new model's projector: {some_of(projectors, 6)}."
        if checksums := [name for name in self.kept if file_kinds.why_left_behind(name) == file_kinds.CHECKSUM]:
            yield f"Kept, but no longer true of the new files: {some_of(checksums, 6)}."


def survey_file(path: Path, arrivals: Arrivals) -> Occupants:
    """What writing to a named file would replace: that file, its parts if it is GGUF, and what arrives beside it."""
    folder, names = path.parent, {path.name, *arrivals.names}
    is_gguf = path.suffix.lower() == ".gguf"
    if is_gguf:
        names.update(name for name in os.listdir(folder) if listing.is_form_of(name, path.name))
    replaced = sorted(name for name in names if os.path.lexists(folder / name))
    for name in replaced:
        old = folder / name
        if old.is_dir():
            raise InvalidValueError(f"The output {old} is a folder, but a file is to be written. Choose another.")
        if old.exists() and any(_is_same(old, other) for other in (*arrivals.inputs, *arrivals.sources)):
            raise InvalidValueError(f"The output {old} is an input of this run. Choose another.")
    projector = listing.beside(PROJECTOR, path.name)
    is_left = is_gguf and replaced and projector not in replaced and (folder / projector).exists()
    return Occupants(replaced, [projector] if is_left else [])


def survey(folder: Path, arrivals: Arrivals, staged: Path | None = None) -> Occupants:
    """What writing to an existing folder would replace and keep. Side files are compared once they are `staged`."""
    replaced = set(_checkpoint_files(folder, arrivals.names))
    if not replaced and not all(map(_BARE.fullmatch, os.listdir(folder))):
        raise InvalidValueError(
            f"The output {folder} is not empty and holds no checkpoint that can be told from its other files, so even "
            "--overwrite will not write there. Choose a new folder."
        )
    for name in sorted(replaced):
        if (folder / name).exists() and any(_is_same(folder / name, path) for path in arrivals.inputs):
            if name != RECIPE_FILE or name in arrivals.names:
                raise InvalidValueError(
                    f"{folder / name} is an input of this run, and would be replaced. Copy it first."
                )
            replaced.remove(name)

    preferred = []
    for name in (*arrivals.names, *_other_forms(folder, arrivals.names)):
        path = folder / name
        if (obstacle := _obstacle(folder, name, replaced)) is None:
            continue
        if obstacle != path or name not in arrivals.side_files or not path.is_file():
            raise InvalidValueError(
                f"{obstacle} is no part of the checkpoint in {folder}, and is in the way of the new one. "
                "Move it, or choose another output."
            )
        if staged and not path.is_symlink() and _is_replaceable(folder, name, staged, arrivals):
            replaced.add(name)
        elif staged:
            preferred.append(name)
    return Occupants(sorted(replaced), list(_others(folder, "", replaced)), preferred)


def _is_replaceable(folder: Path, name: str, staged: Path, arrivals: Arrivals) -> bool:
    """Whether nothing is lost with a side file."""
    if name != CARD:
        return filecmp.cmp(folder / name, staged / name, shallow=False)
    card, original = (folder / name).read_bytes(), arrivals.source_card
    return unstamped(card) is not None or (original is not None and card == original.read(0, original.size))


def _other_forms(folder: Path, arriving: Collection[str]) -> list[str]:
    """GGUF files that would pass for an arriving model: its parts, or itself whole."""
    wholes = {listing.whole_name(name) for name in arriving if name.endswith(".gguf")}
    found = (name for name in os.listdir(folder) if name not in arriving)
    return sorted(name for name in found if any(listing.is_form_of(name, whole) for whole in wholes))


def _is_same(path: Path, other: Path) -> bool:
    return other.exists() and path.samefile(other)


def _obstacle(folder: Path, name: str, replaced: set[str]) -> Path | None:
    """What stays, and is where a new file or one of its folders must go."""
    for step in reversed([PurePosixPath(name), *PurePosixPath(name).parents][:-1]):
        path = folder / step
        if str(step) in replaced or not os.path.lexists(path):
            return None
        if str(step) == name or path.is_symlink() or not path.is_dir():
            return path
    return None


def _others(folder: Path, prefix: str, replaced: set[str]) -> Iterator[str]:
    for path in sorted(folder.iterdir()):
        name = prefix + path.name
        if name in replaced:
            continue
        if any(other.startswith(f"{name}/") for other in replaced):
            yield from _others(path, f"{name}/", replaced)
        else:
            yield name + "/" * path.is_dir()


def _checkpoint_files(folder: Path, arriving: Collection[str]) -> Iterator[str]:
    """Nothing, unless the folder holds a model or a pipeline."""
    if (folder / PIPELINE_INDEX).is_file():
        yield from _settings(folder, arriving)
        parts = [name for name, entry in _read(folder / PIPELINE_INDEX).items() if isinstance(entry, list)]
    elif weights := _weight_files(folder, arriving):
        yield from (*weights, *_settings(folder, arriving))
        # sentence-transformers keeps its further modules in numbered folders.
        has_modules = (folder / "modules.json").is_file()
        parts = [name for name in os.listdir(folder) if has_modules and re.fullmatch(r"\d+_[A-Z]\w+", name)]
    else:
        return
    for part in set(parts) & set(os.listdir(folder)):
        inside = [name.removeprefix(f"{part}/") for name in arriving if name.startswith(f"{part}/")]
        if (folder / part).is_symlink():  # what it leads to belongs to another model
            yield part
        elif (folder / part).is_dir():
            names = [*_weight_files(folder / part, inside), *_settings(folder / part, inside)]
            yield from (f"{part}/{name}" for name in names)


def _file_names(folder: Path) -> list[str]:
    return [path.name for path in folder.iterdir() if not path.is_dir()]


def _settings(folder: Path, arriving: Collection[str]) -> Iterator[str]:
    """Files that loaders read, and that would pass for the new model's own if they stayed."""
    templates = folder / "additional_chat_templates"
    more = _file_names(templates) if templates.is_dir() and not templates.is_symlink() else []
    for name in (*_file_names(folder), *(f"{templates.name}/{name}" for name in more)):
        describes = file_kinds.why_left_behind(name) == file_kinds.QUANTIZATION or name in _OUR_NOTES
        if describes or file_kinds.is_setting(name) or (file_kinds.is_model_code(name) and name in arriving):
            yield name


def _weight_files(folder: Path, arriving: Collection[str]) -> list[str]:
    """Nothing, unless it is clear which of the folder's weights its config describes."""
    names = _file_names(folder)
    config = _read(folder / "config.json")
    is_described = not _MODEL_KEYS.isdisjoint(config)
    own = [name for name in names if _STANDARD.fullmatch(name)]
    if len({_STANDARD.sub(r"\1", name) for name in own}) > 1:
        return []
    if index := listing.find_index(names):
        weight_map = _read(folder / index).get("weight_map")
        listed = set(map(str, weight_map.values())) if isinstance(weight_map, dict) else set()
        own += [name for name in names if name == index or (name in listed and name.endswith(".safetensors"))]
    is_pickled = any(name.endswith(".bin") and "pytorch_model" in name for name in names)
    if not own and not is_pickled:
        own = [name for name in names if _ALSO_STANDARD.fullmatch(name)]
        own = own if len(set(map(listing.whole_name, own))) == 1 else []
    wholes = set(map(listing.whole_name, own))
    # A projector is replaced only by another, since the old one may have been fetched apart.
    own += {listing.beside(PROJECTOR, whole) for whole in wholes} & {*names} & {*arriving}

    others = [name for name in os.listdir(folder) if name not in own and name != "config.json"]
    is_shelf = any(name.endswith(_WEIGHT_ENDINGS) for name in others) or (wholes == {"model.gguf"} and others)
    if is_described or not is_shelf or (not config and wholes <= set(map(listing.whole_name, arriving))):
        return own
    return []


def _read(path: Path) -> dict[str, Any]:
    try:
        return SourceFile.local(path).read_json() if path.exists() else {}
    except FaultError:  # a damaged checkpoint can be replaced too
        return {}
