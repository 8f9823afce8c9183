"""GGUF, as llama.cpp loads language models and ComfyUI-GGUF loads diffusion models.

Every command imports this, so the reader and the writer, which bring all the architectures, wait until they are used.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from narrowcast.containers.gguf import ARCHITECTURE_KEY, CONTAINER
from narrowcast.containers.model_files import ModelFiles
from narrowcast.errors import InvalidValueError
from narrowcast.formats.registry import FORMATS
from narrowcast.layouts.config import OutputConfig, StoredConfig, WrittenModel
from narrowcast.layouts.gguf import denoisers, presets
from narrowcast.layouts.gguf.blocks import Blocks, MatrixScales
from narrowcast.layouts.gguf.fitted_blocks import RECORDS, FittedBlocks
from narrowcast.layouts.layout import Arrangement, Contents, Counterpart, Layout, Placement
from narrowcast.layouts.row import RAN, standard
from narrowcast.models.model_map import ModelMap
from narrowcast.weights.weight import Weight

_RAN = RAN.format("llama.cpp")
_FOR_BOTH = {"runtimes": ("llama.cpp", "ComfyUI-GGUF"), "evidence": _RAN}


def _width(kind: str) -> int:
    return FORMATS[kind.lower()].super_block or 1


class Gguf(Layout):
    name = "gguf"
    rank = 0
    is_recipe = False
    default_format = "q8_0"
    rebuilds_config = True
    skip_list = None
    container = CONTAINER
    naming = "native"
    mixes = True
    fuses = False
    quantizes_any_tensor = True
    fallbacks = presets.FALLBACKS
    rows = (
        *(standard(name.lower(), Blocks(kind=name), tag=name, **_FOR_BOTH) for name in ("Q8_0", "Q4_0", "MXFP4")),
        *(
            standard(
                name.lower(),
                FittedBlocks(kind=name),
                tag=name,
                multiple=(1, _width(name)),
                roundings=("rint",),
                **_FOR_BOTH,
            )
            for name in RECORDS
        ),
        standard(
            "nvfp4",
            Blocks(kind="NVFP4", groups=4),
            MatrixScales(".scale", "outer_scale"),
            MatrixScales(".input_scale", "input_scale"),
            tag="NVFP4",
            activations=("none", "static"),
            multiple=(1, 64),
            runtimes=("llama.cpp",),
            evidence=_RAN,
        ),
    )

    def detects(self, files: ModelFiles) -> bool:
        return files.is_gguf

    def is_declared(self, files: ModelFiles) -> bool:
        return True

    def stored_config(self, files: ModelFiles) -> StoredConfig:
        """Each tensor states its own type."""
        if not self.detects(files):
            raise InvalidValueError(f"{files.label}: It has no .gguf file. Leave out --from-layout.")
        return StoredConfig(lambda _: ())

    def read(self, files: ModelFiles) -> Contents:
        from narrowcast.layouts.gguf import reader

        return reader.read(files, self.rows)

    def read_like(
        self, files: ModelFiles, config: Mapping[str, Any], weights: Mapping[str, Weight]
    ) -> Counterpart | None:
        from narrowcast.layouts.gguf import reader

        return reader.read_like(files, self.rows, config, weights)

    def place(self, weights: Mapping[str, Weight], source: ModelFiles, model: ModelMap) -> Placement | None:
        from narrowcast.layouts.gguf import writer

        return None if model.family.comfy_gguf else writer.place(weights, source, model, self.rows)

    def arrange(self, weights: Sequence[Weight], source: ModelFiles, model: ModelMap) -> Arrangement:
        return denoisers.arrange(weights) if model.family.comfy_gguf else Arrangement()

    def preset_format(self, preset: str, layer: str, model: ModelMap) -> str:
        return denoisers.preset_format(preset, layer, model)

    def write_config(self, written: WrittenModel) -> OutputConfig:
        from narrowcast.layouts.gguf import general, writer
        from narrowcast.layouts.gguf.projectors import projector_warnings
        from narrowcast.layouts.gguf.tokenizer import tokenizer_warnings

        if written.placement is None:
            key, header = denoisers.SETTINGS_KEY, written.source.metadata
            return OutputConfig(metadata=({key: header[key]} if key in header else {}) | writer.metadata(written))
        kinds = {weight.name: weight.side_file for weight in written.placement.weights}

        def held_by(kind: str) -> WrittenModel:
            return replace(written, tensors=[one for one in written.tensors if kinds.get(one.name, "") == kind])

        own = held_by("")
        metadata = writer.metadata(own)
        metadata |= {key: value for key, value in general.general_metadata(own).items() if key not in metadata}
        side_files = {
            kind: given | general.description(held_by(kind)) for kind, given in written.placement.side_files.items()
        }
        warnings = [*tokenizer_warnings(written.source, metadata), *general.general_warnings(own)]
        warnings += projector_warnings(written.source) if side_files else ()
        # Of a GGUF source that has no row, this key tells a language model from a diffusion model or a projector.
        may_split = f"{written.placement.metadata[ARCHITECTURE_KEY]}.block_count" in metadata
        return OutputConfig(metadata=metadata, side_files=side_files, warnings=warnings, may_split=may_split)
