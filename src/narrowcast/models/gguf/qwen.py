"""Qwen's models: dense, with experts, with linear attention, and inside vision models."""

from dataclasses import replace
from typing import Any

import numpy as np

from narrowcast.formats.bits import Array
from narrowcast.models.gguf import common, rope
from narrowcast.models.gguf.architecture import (
    Architecture,
    Config,
    Key,
    Link,
    Merge,
    layer,
    layers,
    maybe,
    optional,
    parameter,
)
from narrowcast.models.gguf.common import HEAD_NORMS, NORMS, PLUS_ONE, ROUTER, SILU, USUAL, attention, ends, mlp
from narrowcast.models.gguf.edits import Move, Reshape
from narrowcast.models.gguf.settings import FULL, RECURRENT, Settings, Size

_DEFAULTS = {"max_position_embeddings": 32768, "rms_norm_eps": 1e-6, "sliding_window": 4096}
_MOE_KEYS = (
    *common.EXPERTS,
    common.EXPERT_WIDTH,
    maybe("feed_forward_length", "intermediate_size"),
    maybe("expert_shared_feed_forward_length", "shared_expert_intermediate_size"),
)
_ALL_SPARSE = SILU | {"decoder_sparse_step": 1, "mlp_only_layers": []}
_ONE_ROW = Reshape(lambda *_: (1, -1), lambda *_: (1, -1))  # older files hold it as a vector
_SHARED = [*mlp("mlp.shared_expert", "_shexp"), *layer("mlp.shared_expert_gate", "ffn_gate_inp_shexp", _ONE_ROW)]

QWEN_2 = Architecture(
    "qwen2",
    ("qwen2",),
    "Qwen2ForCausalLM",
    ends(),
    [*layers(NORMS), *attention(biases="qkv"), *mlp()],
    USUAL,
    defaults=_DEFAULTS,
    assumes=SILU,
    cautions=[common.ignored_window],
)
QWEN_3 = replace(
    QWEN_2,
    name="qwen3",
    kinds=("qwen3",),
    model_class="Qwen3ForCausalLM",
    block=[*layers(NORMS), *attention(), *optional(*layers(HEAD_NORMS)), *mlp()],
    defaults=_DEFAULTS | {"head_dim": 128},
)
QWEN_2_MOE = replace(
    QWEN_2,
    name="qwen2moe",
    kinds=("qwen2_moe",),
    model_class="Qwen2MoeForCausalLM",
    block=[*layers(NORMS), *attention(biases="qkv"), *ROUTER, *_SHARED],
    keys=(*USUAL, *_MOE_KEYS),
    assumes=_ALL_SPARSE | {"norm_topk_prob": False},
    flags={"qkv_bias": "attn_q.bias"},
    experts=("mlp.experts",),
)
QWEN_3_MOE = replace(
    QWEN_2_MOE,
    name="qwen3moe",
    kinds=("qwen3_moe",),
    model_class="Qwen3MoeForCausalLM",
    block=[*layers(NORMS | HEAD_NORMS), *attention(), *ROUTER],
    defaults=_DEFAULTS | {"norm_topk_prob": False, "num_key_value_heads": 4},
    spelling={"num_experts": "num_local_experts"},
    assumes=_ALL_SPARSE | {"norm_topk_prob": True},
    flags={},
)


def _no_epsilon(s: Settings) -> str:
    return "llama.cpp takes this model's rms_norm_eps as zero, so results differ a little."


def _still_pairs(s: Settings) -> str | None:
    """The three axes of positions take the rotary pairs in turns. transformers gives those left over to the first."""
    shares = [*s.mrope_section, 0, 0, 0]
    still = [pair for pair in range(s.rotary_dim // 2) if pair >= 3 * shares[pair % 3]]
    if not still:
        return None
    return f"llama.cpp does not rotate {len(still)} of this model's slowest rotary pairs, so results differ a little."


# On text alone their three axes of positions agree, so these are read as the plain models.
QWEN_2_VL = replace(
    QWEN_2,
    name="qwen2vl",
    kinds=("qwen2", "qwen2_vl_text", "qwen2_5_vl_text"),
    wrappers=("qwen2_vl", "qwen2_5_vl"),
    keys=(*USUAL, rope.SECTIONS),
    defaults=_DEFAULTS | {"rms_norm_eps": 1e-5, "rope_theta": 1e6, "mrope_section": [16, 24, 24]},
    cautions=[common.ignored_window, _no_epsilon],
    follows=("mrope_section",),
)
_VL_DEFAULTS = _DEFAULTS | {"max_position_embeddings": 128000, "rope_theta": 5e5, "mrope_section": [24, 20, 20]}
_VL_KEYS = (rope.SECTIONS, Key("n_deepstack_layers", "deepstack_layers", Size))
QWEN_3_VL = replace(
    QWEN_3,
    name="qwen3vl",
    kinds=("qwen3", "qwen3_vl_text"),
    wrappers=("qwen3_vl",),
    keys=(*USUAL, *_VL_KEYS),
    defaults=_VL_DEFAULTS | {"head_dim": 128, "deepstack_layers": 0},
    cautions=[_still_pairs],
    follows=("mrope_section",),
)
QWEN_3_VL_MOE = replace(
    QWEN_3_MOE,
    name="qwen3vlmoe",
    kinds=("qwen3_moe", "qwen3_vl_moe_text"),
    wrappers=("qwen3_vl_moe",),
    keys=(*USUAL, *_MOE_KEYS, *_VL_KEYS),
    defaults=_VL_DEFAULTS | {"deepstack_layers": 0},
    cautions=[_still_pairs],
    follows=("mrope_section",),
)


def _key_rows(s: Settings) -> int:
    return s.linear_num_key_heads * s.linear_key_head_dim


def _value_rows(s: Settings) -> int:
    return s.linear_num_value_heads * s.linear_value_head_dim


def _by_kind(rows: Array, s: Settings) -> list[Array]:
    """Qwen3-Next keeps each key head's q, k, v and gate together. llama.cpp wants each kind together."""
    keys, values = s.linear_key_head_dim, _value_rows(s) // s.linear_num_key_heads
    *mixed, gates = np.split(rows, [keys, 2 * keys, 2 * keys + values], axis=1)
    return [np.concatenate([part.ravel() for part in mixed]), gates]


def _tiled(rows: Array, s: Settings) -> list[Array]:
    """The value heads of one key head lie together. llama.cpp wants the first of each, then the second of each."""
    return [rows.reshape(s.linear_num_key_heads, len(rows) // s.linear_num_key_heads, -1).swapaxes(0, 1)]


def _tiled_after_keys(rows: Array, s: Settings) -> list[Array]:
    first, values = np.split(rows.ravel(), [2 * _key_rows(s)])
    return [np.concatenate([first, _tiled(values.reshape(s.linear_num_value_heads, -1), s)[0].ravel()])]


_BY_KIND = Move(
    lambda s: (s.linear_num_key_heads, 2 * (_key_rows(s) + _value_rows(s)) // s.linear_num_key_heads), "heads", _by_kind
)
_HEADS = Move(lambda s: (s.linear_num_value_heads, s.linear_value_head_dim), "value heads", _tiled)
_ONE_EACH = Move(lambda s: (s.linear_num_value_heads, 1), "value heads", _tiled)
_AFTER_KEYS = Move(lambda s: (1, 2 * _key_rows(s) + _value_rows(s)), "projection", _tiled_after_keys)

_NEXT_LINEAR = [
    *layer("linear_attn.in_proj_qkvz", "attn_qkv attn_gate", _BY_KIND),
    *layers({"linear_attn.in_proj_ba": "ssm_ba", "linear_attn.out_proj": "ssm_out"}),
    *layer("linear_attn.conv1d", "ssm_conv1d", common.FILTERS),
    parameter("linear_attn.A_log", "ssm_a", common.DECAY),
    parameter("linear_attn.dt_bias", "ssm_dt.bias"),
]
_TILED_LINEAR = [
    *layer("linear_attn.in_proj_qkv", "attn_qkv", _AFTER_KEYS),
    *layer("linear_attn.in_proj_z", "attn_gate", _HEADS),
    *layers({"linear_attn.in_proj_b": "ssm_beta", "linear_attn.in_proj_a": "ssm_alpha"}, _ONE_EACH),
    *layer("linear_attn.out_proj", "ssm_out", replace(_HEADS, along_columns=True)),
    *layer("linear_attn.conv1d", "ssm_conv1d", common.FILTERS, _AFTER_KEYS),
    parameter("linear_attn.A_log", "ssm_a", common.DECAY, _ONE_EACH),
    parameter("linear_attn.dt_bias", "ssm_dt.bias", _ONE_EACH),
]


def _hybrid_block(linear: list[Link], *feed_forward: Link) -> list[Link]:
    gated = {f"self_attn.{name}_proj": f"attn_{name}" for name in "qkv"} | {"self_attn.o_proj": "attn_output"}
    return [
        *layers(NORMS | {"post_attention_layernorm": "post_attention_norm"}, PLUS_ONE),
        *optional(*linear, *layer("linear_attn.norm", "ssm_norm")),
        *optional(*layers(gated | common.DRAFT_LAYERS), *layers(HEAD_NORMS | common.DRAFT_NORMS, PLUS_ONE)),
        *feed_forward,
    ]


def _layer_types(s: Settings) -> list[str]:
    return s.layer_types or s.every(s.full_attention_interval, RECURRENT, FULL)


def _interval(s: Settings) -> int:
    """Older builds know only this, so it follows the layers' types wherever it can."""
    for period in (s.full_attention_interval, *range(1, s.num_hidden_layers + 1)):
        if s.every(period, RECURRENT, FULL) == _layer_types(s):
            return period
    return s.full_attention_interval


def _read_recurrent(value: Any, config: Config) -> Config:
    return {"layer_types": [RECURRENT if recurs else FULL for recurs in common.for_each_layer(value, config)]}


_HYBRID_KEYS = (
    *USUAL,
    rope.PARTIAL,
    Key("ssm.conv_kernel", "linear_conv_kernel_dim"),
    Key("ssm.state_size", "linear_key_head_dim"),
    Key("ssm.group_count", "linear_num_key_heads"),
    Key("ssm.time_step_rank", "linear_num_value_heads"),
    Key(
        "ssm.inner_size",
        _value_rows,
        read=lambda rows, c: {"linear_value_head_dim": rows // c["linear_num_value_heads"]},
    ),
    Key("full_attention_interval", _interval, read=lambda period, _: {"full_attention_interval": period}),
    Key(
        "attention.recurrent_layers",
        lambda s: np.array([kind == RECURRENT for kind in _layer_types(s)] + [False] * s.num_nextn_predict_layers),
        bool | list[bool],
        read=_read_recurrent,
    ),
)
_HYBRID_DEFAULTS = _DEFAULTS | {"head_dim": 256, "partial_rotary_factor": 0.25, "linear_conv_kernel_dim": 4}
QWEN_3_NEXT = Architecture(
    "qwen3next",
    ("qwen3_next",),
    "Qwen3NextForCausalLM",
    ends(PLUS_ONE),
    _hybrid_block(_NEXT_LINEAR, *ROUTER, *_SHARED),
    (*_HYBRID_KEYS, *_MOE_KEYS),
    defaults=_HYBRID_DEFAULTS,
    spelling={"num_nextn_predict_layers": "mtp_num_hidden_layers"},
    assumes=_ALL_SPARSE | {"norm_topk_prob": True, "linear_value_head_dim": lambda s: s.linear_key_head_dim},
    follows=("partial_rotary_factor",),
    experts=("mlp.experts",),
    merges=[common.GATE_AND_UP],
    has_drafts=True,
    draft_names={
        "mtp.fc.": "eh_proj.",
        "mtp.pre_fc_norm_embedding.": "enorm.",
        "mtp.pre_fc_norm_hidden.": "hnorm.",
        "mtp.norm.": "shared_head.norm.",
        "mtp.layers.0.": "",
    },
)
QWEN_3_5 = replace(
    QWEN_3_NEXT,
    name="qwen35",
    kinds=("qwen3_5_text",),
    model_class="Qwen3_5ForCausalLM",
    wrappers=("qwen3_5",),
    block=_hybrid_block(_TILED_LINEAR, *mlp()),
    keys=(*_HYBRID_KEYS, rope.SECTIONS),
    defaults=_HYBRID_DEFAULTS | {"mrope_section": [11, 11, 10]},
    cautions=[_still_pairs],
    assumes=SILU | {"linear_value_head_dim": lambda s: s.linear_key_head_dim},
    follows=("partial_rotary_factor", "mrope_section"),
    experts=(),
    # The converter joins these. We do not, since only the newest builds load them so.
    merges=[
        Merge(
            "attn_qkv_gate.weight",
            ("attn_qkv.weight", "attn_gate.weight"),
            lambda s: (2 * _key_rows(s) + _value_rows(s), _value_rows(s)),
        ),
        Merge("ssm_beta_alpha.weight", ("ssm_beta.weight", "ssm_alpha.weight")),
    ],
)
QWEN_3_5_MOE = replace(
    QWEN_3_5,
    name="qwen35moe",
    kinds=("qwen3_5_moe_text",),
    model_class="Qwen3_5MoeForCausalLM",
    wrappers=("qwen3_5_moe",),
    block=_hybrid_block(_TILED_LINEAR, *ROUTER, *_SHARED),
    keys=(*QWEN_3_5.keys, *_MOE_KEYS),
    experts=("mlp.experts",),
    merges=[common.GATE_AND_UP],
)

ROWS = (
    *(QWEN_2, QWEN_3, QWEN_2_MOE, QWEN_3_MOE, QWEN_2_VL, QWEN_3_VL, QWEN_3_VL_MOE),
    *(QWEN_3_NEXT, QWEN_3_5, QWEN_3_5_MOE),
)
