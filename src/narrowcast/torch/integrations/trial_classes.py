"""Which of transformers' classes a checkpoint is for."""

from collections.abc import Mapping
from typing import Any

import transformers

from narrowcast.verify.loading.outcome import NotJudgedError

_TASKS = ("CAUSAL_LM", "IMAGE_TEXT_TO_TEXT", "SEQ_TO_SEQ_CAUSAL_LM", "SPEECH_SEQ_2_SEQ", "MASKED_LM")


def config_class(config: Mapping[str, Any]) -> Any:
    kind = config.get("model_type")
    if not isinstance(kind, str):
        raise NotJudgedError("Its config has no model_type, so it is no model of transformers. Leave out --load.")
    if kind not in transformers.CONFIG_MAPPING:
        raise lacking(config, f"the model type '{kind}'")
    return transformers.CONFIG_MAPPING[kind]


def lacking(config: Mapping[str, Any], what: str) -> NotJudgedError:
    own_code = ", and narrowcast never runs a checkpoint's own code" if config.get("auto_map") else ""
    return NotJudgedError(
        f"transformers {transformers.__version__} does not have {what}{own_code}. "
        "Run 'pip install --upgrade transformers' and try again, or leave out --load."
    )


def architecture_of(config: Mapping[str, Any]) -> str | None:
    names = config.get("architectures")
    return str(names[0]) if isinstance(names, list) and names else None


def named_class(config: Mapping[str, Any]) -> Any:
    """None if the config names no class that transformers has."""
    found = getattr(transformers, architecture_of(config) or "_", None)
    return found if isinstance(found, type) and issubclass(found, transformers.PreTrainedModel) else None


def automatic_classes(config: Mapping[str, Any]) -> list[Any]:
    """Those that the usual Auto classes would choose."""
    kind, classes = config_class(config), list[Any]()
    for table in (*(f"MODEL_FOR_{task}_MAPPING" for task in _TASKS), "MODEL_MAPPING"):
        found = getattr(transformers, table).get(kind, ())
        classes += found if isinstance(found, tuple) else [found]
    return list(dict.fromkeys(classes))
