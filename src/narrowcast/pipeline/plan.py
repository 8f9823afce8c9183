"""A plan: every output file, and each tensor's offset in it, known before anything is written."""

import json
from collections import Counter
from dataclasses import dataclass, field, replace
from typing import Any

from narrowcast.checkpoint.source import Source
from narrowcast.containers import safetensors, shards
from narrowcast.containers.bundle import metadata_key
from narrowcast.containers.files import DTYPES, SourceFile, json_bytes
from narrowcast.containers.listing import STEMS
from narrowcast.containers.output import Destination
from narrowcast.containers.shards import Shard
from narrowcast.errors import InvalidValueError
from narrowcast.layouts.layout import Description, Manifest
from narrowcast.pipeline.arranging import arrange
from narrowcast.pipeline.carrying import KV_SCALE
from narrowcast.pipeline.steps import Outcome, Step
from narrowcast.recipes.model import looks_like_experts, stacked_experts, towers_of

_CONFIG_KEYS = ("quantization_config", "compression_config")
_STALE_METADATA = ("narrowcast.", "_quantization_metadata", "quantization_config", "modelspec.hash")


@dataclass
class Plan:
    source: Source
    destination: Destination
    outcomes: list[Outcome]
    shards: list[tuple[Shard, list[Step]]] = field(default_factory=list)
    documents: dict[str, bytes] = field(default_factory=dict)
    copies: dict[str, SourceFile] = field(default_factory=dict)
    left_behind: dict[str, str] = field(default_factory=dict)

    @property
    def weight_bytes(self) -> int:
        untouched = [outcome.component.bundle for outcome in self.outcomes if outcome.untouched]
        copied = sum(bundle.weight_bytes for bundle in untouched)
        return copied + sum(shard.size for shard, _ in self.shards)

    @property
    def files(self) -> list[str]:
        return sorted([*(shard.name for shard, _ in self.shards), *self.documents, *self.copies])

    @property
    def output_bytes(self) -> int:
        written = sum(shard.size for shard, _ in self.shards) + sum(map(len, self.documents.values()))
        return written + sum(file.size for file in self.copies.values())


def lay_out(source: Source, outcomes: list[Outcome], destination: Destination, shard_size: int) -> Plan:
    outcomes = [replace(outcome, warnings=list(outcome.warnings)) for outcome in outcomes]  # arranging changes them
    plan = Plan(source, destination, outcomes, left_behind=dict(source.left_behind))
    if not destination.lone:
        plan.copies |= source.side_files
    elif source.components[0].folder:
        raise InvalidValueError(
            f"{source.label} is a pipeline, which one file cannot hold. Name a folder as the output, "
            "or one component's folder as the source."
        )
    else:
        plan.left_behind |= dict.fromkeys(source.side_files, "the output is a single file")
    for outcome in outcomes:
        arrange(outcome)
        _add_component(plan, outcome, shard_size)
    return plan


def _add_component(plan: Plan, outcome: Outcome, shard_size: int) -> None:
    component, bundle = outcome.component, outcome.component.bundle
    folder = f"{component.folder}/" if component.folder else ""
    if outcome.untouched:
        for name in (*bundle.own_files, *bundle.quantization_files):
            plan.copies[folder + name] = bundle.files[name]
            plan.left_behind.pop(folder + name, None)
        return

    layers = [step.outputs for step in outcome.steps]
    for name, count in Counter(output.name for outputs in layers for output in outputs).items():
        if count > 1:
            raise InvalidValueError(f"{name}: Two tensors of the output would have this name. Remove or rename one.")
    description = outcome.layout.describe(manifest_of(outcome)) if outcome.layout else Description()
    documents = dict(description.documents)
    if config := _config(outcome, description):
        documents["config.json"] = config

    container, metadata = outcome.container, dict(description.metadata)
    if container is safetensors.CONTAINER:
        inherited = bundle.metadata if bundle.weight_files[0].endswith(container.suffix) else {}
        metadata = (
            {k: v for k, v in inherited.items() if not k.startswith(_STALE_METADATA)} | metadata | {"format": "pt"}
        )
    if plan.destination.lone:
        if plan.destination.suffix != container.suffix:
            raise InvalidValueError(
                f"{plan.destination.path}: This would be a {container.suffix} file. Name it so, or name a folder."
            )
        files = {plan.destination.path.name: [output for outputs in layers for output in outputs]}
        metadata |= {metadata_key(name): json.dumps(document) for name, document in documents.items()}
    else:
        stem = (outcome.layout and outcome.layout.stem) or STEMS[component.model.is_diffusion]
        files = (outcome.layout.shard if outcome.layout else shards.by_size)(layers, stem, shard_size)
        written = {name: json_bytes(document) for name, document in documents.items()}
        plan.documents |= {folder + name: data for name, data in (written | shards.index_document(files, stem)).items()}

    home = {tensor.name: name for name, tensors in files.items() for tensor in tensors}
    steps: dict[str, list[Step]] = {name: [] for name in files}
    for step in outcome.steps:
        steps[home[step.outputs[0].name]].append(step)
    for name, tensors in files.items():
        plan.shards.append((Shard(folder + name, *container.build_header(tensors, metadata)), steps[name]))


def manifest_of(outcome: Outcome) -> Manifest:
    model = outcome.component.model
    quantized = {s.weight.layer: (s.scheme, s.storage) for s in outcome.steps if s.scheme and s.storage}
    dense: list[str] = []
    for weight in (step.weight for step in outcome.steps if step.scheme is None):
        if experts := stacked_experts(weight):
            # transformers knows the module by its own name, vLLM by those of single experts.
            singles = (f"{experts[0]}.{e}.{name}" for e in range(weight.count) for name in model.family.expert_names)
            dense += [experts[0], *singles]
        elif looks_like_experts(weight) or (len(weight.shape) > 1 and weight.name.endswith(".weight")):
            dense.append(weight.layer)
    exact, patterns = model.dense_declaration(list(dict.fromkeys(dense)), quantized)
    tensors = [output for step in outcome.steps for output in step.outputs]
    reordered = any(step.action == "repack" and "group_index" in step.weight.parts for step in outcome.steps)
    kv_cache = any(step.reason == KV_SCALE for step in outcome.steps)
    return Manifest(
        outcome.component.bundle,
        model.family.name,
        tensors,
        quantized,
        exact,
        patterns,
        kv_cache,
        towers_of(exact),
        reordered,
    )


def _config(outcome: Outcome, description: Description) -> dict[str, Any]:
    def cleaned(config: dict[str, Any]) -> dict[str, Any]:
        result = {k: cleaned(v) if isinstance(v, dict) else v for k, v in config.items() if k not in _CONFIG_KEYS}
        if outcome.dtype:
            result |= {key: DTYPES[outcome.dtype].name for key in ("dtype", "torch_dtype") if result.get(key)}
        return result

    config = cleaned(outcome.component.bundle.config)
    if description.quantization_config is not None:
        config["quantization_config"] = description.quantization_config
    return config
