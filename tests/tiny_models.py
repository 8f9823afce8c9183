"""A tiny model of any language architecture of transformers, with one layer of each kind that the real one has."""

import json
import re
import shutil
import tempfile
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.models.auto import modeling_auto

CLASSES = {
    **modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    **modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
}
# Other heads, for the variants TYPE+HEAD. Of the encoders, only those that people serve.
_ENCODERS = ("bert", "roberta", "xlm-roberta", "distilbert", "modernbert", "mpnet", "deberta-v2", "electra", "albert")
OTHER_HEADS = {
    **{f"{kind}+seq2seq": name for kind, name in modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES.items()},
    **{f"{kind}+bare": modeling_auto.MODEL_MAPPING_NAMES[kind] for kind in (*_ENCODERS, "qwen3", "gemma3_text")},
    **{f"{kind}+masked": modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES[kind] for kind in _ENCODERS},
    "whisper+speech": "WhisperForConditionalGeneration",
    "t5+encoder": "T5EncoderModel",
    "umt5+encoder": "UMT5EncoderModel",
}
VOCABULARY, WIDTH, INNER, MOST_PARAMETERS = 256, 256, 384, 100e6

DEPTHS = "num_hidden_layers|n_layers?|num_layers|(en|de)coder_layers|num_(en|de)coder_layers|depth|num_blocks"
SIZES = {
    "(unpadded_)?vocab_size|vocab_size_per_layer_input|(en|de)coder_vocab_size": VOCABULARY,
    "hidden_size|d_model|n_embd|embed_dim|emb_dim|embedding_(size|dim)|word_embed_proj_dim|out_hidden_size"
    "|lru_width|(attention|audio|text)_hidden_size|projection_dim|output_dim|vision_output_dim": WIDTH,
    ".*intermediate_size.*|.*ffn_dim|.*ffn_hidden_size|n_inner|d_inner|d_ff|dff|dim_ff|mlp_dim": INNER,
    "(swa_)?num_(attention|key_value|kv|global_key_value)_heads|num_heads|n_heads?|(en|de)coder_attention_heads"
    "|linear_num_(key_|value_)?heads|index_n_heads|num_query_groups|o_groups": 2,
    "head_dim|(q|kv|o)_lora_rank|d_kv|kv_channels|hidden_size_per_layer_input|laurel_rank": 128,
    "num_experts|num_local_experts|n_routed_experts|moe_num_experts|zero_expert_num": 4,
    "num_experts_per_tok(en)?|moe_topk|moe_k|top_k_experts|moe_top_k": 2,
    "n_group|topk_group|n_groups|mamba_n_groups|first_k_dense_replace|num_dense_layers|num_expert_group": 1,
    "mamba_d_state|ssm_state_size|state_size|mamba_chunk_size|chunk_size": 16,
    "mamba_n_heads|mamba_num_heads": 8,
    "mamba_d_head|mamba_head_dim": 64,
    "mamba_d_ssm": 512,
    "num_kv_shared_layers": 0,
}
_GEMMA_4_EXPERTS = {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": INNER}
_GEMMA_4_TOWERS = {
    "vision_config": {"hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 1},
    "audio_config": {"hidden_size": 128, "num_hidden_layers": 1, "output_proj_dims": 128},
}
_EXPERTS = {"num_experts_per_tok": 2, "n_routed_experts": 4, "n_shared_experts": 1}
_FOUR_HEADS = {"num_attention_heads": 4, "head_dim": 64}
_INDEXER = {
    "indexer_n_heads": 2,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 128,
    "indexer_budget": 64,
    "indexer_compress_ratio": 4,
    "hc_lowrank": 128,
}
_COMPASS = {"rope_parameters": {"full_attention": {"rope_type": "default", "rope_theta": 1e4}}}
_HYBRID = {"layer_types": ["linear_attention", "full_attention"]}
# What the rules above get wrong, and variants, which are named TYPE+WHAT. A dict reaches into a nested config.
SPECIAL = {
    "gemma4+moe": _GEMMA_4_TOWERS | {"text_config": _GEMMA_4_EXPERTS},
    "gemma4+towers": _GEMMA_4_TOWERS,
    "llama4+deep": {
        "text_config": {"num_hidden_layers": 4, "moe_layers": [0, 1, 2, 3], "no_rope_layers": [1, 1, 1, 0]}
        | {"layer_types": [*["chunked_attention"] * 3, "full_attention"]}
    },
    "bamba": {"attn_layer_indices": [1]},
    "falcon": {"ffn_hidden_size": 4 * WIDTH},
    "codegen": {"n_head": 4},
    "chameleon": {"vocabulary_map": {"<image>": 3}},
    "deepseek_v2": _EXPERTS,
    "dots1": _EXPERTS,
    **{kind: {"text_config": _FOUR_HEADS} for kind in ("glm4v", "glm46v", "glm_ocr", "glmga")},
    "granitemoehybrid": _HYBRID | {"mamba_d_state": 128},
    "falcon_h1": {"mamba_d_state": 128},
    "nemotron_h": {"ssm_state_size": 128},
    "gemma3": {"vision_config": {"vision_use_head": False}},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "lfm2": {"layer_types": ["conv", "full_attention"], "block_auto_adjust_ff_dim": False},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "zamba2": {"layers_block_type": ["mamba", "hybrid"], "attention_hidden_size": 2 * WIDTH, "mamba_d_state": 128},
    "mamba2": {"num_heads": 4, "state_size": 128},
    "mimo_v2_flash": {"num_key_value_heads": 1},
    "molmo2": {"adapter_config": {"vision_feature_layer": [0, 1]}},
    "nemotron": {"num_key_value_heads": 2},
    "olmo_hybrid": {"linear_key_head_dim": 128, "linear_value_head_dim": 128},
    "qwen4_exp": {"text_config": _INDEXER},
    "qwen4_exp_text": _INDEXER,
    "step3p7": {"text_config": {"sliding_window": 16, "share_expert_dim": INNER}},
    "zaya": {"num_experts_per_tok": 1},
    "recurrent_gemma": {"num_hidden_layers": 3, "intermediate_size": 2 * INNER},
    "reformer": {"is_decoder": True, "axial_pos_embds": False, "attn_layers": ["local", "local"]},
    "xmod": {"default_language": "en_XX"},
    "cohere_compass_text": _COMPASS,
    "cohere_compass": {"text_config": _COMPASS},
    "deepseek_ocr2": {"text_config": _EXPERTS | {"mlp_layer_types": ["dense", "sparse"]}},
    "diffusion_gemma": {
        "text_config": {"num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": INNER}
        | {"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2}
    },
    "dory": {
        **{f"n_{part}_layers": 2 for part in ("input", "recurrent", "output")},
        "num_hidden_layers": 6,
        "layer_types": ["sliding_attention", "mlp"] * 3,
    },
    "dots3_note": {
        "vision_config": {"adapter_in_dim": WIDTH, "adapter_out_dim": WIDTH},
        "audio_config": {"adapter_input_size": WIDTH, "adapter_out_dim": WIDTH},
    },
    "granite4_vision": {"downsample_rate": "1/2", "deepstack_layer_map": [[-1, 0]], "spatial_target_layers": [1]},
    "kolibri1_1": {"kv_source_layers": [0, 1], "index_layers": [1], "index_num_heads": 1, "mlp_only_layers": [0]},
    "molmo3": {"adapter_config": {"vision_feature_layer": [0, 1]}},
    "dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0}, "ffn_config": {"hidden_size": WIDTH}},
}
ARCHITECTURES = sorted({*CLASSES, *OTHER_HEADS, *(name for name in SPECIAL if name.partition("+")[0] in CLASSES)})

# `save_pretrained` does not always write what the authors publish, and vLLM expects: more settings, and other names.
_ROUTING = {"topk_method": "noaux_tc", "scoring_func": "sigmoid"}
_LFM_SIZES = {"conv_dim": WIDTH, "block_dim": WIDTH, "block_ff_dim": INNER}
PUBLISHED_SETTINGS = {
    **dict.fromkeys(("deepseek_v3", "deepseek_v32", "glm_moe_dsa"), _ROUTING),
    "glm4_moe_lite": _ROUTING | {"first_k_dense_replace": 1},
    "glm4_moe": {"head_dim": 128},
    "xlm-roberta": {"position_embedding_type": "absolute"},
    "lfm2": _LFM_SIZES,
    "llama4": {"text_config": {"num_experts_per_tok": 1}},
    "lfm2_vl": {"text_config": _LFM_SIZES},
    "afmoe": {"score_func": "sigmoid", "route_norm": True, "n_group": 1, "topk_group": 1},
    "glm4v_moe": {"text_config": {"head_dim": 128, "use_qk_norm": False}},
    "hy_v3": {"first_k_dense_replace": 1, "expert_hidden_dim": INNER, "route_norm": True, "qk_norm": True},
    "minimax_m2": {"rotary_dim": 64, "scoring_func": "sigmoid", "use_routing_bias": True},
    "olmo_hybrid": {"linear_allow_neg_eigval": False},
    "qwen3_vl_moe": {"text_config": {"norm_topk_prob": True}},
    "kimi_linear": {
        "mla_use_nope": True,
        "first_k_dense_replace": 1,
        "linear_attn_config": {
            "kda_layers": [1, 2],
            "full_attn_layers": [3],
            "head_dim": 128,
            "num_heads": 2,
            "short_conv_kernel_size": 4,
        },
    },
}
_SIGLIP_OR_CLIP = ("gemma3", "llava", "llava_next", "llava_next_video", "llava_onevision", "paligemma")
PUBLISHED_NAMES = {
    **{kind: {r"^vision_tower\.": "vision_tower.vision_model."} for kind in _SIGLIP_OR_CLIP},
    "lfm2_vl": {r"vision_tower\.": "vision_tower.vision_model."},
    "hy_v4": {r"(mlp|shared_experts)\.linear_gate": r"\1.gate_proj"},
    "kimi_linear": {r"block_sparse_moe\.(gate|up|down)_proj": r"mlp.\1_proj"},
    "olmo_hybrid": {"attention_layer_norm": "input_layernorm", "feedforward_layer_norm": "post_attention_layernorm"},
}
PUBLISHED_TURNED = {"qwen3_vl_moe": r"experts\.(gate_up|down)_proj$"}


def shrunk(config, special):
    """Keywords for a small config of the same class, with one layer of each kind that the default has."""
    values = config.to_dict()
    depth = next((v for k, v in values.items() if re.fullmatch(DEPTHS, k) and type(v) is int), None)
    depth = depth or len(values.get("layers_block_type") or ())
    per_layer = {k: v for k, v in values.items() if isinstance(v, list) and len(v) == depth and depth > 3}
    kinds = [tuple(v[i] for v in per_layer.values() if isinstance(v[i], str)) for i in range(depth)]
    kept = sorted(kinds.index(kind) for kind in set(kinds))
    kept = kept if len(kept) > 1 else [0, 1]
    small = {}
    for key, value in values.items():
        nested = getattr(config, key, None) if key in config.sub_configs else None
        size = next((size for pattern, size in SIZES.items() if re.fullmatch(pattern, key)), None)
        if isinstance(nested, transformers.PreTrainedConfig):
            small[key] = shrunk(nested, special.get(key, {})) | {"model_type": nested.model_type}
        elif key in per_layer:
            counts = value == list(range(depth))
            small[key] = list(range(len(kept))) if counts else [size or value[i] for i in kept]
        elif re.fullmatch(DEPTHS, key) and type(value) is int:
            small[key] = len(kept)
        elif (size is not None and type(value) is int and value > 0) or (key == "head_dim" and value is None):
            small[key] = size
        elif re.search(r"(token_id|token_index|pad_index)$", key) and type(value) is int and value >= VOCABULARY:
            small[key] = VOCABULARY - 1 - value % 50
        elif re.search("(deepstack_visual|fullatt_block)_indexes|(cross_attention_layers|layers_indices)$", key):
            small[key] = [1]
    if "qk_rope_head_dim" in values and "kv_lora_rank" in values:  # here the head size is derived
        small.pop("head_dim", None)
    return small | {key: value for key, value in special.items() if key not in small or not isinstance(value, dict)}


def class_name(architecture):
    return OTHER_HEADS.get(architecture) or CLASSES[architecture.partition("+")[0]]


def build(architecture, changes=None):
    """Freshly initialised, in bfloat16. Raises if the architecture does not shrink."""
    kind = architecture.partition("+")[0]
    model_class = getattr(transformers, class_name(architecture))
    default = transformers.AutoConfig.for_model(kind)
    settings = shrunk(default, SPECIAL.get(architecture, {}))
    for key, value in (changes or {}).items():
        settings[key] = settings[key] | value if key in default.sub_configs else value
    config = type(default)(**settings)
    with torch.device("meta"):
        count = model_class(config).num_parameters()
    if count > MOST_PARAMETERS:
        raise ValueError(f"{count:,} parameters are left")
    torch.manual_seed(0)
    return model_class(config).to(torch.bfloat16)


def save(architecture, folder):
    """With no constant weight, which would hide that a loader had made it anew, and no two matrices equally large."""
    model = build(architecture)
    with torch.no_grad():
        for number, weight in enumerate(model.parameters()):
            if weight.is_floating_point() and (weight.ndim < 2 or not weight.std() > 0):
                weight.nan_to_num_(0, 0, 0).add_(torch.randn_like(weight), alpha=0.02)
            elif weight.is_floating_point():
                weight.mul_(1 - number % 7 / 16)
    with tempfile.TemporaryDirectory() as staging:  # so that a failure leaves nothing
        model.save_pretrained(staging)
        shutil.copytree(staging, folder)
    return Path(folder)


def as_published(architecture, source, folder):
    """A copy of a saved model, as its authors would have written it."""
    kind, config = architecture.partition("+")[0], json.loads(Path(source, "config.json").read_text())
    for key, value in PUBLISHED_SETTINGS.get(kind, {}).items():
        config[key] = config[key] | value if isinstance(config.get(key), dict) else value
    tensors = {}
    for name, tensor in load_file(Path(source, "model.safetensors")).items():
        if re.search(PUBLISHED_TURNED.get(kind, "(?!)"), name):
            tensor = tensor.mT.contiguous()
        for old, new in PUBLISHED_NAMES.get(kind, {}).items():
            name = re.sub(old, new, name)
        tensors[name] = tensor
    Path(folder).mkdir()
    Path(folder, "config.json").write_text(json.dumps(config))
    save_file(tensors, Path(folder, "model.safetensors"), {"format": "pt"})
    return Path(folder)
