"""Whether a component's blocks divide among tensor-parallel ranks."""

from collections.abc import Iterator

from narrowcast.findings import Finding
from narrowcast.formats.format import Format
from narrowcast.models.model_map import ModelMap
from narrowcast.models.projections import stacked_experts
from narrowcast.runtimes.loadable import Loadable
from narrowcast.weights.weight import Weight

# How the names of layers end that tensor parallelism splits. Others are replicated.
_KEYS_AND_VALUES = ("k_proj", "v_proj", "wk", "wv")
_BY_ROWS = (
    *_KEYS_AND_VALUES,
    *("q_proj", "wq", "qkv_proj", "query_key_value", "q_b_proj", "kv_b_proj", "wq_b", "wkv_b"),
    *("gate_proj", "up_proj", "gate_up_proj", "w1", "w3", "fc1", "dense_h_to_4h"),
    *("to_q", "to_k", "to_v", "q", "k", "v", "net.0.proj", "ffn.0"),
)
_BY_COLUMNS = (
    *("o_proj", "out_proj", "wo", "attention.dense", "self_attention.dense", "self_attn.dense", "to_out.0", "o"),
    *("down_proj", "w2", "fc2", "dense_4h_to_h", "net.2", "ffn.2"),
)


def check_ranks(subject: Loadable, ranks: int) -> Iterator[Finding]:
    if ranks == 1 or not subject.layers:
        return
    split = [layer for layer in subject.layers if _is_named(layer.weight, *_BY_ROWS, *_BY_COLUMNS)]
    if not split:
        cause = "No quantized layer has a name that says how runtimes split it, so --tp checked nothing."
        yield Finding.of("tp-unknown", subject.label, cause)
    for layer in split:
        if misfit := _misfit(subject.model, layer.weight, layer.format, ranks):
            yield Finding.of("tp-indivisible", layer.weight.name, misfit)


def _is_named(weight: Weight, *endings: str) -> bool:
    return f".{weight.layer}".endswith(tuple(f".{ending}" for ending in endings))


def _misfit(model: ModelMap, weight: Weight, format: Format, ranks: int) -> str | None:
    axis = 1 if _is_named(weight, *_BY_COLUMNS) else 0
    size, block, pieces = weight.matrix_shape[axis], format.block[axis] or 1, ranks
    what = ("Its height", "Its width")[axis]
    heads = model.setting("num_key_value_heads")
    if _is_named(weight, *_KEYS_AND_VALUES) and type(heads) is int and 0 < heads < ranks and ranks % heads == 0:
        pieces = heads  # ranks then share whole heads
    if _is_named(weight, "gate_up_proj") and not (stacked_experts(weight) and model.family.interleaved):
        size, what = size // 2, "Each half's height"
    if pieces == 1 or size % (pieces * block) == 0:
        return None
    if size % pieces:
        return f"{what} of {size} does not divide among {ranks} ranks."
    return f"{what} of {size} gives each of {ranks} ranks {size // pieces}, no multiple of its block's {block}."
