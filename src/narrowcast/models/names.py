"""The names that one tensor goes by, and the block that a name lies in."""

import functools
import re
from collections.abc import Iterable

# The components of a pipeline that are quantized unless a recipe says otherwise.
DENOISERS = ("transformer", "transformer_2", "unet")

# What loaders put before, or take from, the names in a checkpoint.
WRAPPERS = ("model", "language_model", "text_model", "transformer", "thinker", "bert", "roberta", "distilbert", "vit")

# What a whole file's names may start with, in one tool's export and not in another's.
BUNDLED_DENOISER = "model.diffusion_model."
FILE_PREFIXES = (BUNDLED_DENOISER, "diffusion_model.", "transformer.", "model.")
DENOISER_PREFIX = re.compile(r"^((model\.)?diffusion_model|model\.model|net)\.")

# A block of any list; of a list that is counted from the input; of those that are saved apart; or an expert.
IN_BLOCK = re.compile(r"\.\d+\.")
COUNTED_BLOCK = re.compile(r"(?:^|\.)(?:(?:transformer_|double_)?blocks?|layers?|h)\.(\d{1,9})\.")
SAVED_BLOCK = re.compile(r"(?:blocks|layers)\.(\d+)\.")
BLOCK_OR_EXPERT = re.compile(r"(?:^|\.)\w*(?:blocks?|layers?|h|experts)\.(\d{1,6})\.")


def as_text_only(name: str) -> str:
    """A multimodal model's layer, as it is called where only the language model is loaded."""
    return name.replace("model.language_model.", "model.")


def without_processor(layer: str) -> str:
    """The oldest diffusers adapters name the attention processor, not its layers."""
    own = re.sub(r"\.processor\.(to_\w+)$", r".\1", layer)
    return own + ".0" if own != layer and own.endswith("to_out") else own


def unwrapped(layer: str) -> str:
    segments = layer.split(".")
    while len(segments) > 1 and segments[0] in WRAPPERS:
        del segments[0]
    return ".".join(segments)


def natural_order(names: Iterable[str]) -> list[str]:
    """Sorted with numbers by value, so layer 2 precedes layer 10."""
    return sorted(names, key=lambda name: (".".join(map(_padded, name.split("."))), name))


@functools.lru_cache(maxsize=4096)
def _padded(segment: str) -> str:
    return re.sub(r"\d+", lambda digits: digits[0].zfill(12), segment)
