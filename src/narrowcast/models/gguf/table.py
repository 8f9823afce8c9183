"""Every row, and which of them a config belongs to."""

from collections.abc import Mapping
from typing import Any

from narrowcast.models.gguf import deepseek, gemma, hybrids, llama, others, qwen, t5
from narrowcast.models.gguf.architecture import Architecture, Config

# Where several fit a config or a file, the first is taken.
ARCHITECTURES: list[Architecture] = [
    row for family in (llama, qwen, gemma, deepseek, hybrids, others, t5) for row in family.ROWS
]


def is_wrapper(config: Mapping[str, Any]) -> bool:
    return any(config.get("model_type") in row.wrappers for row in ARCHITECTURES)


def language_config(config: Mapping[str, Any]) -> Config:
    """That of the language model, which a multimodal model nests, or else has among its own settings."""
    if not is_wrapper(config):
        return dict(config)
    text, vision = (config.get(key) for key in ("text_config", "vision_config"))
    own = dict(text if isinstance(text, Mapping) else config)
    if "tie_word_embeddings" in config:
        own["tie_word_embeddings"] = config["tie_word_embeddings"]
    if isinstance(vision, Mapping) and isinstance(fed := vision.get("deepstack_visual_indexes"), list):
        own["deepstack_layers"] = len(fed)
    return own


def row_for(config: Mapping[str, Any], subject: str) -> Architecture | None:
    kind, own = config.get("model_type"), language_config(config)
    inner = own.get("model_type", kind)
    for row in ARCHITECTURES:
        fits = kind in row.kinds or (kind in row.wrappers and inner in (kind, *row.kinds))
        if fits and row.when(row.settings(own, subject)):
            return row
    return None
