"""Granite, Nemotron-H and LFM2, whose blocks may mix tokens by Mamba 2 or by a convolution."""

from dataclasses import replace
from typing import Any

import numpy as np

from narrowcast.formats.bits import Array, round_up
from narrowcast.models.gguf import common
from narrowcast.models.gguf.architecture import (
    Architecture,
    Config,
    Key,
    Link,
    layer,
    layers,
    maybe,
    optional,
    parameter,
)
from narrowcast.models.gguf.common import NORMS, SILU, USUAL, attention, ends, mlp
from narrowcast.models.gguf.edits import Move, Reshape
from narrowcast.models.gguf.settings import FULL, RECURRENT, AboveZero, Settings, Size, UnfollowedError

_COLUMN = Reshape(lambda *_: (-1, 1), lambda *_: (-1,))
_IN_GROUPS = Reshape(lambda _, s: (s.mamba_n_groups, -1), lambda *_: (-1,))


def _mamba(module: str) -> list[Link]:
    return optional(
        *layers({f"{module}.in_proj": "ssm_in", f"{module}.out_proj": "ssm_out"}),
        *layer(f"{module}.conv1d", "ssm_conv1d", common.FILTERS),
        *layer(f"{module}.norm", "ssm_norm", _IN_GROUPS),
        parameter(f"{module}.conv1d.bias", "ssm_conv1d.bias"),
        parameter(f"{module}.dt_bias", "ssm_dt.bias"),
        parameter(f"{module}.A_log", "ssm_a", common.DECAY, _COLUMN),
        parameter(f"{module}.D", "ssm_d", _COLUMN),
    )


_MAMBA_KEYS = (
    Key("ssm.conv_kernel", "mamba_d_conv"),
    Key("ssm.state_size", "mamba_d_state"),
    Key("ssm.group_count", "mamba_n_groups"),
    Key("ssm.time_step_rank", "mamba_n_heads"),
)

_MULTIPLIERS = {
    "attention.scale": "attention_multiplier",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
}
_GRANITE_KEYS = (*USUAL, *(Key(name, setting, AboveZero) for name, setting in _MULTIPLIERS.items()))
_GRANITE_DEFAULTS = {"max_position_embeddings": 2048, "rms_norm_eps": 1e-6} | dict.fromkeys(_MULTIPLIERS.values(), 1.0)
_SHARED_WIDTH = Key(
    "expert_shared_feed_forward_length",
    lambda s: s.shared_intermediate_size or None,
    read=lambda width, _: {"shared_intermediate_size": width},
)
_GRANITE_BLOCK = [*layers(NORMS), *attention(paired=True, biases="qkvo")]
_GRANITE_ROUTER = optional(
    *layers({"block_sparse_moe.router.layer": "ffn_gate_inp", "block_sparse_moe.router": "ffn_gate_inp"})
)


def _shared_mlp(ending: str) -> list[Link]:
    halves = Move(lambda s: (2, s.shared_intermediate_size), "halves", lambda rows, _: list(rows))
    return [
        *layer("shared_mlp.input_linear", f"ffn_gate{ending} ffn_up{ending}", halves),
        *layer("shared_mlp.output_linear", f"ffn_down{ending}"),
    ]


GRANITE = Architecture(
    "granite",
    ("granite",),
    "GraniteForCausalLM",
    ends(),
    [*_GRANITE_BLOCK, *mlp(bias=True)],
    _GRANITE_KEYS,
    defaults=_GRANITE_DEFAULTS,
    assumes=SILU,
    flags=common.BIAS_FLAGS,
)
GRANITE_MOE = replace(
    GRANITE,
    name="granitemoe",
    kinds=("granitemoe",),
    model_class="GraniteMoeForCausalLM",
    block=[*_GRANITE_BLOCK, *_GRANITE_ROUTER],
    keys=(*_GRANITE_KEYS, *common.EXPERTS),
    spelling={"num_experts": "num_local_experts"},
    flags={"attention_bias": "attn_q.bias"},
    experts=("block_sparse_moe.experts",),
)
GRANITE_MOE_SHARED = replace(
    GRANITE_MOE,
    kinds=("granitemoeshared",),
    model_class="GraniteMoeSharedForCausalLM",
    block=[*GRANITE_MOE.block, *optional(*_shared_mlp("_shexp"))],
    keys=(*GRANITE_MOE.keys, _SHARED_WIDTH),
)


def _granite_layers(s: Settings) -> list[str]:
    return s.layer_types or [RECURRENT] * s.num_hidden_layers


def _has_mamba(s: Settings) -> bool:
    return RECURRENT in _granite_layers(s)


_GRANITE_4_KEYS = (
    *GRANITE_MOE_SHARED.keys,
    *_MAMBA_KEYS,
    common.heads_by_layer(_granite_layers, RECURRENT),
    Key(
        "ssm.inner_size",
        lambda s: int(s.mamba_expand * s.hidden_size),
        read=lambda size, c: {"mamba_expand": size // c["hidden_size"], "mamba_d_head": size // c["mamba_n_heads"]},
    ),
    # In these models llama.cpp takes this key as the switch for RoPE.
    Key(
        "rope.scaling.finetuned",
        lambda s: s.given.get("position_embedding_type") == "rope",
        bool,
        read=lambda is_on, _: {"position_embedding_type": "rope" if is_on else "nope"},
    ),
)
GRANITE_4_HYBRID_MOE = replace(
    GRANITE_MOE,
    name="granitehybrid",
    kinds=("granitemoehybrid",),
    model_class="GraniteMoeHybridForCausalLM",
    when=lambda s: _has_mamba(s) and s.num_experts,
    block=[
        *layers(NORMS),
        *optional(*attention(paired=True, biases="qkvo")),
        *_mamba("mamba"),
        *_GRANITE_ROUTER,
        *_shared_mlp("_shexp"),
    ],
    keys=_GRANITE_4_KEYS,
    defaults=_GRANITE_DEFAULTS
    | {"mamba_d_conv": 4, "mamba_d_state": 256, "mamba_n_groups": 1, "mamba_n_heads": 128}
    | {"num_experts": 8, "num_experts_per_tok": 2, "shared_intermediate_size": 1024},
    # llama.cpp normalizes each of Mamba's groups on its own, and transformers all together.
    assumes=SILU | {"mamba_n_groups": 1, "time_step_limit": None},
    rebuilt={"position_embedding_type": "rope", "num_experts": 0, "num_experts_per_tok": 0},
    flags={"attention_bias": "attn_q.bias", "mamba_conv_bias": "ssm_conv1d.bias"},
)
GRANITE_4_HYBRID = replace(
    GRANITE_4_HYBRID_MOE,
    when=lambda s: _has_mamba(s) and not s.num_experts,
    block=[*layers(NORMS), *optional(*attention(paired=True, biases="qkvo")), *_mamba("mamba"), *_shared_mlp("")],
    keys=(
        *_GRANITE_4_KEYS,
        Key(
            "feed_forward_length",
            lambda s: s.shared_intermediate_size,
            read=lambda width, _: {"intermediate_size": width, "shared_intermediate_size": width},
        ),
    ),
    experts=(),
)
# Without a layer of Mamba, llama.cpp runs it as the plain models.
_ALL_ATTENTION: dict[str, Any] = {"assumes": SILU, "flags": GRANITE_MOE.flags}
GRANITE_4 = replace(
    GRANITE_4_HYBRID, name="granite", when=lambda s: not _has_mamba(s) and not s.num_experts, **_ALL_ATTENTION
)
GRANITE_4_MOE = replace(
    GRANITE_4_HYBRID_MOE, name="granitemoe", when=lambda s: not _has_mamba(s) and s.num_experts, **_ALL_ATTENTION
)


def _nemotron_widths(kind: str, setting: str) -> Key:
    """Only the layers of that type have a width."""

    def write(s: Settings) -> Array:
        if strange := set(s.layer_types or ["unstated"]) - {RECURRENT, FULL, kind}:
            raise UnfollowedError(f"layers of the type '{min(strange)}' beside these")
        kinds = [*s.layer_types, *[kind] * s.num_nextn_predict_layers]
        return np.array([getattr(s, setting) * (own == kind) for own in kinds], np.int32)

    def read(value: Any, config: Config) -> Config:
        widths = common.for_each_layer(value, config)
        kinds = [kind if width else own for width, own in zip(widths, config["layer_types"], strict=False)]
        return {setting: max(widths, default=0), "layer_types": kinds}

    return Key("feed_forward_length", write, Size | list[Size], read=read)


_NEMOTRON_KEYS = (
    *(key for key in USUAL if key.name != "feed_forward_length"),  # which is read after the heads
    *_MAMBA_KEYS,
    common.heads_by_layer(lambda s: s.layer_types, RECURRENT),
    Key("attention.layer_norm_epsilon", "rms_norm_eps", AboveZero),
    Key(
        "ssm.inner_size",
        lambda s: s.mamba_n_heads * s.mamba_head_dim,
        read=lambda size, config: {"mamba_head_dim": size // config["mamba_n_heads"]},
    ),
    Key("rope.scaling.finetuned", lambda _: False),
)
_NEMOTRON_BLOCK = [*layer("norm", "attn_norm"), *_mamba("mixer"), *optional(*attention("mixer", paired=True))]
NEMOTRON_H = Architecture(
    "nemotron_h",
    ("nemotron_h",),
    "NemotronHForCausalLM",
    [*layer("embeddings", "token_embd"), *ends(norm="norm_f")[1:]],
    [*_NEMOTRON_BLOCK, *optional(*mlp("mixer")[1:])],
    (*_NEMOTRON_KEYS, _nemotron_widths("mlp", "intermediate_size")),
    when=lambda s: "moe" not in s.layer_types,
    defaults={"max_position_embeddings": 4096, "rms_norm_eps": 1e-5, "head_dim": 128, "num_key_value_heads": 8}
    | {"mamba_d_conv": 4, "mamba_d_state": 128, "mamba_n_groups": 8, "mamba_n_heads": 128, "mamba_head_dim": 64}
    | {"norm_topk_prob": True, "routed_scaling_factor": 1.0, "n_shared_experts": 1},
    spelling={
        "rms_norm_eps": "layer_norm_epsilon",
        "mamba_d_conv": "conv_kernel",
        "mamba_d_state": "ssm_state_size",
        "mamba_n_groups": "n_groups",
        "mamba_n_heads": "mamba_num_heads",
        "num_experts": "n_routed_experts",
        "layer_types": "layers_block_type",
    },
    assumes={"mamba_hidden_act": "silu", "mlp_hidden_act": "relu2", "time_step_limit": None, "sliding_window": None},
    flags={"use_conv_bias": "ssm_conv1d.bias"},
    scalings=(),
    prefix="backbone.",
)
_LATENT = {"mixer.fc1_latent_proj": "ffn_latent_down", "mixer.fc2_latent_proj": "ffn_latent_up"}
NEMOTRON_H_MOE = replace(
    NEMOTRON_H,
    name="nemotron_h_moe",
    when=lambda s: "moe" in s.layer_types,
    block=[
        *_NEMOTRON_BLOCK,
        *optional(*mlp("mixer.shared_experts", "_shexp")[1:], *layers(_LATENT | {"mixer.gate": "ffn_gate_inp"})),
        *optional(parameter("mixer.gate.e_score_correction_bias", "exp_probs_b.bias")),
        *optional(*layers(common.DRAFT_NORMS | common.DRAFT_LAYERS | {"second_norm": "post_attention_norm"})),
    ],
    keys=(
        *_NEMOTRON_KEYS,
        _nemotron_widths("moe", "moe_intermediate_size"),
        *common.EXPERTS,
        *common.GROUPS,
        common.EXPERT_WIDTH,
        Key("expert_shared_feed_forward_length", "moe_shared_expert_intermediate_size"),
        Key("expert_shared_count", "n_shared_experts"),
        Key("expert_weights_norm", "norm_topk_prob", bool),
        Key("expert_weights_scale", "routed_scaling_factor", AboveZero),
        maybe("moe_latent_size", "moe_latent_size"),
    ),
    experts=("mixer.experts",),
    has_drafts=True,
    # A draft layer of attention and one of experts make one block.
    draft_names={
        "mtp.layers.1.norm.": "second_norm.",
        "mtp.layers.1.final_layernorm.": "shared_head.norm.",
        **{
            f"mtp.layers.1.{module}.": f"{module}."
            for module in ("mixer.experts", "mixer.shared_experts", "mixer.gate", *_LATENT)
        },
        "mtp.layers.0.": "",
    },
)


def _lfm_layers(s: Settings) -> list[str]:
    attends = range(s.num_hidden_layers) if s.full_attn_idxs is None else s.full_attn_idxs
    return s.layer_types or [FULL if number in attends else "conv" for number in range(s.num_hidden_layers)]


def _lfm_width(s: Settings) -> int:
    if not s.block_auto_adjust_ff_dim:
        return s.intermediate_size
    return round_up(int(s.block_ffn_dim_multiplier * (2 * s.intermediate_size // 3)), s.block_multiple_of)


_LFM_KEYS = (*USUAL, common.heads_by_layer(_lfm_layers, "conv"), Key("shortconv.l_cache", "conv_L_cache"))
LFM_2 = Architecture(
    "lfm2",
    ("lfm2",),
    "Lfm2ForCausalLM",
    [*layers({"embed_tokens": "token_embd", "embedding_norm": "token_embd_norm"}), ends()[-1]],
    [
        *layers({"operator_norm": "attn_norm", "ffn_norm": "ffn_norm"}),
        *optional(
            *attention(output="out_proj"),
            *layers({"self_attn.q_layernorm": "attn_q_norm", "self_attn.k_layernorm": "attn_k_norm"}),
            *layers({"conv.in_proj": "shortconv.in_proj", "conv.out_proj": "shortconv.out_proj"}),
            *layer("conv.conv", "shortconv.conv", common.FILTERS),
            *layers({"feed_forward.w1": "ffn_gate", "feed_forward.w3": "ffn_up", "feed_forward.w2": "ffn_down"}),
        ),
    ],
    (*_LFM_KEYS, Key("feed_forward_length", _lfm_width, read=lambda width, _: {"intermediate_size": width})),
    defaults={"max_position_embeddings": 128000, "rms_norm_eps": 1e-5, "rope_theta": 1e6, "conv_L_cache": 3},
    spelling={"rms_norm_eps": "norm_eps", "intermediate_size": "block_ff_dim"},
    assumes=common.CAUSAL,
    rebuilt={"block_auto_adjust_ff_dim": False},
)
LFM_2_MOE = replace(
    LFM_2,
    name="lfm2moe",
    kinds=("lfm2_moe",),
    model_class="Lfm2MoeForCausalLM",
    block=[
        *LFM_2.block,
        *optional(
            *layer("feed_forward.gate", "ffn_gate_inp"), parameter("feed_forward.expert_bias", "exp_probs_b.bias")
        ),
    ],
    keys=(
        *_LFM_KEYS,
        *common.EXPERTS,
        common.EXPERT_WIDTH,
        common.SIGMOID,
        Key("leading_dense_block_count", "num_dense_layers", Size),
    ),
    spelling={"rms_norm_eps": "norm_eps"},
    assumes=common.CAUSAL | {"norm_topk_prob": True, "routed_scaling_factor": 1.0, "use_expert_bias": True},
    rebuilt={"num_dense_layers": 0},
    experts=("feed_forward.experts",),
    expert_names=("w1", "w3", "w2"),
)

ROWS = (
    *(GRANITE, GRANITE_MOE, GRANITE_MOE_SHARED, GRANITE_4, GRANITE_4_MOE, GRANITE_4_HYBRID, GRANITE_4_HYBRID_MOE),
    *(NEMOTRON_H, NEMOTRON_H_MOE, LFM_2, LFM_2_MOE),
)
