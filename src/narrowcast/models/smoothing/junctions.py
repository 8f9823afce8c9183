"""Places in a decoder block where one module makes channels that only some linear layers read.

Names can only suggest them. Calibration runs the block to see whether each is real.
"""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from narrowcast.weights.weight import Weight

_ATTENTION = (
    r"(self_attn|self_attention|attention|attn|attn\.attention|mixer|linear_attn|mamba|conv)\."
    r"((qkv|[qkv]|q_a)_proj|kv_a_proj_with_mqa|query_key_value|Wqkv|c_attn|in_proj\w*)"
)
_FEED_FORWARD = (
    r"fc1|(mlp|shared_mlp|block_sparse_moe|feed_forward|ffn|mixer)\.(.*\.)?"
    r"(gate_proj|up_proj|gate_up_proj|input_linear|w1|w3|fc1|c_fc|fc_in|dense_h_to_4h|gate|router|shared_expert_gate)"
)
_BLOCK = re.compile(r".*?\.\d+\.")

_FIRST_NORMS = "input_layernorm attention_layernorm operator_norm self_attn_layer_norm ln_1 ln_attn norm_1 norm"
_SECOND_NORMS = (
    "pre_feedforward_layernorm pre_ff_layernorm feedforward_layernorm post_attention_layernorm ffn_norm "
    "final_layer_norm ln_2 ln_mlp norm_2"
)
# A norm's names, and the layers of its block that may read it. Of rows that hold, the first to claim a layer has it.
_NORMS = (
    (_FIRST_NORMS, _ATTENTION),
    (_FIRST_NORMS, f"{_ATTENTION}|{_FEED_FORWARD}"),  # both run side by side, or the block has only the second
    (_SECOND_NORMS, _FEED_FORWARD),
    ("self_attn.q_a_layernorm", r"self_attn\.q_b_proj"),
    ("mamba.norm mixer.norm linear_attn.norm", r"(mamba|mixer|linear_attn)\.out_proj"),
)
# A reader, the sibling whose last rows it is linear in, and the one whose first rows gate those.
_GATED = (
    ("down_proj", "up_proj", "gate_proj"),
    ("w2", "w3", "w1"),
    ("down_proj", "gate_up_proj", "gate_up_proj"),
    ("output_linear", "input_linear", "input_linear"),
)
# A reader, the sibling that makes the values, and whether that makes the queries and keys first.
_ATTENDED = (
    ("o_proj", "v_proj", False),
    ("out_proj", "v_proj", False),
    ("dense", "v_proj", False),
    ("o_proj", "qkv_proj", True),
    ("out_proj", "Wqkv", True),
)


class Junction(NamedTuple):
    kind: str  # the same for its like in other experts and blocks
    size: int
    scaled: list[tuple[str, int]]  # tensors, each with its first row
    readers: list[str]
    gates: list[tuple[str, int]]  # with any, the channels may change places
    head_size: int = 0
    is_norm: bool = False


def junctions(weights: Mapping[str, Weight], heads: int | None) -> Iterator[Junction]:
    """`heads` is the number of query heads."""
    blocks: defaultdict[str, list[str]] = defaultdict(list)
    for name, weight in weights.items():
        if len(weight.shape) == 2 and name.endswith(".weight") and (block := _BLOCK.match(name)):
            blocks[block[0]].append(weight.layer)

    def rows_of(layer: str, start: int) -> list[tuple[str, int]]:
        return [(name, start) for name in (f"{layer}.weight", f"{layer}.bias") if name in weights]

    def height(layer: str) -> int:
        return weights[f"{layer}.weight"].shape[0] if f"{layer}.weight" in weights else 0

    for prefix, layers in blocks.items():
        for norms, pattern in _NORMS:
            readers = [f"{layer}.weight" for layer in layers if re.fullmatch(pattern, layer.removeprefix(prefix))]
            widths = {weights[name].shape[1] for name in readers}
            for norm in norms.split() if len(widths) == 1 else ():
                size, width = height(prefix + norm), max(widths)
                if size and width % size == 0:
                    head_size = size if size < width else 0  # all heads may share one norm
                    scaled = rows_of(prefix + norm, 0)
                    yield Junction(f"{norm} {pattern}", size, scaled, readers, [], head_size, is_norm=True)
        for layer in layers:
            parent, _, own = layer.rpartition(".")
            readers, width = [f"{layer}.weight"], weights[f"{layer}.weight"].shape[1]
            for reader, up, gate in _GATED:
                rows = width * (2 if up == gate else 1)
                if own == reader and height(f"{parent}.{up}") == height(f"{parent}.{gate}") == rows:
                    scaled, gates = rows_of(f"{parent}.{up}", rows - width), rows_of(f"{parent}.{gate}", 0)
                    yield Junction(up, width, scaled, readers, gates)
            for reader, maker, is_merged in _ATTENDED:
                rows = height(f"{parent}.{maker}")
                size = (rows - width) // 2 if is_merged else rows
                if (
                    own == reader
                    and heads
                    and size > 0
                    and width % heads == width % size == size % (width // heads) == 0
                ):
                    yield Junction(maker, size, rows_of(f"{parent}.{maker}", rows - size), readers, [], width // heads)
