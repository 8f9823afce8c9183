"""The model card of a folder that we write."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import yaml

from narrowcast.calibration import figures
from narrowcast.checkpoint.source import Source
from narrowcast.errors import readable_size
from narrowcast.execute.command import CardWriter
from narrowcast.formats.registry import format_names
from narrowcast.io.card_file import stamped
from narrowcast.io.listing import PIPELINE_INDEX
from narrowcast.layouts.registry import LAYOUTS
from narrowcast.publishing import commands, markdown
from narrowcast.publishing.origin import ORIGINAL, Origin, names_of
from narrowcast.runtimes.defaults import LAST_RESORT
from narrowcast.runtimes.judge import RUNTIMES
from narrowcast.runtimes.run_lines import HUB_LIBRARIES, run_line
from narrowcast.version import VERSION

CHART = "narrowcast-eval.svg"
# They are true of the source alone.
_NOT_INHERITED = (
    "model-index",
    "eval_results",
    "base_model",
    "base_model_relation",
    "new_version",
    "quantized_by",
    "inference",
)
_FILE_TAGS = ("safetensors", "onnx", "transformers.js", "openvino", "coreml", "tflite")  # the hub finds those that hold
_KEYWORDS = ("self", "ignore_metadata_errors")  # the hub's library fails on a card that has these
_EVIDENCE = {"run": "its loader was run on this architecture", "read": "its loader's source was read"}


@dataclass(frozen=True)
class Listing:
    """What a folder holds."""

    title: str
    outputs: Mapping[str, Mapping[str, Any]]  # the documents of their runs, by their formats
    repository: str = "."
    scores: Mapping[str, Any] | None = None  # the document of `eval`, with `format` in each checkpoint
    text: str = ""  # on which they were scored


def card_for(command: str, flags: Mapping[str, Any], source: Source, base_model: str | None) -> CardWriter:
    """For the one output of a command."""
    name = names_of(source, base_model)[1]

    def write(document: dict[str, Any]) -> bytes:
        format = flags.get("format")
        if flags.get("target_size") or flags.get("target_bits"):
            format = f"{document['bits_per_weight']:.2f}bpw"
        elif not isinstance(format, str):
            format = "+".join(dict.fromkeys(_formats(document))) or "dense"
        listing = Listing(f"{name}-{format.upper()}", {format: document})
        return card_bytes(source, Origin.of(source, base_model), command, flags, listing)

    return write


def card_bytes(source: Source, origin: Origin, command: str, flags: Mapping[str, Any], listing: Listing) -> bytes:
    outputs = list(listing.outputs.values())
    of = f"[{markdown.text(origin.hub_id)}](https://huggingface.co/{origin.hub_id})" if origin.hub_id else None
    verb = "quantized" if any(map(_formats, outputs)) else "written dense"
    parts = [
        f"# {markdown.text(listing.title)}",
        f"{of or markdown.text(origin.name)}, {verb} with narrowcast {VERSION}. The source's licence applies.",
        _sizes(listing),
        *_notes(outputs),
        *_running(source, listing),
        *_faults(listing),
        *_scores(listing),
        "## How it was made",
        markdown.code([commands.making(command, origin.label, flags)]),
    ]
    header = yaml.safe_dump(_metadata(source, origin, listing), sort_keys=False, allow_unicode=True).strip()
    card = f"---\n{header}\n---\n\n" + "\n\n".join(parts) + "\n"
    if origin.text.strip():
        card += f"\n## The source's card\n\nWhat follows describes the source, not these files.\n{ORIGINAL}"
        card += f"\n{origin.text.strip()}\n\n"
    return stamped(card.encode(errors="replace"))


def _formats(document: Mapping[str, Any]) -> list[str]:
    """The one that takes most room first."""
    groups = [group for component in document["components"] for group in component["quantized"]]
    return [group["format"] for group in sorted(groups, key=lambda group: -group["bytes"])]


def _metadata(source: Source, origin: Origin, listing: Listing) -> dict[str, Any]:
    outputs = listing.outputs.values()
    metadata = {key: value for key, value in origin.metadata.items() if key not in _NOT_INHERITED}
    metadata = {key: value for key, value in metadata.items() if isinstance(key, str) and key not in _KEYWORDS}
    was_quantized = origin.metadata.get("base_model_relation") == "quantized"
    base = origin.hub_id or (origin.metadata.get("base_model") if was_quantized else None)
    metadata |= {"base_model": base, "base_model_relation": "quantized"}

    layouts = [name for own in outputs for name in own["layout"].split(", ") if name in LAYOUTS]
    inherited = tags if isinstance(tags := metadata.get("tags"), list) else [tags] * isinstance(tags, str)
    stale = {*LAYOUTS, *format_names()} if any(component.layout for component in source.components) else set()
    kept = [tag for tag in inherited if isinstance(tag, str) and tag.lower() not in {*stale, *_FILE_TAGS}]
    metadata["tags"] = list(dict.fromkeys([*kept, "narrowcast", *layouts, *map(str.lower, listing.outputs)]))
    library = metadata.get("library_name")
    if library in HUB_LIBRARIES or any(_fails_in(str(library), own) for own in outputs):
        del metadata["library_name"]
    if layouts and layouts[0] in HUB_LIBRARIES:
        metadata["library_name"] = layouts[0]
    return {key: value for key, value in metadata.items() if value is not None}


def _fails_in(library: str, document: Mapping[str, Any]) -> bool:
    for own in document["components"] if library in RUNTIMES else ():
        if own["quantized"] and library not in (*own["runtimes"], *(entry["runtime"] for entry in own["not_verified"])):
            return True
    return False


def _faults(listing: Listing) -> list[str]:
    """Whoever downloads it has not seen the run's warnings, and the source's card may send them to such a runtime."""
    components = (own for document in listing.outputs.values() for own in document["components"])
    faults = dict.fromkeys(fault for own in components for fault in own["faults"])
    return ["**Known faults of runtimes**", "\n".join(f"- {markdown.text(own)}" for own in faults)] if faults else []


def _sizes(listing: Listing) -> str:
    rows = []
    for format, own in listing.outputs.items():
        groups = [group for component in own["components"] for group in component["quantized"]]
        inputs = ", ".join(dict.fromkeys(group["activations"] for group in groups)) or "none"
        size, before = (readable_size(own[key]) for key in ("output_weight_bytes", "source_weight_bytes"))
        types = ", ".join(dict.fromkeys(_formats(own))) or "dense"
        rows.append((format, own["layout"], types, inputs, size, before, f"{own['bits_per_weight']:.2f}"))
    headings = ("Format", "Layout", "Weights", "Quantized activations", "Size", "Source's size", "Bits per weight")
    return markdown.table(headings, rows)


def _notes(outputs: Sequence[Mapping[str, Any]]) -> list[str]:
    notes, calibration = [], outputs[0].get("calibration") or {}
    if "windows" in calibration:
        text = "that the model wrote itself" if calibration["own_samples"] else "of text"
        notes.append(f"It was calibrated on {calibration['windows']} x {calibration['length']} tokens {text}.")
    if calibration.get("smoothed_layers"):
        notes.append("Its channels are rescaled, so **adapters that were trained on the source do not fit it**.")
    if outputs[0].get("lora"):
        notes.append("Adapters are merged into it.")
    return [" ".join(notes)] * bool(notes)


def _running(source: Source, listing: Listing) -> list[str]:
    lines: dict[str, list[str]] = {}
    for document in listing.outputs.values():
        changed = [component for component in document["components"] if not component["copied"]]
        if document["model_file"] and not document["quantized_layers"]:
            line = run_line("llama.cpp", listing.repository, document, "", False)
            lines.setdefault("llama.cpp, dense", []).append(line)
        for entry in changed[0]["verified"] if changed else ():
            runtime = entry["runtime"]
            # A pipeline runs only where all of it loads.
            if all(runtime in other["runtimes"] for other in changed if other["quantized"]):
                needs = f"; it needs a GPU of {entry['gpus']}" if entry["gpus"] else ""
                version = f" {entry['version']}" if entry["version"] else ""
                is_encoder = not source.components[0].model.is_diffusion and not source.components[0].folder
                line = run_line(runtime, listing.repository, document, _class_of(source, changed[0]), is_encoder)
                lines.setdefault(f"{runtime}{version} ({_EVIDENCE[entry['how']]}{needs})", []).append(line)
    if not lines:
        return ["## Running it", "No runtime is verified for it. `narrowcast check --runtime NAME` says why."] * any(
            map(_formats, listing.outputs.values())
        )
    parts = ["## Running it"]
    for heading, own in lines.items():
        parts += [f"{markdown.text(heading)}:", markdown.code(own)]
    return parts


def _class_of(source: Source, component: Mapping[str, Any]) -> str:
    config = next(own for own in source.components if own.folder == component["name"]).files.config
    if PIPELINE_INDEX in source.side_files and component["layout"] != LAST_RESORT:
        return "DiffusionPipeline"
    names = config.get("architectures")
    name = names[0] if isinstance(names, list) and names else config.get("_class_name")
    return name if isinstance(name, str) and re.fullmatch(r"[A-Za-z]\w*", name, re.ASCII) else "AutoModel"


def _scores(listing: Listing) -> list[str]:
    if not (scores := listing.scores):
        return []
    if "checkpoints" not in scores:  # a pipeline's
        table = markdown.table(("", "Against the source", ""), figures.figure_rows(dict(scores)))
        return ["## Accuracy", f"`narrowcast eval`, on the prompts of {markdown.text(listing.text)}.", table]
    rows = [figures.checkpoint_row(number, own, own["format"]) for number, own in enumerate(scores["checkpoints"], 1)]
    text = "that the source wrote" if scores["own_samples"] else f"of {markdown.text(listing.text)}"
    return [
        "## Accuracy",
        f"Every format of this release against the source, on {scores['windows']} x {scores['length']} tokens {text}, "
        "with activations rounded as each checkpoint declares. A lower KL divergence is better. "
        f"The source's perplexity is {scores['source_perplexity']['value']:.3f}.",
        markdown.table(figures.CHECKPOINT_HEADINGS, rows),
        f"![KL divergence against size]({CHART})",
    ]
