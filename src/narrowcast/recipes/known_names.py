"""llmcompressor's names for its schemes. Those that are also names of our formats keep our meaning."""

from typing import Any

# Each is a format, and the options that it implies.
KNOWN_NAMES: dict[str, tuple[str, dict[str, Any]]] = {
    "W4A16": ("int4", {"activations": "none"}),
    "W4A16_ASYM": ("int4", {"activations": "none", "zero_point": True}),
    "W4A8": ("int4", {"activations": "int8-channel"}),
    "W4AFP8": ("int4", {"activations": "fp8-channel"}),
    "W8A8": ("int8-channel", {"activations": "dynamic"}),
    "W8A16": ("int8-channel", {"activations": "none"}),
    "FP8_DYNAMIC": ("fp8-channel", {"activations": "dynamic"}),
    "NVFP4A16": ("nvfp4", {"activations": "none"}),
    "MXFP4A16": ("mxfp4", {"activations": "none"}),
    "MXFP6A16": ("mxfp6-e2m3", {"activations": "none"}),
    "MXFP6A8": ("mxfp6-e2m3", {"activations": "mxfp8"}),
    "MXFP8A16": ("mxfp8", {"activations": "none"}),
}
