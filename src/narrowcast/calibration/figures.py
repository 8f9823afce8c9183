"""The figures of `eval`, and their wording in the terminal and on the page. Needs no torch."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from narrowcast.errors import counted
from narrowcast.formats.bits import Array

_ROWS = (
    ("Perplexity, source", "source_perplexity", ".3f"),
    ("Perplexity, quantized", "perplexity", ".3f"),
    ("Their ratio", "perplexity_ratio", ".4f"),
    ("KL divergence (nats)", "kl", ".5f"),
    ("Top-1 agreement", "top1_agreement", ".2%"),
    ("Denoiser's output error", "output_error", ".3%"),
    ("Pixel error", "image_error", ".3%"),
)
CHECKPOINT_HEADINGS = ("", "Checkpoint", "Layout", "MB", "Bits", "KL divergence", "Perplexity", "Top-1 agreement")
LAYER_HEADINGS = ("Layer", "KL alone", "Share")
STEP_HEADINGS = ("Step", "Timestep", "Denoiser", "Output error", "")


class Pictures(NamedTuple):
    """Frames of one sample, as bytes of [height, width, colours]."""

    source: list[Array]
    quantized: list[Array]


def estimate(values: Array | Sequence[float]) -> dict[str, Any]:
    """Given one value for each window or sample, since the tokens or steps within one are not independent."""
    error = float(np.std(values, ddof=1)) / math.sqrt(len(values)) if len(values) > 1 else None
    return {"value": float(np.mean(values)), "standard_error": error}


def headline(document: dict[str, Any]) -> str:
    if "by_step" in document:
        work = f"{counted(document['samples'], 'prompt')} of {counted(document['steps'], 'step')}"
    else:
        work = f"{document['windows']} x {document['length']} tokens"
        work += " that the source wrote" * document["own_samples"]
        work += ", with activations as served" * document["with_activations"]
    if several := checkpoint_rows(document):
        return f"{len(several)} checkpoints against {document['source']}, on {work}"
    return f"{document['quantized']} ({document['layout']}) against {document['source']}, on {work}"


def checkpoint_rows(document: dict[str, Any]) -> list[tuple[str, ...]]:
    """Nothing for one checkpoint, which has `figure_rows`."""
    rows = [
        checkpoint_row(number, own, own["quantized"]) for number, own in enumerate(document.get("checkpoints", ()), 1)
    ]
    return rows if rows[1:] else []


def checkpoint_row(number: int, scores: dict[str, Any], name: str) -> tuple[str, ...]:
    sizes = f"{scores['weight_bytes'] / 1e6:,.1f}", f"{scores['bits_per_weight']:.2f}"
    rest = f"{scores['perplexity']['value']:.3f}", f"{scores['top1_agreement']['value']:.2%}"
    return str(number), name, scores["layout"], *sizes, " ".join(_worded(scores["kl"], ".5f")), *rest


def layer_rows(checkpoint: dict[str, Any], most: int) -> list[tuple[str, ...]]:
    total = sum(own["kl"] for own in checkpoint.get("layers", ())) or 1
    return [
        (own["layer"], f"{own['kl']:.5f}", f"{own['kl'] / total:.1%}") for own in checkpoint.get("layers", ())[:most]
    ]


def figure_rows(document: dict[str, Any]) -> list[tuple[str, ...]]:
    rows = _ROWS[:1] if checkpoint_rows(document) else _ROWS
    return [(label, *_worded(document[key], style)) for label, key, style in rows if document.get(key)]


def step_rows(document: dict[str, Any]) -> list[tuple[str, ...]]:
    rows: list[tuple[str, ...]] = []
    for step in document.get("by_step", ()):
        timestep = "" if step["timestep"] is None else f"{step['timestep']:.4g}"
        rows.append((str(step["step"]), timestep, step["denoiser"], *_worded(step["output_error"], ".3%")))
    return rows


def _worded(figure: dict[str, Any], style: str) -> tuple[str, str]:
    value, error = figure["value"], figure["standard_error"]
    return format(value, style), "" if error is None else f"+/- {error:{style}}"
