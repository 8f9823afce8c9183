"""What the quantizers of transformers and diffusers share: their config, and the course of one load."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import nn

from narrowcast.checkpoint.source import Component, _component
from narrowcast.containers.bundle import open_bundle
from narrowcast.containers.files import SourceFile
from narrowcast.errors import InvalidValueError
from narrowcast.torch.installing import Installation
from narrowcast.torch.placing import Places, Rename, same_name
from narrowcast.torch.planning import Request, decide, nothing_to_quantize
from narrowcast.torch.quantizing import kept_in_float32, quantize_model
from narrowcast.torch.saving import enable_saving

METHOD = "narrowcast"


class Settings:
    """The body of both libraries' `NarrowcastConfig`."""

    def __init__(
        self,
        spec: Any,
        *,
        layout: str | None = None,
        modules_to_not_convert: str | Sequence[str] | None = None,
        quantize_activations: bool = True,
        **options: Any,
    ) -> None:
        options.pop("quant_method", None)  # given when a library rebuilds a config from its dict
        self.request = Request.of(spec, layout, modules_to_not_convert, quantize_activations, **options)

    @property
    def modules_to_not_convert(self) -> list[str]:
        return list(self.request.skip)

    def to_dict(self) -> dict[str, Any]:
        request = self.request
        return {
            "quant_method": METHOD,
            "spec": request.config and request.config.to_dict(),
            "layout": request.layout,
            "modules_to_not_convert": self.modules_to_not_convert,
            "quantize_activations": request.quantize_activations,
        }

    def to_diff_dict(self) -> dict[str, Any]:
        return self.to_dict()

    def __iter__(self) -> Any:
        return iter(self.to_dict().items())

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Settings) and self.to_dict() == other.to_dict()

    def __repr__(self) -> str:
        return f"{type(self).__name__} {json.dumps(self.to_dict(), indent=2)}"


class Session:
    """Takes the weights that stay packed away from a library's loader, and brings them in once that is done."""

    def __init__(
        self,
        model: nn.Module,
        component: Component,
        request: Request,
        rename: Rename = same_name,
        optional: bool = False,
    ) -> None:
        self.component, self.places = component, Places(model, component.model.family, rename)
        self._decision = decision = decide(component, self.places, request, kept_in_float32(model))
        if request.config and not decision.slots and not optional:
            raise nothing_to_quantize(component.bundle.label)
        self.taken = decision.taken
        layout = decision.layout.name if decision.layout else None
        self.installation = Installation(model, decision.slots, layout, request.quantize_activations)
        self.installation.vacate()

    @staticmethod
    def from_files(
        model: nn.Module, files: Sequence[str], request: Request, rename: Rename = same_name
    ) -> "Session | None":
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
        component = _component("", open_bundle(str(folder), members), None)
        in_pipeline = (folder.parent / "model_index.json").is_file()
        if in_pipeline and request.config:
            request = replace(request, config=request.config.for_component(folder.name))
        session = Session(model, component, request, rename, optional=in_pipeline)
        stored = session.component.weights.values()
        if decoded := [weight.name for weight in stored if weight.was_quantized and weight.name not in session.taken]:
            raise InvalidValueError(
                f"{decoded[0]}: from_pretrained would misread this quantized weight. Use narrowcast.torch.load_model."
            )
        return session

    def finish(self, device_map: Mapping[str, Any] | None, offload_folder: str | None = None) -> None:
        self.installation.fill(device_map, offload_folder)
        contents = self.component.contents
        lost = next((entry.name for entry in (*contents.kv_scales.values(), *contents.extras)), None)
        if self._decision.slots and self._decision.layout:
            enable_saving(self.installation.model, self._decision.layout, lost)

    @property
    def is_dense(self) -> bool:
        return not self._decision.slots


def quantize_loaded(model: nn.Module, request: Request) -> None:
    rounds = request.quantize_activations
    quantize_model(model, request.config, layout=request.layout, skip=request.skip, quantize_activations=rounds)
