"""Quantizing a transformers model while it loads."""

from narrowcast.extras import require

require("transformers")

from narrowcast.torch.integrations.for_transformers import NarrowcastConfig  # noqa: E402

__all__ = ["NarrowcastConfig"]
