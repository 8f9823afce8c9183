"""Where mlx-lm's tensors and settings depart from those of transformers, for each architecture."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from narrowcast.models.projections import DOWN, GATE, UP

Renames = tuple[tuple[str, str], ...]  # transformers' spelling, then mlx-lm's
Setting = Callable[[Mapping[str, Any]], Any]  # from the language model's config; a KeyError leaves the key out


@dataclass(frozen=True)
class MlxArchitecture:
    kinds: tuple[str, ...]  # values of model_type
    # Of the starts of names, the longest that fits is replaced. Of two with the same image, the first is read back.
    prefixes: Renames = ()
    pieces: Renames = ()  # anywhere in a name
    experts: str = "switch_mlp"  # the module that holds the stacks, in place of `experts`
    expert_names: Renames = ((GATE, GATE), (UP, UP), (DOWN, DOWN))  # likewise, the first is read back
    adds_one_to: str = "(?!)"  # the norms that are stored with the 1 that transformers adds as it computes
    joined_gate_and_up: Renames = ()  # in a model without experts: a layer, and the module of its two halves
    dense_pieces: Renames = ()  # as `pieces`, for such a model
    settings: Mapping[str, Setting] = field(default_factory=dict)  # keys that it needs, and a config may lack
    corrections: Mapping[str, Setting] = field(default_factory=dict)  # keys that it reads in another way
    has_older_nested_rope: bool = False  # it reads the rotary settings of each kind of layer under their older keys


_W123 = (("w1", GATE), ("w3", UP), ("w2", DOWN), (GATE, GATE), (UP, UP), (DOWN, DOWN))
_QWEN_NORMS = r"\.(input_layernorm|post_attention_layernorm|[qk]_norm)\.weight$|model\.norm\.weight$"

_TEXT, _HEAD, _TOWER = "language_model.model.", "language_model.lm_head.", "vision_tower."
_NESTED = (("model.language_model.", _TEXT), ("lm_head.", _HEAD))
_BARE = (("model.", _TEXT), ("lm_head.", _HEAD))
_PROJECTOR = "multi_modal_projector."
_LIKE_LLAVA = (
    *((own, own) for own in (_TEXT, _HEAD, _PROJECTOR)),
    *_NESTED,
    (f"model.{_PROJECTOR}", _PROJECTOR),
)
_SIGLIP = f"{_TOWER}vision_model."
_INTO_SIGLIP = ((_TOWER, _SIGLIP), (f"model.{_TOWER}", _SIGLIP))
_QWEN_VL = (*_NESTED, ("model.visual.", _TOWER))
_GEMMA_PARTS = ("vision_tower.", "audio_tower.", "embed_vision.", "embed_audio.", "vision_embedder.")
_GEMMA_4_PREFIXES = (*_NESTED, *((f"model.{own}", own) for own in _GEMMA_PARTS))

_FULL = "full_attention"
_OLDER_LAYER_TYPES = {"linear_attention": "mamba", _FULL: "attention"}


def _always(value: object) -> Setting:
    return lambda _: value


def _full_layers(config: Mapping[str, Any]) -> list[int]:
    return [number for number, kind in enumerate(config["layer_types"]) if kind == _FULL]


def _period(config: Mapping[str, Any]) -> int:
    """Every so many layers, one has full attention."""
    return 1 + min(_full_layers(config), default=len(config["layer_types"]))


def _letters(config: Mapping[str, Any]) -> str | None:
    """G for each layer whose attention is global, and L for the others, if there are any."""
    letters = "".join("G" if kind == _FULL else "L" for kind in config["layer_types"])
    return letters if "L" in letters else None


def _of_full_layers(key: str) -> Setting:
    return lambda config: config["per_layer_config"][max(config["per_layer_config"])][key]


_HEAD_DIM: dict[str, Setting] = {"head_dim": lambda config: config["hidden_size"] // config["num_attention_heads"]}
_EXPERTS: dict[str, Setting] = {"num_experts": lambda config: config["num_local_experts"]}
_NO_SCALING = {"rope_scaling": _always(None)}
_PATTERN = {"sliding_window_pattern": _period}
_HYBRID = _EXPERTS | {"full_attention_interval": _period}

GEMMA_3 = MlxArchitecture(("gemma3_text",), settings=_PATTERN, has_older_nested_rope=True)
GEMMA_4 = MlxArchitecture(
    ("gemma4_text",),
    experts="experts.switch_glu",
    settings={
        "global_head_dim": _of_full_layers("head_dim"),
        "num_global_key_value_heads": _of_full_layers("num_key_value_heads"),
    },
)

ARCHITECTURES = [
    MlxArchitecture(
        (
            *("llama", "mistral", "ministral3", "mistral4", "qwen2", "qwen3", "gemma", "gemma2", "phi", "phi3", "glm4"),
            *("granite", "granitemoe", "smollm3", "olmo2", "olmoe", "olmo_hybrid", "glm4_moe_lite", "deepseek_v3"),
            *("deepseek_v32", "cohere", "ernie4_5", "seed_oss", "stablelm", "starcoder2", "helium", "nemotron"),
            *("hunyuan_v1_dense", "mamba", "falcon_mamba", "internlm3", "iquestcoder"),
        )
    ),
    MlxArchitecture(("qwen2_moe", "qwen3_moe", "mellum"), settings=_EXPERTS | _HEAD_DIM),
    MlxArchitecture(("glm4_moe",), settings=_NO_SCALING | _HEAD_DIM),
    MlxArchitecture(("exaone4",), settings=_NO_SCALING | _HEAD_DIM, corrections={"sliding_window_pattern": _letters}),
    MlxArchitecture(("glm_moe_dsa",), settings={"moe_layer_freq": _always(1)}),
    MlxArchitecture(("olmo3",), has_older_nested_rope=True),
    MlxArchitecture(("cohere2",), settings=_PATTERN),
    MlxArchitecture(
        ("mamba2",), settings={"intermediate_size": lambda config: config["expand"] * config["hidden_size"]}
    ),
    MlxArchitecture(("mixtral",), expert_names=_W123),
    MlxArchitecture(("minimax_m2",), expert_names=_W123, settings={"shared_intermediate_size": _always(0)}),
    MlxArchitecture(("gpt_oss", "afmoe", "dots1"), experts="experts"),
    MlxArchitecture(("qwen3_next",), adds_one_to=_QWEN_NORMS, settings=_HYBRID),
    MlxArchitecture(("qwen3_5", "qwen3_5_moe"), _QWEN_VL, adds_one_to=_QWEN_NORMS, settings=_HYBRID),
    MlxArchitecture(("qwen3_vl", "qwen3_vl_moe"), _QWEN_VL, settings=_EXPERTS),
    MlxArchitecture(("qwen2_vl", "qwen2_5_vl"), (*_BARE, ("visual.", _TOWER), *_QWEN_VL)),
    GEMMA_3,
    replace(GEMMA_3, kinds=("gemma3",), prefixes=(*_LIKE_LLAVA, (_SIGLIP, _SIGLIP), *_INTO_SIGLIP)),
    MlxArchitecture(("mistral3",), (*_LIKE_LLAVA, *_INTO_SIGLIP)),
    GEMMA_4,
    replace(GEMMA_4, kinds=("gemma4",), prefixes=_GEMMA_4_PREFIXES),
    replace(
        GEMMA_4,
        kinds=("gemma4_unified",),
        prefixes=_GEMMA_4_PREFIXES,
        settings={**GEMMA_4.settings, "hidden_size_per_layer_input": _always(0)},
    ),
    MlxArchitecture(("llama4",), experts="experts", settings=_NO_SCALING),
    MlxArchitecture(
        ("granitemoehybrid",),
        joined_gate_and_up=(("shared_mlp.input_linear", "mlp"),),
        dense_pieces=(("shared_mlp.output_linear", f"mlp.{DOWN}"),),
        corrections={
            "layer_types": lambda config: [_OLDER_LAYER_TYPES.get(kind, kind) for kind in config["layer_types"]],
            "position_embedding_type": lambda config: config.get("position_embedding_type") or "nope",
        },
    ),
    MlxArchitecture(("lfm2",), corrections={"full_attn_idxs": _full_layers}),
    MlxArchitecture(
        ("lfm2_moe",),
        pieces=tuple((f"feed_forward.{own}.", f"feed_forward.{theirs}.") for own, theirs in _W123[:3]),
        expert_names=_W123,
    ),
    MlxArchitecture(("nemotron_h",), expert_names=((UP, "fc1"), (DOWN, "fc2"))),
]
UNKNOWN_ARCHITECTURE = MlxArchitecture(())


def architecture_of(config: Mapping[str, Any]) -> MlxArchitecture:
    kind = config.get("model_type")
    return next((row for row in ARCHITECTURES if kind in row.kinds), UNKNOWN_ARCHITECTURE)
