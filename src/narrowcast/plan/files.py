"""A plan: every output file, and each tensor's offset in it, known before anything is written."""

import itertools
import json
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypeAlias

from narrowcast.checkpoint.source import Source
from narrowcast.containers import gguf, safetensors, shards
from narrowcast.containers.entry import TensorSpec
from narrowcast.containers.model_files import ModelFiles, metadata_key
from narrowcast.containers.shards import Shard
from narrowcast.errors import InvalidValueError
from narrowcast.io import listing
from narrowcast.io.destination import Destination
from narrowcast.io.file import SourceFile, json_bytes
from narrowcast.io.listing import PROJECTOR, STEMS
from narrowcast.layouts.config import OutputConfig
from narrowcast.plan.arrange import arrange
from narrowcast.plan.configs import output_config
from narrowcast.plan.steps import ComponentPlan, Step
from narrowcast.weights.placed import Placed

_Held: TypeAlias = tuple[Sequence[TensorSpec], Mapping[str, Any]]  # a file's tensors and metadata

_STALE_METADATA = ("narrowcast.", "_quantization_metadata", "quantization_config", "modelspec.hash")
_ONE_FILE = "the output is a single file"
_IN_HEADER = "GGUF keeps what it needs of these in its header"


@dataclass
class Plan:
    source: Source
    destination: Destination
    components: list[tuple[ComponentPlan, OutputConfig]] = field(default_factory=list)
    shards: list[tuple[Shard, list[Step]]] = field(default_factory=list)
    documents: dict[str, bytes] = field(default_factory=dict)
    copies: dict[str, SourceFile] = field(default_factory=dict)
    left_behind: dict[str, str] = field(default_factory=dict)
    # The files to give llama.cpp, if it is meant for that.
    model_file: str | None = None
    projector_file: str | None = None

    @property
    def output(self) -> Path:
        """The folder or the file that was asked for, or the first part of a file that is split."""
        destination = self.destination
        return destination.folder / self.shards[0][0].name if destination.lone else destination.path

    @property
    def weight_bytes(self) -> int:
        copied = sum(planned.component.files.weight_bytes for planned, _ in self.components if planned.untouched)
        return copied + sum(shard.size for shard, _ in self.shards)

    @property
    def files(self) -> list[str]:
        return sorted([*(shard.name for shard, _ in self.shards), *self.documents, *self.copies])

    @property
    def output_bytes(self) -> int:
        written = sum(shard.size for shard, _ in self.shards) + sum(map(len, self.documents.values()))
        return written + sum(file.size for file in self.copies.values())


def lay_out(source: Source, plans: list[ComponentPlan], destination: Destination, shard_size: int | None) -> Plan:
    plan = Plan(source, destination, left_behind=dict(source.left_behind))
    if not destination.lone:
        plan.copies |= source.side_files
    else:
        plan.left_behind |= dict.fromkeys(source.side_files, _IN_HEADER if destination.suffix == ".gguf" else _ONE_FILE)
    if destination.lone and source.components[0].folder:
        plans = _the_one_that_changes(plan, plans)
    for planned in plans:
        _add_component(plan, arrange(planned, destination.lone), shard_size)
    return plan


def _the_one_that_changes(plan: Plan, plans: list[ComponentPlan]) -> list[ComponentPlan]:
    """Of a pipeline, a lone file holds one model."""
    changed = [planned for planned in plans if not planned.untouched]
    if len(changed) != 1:
        label, folders = plan.source.label, [planned.component.folder for planned in changed or plans]
        raise InvalidValueError(
            f"{label} is a pipeline, and one file cannot hold its {' and '.join(folders)}. Name a folder as the "
            f"output, or one component as the source, such as {label.rstrip('/')}/{folders[0]}."
        )
    for planned in plans:
        for name in planned.component.files.own_files if planned.untouched else ():
            plan.left_behind[f"{planned.component.folder}/{name}"] = _ONE_FILE
    plan.source = replace(plan.source, components=[changed[0].component])
    return [replace(changed[0], source_warnings=plans[0].source_warnings)]


def _add_component(plan: Plan, planned: ComponentPlan, shard_size: int | None) -> None:
    component, layout, files = planned.component, planned.layout, planned.component.files
    folder = f"{component.folder}/" if component.folder and not plan.destination.lone else ""
    if planned.untouched:
        plan.components.append((planned, OutputConfig()))
        for name in (*files.own_files, *files.quantization_files):
            plan.copies[folder + name] = files.by_name[name]
            plan.left_behind.pop(folder + name, None)
        return

    layers = [step.outputs for step in planned.steps]
    tensors = list(itertools.chain.from_iterable(layers))
    if len({tensor.name for tensor in tensors}) < len(tensors):
        ((name, _),) = Counter(tensor.name for tensor in tensors).most_common(1)
        raise InvalidValueError(f"{name}: Two tensors of the output would have this name. Remove or rename one.")
    config, container = output_config(planned), planned.container
    planned = planned.with_warnings(*config.warnings)
    metadata = dict(config.metadata)
    if container is safetensors.CONTAINER:
        metadata = _inherited_metadata(files) | metadata | {"format": metadata.get("format", "pt")}

    stem = (layout and layout.stem) or STEMS[component.model.is_diffusion]
    if files.is_consolidated:
        stem = listing.CONSOLIDATED
    whole = plan.destination.path.name if plan.destination.lone else stem + container.suffix
    if plan.destination.lone and plan.destination.suffix != container.suffix:
        raise InvalidValueError(
            f"{plan.destination.path}: This would be a {container.suffix} file. Name it so, or name a folder."
        )
    for name, document in config.documents.items():
        if plan.destination.lone:
            metadata[metadata_key(name)] = json.dumps(document)
        else:
            plan.documents[folder + name] = json_bytes(document)

    by_file: dict[str, _Held] = {whole: (tensors, metadata)}
    if config.may_split:
        by_file = _for_llama_cpp(planned, config, whole, metadata, shard_size)
        plan.model_file = folder + next(iter(by_file))
        if PROJECTOR in config.side_files:
            plan.projector_file = folder + listing.beside(PROJECTOR, whole)
    elif container is gguf.CONTAINER and shard_size:
        planned = planned.with_warnings(
            "--shard-size is not applied, since only a language model is loaded from several GGUF files."
        )
    elif container is not gguf.CONTAINER and not plan.destination.lone:
        sharded = (layout.shard if layout else shards.by_size)(layers, stem, shard_size or shards.USUAL_BYTES)
        by_file = {name: (held, metadata) for name, held in sharded.items()}
        for name, data in shards.index_document(sharded, stem).items():
            plan.documents[folder + name] = data

    plan.components.append((planned, config))
    steps = {step.outputs[0].name: step for step in planned.steps}
    for name, (held, keys) in by_file.items():
        shard = Shard(folder + name, *container.build_header(held, keys))
        plan.shards.append((shard, [steps[tensor.name] for tensor in held if tensor.name in steps]))


def _for_llama_cpp(
    planned: ComponentPlan, config: OutputConfig, whole: str, metadata: dict[str, Any], shard_size: int | None
) -> dict[str, _Held]:
    """The model's file or its parts, then its side files. Only a size splits it: few other loaders take parts."""
    layers: defaultdict[str, list[Sequence[TensorSpec]]] = defaultdict(list)
    for step in planned.steps:
        layers[step.weight.side_file if isinstance(step.weight, Placed) else ""].append(step.outputs)

    def tensors_of(kind: str) -> list[TensorSpec]:
        return list(itertools.chain.from_iterable(layers[kind]))

    by_file: dict[str, _Held] = {whole: (tensors_of(""), metadata)}
    if shard_size and len(parts := gguf.split(layers[""], metadata, shard_size)) > 1:
        by_file = {listing.part_name(whole, number, len(parts)): part for number, part in enumerate(parts, 1)}
    for kind, keys in config.side_files.items():
        by_file[listing.beside(kind, whole)] = tensors_of(kind), keys
    return by_file


def _inherited_metadata(files: ModelFiles) -> dict[str, Any]:
    if files.is_gguf:
        return {}
    return {key: value for key, value in files.metadata.items() if not key.startswith(_STALE_METADATA)}
