"""Tiny models in the variants that people publish, with weights large enough for every setting to show."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from types import MappingProxyType
from typing import NamedTuple

import torch
import transformers
from safetensors.torch import load_file, save_file

import tiny_models

_NONE = MappingProxyType({})


class Variant(NamedTuple):
    architecture: str  # in tiny_models
    settings: Mapping = _NONE  # of its language model
    published: Mapping = (
        _NONE  # how its authors' config.json differs from what transformers saves; ... removes a setting
    )
    drafts: str = ""  # the style of its draft (MTP) layer
    stacked: bool = False  # its experts are saved as transformers holds them
    error: float = 1e-4  # allowed in float32
    is_converted: bool = True  # or else the converter loses one of its settings


def rope(**parameters):
    return {"rope_parameters": {"rope_type": "default", "rope_theta": 500.0} | parameters}


def yarn(**parameters):
    return rope(rope_type="yarn", factor=4.0, original_max_position_embeddings=64, **parameters) | {
        "max_position_embeddings": 256
    }


def layers(*kinds, key="layer_types"):
    return {key: list(kinds), "num_hidden_layers": len(kinds)}


FULL, SLIDING, LINEAR = "full_attention", "sliding_attention", "linear_attention"
SIZES = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 64}
SIZES |= dict.fromkeys(("intermediate_size", "moe_intermediate_size", "shared_expert_intermediate_size"), 256)
_LLAMA_3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "original_max_position_embeddings": 8192}
_SMOL = {"architectures": ["VLlama3ForCausalLM"]}
_WINDOW = {"sliding_window": 16}
_T5 = {"num_heads": 4, "d_kv": 64, "d_ff": 256}
_GATED = {"feed_forward_proj": "gated-gelu", "dense_act_fn": "gelu_new", "is_gated_act": True}
_FOURTH_FULL = layers(SLIDING, SLIDING, SLIDING, FULL) | _WINDOW
_GEMMA = _WINDOW | {"query_pre_attn_scalar": 64}
_GEMMA_3 = _GEMMA | layers(*[SLIDING] * 5, FULL)
_GEMMA_3["rope_parameters"] = {
    FULL: {"rope_type": "linear", "factor": 8.0, "rope_theta": 1000.0},
    SLIDING: {"rope_type": "default", "rope_theta": 100.0},
}
_OLD_GEMMA_3 = dict.fromkeys(("rope_parameters", "layer_types", "_sliding_window_pattern"), ...)
_OLD_GEMMA_3 |= {"rope_scaling": {"rope_type": "linear", "factor": 8.0}, "rope_theta": 1e3, "rope_local_base_freq": 1e2}
_GEMMA_4 = _WINDOW | layers(SLIDING, FULL, SLIDING, FULL) | {"global_head_dim": 128, "final_logit_softcapping": 3.0}
_GEMMA_4_SMALL = _GEMMA_4 | {"num_kv_shared_layers": 2, "use_double_wide_mlp": True}
_GEMMA_4_LARGE = _GEMMA_4 | {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
_GEMMA_4_LARGE |= {"hidden_size_per_layer_input": 0, "enable_moe_block": True, "num_experts": 4, "top_k_experts": 2}
_LONG = rope(rope_type="longrope", partial_rotary_factor=0.75, short_factor=[1.0] * 24)
_LONG["rope_parameters"]["long_factor"] = [1 + number / 4 for number in range(24)]
_DELTA = {
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 64,
    "linear_value_head_dim": 64,
}
_DELTA |= layers(LINEAR, LINEAR, LINEAR, FULL)
_QWEN_3_5 = _DELTA | rope(partial_rotary_factor=0.25, mrope_section=[3, 3, 2], mrope_interleaved=True)
_ONE_DRAFT = {"mtp_num_hidden_layers": 1}
# Without what is warned of: llama.cpp has no epsilon in the one, and leaves rotary pairs over in the other.
_QWEN_2_VL = rope(mrope_section=[8, 12, 12]) | {"rms_norm_eps": 1e-12}
_QWEN_3_VL = rope(mrope_section=[11, 11, 10], mrope_interleaved=True)
_LATENT = {"num_key_value_heads": 4, "head_dim": 32, "qk_rope_head_dim": 32, "qk_nope_head_dim": 64, "v_head_dim": 128}
_LATENT |= {"kv_lora_rank": 256, "q_lora_rank": 256, "first_k_dense_replace": 1}
_GROUPS = {"n_routed_experts": 8, "n_group": 2, "topk_group": 1, "routed_scaling_factor": 2.5}
_SIGMOID = {"scoring_func": "sigmoid", "topk_method": "noaux_tc"}
_GRANITE = {"attention_multiplier": 0.2, "embedding_multiplier": 6.0, "residual_multiplier": 0.5, "logits_scaling": 4.0}
_GRANITE_4 = _GRANITE | {"shared_intermediate_size": 256, "tie_word_embeddings": True}
_NO_EXPERTS = {"num_local_experts": 0, "num_experts_per_tok": 0}
_ATTENTION_ONLY = _GRANITE_4 | layers(FULL, FULL) | {"position_embedding_type": "rope"}
_OLD_ATTENTION, _OLD_HYBRID = {"layer_types": ["attention"] * 2}, {"layer_types": ["mamba", "attention"]}
_NEMOTRON = {"n_groups": 2, "routed_scaling_factor": 2.5, "moe_shared_expert_intermediate_size": 256}
_NEMOTRON_MOE = _NEMOTRON | layers(LINEAR, "moe", FULL, "moe", key="layers_block_type")
_OLD_NEMOTRON = {"layers_block_type": ..., "num_hidden_layers": 4}
_DENSE_NEMOTRON = dict.fromkeys(("num_experts_per_tok", "n_routed_experts", "n_group", "topk_group"), ...)
_OLMO_3 = {
    "rope_parameters": {FULL: yarn(attention_factor=1.1386294)["rope_parameters"], SLIDING: rope()["rope_parameters"]}
}
_LLAMA_4 = layers(*["chunked_attention"] * 3, FULL) | {"no_rope_layers": [1, 1, 1, 0], "num_experts_per_tok": 1}
_LLAMA_4 |= {"interleave_moe_layer_step": 2, "moe_layers": [1, 3], "intermediate_size_mlp": 512}
_LLAMA_4 |= rope(**_LLAMA_3, high_freq_factor=1.0, rope_theta=5e5)

VARIANTS = {
    "llama": Variant(
        "llama", rope(**_LLAMA_3, high_freq_factor=4.0, rope_theta=5e5) | {"max_position_embeddings": 65536}
    ),
    "llama+biases": Variant("llama", rope(rope_type="linear", factor=2.0) | {"attention_bias": True, "mlp_bias": True}),
    "idefics3": Variant("idefics3", {}, _SMOL),
    "smolvlm": Variant("smolvlm", {}, _SMOL),
    "mistral": Variant("mistral", {"head_dim": 128}),
    "mixtral": Variant("mixtral"),
    "mistral3": Variant("mistral3"),
    "ministral3": Variant("ministral3", yarn(mscale=1.0, mscale_all_dim=1.0, llama_4_scaling_beta=0.1)),
    "mistral3+ministral": Variant(
        "mistral3", yarn(mscale=1.0, mscale_all_dim=1.0, llama_4_scaling_beta=0.1) | {"model_type": "ministral3"}
    ),
    "smollm3": Variant("smollm3", layers(*[FULL] * 4) | {"no_rope_layers": [1, 1, 1, 0]}),
    "llama4": Variant("llama4", _LLAMA_4),
    "llama4_text": Variant("llama4_text", _LLAMA_4),
    "qwen2": Variant("qwen2", yarn() | {"tie_word_embeddings": True}),
    "qwen3": Variant("qwen3", {"head_dim": 128}),
    "qwen3+embedding": Variant("qwen3+bare", {"tie_word_embeddings": True}),
    "qwen3+bidirectional": Variant("qwen3+bare", {"tie_word_embeddings": True, "is_causal": False}),
    "qwen2_moe": Variant("qwen2_moe"),
    "qwen3_moe": Variant("qwen3_moe", {"norm_topk_prob": True}),
    "qwen2_vl": Variant("qwen2_vl", _QWEN_2_VL),
    "qwen2_5_vl": Variant("qwen2_5_vl", _QWEN_2_VL),
    "qwen3_vl": Variant("qwen3_vl", _QWEN_3_VL),
    "qwen3_vl_moe": Variant("qwen3_vl_moe", _QWEN_3_VL | {"moe_intermediate_size": 512}),
    "qwen3_next": Variant("qwen3_next", _DELTA),
    "qwen3_next+draft": Variant("qwen3_next", _DELTA, drafts="qwen"),
    "qwen3_5": Variant("qwen3_5", _QWEN_3_5, _ONE_DRAFT, "qwen"),
    "qwen3_5_text": Variant("qwen3_5_text", _QWEN_3_5),
    "qwen3_5_moe": Variant("qwen3_5_moe", _QWEN_3_5, _ONE_DRAFT, "qwen", stacked=True),
    "qwen3_5_moe_text": Variant("qwen3_5_moe_text", _QWEN_3_5),
    "gemma2": Variant("gemma2", _GEMMA | {"attn_logit_softcapping": 3.0, "final_logit_softcapping": 2.0}),
    "gemma3": Variant("gemma3", _GEMMA_3, _OLD_GEMMA_3),
    "gemma3_text": Variant("gemma3_text", _GEMMA_3),
    "gemma3_text+period": Variant("gemma3_text", _GEMMA, is_converted=False),
    "gemma4": Variant("gemma4", _GEMMA_4_SMALL),
    "gemma4_text": Variant("gemma4_text", _GEMMA_4_SMALL),
    "gemma4+moe": Variant("gemma4", _GEMMA_4_LARGE),
    "phi3": Variant("phi3"),
    "phi3+longrope": Variant("phi3", _LONG | {"original_max_position_embeddings": 32, "tie_word_embeddings": True}),
    "deepseek_v2": Variant("deepseek_v2", _LATENT | yarn(mscale=0.707, mscale_all_dim=0.707) | {"q_lora_rank": None}),
    "deepseek_v3": Variant(
        "deepseek_v3", _LATENT | _GROUPS | yarn(mscale=1.0, mscale_all_dim=1.0), _SIGMOID, "deepseek"
    ),
    "glm4": Variant("glm4"),
    "glm4_moe": Variant(
        "glm4_moe", _GROUPS | {"attention_bias": True, "use_qk_norm": True}, {"head_dim": 64}, "deepseek"
    ),
    "glm4_moe_lite": Variant("glm4_moe_lite", _LATENT, _SIGMOID | {"num_nextn_predict_layers": 1}, "deepseek"),
    "minimax_m2": Variant("minimax_m2", rope(partial_rotary_factor=0.5), {"rotary_dim": 32, "scoring_func": "sigmoid"}),
    "gpt_oss": Variant("gpt_oss", _WINDOW | yarn(truncate=True)),
    "gpt_oss+untruncated": Variant("gpt_oss", _WINDOW, error=5e-3),  # as published, and warned of
    "granite": Variant("granite", _GRANITE),
    "granitemoe": Variant("granitemoe", _GRANITE),
    "granitemoeshared": Variant("granitemoeshared", _GRANITE | {"shared_intermediate_size": 512}),
    "granitemoehybrid": Variant("granitemoehybrid", _GRANITE_4, _OLD_HYBRID),
    "granitemoehybrid+dense": Variant("granitemoehybrid", _GRANITE_4 | _NO_EXPERTS, _OLD_HYBRID),
    "granitemoehybrid+attention": Variant("granitemoehybrid", _ATTENTION_ONLY | _NO_EXPERTS, _OLD_ATTENTION),
    "granitemoehybrid+attention-moe": Variant("granitemoehybrid", _ATTENTION_ONLY, _OLD_ATTENTION),
    "nemotron_h": Variant(
        "nemotron_h",
        _NEMOTRON | layers(LINEAR, "mlp", FULL, "mlp", key="layers_block_type"),
        _OLD_NEMOTRON | _DENSE_NEMOTRON | {"hybrid_override_pattern": "M-*-"},
    ),
    "nemotron_h+moe": Variant("nemotron_h", _NEMOTRON_MOE, _OLD_NEMOTRON | {"hybrid_override_pattern": "ME*E"}),
    "nemotron_h+latent": Variant(
        "nemotron_h", _NEMOTRON_MOE | {"moe_latent_size": 128}, {"num_nextn_predict_layers": 1}, "nemotron"
    ),
    "lfm2": Variant("lfm2", {"block_auto_adjust_ff_dim": True, "intermediate_size": 512}),
    "lfm2_moe": Variant("lfm2_moe"),
    "olmo": Variant("olmo", {"clip_qkv": 1.0}),
    "olmo2": Variant("olmo2"),
    "olmo3": Variant("olmo3", _FOURTH_FULL | _OLMO_3 | {"max_position_embeddings": 256}),
    "olmoe": Variant("olmoe", {"num_key_value_heads": 4}),
    "cohere": Variant("cohere"),
    "cohere2": Variant("cohere2", _FOURTH_FULL, {"rotary_pct": 1.0}),
    "bert": Variant("bert+bare"),
    "bert+masked": Variant("bert+masked"),
    "t5": Variant("t5+encoder", _T5),
    "t5+gated": Variant("t5+encoder", _T5 | _GATED, error=1e-3),
    "umt5": Variant("umt5+encoder", _T5 | _GATED, error=1e-3),
}
# llama.cpp takes GELU from a table of float16.
for _name, _variant in VARIANTS.items():
    if _name.startswith(("gemma", "bert")):
        VARIANTS[_name] = _variant._replace(error=1e-3)


def save(name, folder):
    variant = VARIANTS[name]
    default = transformers.AutoConfig.for_model(variant.architecture.partition("+")[0])
    text = default.get_text_config()
    changes = {key: value for key, value in SIZES.items() if key in text.to_dict()}
    changes = json.loads(json.dumps(changes | dict(variant.settings)))
    model = tiny_models.build(variant.architecture, changes if text is default else {"text_config": changes})
    with torch.no_grad():
        for weight in model.state_dict().values():
            if weight.is_floating_point() and weight.ndim > 1:
                weight.normal_(std=0.4 if weight.shape[-1] < 8 else 0.06)
            elif weight.is_floating_point():
                weight.add_(torch.randn_like(weight), alpha=0.1)
        for key, weight in model.named_parameters():
            is_gemmas_norm = name.startswith("gemma4") and key.endswith("q_norm.weight")
            if is_gemmas_norm or key.endswith("SelfAttention.q.weight"):  # which is all that scales its attention
                weight.div_(8)
    model.save_pretrained(folder, save_original_format=not variant.stacked)

    config, tensors = json.loads((folder / "config.json").read_text()), load_file(folder / "model.safetensors")
    own = config.get("text_config", config)
    own |= variant.published
    for key in [key for key, value in own.items() if value is ...]:
        del own[key]
    if turned := tiny_models.PUBLISHED_TURNED.get(variant.architecture):
        tensors = {name: own.mT.contiguous() if re.search(turned, name) else own for name, own in tensors.items()}
    if variant.drafts:
        tensors |= _draft_layer(tensors, variant.drafts, model.config.get_text_config().num_hidden_layers)
    (folder / "config.json").write_text(json.dumps(config))
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return Path(folder)


def _draft_layer(tensors, style, depth):
    """transformers builds none, so it is made like the last blocks."""
    width = tiny_models.WIDTH
    if style == "qwen":
        blocks = {depth - 1: "mtp.layers.0."}
        matrices, norms = ["mtp.fc"], ["mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.norm"]
    elif style == "nemotron":
        blocks = {depth - 2: "mtp.layers.0.", depth - 1: "mtp.layers.1."}
        matrices, norms = (
            ["mtp.layers.0.eh_proj"],
            ["mtp.layers.0.enorm", "mtp.layers.0.hnorm", "mtp.layers.1.final_layernorm"],
        )
    else:
        blocks = {depth - 1: (own := f"model.layers.{depth}.")}
        matrices, norms = [f"{own}eh_proj"], [f"{own}{name}" for name in ("enorm", "hnorm", "shared_head.norm")]
    draft = {f"{name}.weight": torch.randn(width, 2 * width).bfloat16() / 16 for name in matrices}
    draft |= {f"{name}.weight": torch.randn(width).bfloat16() for name in norms}
    for name, tensor in tensors.items():
        match = re.fullmatch(r"(?:model|model\.language_model|backbone)\.layers\.(\d+)\.(.+)", name)
        if match and int(match[1]) in blocks:
            draft[blocks[int(match[1])] + match[2]] = tensor.flip(0)
    return draft
