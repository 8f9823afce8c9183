"""The folders of a release: their names, which follow the hub's habits, and what lies beside the weights."""

import hashlib
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path, PurePath
from typing import Any

from narrowcast.calibration.chart import chart_file
from narrowcast.checkpoint.source import Source
from narrowcast.errors import InvalidValueError, canonical
from narrowcast.io.card_file import CARD, unstamped
from narrowcast.io.file import SourceFile
from narrowcast.io.remote import stores
from narrowcast.io.remote.store_output import write_small_file
from narrowcast.publishing import pushing
from narrowcast.publishing.card import CHART, Listing, card_bytes
from narrowcast.publishing.origin import Origin
from narrowcast.recipes.build import config_from_flags
from narrowcast.runtimes.defaults import LAST_RESORT

_LICENCE = re.compile(r"(LICEN[CS]E|NOTICE|COPYING|USE_POLICY)[^/]*", re.IGNORECASE)
_PICTURES = (".png", ".jpg", ".jpeg", ".gif", ".svg", ".webp")
_PATH_KEYS = ("output", "model_file", "projector_file")


@dataclass(frozen=True)
class Edition:
    """One format of the release."""

    number: int  # in the order in which they were asked for
    format: str
    layout: str | None
    name: str  # its path in the release
    folder: str

    @property
    def path(self) -> str:
        return self.folder + "".join(self.name.partition("/")[1:])

    def relocated(self, document: Mapping[str, Any]) -> dict[str, Any]:
        """An earlier run's, for where the release is now."""
        moved = {key: f"{self.folder}/{PurePath(document[key]).name}" for key in _PATH_KEYS if document[key]}
        return {**document, **moved} if self.layout else {**document, "output": self.folder}

    def exists(self, document: Mapping[str, Any]) -> bool:
        return bool(_files_in(self.folder, document["files"]))

    def files_mark(self, document: Mapping[str, Any]) -> str:
        """Changes with any of its files but the card."""
        names = [name for name in document["files"] if name != CARD]
        found = _files_in(self.folder, names)
        marks = [(found[name].size, found[name].version) if name in found else None for name in names]
        return hashlib.sha256(repr(marks).encode()).hexdigest()


@dataclass
class Folder:
    path: str
    repository: str | None
    outputs: list[Edition] = field(default_factory=list)


def folders_for(
    formats: str | Sequence[str], root: str, name: str, owner: str | None
) -> tuple[list[Folder], list[str]]:
    """Also returns warnings."""
    given = [
        own.strip() for part in ([formats] if isinstance(formats, str) else formats) for own in str(part).split(",")
    ]
    folders: dict[str, Folder] = {}
    seen, warnings = set[str](), []
    for number, format in enumerate(filter(None, given)):
        config = config_from_flags(format, {})
        if config is None or config.names_no_format or not (config.layer_configs or config.preset):
            raise InvalidValueError(f"--formats: '{format}' names no format. 'narrowcast formats' lists them.")
        if canonical(format) in seen:
            warnings.append(f"--formats names {format} twice. It is written once.")
            continue
        seen.add(canonical(format))
        own = f"{name}-{'GGUF' if config.preset else format.upper()}"
        repository = None if owner is None else pushing.repository_for(owner, own)
        folder = folders.setdefault(own, Folder(f"{root}/{own}", repository))
        if config.preset:
            format = format.upper().replace("-", "_")
            folder.outputs.append(Edition(number, format, LAST_RESORT, f"{own}/{name}-{format}.gguf", folder.path))
        else:
            folder.outputs.append(Edition(number, format, None, own, folder.path))
    if not folders:
        raise InvalidValueError("--formats is empty. Give one or more, such as Q4_K_M,Q8_0,fp8,nvfp4.")
    return list(folders.values()), warnings


def describe(
    folder: Folder,
    documents: Mapping[Edition, Mapping[str, Any]],
    source: Source,
    origin: Origin,
    flags: Mapping[str, Any],
    scores: Mapping[str, Any] | None,
) -> tuple[list[str], list[str]]:
    """Writes the card, the chart and the licence. Returns the names of all that may be published, and warnings."""
    first, files, warnings = next(iter(documents)), dict[str, bytes](), []
    if scores and "pipelines" in scores:
        scores = scores["pipelines"].get(first.format)
    elif scores:
        files[CHART] = chart_file(scores["checkpoints"]).encode()
    by_format = {output.format: document for output, document in documents.items()}
    title, text = folder.path.rpartition("/")[2], PurePath(flags.get("eval_text", "")).name
    files[CARD] = card_bytes(
        source, origin, "release", flags, Listing(title, by_format, folder.repository or ".", scores, text)
    )
    # A GGUF file has no side files of its own.
    along = source.side_files.items() if first.layout else ()
    copies = {n: file for n, file in along if _LICENCE.fullmatch(n) or (n.endswith(_PICTURES) and n in origin.text)}
    names = [*files, *copies, *(name for document in documents.values() for name in document["files"])]

    present = _files_in(folder.path, [CARD, *copies])
    files |= {name: file.read(0, file.size) for name, file in copies.items() if name not in present}
    if (old := present.get(CARD)) and unstamped(old.read(0, old.size)) is None:
        warnings.append(f"{old} was edited, so it is kept. Delete it to get a new one.")
        del files[CARD]
    for name, data in files.items():
        write_small_file(f"{folder.path}/{name}", data)
    return sorted(set(names)), warnings


def _files_in(folder: str, names: Sequence[str]) -> dict[str, SourceFile]:
    """Those that exist, each with a version."""
    if stores.is_address(folder):
        return {name: file for name, file in stores.list_files(folder).items() if name in names}
    paths = {name: path for name in names if (path := Path(folder, name)).is_file()}
    return {name: SourceFile(str(p), p.stat().st_size, version=str(p.stat().st_mtime_ns)) for name, p in paths.items()}
