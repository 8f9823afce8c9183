"""A plan: every output file, and each tensor's offset in it, known before anything is written."""

import json
from collections import Counter
from dataclasses import dataclass, field, replace
from typing import Any

from narrowcast.checkpoint.source import Source
from narrowcast.containers import safetensors, shards
from narrowcast.containers.entry import DTYPES
from narrowcast.containers.model_files import metadata_key
from narrowcast.containers.shards import Shard
from narrowcast.errors import InvalidValueError
from narrowcast.io.destination import Destination
from narrowcast.io.file import SourceFile, json_bytes
from narrowcast.io.listing import STEMS
from narrowcast.layouts.layout import OutputConfig, WrittenModel
from narrowcast.models.model_map import looks_like_experts, stacked_experts, towers_of
from narrowcast.plan.arrange import arrange
from narrowcast.plan.extra_scales import KV_SCALE
from narrowcast.plan.steps import ComponentPlan, Step

_CONFIG_KEYS = ("quantization_config", "compression_config")
_STALE_METADATA = ("narrowcast.", "_quantization_metadata", "quantization_config", "modelspec.hash")


@dataclass
class Plan:
    source: Source
    destination: Destination
    plans: list[ComponentPlan]
    shards: list[tuple[Shard, list[Step]]] = field(default_factory=list)
    documents: dict[str, bytes] = field(default_factory=dict)
    copies: dict[str, SourceFile] = field(default_factory=dict)
    left_behind: dict[str, str] = field(default_factory=dict)

    @property
    def weight_bytes(self) -> int:
        untouched = [planned.component.files for planned in self.plans if planned.untouched]
        copied = sum(files.weight_bytes for files in untouched)
        return copied + sum(shard.size for shard, _ in self.shards)

    @property
    def files(self) -> list[str]:
        return sorted([*(shard.name for shard, _ in self.shards), *self.documents, *self.copies])

    @property
    def output_bytes(self) -> int:
        written = sum(shard.size for shard, _ in self.shards) + sum(map(len, self.documents.values()))
        return written + sum(file.size for file in self.copies.values())


def lay_out(source: Source, plans: list[ComponentPlan], destination: Destination, shard_size: int) -> Plan:
    plans = [replace(planned, warnings=list(planned.warnings)) for planned in plans]  # arranging changes them
    plan = Plan(source, destination, plans, left_behind=dict(source.left_behind))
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
        arrange(planned)
        _add_component(plan, planned, shard_size)
    return plan


def _add_component(plan: Plan, planned: ComponentPlan, shard_size: int) -> None:
    component, files = planned.component, planned.component.files
    folder = f"{component.folder}/" if component.folder else ""
    if planned.untouched:
        for name in (*files.own_files, *files.quantization_files):
            plan.copies[folder + name] = files.by_name[name]
            plan.left_behind.pop(folder + name, None)
        return

    layers = [step.outputs for step in planned.steps]
    for name, count in Counter(output.name for outputs in layers for output in outputs).items():
        if count > 1:
            raise InvalidValueError(f"{name}: Two tensors of the output would have this name. Remove or rename one.")
    description = planned.layout.write_config(written_model(planned)) if planned.layout else OutputConfig()
    documents = dict(description.documents)
    if config := _config(planned, description):
        documents["config.json"] = config

    container, metadata = planned.container, dict(description.metadata)
    if container is safetensors.CONTAINER:
        inherited = files.metadata if files.weight_files[0].endswith(container.suffix) else {}
        metadata = (
            {k: v for k, v in inherited.items() if not k.startswith(_STALE_METADATA)} | metadata | {"format": "pt"}
        )
    if plan.destination.lone:
        if plan.destination.suffix != container.suffix:
            raise InvalidValueError(
                f"{plan.destination.path}: This would be a {container.suffix} file. Name it so, or name a folder."
            )
        by_file = {plan.destination.path.name: [output for outputs in layers for output in outputs]}
        metadata |= {metadata_key(name): json.dumps(document) for name, document in documents.items()}
    else:
        stem = (planned.layout and planned.layout.stem) or STEMS[component.model.is_diffusion]
        by_file = (planned.layout.shard if planned.layout else shards.by_size)(layers, stem, shard_size)
        written = {name: json_bytes(document) for name, document in documents.items()}
        plan.documents |= {
            folder + name: data for name, data in (written | shards.index_document(by_file, stem)).items()
        }

    home = {tensor.name: name for name, tensors in by_file.items() for tensor in tensors}
    steps: dict[str, list[Step]] = {name: [] for name in by_file}
    for step in planned.steps:
        steps[home[step.outputs[0].name]].append(step)
    for name, tensors in by_file.items():
        plan.shards.append((Shard(folder + name, *container.build_header(tensors, metadata)), steps[name]))


def written_model(planned: ComponentPlan) -> WrittenModel:
    model = planned.component.model
    quantized = {s.weight.layer: (s.scheme, s.row) for s in planned.steps if s.scheme and s.row}
    dense: list[str] = []
    for weight in (step.weight for step in planned.steps if step.scheme is None):
        if experts := stacked_experts(weight):
            # transformers knows the module by its own name, vLLM by those of single experts.
            singles = (f"{experts[0]}.{e}.{name}" for e in range(weight.count) for name in model.family.expert_names)
            dense += [experts[0], *singles]
        elif looks_like_experts(weight) or (len(weight.shape) > 1 and weight.name.endswith(".weight")):
            dense.append(weight.layer)
    exact, patterns = model.dense_declaration(list(dict.fromkeys(dense)), quantized)
    tensors = [output for step in planned.steps for output in step.outputs]
    reordered = any(step.action == "repack" and "group_index" in step.weight.parts for step in planned.steps)
    kv_cache = any(step.reason == KV_SCALE for step in planned.steps)
    return WrittenModel(
        planned.component.files,
        model.family.name,
        tensors,
        quantized,
        exact,
        patterns,
        kv_cache,
        towers_of(exact),
        reordered,
    )


def _config(planned: ComponentPlan, description: OutputConfig) -> dict[str, Any]:
    def cleaned(config: dict[str, Any]) -> dict[str, Any]:
        result = {k: cleaned(v) if isinstance(v, dict) else v for k, v in config.items() if k not in _CONFIG_KEYS}
        if planned.dtype:
            result |= {key: DTYPES[planned.dtype].name for key in ("dtype", "torch_dtype") if result.get(key)}
        return result

    config = cleaned(planned.component.files.config)
    if description.quantization_config is not None:
        config["quantization_config"] = description.quantization_config
    return config
