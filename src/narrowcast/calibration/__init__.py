"""Choosing codes, scales and formats from what a model does on real inputs, and measuring what that costs."""

import importlib.util
import os

from narrowcast.errors import NarrowcastError


def require_torch(purpose: str) -> None:
    """Called before importing any module here that runs a model."""
    for package in ("torch", "transformers", "accelerate"):
        if importlib.util.find_spec(package) is None:
            raise NarrowcastError(f"{purpose} needs {package}. Install it with: pip install 'narrowcast[torch]'")
    # Activations are large and short-lived, and first touching their memory in small pages costs as much as using it.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
