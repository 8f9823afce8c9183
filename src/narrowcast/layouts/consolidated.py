"""Mistral's own form: `consolidated` files and a params.json, around the tensors of some layout.

It has its own names for scales, and its own words for FP8.
"""

import functools
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

import msgspec

from narrowcast.containers.entry import Entry
from narrowcast.layouts.config import Positive, bad_config, parse_config, unsupported
from narrowcast.layouts.layout import Contents
from narrowcast.layouts.row import LayoutRow
from narrowcast.models.facts import VLLM

FORMAT_KEY = "qformat_weight"
WEIGHT_SCALE, INPUT_SCALE = ".qscale_weight", ".qscale_act"
_NAMES = {".weight_scale": WEIGHT_SCALE, ".weight_scale_inv": WEIGHT_SCALE, ".input_scale": INPUT_SCALE}
_KV_SCALES = {f".{kind}_fake_quantizer{INPUT_SCALE}": f".{kind}_scale" for kind in "kv"}
_ACTIVATIONS = {None: "static", "TENSOR": "static", "NO_SCALES": "dynamic", "BLOCK": "dynamic"}


class _MistralFp8(msgspec.Struct):
    qformat_weight: str
    qscheme_weight: str | None = None
    qscheme_act: str | None = None
    block_size_out: Positive | None = None
    block_size_in: Positive | None = None


def in_usual_words(given: Mapping[str, Any], subject: str) -> dict[str, Any]:
    """What params.json says of FP8, as a config.json would say it."""
    config = parse_config(given, _MistralFp8, subject)
    if config.qformat_weight != "fp8_e4m3":
        raise unsupported(subject, f"Mistral's weight format '{config.qformat_weight}'")
    if config.qscheme_act not in _ACTIVATIONS or config.qscheme_weight not in (None, "TENSOR", "BLOCK"):
        raise unsupported(subject, f"Mistral's schemes '{config.qscheme_weight}' and '{config.qscheme_act}'")
    block = [config.block_size_out, config.block_size_in] if config.qscheme_weight == "BLOCK" else None
    if block and None in block:
        raise bad_config(subject, "it has blocks, but no block_size_out or block_size_in")
    return {"quant_method": "fp8", "activation_scheme": _ACTIVATIONS[config.qscheme_act], "weight_block_size": block}


@functools.cache
def respelled(row: LayoutRow) -> LayoutRow:
    """The row with Mistral's names for its scales."""
    fields = tuple(replace(field, suffix=_NAMES.get(field.suffix, field.suffix)) for field in row.fields)
    return replace(row, fields=fields)


def row_to_write(row: LayoutRow) -> LayoutRow:
    """vLLM reorders the rows of queries and keys, and a `qscale_weight` with them, but no `weight_scale`."""
    is_by_row = set(row.blocks) <= {"channel", "tensor"} and row.fields[0].suffix == ".weight"
    return respelled(row) if is_by_row and VLLM in row.runtimes else row


def rows_to_read(rows: tuple[LayoutRow, ...], names: Collection[str]) -> tuple[LayoutRow, ...]:
    if not any(name.endswith(WEIGHT_SCALE) for name in names):
        return rows
    return (*rows, *(respelled(row) for row in rows if respelled(row).fields != row.fields))


def take_other_scales(contents: Contents, rest: dict[str, Entry]) -> None:
    """Those of activations that no layer has claimed: the KV cache's, the queries', and unused ones."""
    for name in [name for name in rest if name.endswith(INPUT_SCALE)]:
        theirs = next((suffix for suffix in _KV_SCALES if name.endswith(suffix)), None)
        if theirs:
            contents.kv_scales[name.removesuffix(theirs) + _KV_SCALES[theirs]] = rest.pop(name)
        else:
            contents.extras.append(rest.pop(name))
