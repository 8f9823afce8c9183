"""Quantizing a diffusers model, or the components of a pipeline, while they load."""

from narrowcast.extras import require

require("diffusers")
require("transformers")

# A pipeline's text encoders belong to transformers, so its quantizer is registered too.
from narrowcast.torch.integrations import for_transformers  # noqa: E402, F401
from narrowcast.torch.integrations.for_diffusers import NarrowcastConfig  # noqa: E402

__all__ = ["NarrowcastConfig"]
