"""Saying what to install when an optional library is missing."""

import importlib
from types import ModuleType

from narrowcast.errors import NarrowcastError


class MissingExtraError(NarrowcastError, ImportError):
    """An optional library is not installed."""


def require(library: str) -> ModuleType:
    try:
        return importlib.import_module(library)
    except ModuleNotFoundError as error:
        if error.name != library:
            raise
        extra = "diffusers" if library == "diffusers" else "torch"
        raise MissingExtraError(
            f"This needs {library}, which is not installed. Run: pip install 'narrowcast[{extra}]'"
        ) from None
