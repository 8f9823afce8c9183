"""A source: one model, or a pipeline of them, with the files that travel along."""

import functools
import os
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal, TypeAlias

from narrowcast.checkpoint.folders import PIPELINE_INDEX, by_component, lone_files
from narrowcast.codec.workers import collector_paused
from narrowcast.containers import hub, listing
from narrowcast.containers.bundle import Bundle, open_bundle, weight_names
from narrowcast.containers.files import DENSE_DTYPES, DTYPE_NAMES, SourceFile
from narrowcast.errors import Fault, FaultError, InvalidValueError, file_errors
from narrowcast.formats.arrays import DENSE_TYPES
from narrowcast.layouts.catalogue import detect_layout
from narrowcast.layouts.layout import Contents, Declaration, Layout
from narrowcast.layouts.reading import read_contents
from narrowcast.layouts.weights import Weight
from narrowcast.recipes.model import Model, natural_order

Location: TypeAlias = str | os.PathLike[str]
Download: TypeAlias = Literal["nothing", "weights", "all"]


@dataclass(eq=False)
class Component:
    """One model. In a pipeline it has a folder of its own."""

    folder: str
    bundle: Bundle
    layout: Layout | None
    declaration: Declaration | None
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
        return self.bundle.faults + self.contents.faults

    @functools.cached_property
    def weights(self) -> dict[str, Weight]:
        """In an order that does not depend on how the source was sharded."""
        return {name: self.contents.weights[name] for name in natural_order(self.contents.weights)}

    @functools.cached_property
    def model(self) -> Model:
        return Model(self.bundle.config, self.weights.keys())

    @functools.cached_property
    def dtype(self) -> str:
        """The float type that the model runs in: its config's, or that of most of its dense values."""
        for declared in map(self.model.setting, ("dtype", "torch_dtype")):
            if isinstance(declared, str) and declared in DENSE_TYPES:
                return DTYPE_NAMES[DENSE_TYPES[declared]]
        sizes: Counter[str] = Counter()
        for weight in self.weights.values():
            if weight.dtype in DENSE_DTYPES:
                sizes[weight.dtype] += weight.size
        return sizes.most_common(1)[0][0] if sizes else "BF16"


@dataclass
class Source:
    label: str
    paths: list[Path]  # what an output must keep away from
    lone: bool
    components: list[Component]
    side_files: dict[str, SourceFile]
    left_behind: dict[str, str]  # file, and why
    is_remote: bool  # some file that it needs has not been downloaded

    @property
    def faults(self) -> list[Fault]:
        return [fault for component in self.components for fault in component.faults]

    @property
    def weight_bytes(self) -> int:
        bundles = [component.bundle for component in self.components]
        return sum(b.files[name].size for b in bundles for name in b.weight_files if name in b.files)

    def require_sound(self) -> "Source":
        for fault in self.faults:
            if fault.fatal:
                raise FaultError(fault)
        return self


@collector_paused()
def open_source(src: Location, from_layout: str | None = None, download: Download = "weights") -> Source:
    """Read a source's headers. Faults are collected, not raised: call `require_sound` before trusting it."""
    if not isinstance(src, str | os.PathLike):
        raise InvalidValueError(f"The source is a {type(src).__name__}. Give a path or a Hugging Face id.")
    label, path = os.fspath(src), Path(src).expanduser()
    with file_errors(label, "read"):
        is_file, is_folder = path.is_file(), bool(label) and path.is_dir()
    lone = path.name if is_file else None
    notes: list[Fault] = []
    if is_file:
        files = lone_files(path)
    elif is_folder:
        files = listing.list_folder(path)
    elif (hub_id := hub.HUB_ID.fullmatch(label)) and not label.endswith((".safetensors", ".gguf")):
        files, notes = hub.list_repository(hub_id[1], hub_id[2])
    else:
        raise InvalidValueError(
            f"The source '{label}' does not exist. Give a model folder, a .safetensors or .gguf file, "
            "or a Hugging Face id such as org/name."
        )

    folders, absent = by_component(label.rstrip("/"), files)
    components, side_files, left_behind = [], {}, {}
    for folder, members in folders.items():
        prefix = f"{folder}/" if folder else ""
        used: set[str | None] = set()
        if folder or PIPELINE_INDEX not in members:
            names, index, _ = ([lone], None, {}) if lone else weight_names(members)
            used = {*names, index, "config.json"}
            own_label = f"{label.rstrip('/')}/{folder}" if folder else label
            if download != "nothing" and not _holds_several_models(own_label, members, names):
                members = {name: _local(file) if name in used else file for name, file in members.items()}
            bundle = open_bundle(own_label, members, lone)
            components.append(
                read_component(folder, bundle, from_layout if not folder or _looks_quantized(bundle) else None)
            )
        for name in [name for name in members if name not in used]:
            if reason := listing.why_left_behind(name):
                left_behind[prefix + name] = reason
            else:
                side_files[prefix + name] = _local(members[name]) if download == "all" else members[name]
    if not components:
        remedy = "Download its components' safetensors files."
        raise FaultError(Fault("no-weights", label, "This pipeline has no component with weights.", remedy))

    components[0].bundle.faults += notes + absent
    read = [file for component in components for file in component.bundle.own_files.values()]
    read += side_files.values()
    paths = [Path(file.location) for file in read if not isinstance(file, hub.HubFile)]
    roots = [path] if is_file or is_folder else [found.parent for found in paths[:1]]
    return Source(label, roots + paths, is_file, components, side_files, left_behind, len(paths) < len(read))


def _holds_several_models(label: str, files: Mapping[str, SourceFile], names: list[str]) -> bool:
    """A hub repository often has one GGUF file per format. Its headers are enough to refuse it."""
    remote = [name for name in names if name.endswith(".gguf") and isinstance(files.get(name), hub.HubFile)]
    return len(remote) > 1 and any(fault.code == "duplicate-tensor" for fault in open_bundle(label, files).faults)


def _local(file: SourceFile) -> SourceFile:
    return file.download() if isinstance(file, hub.HubFile) else file


def read_component(folder: str, bundle: Bundle, from_layout: str | None) -> Component:
    layout = detect_layout(bundle, from_layout)
    declaration = layout.declaration(bundle) if layout else None
    if declaration and from_layout:
        declaration = replace(declaration, guessed=False)
    return Component(folder, bundle, layout, declaration, read_contents(bundle, layout, declaration))


def _looks_quantized(bundle: Bundle) -> bool:
    """Whether a pipeline's component has quantized tensors and no config, so that `--from-layout` is meant for it."""
    return not bundle.quantization_config and bool(read_contents(bundle, None, None).faults)
