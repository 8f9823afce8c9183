"""One model's files, opened as far as their headers."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import PurePosixPath
from typing import Any

from narrowcast.containers import gguf, safetensors
from narrowcast.containers.entry import Entry
from narrowcast.errors import Fault, FaultError, some_of
from narrowcast.io import file_kinds, listing
from narrowcast.io.file import SourceFile, parse_json

MAX_TENSORS = 5_000_000
CONFIG_KEYS = ("quantization_config", "compression_config")
PARAMS_KEY = "quantization"  # in params.json, beside those


@dataclass
class ModelFiles:
    label: str
    by_name: Mapping[str, SourceFile]
    weight_files: list[str] = field(default_factory=list)
    index: str | None = None
    is_lone: bool = False  # one file was named, not its folder
    is_consolidated: bool = False  # Mistral's own form, whose config is params.json
    is_gguf: bool = False
    tensors: dict[str, Entry] = field(default_factory=dict)
    metadata: dict[str, Any] = field(default_factory=dict)
    config: dict[str, Any] = field(default_factory=dict)
    faults: list[Fault] = field(default_factory=list)

    @property
    def config_name(self) -> str:
        return listing.PARAMS if self.is_consolidated else "config.json"

    @property
    def own_files(self) -> dict[str, SourceFile]:
        """The weights, their index and the config."""
        names = (*self.weight_files, self.index or "", "config.json", self.config_name)
        return {name: self.by_name[name] for name in names if name in self.by_name}

    @property
    def quantization_files(self) -> dict[str, SourceFile]:
        """The layout's own configs."""
        kinds = {name: file_kinds.why_left_behind(name) for name in self.by_name if name.endswith(".json")}
        return {name: self.by_name[name] for name, kind in kinds.items() if kind == file_kinds.QUANTIZATION}

    @property
    def weight_bytes(self) -> int:
        return sum(self.by_name[name].size for name in self.weight_files if name in self.by_name)

    def document(self, name: str) -> dict[str, Any] | None:
        """A JSON file beside the weights, or the copy that a lone file keeps in its header."""
        if name in self.by_name:
            return self.by_name[name].read_json()
        kept = self.metadata.get(metadata_key(name))
        return parse_json(kept, f"{self.label} ({name} in its header)") if isinstance(kept, str) else None

    @property
    def quantization_config(self) -> dict[str, Any]:
        if self.is_consolidated and self.config.get(PARAMS_KEY):
            return quantization_config_in({CONFIG_KEYS[0]: self.config[PARAMS_KEY]})
        return quantization_config_in(self.config)


def quantization_config_in(config: Mapping[str, Any]) -> dict[str, Any]:
    """From a model's config, wherever and however that holds it; empty if it has none."""
    text_config = config.get("text_config")
    for holder in (config, text_config if isinstance(text_config, dict) else {}):
        for key in CONFIG_KEYS:
            if isinstance(holder.get(key), dict):
                method = {"quant_method": holder[key]["method"]} if "method" in holder[key] else {}
                return method | dict(holder[key])
            if holder.get(key):
                return {"quant_method": holder[key]}
    return {}


def metadata_key(document: str) -> str:
    return f"narrowcast.v1.{document}"


def weight_names(files: Mapping[str, SourceFile]) -> tuple[list[str], str | None, dict[str, str]]:
    """The weight files of a folder, the index that names them, and where that says each tensor is."""
    index, loose = listing.find_index(files), listing.unindexed_weights(files)
    if index is None:
        return loose, None, {}
    weight_map = files[index].read_json().get("weight_map")
    if not isinstance(weight_map, dict) or set(map(type, weight_map.values())) - {str}:
        raise files[index].fault("bad-index", "It has no weight_map of names to files.", "Download it again.")
    shards = sorted(set(weight_map.values()))
    for shard in shards:
        if PurePosixPath(shard).is_absolute() or ".." in PurePosixPath(shard).parts or "\\" in shard:
            raise files[index].fault("bad-index", f"It points out of the folder, to '{shard}'.", "Do not trust it.")
    # transformers prefers a whole file to an index; and an index none of whose files exist describes something else.
    whole = index.removesuffix(".index.json")
    if (whole in files and whole not in shards) or (loose and not any(shard in files for shard in shards)):
        return loose, index, weight_map
    # A shard of the same series is part of the model, whatever a stale index forgets.
    series = {listing.series_of(shard) for shard in shards} - {None}
    return sorted({*shards, *(name for name in files if listing.series_of(name) in series)}), index, weight_map


def open_model_files(label: str, members: Mapping[str, SourceFile], lone: str | None = None) -> ModelFiles:
    """Read the headers of a folder's weights, or of the one file named `lone`. Damage is collected in `faults`."""
    names, index, weight_map = ([lone], None, {}) if lone else weight_names(members)
    names = names or _unnamed_gguf(members)
    if not names:
        raise _no_weights(label, members)
    files = ModelFiles(label, members, names, index, lone is not None)
    is_complete = lone or set(weight_map.values()) >= set(names)
    copies: list[Entry] = []
    for name in names if is_complete else [*names, *listing.missing_shards(names)]:
        try:
            if name not in members:
                folder = label.rpartition("/")[0] if label.endswith(tuple(names)) else label  # a part may be named
                raise FaultError(
                    Fault("missing-file", f"{folder or '.'}/{name}", "This shard is missing.", "Download it.")
                )
            copies += _add_file(files, name, members[name])
        except FaultError as error:
            files.faults.append(error.fault)
        if copies and not index and len(models := listing.first_of_each_series(names)) > 1:
            raise _several_models(label, models, copies[0])  # before the headers of all the others are fetched
    duplicates = _settle_copies(files, copies, weight_map)
    if index and not files.faults:
        files.faults += _index_faults(files, members[index], weight_map)
    files.faults += duplicates
    has_params = listing.PARAMS in members and names[0].startswith(listing.CONSOLIDATED)
    files.is_consolidated = has_params or metadata_key(listing.PARAMS) in files.metadata
    files.config = files.document(files.config_name) or {}
    return files


def _unnamed_gguf(members: Mapping[str, SourceFile]) -> list[str]:
    """A folder's largest file, if that is a GGUF file under another name, such as model.bin."""
    largest = max((name for name in members if "/" not in name), key=lambda name: members[name].size, default=None)
    return [largest] if largest and gguf.has_magic(members[largest]) else []


def _add_file(files: ModelFiles, name: str, file: SourceFile) -> list[Entry]:
    """Returns the tensors that an earlier file holds too."""
    is_gguf = name.lower().endswith(gguf.CONTAINER.suffix) or (len(files.weight_files) == 1 and gguf.has_magic(file))
    files.is_gguf |= is_gguf
    entries, metadata = (gguf.CONTAINER if is_gguf else safetensors.CONTAINER).read_header(file)
    files.metadata = metadata | files.metadata
    if len(files.tensors) + len(entries) > MAX_TENSORS:
        raise file.fault("bad-header", f"It brings the model past {MAX_TENSORS:,} tensors.", "Do not trust it.")
    return [entry for entry in entries if files.tensors.setdefault(entry.name, entry) is not entry]


def _settle_copies(files: ModelFiles, copies: list[Entry], weight_map: dict[str, str]) -> list[Fault]:
    """Of a tensor that is stored twice, keep the copy that the index names."""
    settled, faults = [], []
    for copy in copies:
        if files.by_name.get(weight_map.get(copy.name, "")) is copy.file:
            copy, files.tensors[copy.name] = files.tensors[copy.name], copy
        settled.append(copy)
    ignored = []
    for copy in settled:
        kept = files.tensors[copy.name]
        if files.by_name.get(weight_map.get(copy.name, "")) is kept.file:
            ignored.append(copy)
        else:
            cause = f"It is a duplicate, stored in both {kept.file} and {copy.file}."
            remedy = "Remove the file that does not belong, or name one file as the source."
            faults.append(Fault("duplicate-tensor", copy.name, cause, remedy))
    if ignored:
        name, others = ignored[0].name, f", like {len(ignored) - 1:,} more," if ignored[1:] else ""
        cause = f"It{others} is a duplicate. The index names the copy in {weight_map[name]}, so that one is read."
        remedy = f"A loader that goes by the files may take the other, in {ignored[0].file}."
        faults.append(Fault("duplicate-tensor", name, cause, remedy, fatal=False))
    return faults


def _several_models(label: str, models: list[str], copy: Entry) -> FaultError:
    cause = f"It holds several models, with duplicates of tensors such as '{copy.name}': {some_of(models)}."
    remedy = f"Name one file as the source, such as {label.rstrip('/')}/{models[0]}"
    remedy += f", or one GGUF type, as in {label.rstrip('/')}:Q4_K_M." if models[0].endswith(".gguf") else "."
    return FaultError(Fault("duplicate-tensor", label, cause, remedy))


def _index_faults(files: ModelFiles, index: SourceFile, weight_map: dict[str, str]) -> list[Fault]:
    remedy = "Download the model again, or delete the index if the shards are right."
    indexed = not set(weight_map.values()).isdisjoint(files.weight_files)
    if lost := [name for name in weight_map if name not in files.tensors]:
        cause = f"The index is stale: it lists {len(lost)} tensors that no shard holds, such as '{lost[0]}'."
        return [Fault("stale-index", str(index), cause, remedy, fatal=indexed)]
    for name, entry in files.tensors.items():
        if files.by_name.get(weight_map.get(name, "")) is not entry.file:
            cause = f"The index is stale: it does not place '{name}' in {entry.file}, where it is."
            return [Fault("stale-index", str(index), cause, remedy, fatal=False)]
    return []


def _no_weights(label: str, files: Mapping[str, SourceFile]) -> FaultError:
    for name, file in files.items():
        if "/" not in name and name.endswith((".bin", ".pt", ".pth", ".ckpt")) and name != "training_args.bin":
            return safetensors.pickle_error(file)
    remedy = "Give the folder that holds the weights, or one weight file."
    if below := listing.first_of_each_series(name for name in files if name.endswith((".safetensors", ".gguf"))):
        folders = list(dict.fromkeys(name.rpartition("/")[0] for name in below))
        remedy = f"Name a folder in it that does: {some_of(folders)}."
    return FaultError(Fault("no-weights", label, "It holds no .safetensors or .gguf file.", remedy))
