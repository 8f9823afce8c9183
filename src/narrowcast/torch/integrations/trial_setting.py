"""The surroundings of a trial load: no network, no other threads, no output, and no code from the checkpoint."""

import contextlib
import io
import logging
import os
import tempfile
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import transformers
from huggingface_hub import constants

from narrowcast.io.file import json_bytes

_ENVIRONMENT = {
    "HF_DEACTIVATE_ASYNC_LOAD": "1",  # a tracer sees only its own thread
    "HF_HUB_OFFLINE": "1",
    "USE_HUB_KERNELS": "NO",
}
# Each can name code to fetch and run, and none decides where a tensor goes.
_CODE_KEYS = ("auto_map", "custom_pipelines", "attn_implementation", "experts_implementation")


@contextlib.contextmanager
def sealed(config: Mapping[str, Any]) -> Iterator[str]:
    """Gives a folder that holds the config and nothing else. All that it changes is put back."""
    disabled = logging.root.manager.disable
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.dict(os.environ, _ENVIRONMENT),
        mock.patch.object(constants, "HF_HUB_OFFLINE", True),
        warnings.catch_warnings(action="ignore"),
        contextlib.redirect_stdout(io.StringIO()),
        contextlib.redirect_stderr(io.StringIO()),
        torch.random.fork_rng(devices=[]),
    ):
        Path(folder, transformers.CONFIG_NAME).write_bytes(json_bytes(_without_code(config)))
        logging.disable(logging.CRITICAL)
        try:
            yield folder
        finally:
            logging.disable(disabled)


def _without_code(config: Mapping[str, Any]) -> dict[str, Any]:
    kept = {}
    for key, value in config.items():
        if key.removeprefix("_").removesuffix("_internal") not in _CODE_KEYS:
            kept[key] = _without_code(value) if isinstance(value, dict) else value
    return kept
