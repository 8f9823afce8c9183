"""A plan: every output file, and each tensor's offset in it, known before anything is written."""

import itertools
import json
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from narrowcast.checkpoint.source import Source
from narrowcast.containers import safetensors, shards
from narrowcast.containers.model_files import ModelFiles, metadata_key
from narrowcast.containers.shards import Shard
from narrowcast.errors import InvalidValueError
from narrowcast.io.destination import Destination
from narrowcast.io.file import SourceFile, json_bytes
from narrowcast.io.listing import STEMS
from narrowcast.layouts.config import OutputConfig
from narrowcast.plan.arrange import arrange
from narrowcast.plan.configs import output_config
from narrowcast.plan.steps import ComponentPlan, Step

_STALE_METADATA = ("narrowcast.", "_quantization_metadata", "quantization_config", "modelspec.hash")


@dataclass
class Plan:
    source: Source
    destination: Destination
    components: list[tuple[ComponentPlan, OutputConfig]] = field(default_factory=list)
    shards: list[tuple[Shard, list[Step]]] = field(default_factory=list)
    documents: dict[str, bytes] = field(default_factory=dict)
    copies: dict[str, SourceFile] = field(default_factory=dict)
    left_behind: dict[str, str] = field(default_factory=dict)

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


def lay_out(source: Source, plans: list[ComponentPlan], destination: Destination, shard_size: int) -> Plan:
    plan = Plan(source, destination, left_behind=dict(source.left_behind))
    if not destination.lone:
        plan.copies |= source.side_files
    elif source.components[0].folder:
        raise InvalidValueError(
            f"{source.label} is a pipeline, which one file cannot hold. Name a folder as the output, "
            "or one component's folder as the source."
        )
    else:
        plan.left_behind |= dict.fromkeys(source.side_files, "the output is a single file")
    for planned in plans:
        _add_component(plan, arrange(planned), shard_size)
    return plan


def _add_component(plan: Plan, planned: ComponentPlan, shard_size: int) -> None:
    component, layout, files = planned.component, planned.layout, planned.component.files
    folder = f"{component.folder}/" if component.folder else ""
    if planned.untouched:
        plan.components.append((planned, OutputConfig()))
        for name in (*files.own_files, *files.quantization_files):
            plan.copies[folder + name] = files.by_name[name]
            plan.left_behind.pop(folder + name, None)
        return

    layers = [step.outputs for step in planned.steps]
    tensors = list(itertools.chain.from_iterable(layers))
    for name, count in Counter(tensor.name for tensor in tensors).items():
        if count > 1:
            raise InvalidValueError(f"{name}: Two tensors of the output would have this name. Remove or rename one.")
    config, container = output_config(planned), planned.container
    plan.components.append((planned, config))
    metadata = dict(config.metadata)
    if container is safetensors.CONTAINER:
        metadata = _inherited_metadata(files) | metadata | {"format": "pt"}

    if plan.destination.lone:
        if plan.destination.suffix != container.suffix:
            raise InvalidValueError(
                f"{plan.destination.path}: This would be a {container.suffix} file. Name it so, or name a folder."
            )
        by_file = {plan.destination.path.name: tensors}
        for name, document in config.documents.items():
            metadata[metadata_key(name)] = json.dumps(document)
    else:
        stem = (layout and layout.stem) or STEMS[component.model.is_diffusion]
        by_file = (layout.shard if layout else shards.by_size)(layers, stem, shard_size)
        for name, document in config.documents.items():
            plan.documents[folder + name] = json_bytes(document)
        for name, data in shards.index_document(by_file, stem).items():
            plan.documents[folder + name] = data

    steps = {step.outputs[0].name: step for step in planned.steps}
    for name, held in by_file.items():
        shard = Shard(folder + name, *container.build_header(held, metadata))
        plan.shards.append((shard, [steps[tensor.name] for tensor in held if tensor.name in steps]))


def _inherited_metadata(files: ModelFiles) -> dict[str, Any]:
    if not files.weight_files[0].endswith(safetensors.CONTAINER.suffix):
        return {}
    return {key: value for key, value in files.metadata.items() if not key.startswith(_STALE_METADATA)}
