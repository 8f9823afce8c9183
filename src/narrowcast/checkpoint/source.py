"""A source: one model, or a pipeline of them, with the files that travel along."""

import copy
import functools
import os
import warnings
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from narrowcast.checkpoint import zeros
from narrowcast.checkpoint.components import by_component
from narrowcast.checkpoint.side_files import left_behind
from narrowcast.codec.threads import collector_paused
from narrowcast.containers.entry import DENSE_DTYPES, DTYPE_NAMES
from narrowcast.containers.model_files import ModelFiles, open_model_files
from narrowcast.errors import Fault, FaultError, some_of
from narrowcast.findings import UNCLAIMED, ZERO_FILLED
from narrowcast.formats.bits import DENSE_TYPES
from narrowcast.io import file_kinds
from narrowcast.io.file import SourceFile
from narrowcast.io.listing import PIPELINE_INDEX
from narrowcast.io.locating import Located, Location, locate
from narrowcast.io.remote.read_ahead import Range, in_large_requests
from narrowcast.layouts.config import StoredConfig
from narrowcast.layouts.layout import Contents, Layout
from narrowcast.layouts.reader import read_contents
from narrowcast.layouts.registry import detect_layout
from narrowcast.models.model_map import ModelMap
from narrowcast.models.names import natural_order
from narrowcast.runtimes.loadable import Layer, Loadable
from narrowcast.weights.weight import Weight

_NOT_CACHED = "not in the hub's cache"


@dataclass(eq=False)
class Component:
    """One model. In a pipeline it has a folder of its own."""

    folder: str
    files: ModelFiles
    layout: Layout | None
    stored_config: StoredConfig | None
    contents: Contents

    @property
    def prefix(self) -> str:
        return f"{self.folder}." if self.folder else ""

    @property
    def layout_name(self) -> str:
        return self.layout.name if self.layout else "dense"

    @property
    def is_quantized(self) -> bool:
        return any(weight.was_quantized for weight in self.weights.values())

    @property
    def faults(self) -> list[Fault]:
        return self.files.faults + self.contents.faults

    def as_loadable(self) -> Loadable:
        weights, layout = self.weights.values(), self.layout
        return Loadable(
            self.files.label,
            self.model,
            layout,
            layout.config_of(self.files) if layout else {},
            self.stored_config,
            weights,
            [Layer.of(weight) for weight in weights if weight.scheme],
            self.is_quantized,
            is_part=bool(self.folder),
            has_config_file=self.files.config_name in self.files.by_name or not self.files.is_lone,
            is_consolidated=self.files.is_consolidated,
            is_whole=not any(fault.fatal for fault in self.faults),
            metadata=self.files.metadata,
        )

    def with_native_fusions(self) -> "Component":
        joined = copy.copy(self)
        joined.model = self.model.with_native_fusions()
        return joined

    def names_of(self, layer: str) -> list[str]:
        """What a file of measurements may call a layer."""
        return [self.prefix + layer, layer, *self.model.aliases(layer)]

    @functools.cached_property
    def weights(self) -> dict[str, Weight]:
        """In an order that does not depend on how the source was sharded."""
        return {name: self.contents.weights[name] for name in natural_order(self.contents.weights)}

    @functools.cached_property
    def model(self) -> ModelMap:
        return ModelMap(self.files.config, self.weights.keys())

    @functools.cached_property
    def dtype(self) -> str:
        """The float type that the model runs in: its config's, or that of most of its dense values."""
        for declared in map(self.model.setting, ("dtype", "torch_dtype")):
            if isinstance(declared, str) and declared in DENSE_TYPES:
                return DTYPE_NAMES[DENSE_TYPES[declared]]
        sizes: Counter[str] = Counter()
        for weight in self.weights.values():
            if weight.dtype in DENSE_DTYPES and not weight.stored_as:
                sizes[weight.dtype] += weight.size
        return sizes.most_common(1)[0][0] if sizes else "BF16"


@dataclass
class Source:
    label: str
    components: list[Component]
    located: Located
    side_files: dict[str, SourceFile] = field(default_factory=dict)
    left_behind: dict[str, str] = field(default_factory=dict)  # file, and why
    adapter_paths: list[Path] = field(default_factory=list)

    @property
    def lone(self) -> bool:
        return self.located.lone is not None

    @property
    def faults(self) -> list[Fault]:
        return [fault for component in self.components for fault in component.faults]

    @property
    def weight_bytes(self) -> int:
        return sum(component.files.weight_bytes for component in self.components)

    @property
    def model_files(self) -> list[SourceFile]:
        """The weights, and the files that say how to read them."""
        files: list[SourceFile] = []
        for component in self.components:
            files += [*component.files.own_files.values(), *component.files.quantization_files.values()]
        return files

    @property
    def paths(self) -> list[Path]:
        """The local files that it is read from, and its folder: what an output must keep away from."""
        files = [Path(file.location) for file in (*self.model_files, *self.side_files.values()) if not file.is_remote]
        return [*([self.located.folder] if self.located.owns_folder else []), *files, *self.adapter_paths]

    @property
    def is_remote(self) -> bool:
        return any(file.is_remote for file in self.model_files)

    def require_sound(self, only_headers: bool = False) -> "Source":
        for fault in self.faults:
            if fault.fatal and not (only_headers and fault.spares_headers):
                raise FaultError(fault)
        return self

    def fetch(self, side_files: Iterable[SourceFile] = ()) -> "Source":
        """Get ready to read values, once all that headers can refuse is refused: download, and notice cut files."""
        index = [self.side_files[PIPELINE_INDEX]] if PIPELINE_INDEX in self.side_files else []
        if self.located.streams:
            self._stream([*self.model_files, *index, *side_files])
        elif repository := self.located.repository:
            repository.download([*self.model_files, *index, *side_files])
            repository.mark_downloaded()
        for component in self.components:
            cut = zeros.cut_files(component.contents.weights)
            component.files.faults += [fault for fault in cut if fault not in component.files.faults]
        return self

    def _stream(self, files: list[SourceFile]) -> None:
        """Weights stay where they are, and are read ahead in their own order."""
        if origin := self.located.repository or self.located.store:
            origin.download(file for file in files if not file_kinds.may_hold_weights(file.location))
        weights = (weight for component in self.components for weight in component.weights.values())
        entries = [entry for weight in weights for entry in weight.entries if entry.file.is_remote]
        reader = in_large_requests(Range(entry.file, entry.offset, entry.offset + entry.nbytes) for entry in entries)
        for entry in entries:
            entry.file.reader = reader

    def fetch_and_warn(self) -> "Source":
        """For the calls that return no document to hold a warning."""
        for fault in self.fetch().faults:
            if fault.code in (ZERO_FILLED, UNCLAIMED, "duplicate-tensor", "assumed-config"):
                warnings.warn(str(fault), stacklevel=3)
        return self

    def local_folder(self) -> Path:
        """Where another library finds the configs, the tokenizer and the model's code."""
        if store := self.located.store:
            store.download(file for name, file in store.files.items() if _is_for_loaders(name))
        elif repository := self.located.repository:
            prefix = self.located.folder.relative_to(repository.snapshot)
            wanted = []
            for name, file in repository.files.items():
                if Path(name).is_relative_to(prefix) and _is_for_loaders(Path(name).relative_to(prefix).as_posix()):
                    wanted.append(file)
            repository.download([] if repository.is_offline else wanted)
        return self.located.folder


def _is_for_loaders(name: str) -> bool:
    is_needed = file_kinds.is_setting(name.rpartition("/")[2]) or name.endswith(".py")
    return is_needed and not file_kinds.why_left_behind(name)


@collector_paused()
def open_source(src: Location, from_layout: str | None = None, located: Located | None = None) -> Source:
    """Read a source's headers, and download nothing. Faults are collected: call `require_sound` before trusting it."""
    located = located or locate(src)
    label = os.fspath(src)
    source = Source(label, [], located)
    folders, absent = by_component(label.rstrip("/"), located.files)
    for folder, members in folders.items():
        files = None
        if folder or PIPELINE_INDEX not in members:
            files = open_model_files(f"{label.rstrip('/')}/{folder}" if folder else label, members, located.lone)
            asked = from_layout if from_layout and (not folder or _looks_quantized(files)) else None
            source.components.append(read_component(folder, files, asked))
        _add_side_files(source, f"{folder}/" if folder else "", members, files)
    if not source.components:
        remedy = "Download its components' safetensors files."
        raise FaultError(Fault("no-weights", label, "This pipeline has no component with weights.", remedy))
    source.components[0].files.faults += [*_offline_faults(source), *absent]
    return source


def _add_side_files(source: Source, prefix: str, members: Mapping[str, SourceFile], files: ModelFiles | None) -> None:
    own, repository = files.own_files if files else {}, source.located.repository
    others = {name: file for name, file in members.items() if name not in own}
    reasons = {}
    if repository and repository.is_offline:
        reasons = {n: file_kinds.why_left_behind(n) or _NOT_CACHED for n, file in others.items() if file.is_remote}
    listed = () if files else members[PIPELINE_INDEX].read_json()
    reasons |= left_behind({name: file for name, file in others.items() if name not in reasons}, files, listed)
    for name, file in others.items():
        if name in reasons:
            source.left_behind[prefix + name] = reasons[name]
        else:
            source.side_files[prefix + name] = file


def _offline_faults(source: Source) -> list[Fault]:
    repository = source.located.repository
    if repository is None or not repository.is_offline:
        return []
    cause = "The hub cannot be reached, so its files come from the cache"
    remedy = "Run the command again with the hub in reach, to get them all."
    if lacking := [name for name, reason in source.left_behind.items() if reason == _NOT_CACHED]:
        cause += f", which lacks {some_of(lacking, 6)}."
    elif repository.is_listed:
        cause, remedy = f"{cause}.", "The hub may have a newer commit."
    else:
        cause += ", which may lack some, such as the tokenizer."
    return [Fault("offline", repository.name.repository, cause, remedy, fatal=False)]


def read_component(folder: str, files: ModelFiles, from_layout: str | None) -> Component:
    layout = detect_layout(files, from_layout)
    stored_config = layout.stored_config(files) if layout else None
    if stored_config and from_layout:
        stored_config = replace(stored_config, guessed=False)
    return Component(folder, files, layout, stored_config, read_contents(files, layout, stored_config))


def _looks_quantized(files: ModelFiles) -> bool:
    """Whether a pipeline's component has quantized tensors and no config, so that `--from-layout` is meant for it."""
    return not files.quantization_config and bool(read_contents(files, None, None).faults)
