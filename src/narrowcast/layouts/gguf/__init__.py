"""GGUF, as llama.cpp loads language models and ComfyUI-GGUF loads diffusion models."""

from collections.abc import Sequence

from narrowcast.containers.bundle import Bundle
from narrowcast.containers.files import TensorSpec
from narrowcast.containers.gguf import CONTAINER
from narrowcast.errors import InvalidValueError
from narrowcast.layouts.fields import Field
from narrowcast.layouts.gguf import reading, writing
from narrowcast.layouts.gguf.blocks import Blocks
from narrowcast.layouts.layout import Arrangement, Caveat, Contents, Declaration, Description, Layout, Manifest
from narrowcast.layouts.packing import VECTOR
from narrowcast.layouts.storage import RAN, standard
from narrowcast.layouts.weights import Weight

_RAN = RAN.format("llama.cpp")


class Gguf(Layout):
    name = "gguf"
    container = CONTAINER
    naming = "native"
    mixes = True
    fuses = False
    quantizes_any_tensor = True
    storages = (
        *(
            standard(name, Blocks(), tag=name.upper(), runtimes=("llama.cpp", "ComfyUI-GGUF"), evidence=_RAN)
            for name in ("q8_0", "q4_0", "mxfp4")
        ),
        standard(
            "nvfp4",
            Blocks(groups=4),
            Field(".scale", "outer_scale", ("F32",), VECTOR),
            Field(".input_scale", "input_scale", ("F32",), VECTOR),
            tag="NVFP4",
            activations=("none", "static"),
            multiple=(1, 64),
            runtimes=("llama.cpp",),
            evidence=_RAN,
        ),
    )
    caveats = (Caveat("transformers", ("nvfp4",), "always", "ignores the tensor scales in GGUF, and computes noise"),)

    def detects(self, bundle: Bundle) -> bool:
        return any(name.lower().endswith(CONTAINER.suffix) for name in bundle.weight_files)

    def is_declared(self, bundle: Bundle) -> bool:
        return True

    def declaration(self, bundle: Bundle) -> Declaration:
        """Each tensor states its own type."""
        if not self.detects(bundle):
            raise InvalidValueError(f"{bundle.label}: It has no .gguf file. Leave out --from-layout.")
        return Declaration(lambda _: ())

    def read(self, bundle: Bundle) -> Contents:
        return reading.read(bundle, self.storages)

    def arrange(self, weights: Sequence[Weight], source: Bundle, family: str) -> Arrangement:
        return writing.arrange(weights, source, family)

    def shard(self, layers: Sequence[Sequence[TensorSpec]], stem: str, limit: int) -> dict[str, list[TensorSpec]]:
        """Always one file, which is all that ComfyUI-GGUF and transformers load."""
        return {stem + CONTAINER.suffix: [tensor for tensors in layers for tensor in tensors]}

    def describe(self, manifest: Manifest) -> Description:
        return Description(metadata=writing.metadata(manifest))
