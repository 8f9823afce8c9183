"""Gemma 2, 3 and 4."""

from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any

import numpy as np

from narrowcast.formats.bits import Array
from narrowcast.models.gguf import common
from narrowcast.models.gguf.architecture import Architecture, Config, Key, layer, layers, maybe, optional, parameter
from narrowcast.models.gguf.common import HEAD_NORMS, PLUS_ONE, USUAL, attention, ends, mlp, sliding_layers
from narrowcast.models.gguf.settings import FULL, SLIDING, AboveZero, Count, Few, Settings, Size, UnfollowedError

_NORMS = {
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "post_attention_norm",
    "pre_feedforward_layernorm": "ffn_norm",
    "post_feedforward_layernorm": "post_ffw_norm",
}
_DEFAULTS = {
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "rms_norm_eps": 1e-6,
    "sliding_window": 4096,
    "query_pre_attn_scalar": 256,
}
_ASSUMES = common.CAUSAL | {"hidden_activation": "gelu_pytorch_tanh"}
_FINAL_CAP = maybe("final_logit_softcapping", "final_logit_softcapping", AboveZero)
# In a file without it, no layer slides.
_OPTIONAL_WINDOW = Key(
    "attention.sliding_window",
    lambda s: s.sliding_window if any(sliding_layers(s, 6)) else None,
    read=lambda size, _: {"sliding_window": size, "sliding_window_pattern": 6},
)
_LOCAL_THETA = Key("rope.freq_base_swa", "local_rope_theta", AboveZero)


def _query_scalar(depth_of_27b: int) -> Callable[[Settings], int]:
    """There is no key for it. llama.cpp knows the one model in which it is not the size of a head by its depth."""
    return lambda s: s.hidden_size // s.num_attention_heads if s.num_hidden_layers == depth_of_27b else s.head_dim


GEMMA_2 = Architecture(
    "gemma2",
    ("gemma2",),
    "Gemma2ForCausalLM",
    ends(PLUS_ONE),
    [*layers(_NORMS, PLUS_ONE), *attention(), *mlp()],
    (
        *USUAL,
        common.WINDOW,
        common.sliding_period(2),
        Key("attn_logit_softcapping", "attn_logit_softcapping", AboveZero),
        _FINAL_CAP._replace(is_needed=True),
    ),
    defaults=_DEFAULTS
    | {"max_position_embeddings": 8192, "attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0},
    assumes=_ASSUMES | common.TIED | {"query_pre_attn_scalar": _query_scalar(46), "use_bidirectional_attention": False},
    left_out=common.TIED_HEAD,
)
GEMMA_3 = Architecture(
    "gemma3",
    ("gemma3_text",),
    "Gemma3ForCausalLM",
    ends(PLUS_ONE),
    [*layers(_NORMS | HEAD_NORMS, PLUS_ONE), *attention(), *mlp()],
    (*USUAL, _OPTIONAL_WINDOW, common.sliding_period(6, may_have_none=True), _FINAL_CAP, _LOCAL_THETA),
    wrappers=("gemma3",),
    defaults=_DEFAULTS | {"max_position_embeddings": 131072, "rope_theta": 1e6, "local_rope_theta": 1e4},
    assumes=_ASSUMES
    | {
        "query_pre_attn_scalar": _query_scalar(62),
        "use_bidirectional_attention": False,
        "attn_logit_softcapping": None,
    },
    rebuilt={"local_rope_theta": 1e4, "sliding_window_pattern": 1},
    scalings=("linear",),
    has_local_rope=True,
)


def _of_full_layers(s: Settings, setting: str, otherwise: int) -> int:
    """Newer configs state it layer by layer."""
    if "per_layer_config" not in s.given:
        return otherwise
    own = {int(number): changes for number, changes in s.per_layer_config.items() if number.isdecimal()}
    found = set()
    for number, slides in enumerate(sliding_layers(s, 6)):
        changes = own.get(number, {})
        if (slides and changes) or changes.keys() - {"head_dim", "num_key_value_heads"}:
            raise UnfollowedError(f"per_layer_config = {{{number}: {changes}}}")
        if not slides:
            found.add(changes.get(setting, getattr(s, setting)))
    if len(found) != 1:
        raise UnfollowedError(f"layers of full attention that differ in {setting}")
    return int(found.pop())


def _global_head(s: Settings) -> int:
    return _of_full_layers(s, "head_dim", s.global_head_dim)


def _key_heads(s: Settings) -> Array | int:
    fewer = s.num_global_key_value_heads if s.given.get("attention_k_eq_v") else 0
    full = _of_full_layers(s, "num_key_value_heads", fewer or s.num_key_value_heads)
    if full == s.num_key_value_heads:
        return full
    return np.array([s.num_key_value_heads if slides else full for slides in sliding_layers(s, 6)], np.int32)


def _read_key_heads(value: Any, config: Config) -> Config:
    by_type = dict(zip(config["layer_types"], common.for_each_layer(value, config), strict=False))
    return {"num_key_value_heads": by_type.get(SLIDING, by_type[FULL]), "num_global_key_value_heads": by_type[FULL]}


def _widths(s: Settings) -> Array | int:
    if not s.given.get("use_double_wide_mlp") or not s.num_kv_shared_layers:
        return s.intermediate_size
    first_shared = s.num_hidden_layers - s.num_kv_shared_layers
    return np.array([s.intermediate_size * (1 + (n >= first_shared)) for n in range(s.num_hidden_layers)], np.int32)


def _read_widths(value: Any, config: Config) -> Config:
    widths = common.for_each_layer(value, config)
    return {"intermediate_size": min(widths, default=0), "use_double_wide_mlp": len(set(widths)) > 1}


def _pattern(s: Settings) -> Array:
    slides = sliding_layers(s, 6)
    owners = slides[: len(slides) - s.num_kv_shared_layers]
    if slides[-1:] != [False]:
        raise UnfollowedError("a last layer of sliding attention")
    if s.num_kv_shared_layers and owners[-2:] != [True, False]:  # the two whose caches llama.cpp shares
        raise UnfollowedError(f"num_kv_shared_layers = {s.num_kv_shared_layers}")
    return np.array(slides)


def _keys_are_values(names: Collection[str], s: Settings) -> Config:
    first = next((number for number, kind in enumerate(s.layer_types) if kind == FULL), 0)
    return {"attention_k_eq_v": f"blk.{first}.attn_v.weight" not in names}


_PLAIN_ATTENTION = {"self_attn.q_proj": "attn_q", "self_attn.o_proj": "attn_output", "self_attn.q_norm": "attn_q_norm"}
_OWN_CACHE = {"self_attn.k_proj": "attn_k", "self_attn.v_proj": "attn_v", "self_attn.k_norm": "attn_k_norm"}
_PER_LAYER_INPUT = {
    "per_layer_input_gate": "inp_gate",
    "per_layer_projection": "proj",
    "post_per_layer_input_norm": "post_norm",
}
_BESIDE_EXPERTS = {
    "router.proj": "ffn_gate_inp",
    "pre_feedforward_layernorm_2": "pre_ffw_norm_2",
    "post_feedforward_layernorm_1": "post_ffw_norm_1",
    "post_feedforward_layernorm_2": "post_ffw_norm_2",
}
_READ_LATER = ("attention.head_count_kv", "feed_forward_length")
GEMMA_4 = replace(
    GEMMA_3,
    name="gemma4",
    kinds=("gemma4_text",),
    model_class="Gemma4ForCausalLM",
    wrappers=("gemma4",),
    outside=[
        *ends(),
        *optional(
            *layer("embed_tokens_per_layer", "per_layer_token_embd"),
            *layer("per_layer_model_projection", "per_layer_model_proj"),
            *layer("per_layer_projection_norm", "per_layer_proj_norm"),
        ),
    ],
    block=[
        *layers(_NORMS | _PLAIN_ATTENTION),
        *mlp(),
        *optional(
            *layers(_OWN_CACHE | _PER_LAYER_INPUT | _BESIDE_EXPERTS),
            parameter("layer_scalar", "layer_output_scale.weight"),
            parameter("router.scale", "ffn_gate_inp.scale"),
            parameter("router.per_expert_scale", "ffn_down_exps.scale"),
        ),
    ],
    keys=(
        *(key for key in USUAL if key.name not in _READ_LATER),
        common.WINDOW,
        _FINAL_CAP,
        _LOCAL_THETA,
        Key("attention.sliding_window_pattern", _pattern, Count | list[bool], read=common.read_sliding),
        Key("attention.head_count_kv", _key_heads, Few | list[Few], read=_read_key_heads),
        Key("feed_forward_length", _widths, Size | list[Size], read=_read_widths),
        Key("attention.shared_kv_layers", "num_kv_shared_layers", Size),
        Key("embedding_length_per_layer_input", "hidden_size_per_layer_input", Size),
        Key("attention.key_length", _global_head, read=lambda rows, _: {"global_head_dim": rows}),
        Key("attention.value_length", _global_head),
        Key("rope.dimension_count", _global_head),
        Key("attention.key_length_swa", "head_dim"),
        Key("attention.value_length_swa", lambda s: s.head_dim),
        Key("rope.dimension_count_swa", lambda s: s.head_dim),
        maybe("expert_count", "num_experts"),
        maybe("expert_used_count", "top_k_experts"),
        common.EXPERT_WIDTH._replace(is_needed=False),
    ),
    defaults={**GEMMA_3.defaults, "sliding_window": 512, "global_head_dim": 512}
    | {"num_kv_shared_layers": 0, "hidden_size_per_layer_input": 256},
    assumes=_ASSUMES
    | {
        "use_bidirectional_attention": lambda s: "vision" if s.given.get("use_bidirectional_attention") else None,
        "rope_type": "proportional",
    },
    rebuilt={"local_rope_theta": 1e4, "num_kv_shared_layers": 0},
    flags={"enable_moe_block": "ffn_gate_inp.weight"},
    heights={"vocab_size_per_layer_input": "per_layer_token_embd.weight"},
    implied=_keys_are_values,
    scalings=("proportional",),
    scaled_rows=_global_head,
    follows=("partial_rotary_factor",),
    experts=("experts",),
    only_stacks=True,
    merges=[common.GATE_AND_UP._replace(written_for="experts.gate_up_proj")],
)

ROWS = (GEMMA_2, GEMMA_3, GEMMA_4)
