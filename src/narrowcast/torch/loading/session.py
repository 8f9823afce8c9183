"""What the quantizers of transformers and diffusers share: the course of one load."""

import re
import warnings
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import nn

from narrowcast.checkpoint.source import Component, read_component
from narrowcast.containers.model_files import open_model_files
from narrowcast.errors import CheckpointError, InvalidValueError
from narrowcast.io.file import SourceFile
from narrowcast.models.roles import STORED_BUFFERS
from narrowcast.torch.loading.in_place import kept_in_float32, quantize_model
from narrowcast.torch.loading.install import Installation
from narrowcast.torch.loading.planning import decide, nothing_to_quantize
from narrowcast.torch.loading.request import LoadRequest
from narrowcast.torch.loading.save import enable_saving
from narrowcast.torch.loading.slots import Places, Rename, same_name

STRATEGIES = ("auto", "balanced", "balanced_low_0", "sequential")  # device maps that the loader works out


class LoadSession:
    """Takes the weights that stay packed away from a library's loader, and brings them in once that is done."""

    def __init__(
        self,
        model: nn.Module,
        component: Component,
        request: LoadRequest,
        rename: Rename = same_name,
        optional: bool = False,
    ) -> None:
        self.component, self.places = component, Places(model, component.model.family, rename)
        self._decision = decision = decide(component, self.places, request, kept_in_float32(model))
        if request.config and not decision.slots and not optional:
            raise nothing_to_quantize(component.files.label)
        self.taken = decision.taken_from(component)
        self._unused = [name for name in component.weights if not self.places.has(name)]
        self._declared_unused = [*STORED_BUFFERS, *(getattr(model, "_keys_to_ignore_on_load_unexpected", None) or ())]
        layout = decision.layout.name if decision.layout else None
        self.installation = Installation(model, decision.slots, layout, request.quantize_activations)
        self.installation.vacate()

    @staticmethod
    def from_files(
        model: nn.Module, files: Sequence[str], request: LoadRequest, rename: Rename = same_name
    ) -> "LoadSession | None":
        """For `from_pretrained`. None where only the library can read the files; `quantize_loaded` serves those."""
        if not files or not all(str(file).endswith(".safetensors") for file in files):
            return None
        folder = Path(files[0]).parent
        # The library chose these files, which may be one variant of several in the folder.
        members = {
            f"model-{number:05}-of-{len(files):05}.safetensors": SourceFile.local(Path(file))
            for number, file in enumerate(files, 1)
        }
        members |= {path.name: SourceFile.local(path) for path in folder.glob("*.json") if "index" not in path.name}
        component = read_component("", open_model_files(str(folder), members), None)
        in_pipeline = (folder.parent / "model_index.json").is_file()
        if in_pipeline and request.config:
            request = replace(request, config=request.config.for_component(folder.name))
        session = LoadSession(model, component, request, rename, optional=in_pipeline)
        stored = session.component.weights.values()
        if decoded := [weight.name for weight in stored if weight.was_quantized and weight.name not in session.taken]:
            raise InvalidValueError(
                f"{decoded[0]}: from_pretrained would misread this quantized weight. Use narrowcast.torch.load_model."
            )
        return session

    def finish(self, device_map: Mapping[str, Any] | None, offload_folder: str | None = None) -> None:
        self.installation.fill(device_map, offload_folder)
        contents = self.component.contents
        lost = [entry.name for entry in (*contents.kv_scales.values(), *contents.extras)] + self._unused
        if self._decision.slots and self._decision.layout:
            enable_saving(self.installation.model, self._decision.layout, lost)

    def warn_of_unused(self) -> None:
        """A config for a smaller model would otherwise load a part of the weights and run."""
        if names := [name for name in self._unused if not any(re.search(p, name) for p in self._declared_unused)]:
            warnings.warn(
                f"{self.component.files.label}: {len(names)} weights, such as {names[0]}, have no place in "
                f"{type(self.installation.model).__name__} and are left out. Check that the config belongs to them.",
                stacklevel=2,
            )

    @property
    def is_dense(self) -> bool:
        return not self._decision.slots


def quantize_loaded(model: nn.Module, request: LoadRequest) -> None:
    rounds = request.quantize_activations
    quantize_model(model, request.config, layout=request.layout, skip=request.skip, quantize_activations=rounds)


def require_complete(label: str, missing: Collection[str], mismatched: Collection[str]) -> None:
    for names, cause in ((mismatched, "have another shape than the config gives them"), (missing, "are missing")):
        if names:
            raise CheckpointError(
                f"{label}: {len(names)} of the model's weights {cause}, such as {min(names)}. "
                "Check that the config belongs to these weights, or download the model again."
            )


def unknown_model(label: str, kind: object, library: str) -> InvalidValueError:
    return InvalidValueError(
        f"{label}: This version of {library} has no model {kind}. Upgrade it. For a model with code of its own, "
        "use from_pretrained with NarrowcastConfig."
    )
