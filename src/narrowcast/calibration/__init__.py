"""Choosing codes, scales and formats from what a model does on real inputs, and measuring what that costs."""

import os

from narrowcast.extras import require


def require_torch(feature: str) -> None:
    """Called before importing any module here that runs a model."""
    # Activations are large and short-lived, and first touching their memory in small pages costs as much as using it.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    for library in ("torch", "transformers", "accelerate"):
        require(library, feature)
