"""Llama, and the models that differ from it in little."""

from dataclasses import replace

import numpy as np

from narrowcast.models.gguf import common
from narrowcast.models.gguf.architecture import Architecture, Key, layer, layers, optional
from narrowcast.models.gguf.common import NORMS, ROUTER, SILU, USUAL, attention, ends, mlp
from narrowcast.models.gguf.settings import FULL, Real

LLAMA = Architecture(
    "llama",
    ("llama",),
    "LlamaForCausalLM",
    ends(),
    [*layers(NORMS), *attention(paired=True, biases="qkvo"), *mlp(bias=True)],
    USUAL,
    wrappers=("idefics3", "smolvlm"),
    defaults={"max_position_embeddings": 2048, "rms_norm_eps": 1e-6, "num_attention_heads": 32},
    assumes=SILU,
    flags=common.BIAS_FLAGS,
    scalings=("linear", "yarn", "llama3"),
)
_MISTRAL_DEFAULTS = {
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-6,
    "num_key_value_heads": 8,
    "use_sliding_window": True,  # whenever it has one
}
MISTRAL = replace(
    LLAMA,
    kinds=("mistral",),
    model_class="MistralForCausalLM",
    wrappers=(),
    defaults=_MISTRAL_DEFAULTS | {"sliding_window": 4096},
    cautions=[common.ignored_window],
    rebuilt={"sliding_window": None},
    flags={},
)
MIXTRAL = replace(
    MISTRAL,
    kinds=("mixtral",),
    model_class="MixtralForCausalLM",
    block=[
        *layers(NORMS),
        *attention(paired=True),
        *optional(*layer("block_sparse_moe.gate", "ffn_gate_inp"), *ROUTER),
    ],
    keys=(*USUAL, *common.EXPERTS),
    defaults=_MISTRAL_DEFAULTS | {"rms_norm_eps": 1e-5, "rope_theta": 1e6},
    spelling={"num_experts": "num_local_experts"},
    experts=("block_sparse_moe.experts", "mlp.experts"),
    expert_names=("w1", "w3", "w2"),
)
MISTRAL_3 = replace(MISTRAL, name="mistral3", wrappers=("mistral3",))
MINISTRAL_3 = replace(
    MISTRAL_3,
    kinds=("ministral3",),
    model_class="Ministral3ForCausalLM",
    keys=(
        *USUAL,
        Key("attention.temperature_scale", "llama_4_scaling_beta", Real),
        Key("rope.scaling.original_context_length", "original_max_position_embeddings"),
        Key(
            "rope.scaling.yarn_log_multiplier",
            lambda s: s.mscale_all_dim if s.given.get("mscale") and s.mscale_all_dim else None,
            Real,
            read=lambda value, _: {"mscale": 1.0, "mscale_all_dim": value},
        ),
    ),
    defaults=_MISTRAL_DEFAULTS | {"rms_norm_eps": 1e-5, "head_dim": 128},
    assumes=SILU | {"mscale": lambda s: 1.0 if s.mscale_all_dim else None},
    follows=("beta_fast", "beta_slow", "mscale", "mscale_all_dim", "llama_4_scaling_beta"),
)

_ROPE_PATTERN = Key("attention.rope_pattern", lambda s: np.array(s.every(4, True, False)))
_EVERY_FOURTH_WITHOUT_ROPE = {"no_rope_layer_interval": 4, "no_rope_layers": lambda s: s.every(4, 1, 0)}
SMOLLM_3 = replace(
    LLAMA,
    name="smollm3",
    kinds=("smollm3",),
    model_class="SmolLM3ForCausalLM",
    block=[*layers(NORMS), *attention(paired=True), *mlp()],
    keys=(*USUAL, _ROPE_PATTERN),
    wrappers=(),
    defaults={"max_position_embeddings": 32768, "rms_norm_eps": 1e-6, "rope_theta": 2e6, "num_key_value_heads": 4},
    assumes=SILU | _EVERY_FOURTH_WITHOUT_ROPE,
    cautions=[common.ignored_window],
    flags={},
    scalings=("linear", "yarn"),
)
LLAMA_4 = Architecture(
    "llama4",
    ("llama4_text",),
    "Llama4ForCausalLM",
    ends(),
    [
        *layers(NORMS),
        *attention(),
        *optional(*mlp("feed_forward"), *mlp("feed_forward.shared_expert", "_shexp")),
        *optional(*layer("feed_forward.router", "ffn_gate_inp")),
    ],
    (
        *USUAL,
        *common.EXPERTS,
        _ROPE_PATTERN,
        Key("feed_forward_length", "intermediate_size_mlp"),
        Key("expert_feed_forward_length", "intermediate_size"),
        Key("interleave_moe_layer_step", "interleave_moe_layer_step"),
    ),
    wrappers=("llama4",),
    defaults={"rms_norm_eps": 1e-5, "rope_theta": 5e5, "head_dim": 128, "num_key_value_heads": 8}
    | {"max_position_embeddings": 131072, "interleave_moe_layer_step": 1, "use_qk_norm": True},
    spelling={"num_experts": "num_local_experts"},
    assumes={
        **SILU,
        **common.CAUSAL,
        **_EVERY_FOURTH_WITHOUT_ROPE,
        "layer_types": lambda s: s.every(4, "chunked_attention", FULL),
        "moe_layers": lambda s: list(range(s.num_hidden_layers))[
            s.interleave_moe_layer_step - 1 :: s.interleave_moe_layer_step
        ],
        "use_qk_norm": lambda s: s.num_experts != 128,  # llama.cpp tells Maverick from Scout by that
        "attention_chunk_size": 8192,
        "floor_scale": 8192,
        "attn_scale": 0.1,
        "attn_temperature_tuning": True,
    },
    scalings=("llama3",),
    experts=("feed_forward.experts",),
)

ROWS = (LLAMA, MISTRAL, MIXTRAL, MISTRAL_3, MINISTRAL_3, SMOLLM_3, LLAMA_4)
