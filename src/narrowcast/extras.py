"""Saying what to install when an optional library is missing."""

import importlib
from typing import Any

from narrowcast.errors import NarrowcastError

_EXTRA_OF = {
    "PIL": "diffusers",
    "accelerate": "torch",
    "diffusers": "diffusers",
    "distributed": "dask",
    "pyarrow": "torch",
    "torch": "torch",
    "transformers": "torch",
}


class MissingExtraError(NarrowcastError, ImportError):
    """An optional library is not installed."""


def require(library: str, feature: str = "This") -> Any:
    try:
        return importlib.import_module(library)
    except ImportError as error:
        raise MissingExtraError(
            f"{feature} needs {library}, which cannot be imported ({error}). "
            f"Run: pip install 'narrowcast[{_EXTRA_OF[library.partition('.')[0]]}]'"
        ) from error
