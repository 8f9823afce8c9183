"""From what a user calls a source to its files: a folder, one file or one GGUF type, on disk or on the hub."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeAlias

from narrowcast.errors import Fault, FaultError, InvalidValueError, file_errors, some_of
from narrowcast.io import exchange, file_kinds, hub, hub_names, listing
from narrowcast.io.destination import LONE_SUFFIXES, staging_of
from narrowcast.io.file import SourceFile
from narrowcast.io.remote import stores

Location: TypeAlias = str | os.PathLike[str]

_SNAPSHOT = re.compile(r"models--(.+?)/snapshots/[^/]+/")


@dataclass
class Located:
    files: dict[str, SourceFile]  # by their names below `folder`
    folder: Path  # for a model on the hub, where its files are once they are downloaded
    lone: str | None = None  # the file that was asked for
    repository: hub.Repository | None = None
    is_split: bool = False  # the files are the parts of one GGUF model, and the folder is not its own
    store: stores.Store | None = None
    streams: bool = False  # its weights are read where they are, and never downloaded

    @property
    def address(self) -> str | None:
        """In a store."""
        return "/".join(filter(None, (self.store.address, self.lone))) if self.store else None

    @property
    def owns_folder(self) -> bool:
        return self.lone is None and not self.is_split


def locate(src: Location, stream: bool = False) -> Located:
    if not isinstance(src, str | os.PathLike):
        raise InvalidValueError(f"The source is a {type(src).__name__}. Give a path or a Hugging Face id.")
    label, path = os.fspath(src), Path(src).expanduser()
    untyped, gguf_type = hub_names.split_gguf_type(label)
    if stores.is_address(label):
        return _in_a_store(label, untyped.rstrip("/"), gguf_type)
    with file_errors(label, "read"):
        if path.suffix.lower() == ".gguf":
            whole = listing.whole_name(path.name.removeprefix(f"{listing.PROJECTOR}-"))
            _require_settled(label, path.with_name(whole))
        if path.is_file():
            beside = [other for other in _neighbours(path) if other.is_file()]
            return _one_file(label, path.name, {other.name: SourceFile.local(other) for other in beside}, path.parent)
        if label and path.is_dir():
            _require_settled(label, path)
            return Located(listing.list_folder(path), path)
        if untyped and gguf_type and (folder := Path(untyped).expanduser()).is_dir():
            return _gguf_type(label, gguf_type, listing.list_folder(folder), folder)
        # A mistyped path inside a local model is not sent to the hub.
        name = None if len(path.parts) > 2 and Path(*path.parts[:2]).is_dir() else hub_names.parse(untyped)
    if name is None:
        raise InvalidValueError(
            f"The source '{label}' does not exist. Give a model folder, a .safetensors or .gguf file, "
            "or a Hugging Face id such as org/name."
        )
    return replace(_on_the_hub(label, name, gguf_type), streams=stream)


def model_names(weights: SourceFile, is_lone: bool) -> tuple[str | None, str]:
    """A model's id on the hub, if that is where this file is from, and the name of its repository, folder or file."""
    path = Path(os.path.abspath(weights.location))
    if isinstance(weights, hub.HubFile):
        return weights.repository, weights.repository.rpartition("/")[2]
    if snapshot := _SNAPSHOT.search(path.as_posix()):
        return snapshot[1].replace("--", "/", 1), snapshot[1].rpartition("--")[2]
    return None, (path.stem if is_lone and path.stem not in listing.STEMS else path.parent.name) or "model"


def _in_a_store(label: str, address: str, gguf_type: str | None) -> Located:
    parent, _, name = address.rpartition("/")
    is_file = name.lower().endswith(LONE_SUFFIXES)
    files = stores.list_files(parent if is_file else address, is_deep=not is_file)
    if not files or (is_file and name not in files):
        raise InvalidValueError(f"The source '{label}' does not exist. Check the address and the credentials.")
    if is_file:
        located = _one_file(label, name, files, Path(parent))
    else:
        located = _gguf_type(label, gguf_type, files, Path()) if gguf_type else Located(files, Path())
    [folder] = {file.location.removesuffix(f"/{own}") for own, file in located.files.items()}
    store = stores.Store(folder, located.files)
    return replace(located, folder=store.folder, store=store, streams=True)


def _require_settled(label: str, output: Path) -> None:
    # os.path, since a name may be too long to have a hidden folder.
    if os.path.exists(staging_of(Path(os.path.realpath(output))) / exchange.RECORD):
        cause = "A run was stopped while it replaced this checkpoint's files, or is doing so now."
        raise FaultError(Fault("missing-file", label, cause, "Run that command again, or wait for it."))


def _neighbours(path: Path) -> list[Path]:
    """The files that may belong with one, itself included."""
    if listing.series_of(path.name) or path.stem in (*listing.STEMS, listing.CONSOLIDATED):
        return sorted(path.parent.iterdir())
    return [path]


def _on_the_hub(label: str, name: hub_names.HubName, gguf_type: str | None) -> Located:
    found, errors = [], []
    for repository in hub.open_repository(name):
        try:
            found.append(_in_repository(label, repository, gguf_type))
        except InvalidValueError as error:
            errors.append(error)
    if not found:
        raise errors[0]
    return max(found, key=_has_local_weights)


def _has_local_weights(located: Located) -> bool:
    return any(file_kinds.may_hold_weights(name) and not file.is_remote for name, file in located.files.items())


def _in_repository(label: str, repository: hub.Repository, gguf_type: str | None) -> Located:
    path = repository.name.path
    folder, _, file = path.rpartition("/") if path in repository.files else (path, "", "")
    prefix = f"{folder}/" if folder else ""
    files = {name.removeprefix(prefix): own for name, own in repository.files.items() if name.startswith(prefix)}
    if not files and path:
        weights = listing.first_of_each_series(filter(file_kinds.may_hold_weights, repository.files))
        where = "its cached copy" if repository.is_offline else "the repository"
        raise InvalidValueError(f"{label}: There is no '{path}' in {where}. Its weights are in: {some_of(weights)}.")
    local = repository.snapshot / folder
    if file.lower().endswith(LONE_SUFFIXES):
        located = _one_file(label, file, files, local)
    elif gguf_type:
        located = _gguf_type(label, gguf_type, files, local)
    elif file and not file.endswith((".json", ".md")):  # the address of a config or a card stands for its folder
        located = Located({file: files[file]}, local)
    else:
        located = Located(files, local)
    located.repository = repository
    return located


def _one_file(label: str, name: str, beside: Mapping[str, SourceFile], folder: Path) -> Located:
    series = listing.series_of(name)
    if series and name.endswith(".gguf"):  # llama.cpp is given a split model by its first file
        parts = {other: file for other, file in beside.items() if listing.series_of(other) == series}
        return Located(parts, folder, is_split=True)
    if name.startswith(listing.STEMS) and listing.missing_shards([name]):
        raise InvalidValueError(f"{label} is one shard of several. Give the folder that holds them all.")
    files = {name: beside[name]}
    if name.removesuffix(".safetensors") in listing.STEMS:  # it is that folder's model, so the configs are its own
        for other, file in beside.items():
            if other == "config.json" or file_kinds.why_left_behind(other) == file_kinds.QUANTIZATION:
                files[other] = file
    elif name == f"{listing.CONSOLIDATED}.safetensors" and listing.PARAMS in beside:
        files[listing.PARAMS] = beside[listing.PARAMS]
    return Located(files, folder, name)


def _gguf_type(label: str, gguf_type: str, files: Mapping[str, SourceFile], folder: Path) -> Located:
    models = listing.first_of_each_series(listing.gguf_models(files))
    if not models:
        raise InvalidValueError(f"{label}: There is no GGUF file to choose from. Leave out ':{gguf_type}'.")
    ending = re.compile(rf"(^|[-._/]){re.escape(gguf_type)}(-\d+-of-\d+)?(\.gguf)?$", re.IGNORECASE)
    matches = [name for name in models if ending.search(name)]
    # `model-Q4_K_M` is meant rather than `model-UD-Q4_K_M`, which can be asked for by that name.
    plain = [name for name in matches if not re.search(rf"[-.]UD-{re.escape(gguf_type)}", name, re.IGNORECASE)]
    matches = plain or matches
    if len(matches) != 1:
        cause = "Several GGUF files have" if matches else "No GGUF file has"
        raise InvalidValueError(f"{label}: {cause} that type. Name one of these: {some_of(matches or models)}.")
    parent, slash, name = matches[0].rpartition("/")
    beside = {other.removeprefix(parent + slash): file for other, file in files.items() if other.startswith(parent)}
    return _one_file(label, name, beside, folder / parent)
