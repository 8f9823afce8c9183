"""What SGLang's classes call a stored layer when they ask a config about it, from reading their source."""

import re

Renames = tuple[tuple[str, str], ...]  # each a regular expression and its replacement, applied in turn

_NO_WRAPPER = (r"^(model\.language_model|language_model\.model)\.", "model.")
_TOWER_OUTSIDE = (r"^model\.(?=vision_tower|visual)", "")
_TOWER_OUTPUT = (r"^(vision_tower\..*\.(self_attn|attention))\.o(ut)?_proj$", r"\1.proj")
_QWEN_TOWER = (_NO_WRAPPER, _TOWER_OUTSIDE, (r"\.attn\.qkv$", ".attn.qkv_proj"))
_GEMMA_4 = ((r"(?<=\d)\.experts(?=\.|$)", ".moe.experts"),)
_GEMMA_4_TOWERS = ((r"audio_tower\.layers", "audio_tower.conformer"), (r"\.((q|k|v|gate|up)_proj)\.linear$", r".\1"))

MODULES: dict[str, Renames] = {
    "qwen2_vl": _QWEN_TOWER,
    "qwen2_5_vl": _QWEN_TOWER,
    "mixtral": ((r"^model\.", ""),),
    "mistral3": (_NO_WRAPPER, _TOWER_OUTSIDE, _TOWER_OUTPUT, ("^lm_head", "language_model.lm_head")),
    "gemma3": (_TOWER_OUTPUT,),
    "gemma4_text": _GEMMA_4,
    "gemma4": _GEMMA_4 + _GEMMA_4_TOWERS,
    "kimi_k25": ((r"^language_model\.", ""),),
    "nemotron_h": ((r"^backbone\.", "model."),),
}
# What it does to the entries of a config for Kimi K2.5, as vLLM does too.
KIMI_ENTRIES = ((r"^language_model\.layers\.", "language_model.model.layers."),)
# These give a config's entries names that no module has, so only patterns and the ends of names still match.
SPOILS_ENTRIES = ("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe")


def renamed(name: str, renames: Renames) -> str:
    for pattern, replacement in renames:
        name = re.sub(pattern, replacement, name, count=1)
    return name
