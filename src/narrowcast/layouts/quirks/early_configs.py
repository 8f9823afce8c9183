"""GPTQ's and AWQ's configs from before transformers had them: in a file of their own, and naming no method."""

from collections.abc import Mapping
from typing import Any

from narrowcast.containers.model_files import ModelFiles
from narrowcast.layouts.layout import Layout

# Each file's usual method. Tools that make both kinds use one name for both.
_FILES = {"quantize_config.json": "gptq", "quant_config.json": "awq"}
_TELLING_KEYS = {"w_bit": "awq", "q_group_size": "awq", "desc_act": "gptq", "sym": "gptq"}


def config_in_either_file(layout: Layout, files: ModelFiles) -> Mapping[str, Any]:
    """As `Layout.config_of`."""
    config = files.quantization_config
    if config and not layout.claims(_with_method(config, None)):
        return {}
    for name, usual in _FILES.items():
        document = files.document(name)
        is_declared = config and name == layout.config_file
        if document and (is_declared or layout.claims(_with_method(document, usual))):
            return document | config
    return config


def _with_method(config: Mapping[str, Any], usual: str | None) -> Mapping[str, Any]:
    told = (method for key, method in _TELLING_KEYS.items() if key in config)
    return {"quant_method": config.get("method") or next(told, usual)} | dict(config)
