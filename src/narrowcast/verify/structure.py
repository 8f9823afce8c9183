"""Whether a component's layers fit together: their activation scales, their fused groups, their split among ranks."""

from collections.abc import Callable, Iterator

import numpy as np

from narrowcast.checkpoint.source import Component
from narrowcast.errors import CheckpointError
from narrowcast.formats.arrays import Array
from narrowcast.formats.table import TENSOR
from narrowcast.layouts.weights import Weight
from narrowcast.recipes.model import fused_group, module_group, stacked_experts
from narrowcast.verify.findings import Finding
from narrowcast.verify.scan import stored_name

# The axis of [out, in] along which tensor parallelism splits a layer, by how its name ends. Others are replicated.
_KEYS_AND_VALUES = ("k_proj", "v_proj", "wk", "wv")
_SPLIT_AXIS = dict.fromkeys(
    (
        *_KEYS_AND_VALUES,
        *("q_proj", "wq", "qkv_proj", "query_key_value", "q_b_proj", "kv_b_proj", "wq_b", "wkv_b"),
        *("gate_proj", "up_proj", "gate_up_proj", "w1", "w3", "fc1", "dense_h_to_4h"),
        *("to_q", "to_k", "to_v", "q", "k", "v", "net.0.proj", "ffn.0"),
    ),
    0,
) | dict.fromkeys(
    ("o_proj", "out_proj", "wo", "down_proj", "w2", "fc2", "dense_4h_to_h", "to_out.0", "o", "net.2", "ffn.2"), 1
)


def check_activations(component: Component) -> Iterator[Finding]:
    for weight in component.weights.values():
        if weight.scheme and weight.scheme.activations.startswith("static") and "input_scale" not in weight.parts:
            cause = "The config declares static activations, but the layer has no input scale."
            yield Finding.of("missing-activation-scale", weight.name, cause)


def check_fusing(component: Component) -> Iterator[Finding]:
    if component.layout is None or not component.layout.fuses:
        return
    for first, *others in _groups(component, fused_group):
        if odd := next((other for other in others if _kind(other) != _kind(first)), None):
            cause = f"It is {_kind(odd)}, but runtimes merge it with {first.name}, which is {_kind(first)}."
            yield Finding.of("fused-formats", odd.name, cause)
        elif first.scheme and first.scheme.format.outer == TENSOR:
            yield from _unequal_scales(first, others)
    if not component.layout.mixes_within_experts:
        for first, *others in _groups(component, module_group):
            unlike = (other for other in others if _kind(other) != _kind(first))
            if odd := next((w for w in unlike if fused_group(w.layer) != fused_group(first.layer)), None):
                cause = (
                    f"It is {_kind(odd)} and {first.name} is {_kind(first)}, but servers give a block's experts one."
                )
                yield Finding.of("mixed-experts", odd.name, cause)


def _groups(component: Component, key: Callable[[str], str]) -> list[list[Weight]]:
    groups: dict[str, list[Weight]] = {}
    for weight in component.weights.values():
        if len(weight.shape) > 1 and not weight.name.endswith("bias"):
            groups.setdefault(key(weight.layer), []).append(weight)
    return [group for group in groups.values() if len(group) > 1]


def _kind(weight: Weight) -> str:
    if weight.scheme is None:
        return weight.stored_as or "dense"
    return f"{weight.scheme.format.label} (activations {weight.scheme.activations})"


def _unequal_scales(first: Weight, others: list[Weight]) -> Iterator[Finding]:
    try:
        wanted, *scales = map(_tensor_scale, (first, *others))
    except CheckpointError:  # the scan reports it
        return
    for other, scale in zip(others, scales, strict=True):
        if np.isfinite([scale, wanted]).all() and not np.allclose(scale, wanted, rtol=1e-6, atol=0):
            cause = (
                f"It is {scale.item():.6g}, and that of {first.name} is {wanted.item():.6g}. "
                "Runtimes merge these layers and apply one of the scales to all."
            )
            yield Finding.of("fused-scales", stored_name(other, "outer_scale"), cause)


def _tensor_scale(weight: Weight) -> Array:
    return next(weight.scan({"outer_scale"}))["outer_scale"]


def check_ranks(component: Component, ranks: int) -> Iterator[Finding]:
    heads = component.model.setting("num_key_value_heads")
    for weight in component.weights.values():
        ending = next((name for name in _SPLIT_AXIS if f".{weight.layer}".endswith(f".{name}")), None)
        if weight.scheme is None or ending is None or ranks == 1:
            continue
        axis = _SPLIT_AXIS[ending]
        size, block, pieces = weight.matrix_shape[axis], weight.scheme.format.block[axis] or 1, ranks
        if ending in _KEYS_AND_VALUES and type(heads) is int and 0 < heads < ranks and ranks % heads == 0:
            pieces = heads  # ranks then share whole heads
        if ending == "gate_up_proj" and not (stacked_experts(weight) and component.model.family.interleaved):
            size //= 2
        if pieces > 1 and size % (pieces * block):
            share = f"{size / pieces:g}, which is no multiple of its block's {block}"
            cause = f"Its {('height', 'width')[axis]} of {size} gives each of {ranks} ranks "
            yield Finding.of("tp-indivisible", weight.name, f"{cause}{share if block > 1 else 'an unequal share'}.")
