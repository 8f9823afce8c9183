"""What a caller asks of the runtime, and the body of both libraries' `NarrowcastConfig`."""

import enum
import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from narrowcast.errors import InvalidValueError
from narrowcast.layouts.registry import get_layout
from narrowcast.recipes.build import build_quant_config
from narrowcast.recipes.config import QuantConfig
from narrowcast.recipes.files import load_recipe
from narrowcast.recipes.patterns import Patterns

METHOD = "narrowcast"
Names: TypeAlias = str | Sequence[str] | None


class _Method(enum.StrEnum):
    NARROWCAST = METHOD


@dataclass(frozen=True)
class LoadRequest:
    config: QuantConfig | None
    layout: str | None = None
    skip: tuple[str, ...] = ()
    quantize_activations: bool = True

    @staticmethod
    def of(
        spec: Any,
        *,
        layout: str | None = None,
        skip: Names = None,
        modules_to_not_convert: Names = None,
        quantize_activations: bool = True,
        **options: Any,
    ) -> "LoadRequest":
        patterns = (*_listed(skip), *_listed(modules_to_not_convert))
        Patterns(patterns)  # refuses a bad one before anything is loaded
        config = build_quant_config(load_recipe(spec), **options)
        return LoadRequest(config, layout and get_layout(layout).name, patterns, quantize_activations)


def _listed(names: Names) -> list[str]:
    listed = [names] if isinstance(names, str) else [] if names is None else names
    if not isinstance(listed, list | tuple | set) or not all(isinstance(name, str) for name in listed):
        raise InvalidValueError(f"The layers to skip are given as {names!r}. Give a list of names or patterns.")
    return list(listed)


class BaseNarrowcastConfig:
    quant_method: Any = _Method.NARROWCAST  # diffusers reads its `value`

    def __init__(
        self,
        spec: Any,
        *,
        layout: str | None = None,
        modules_to_not_convert: Names = None,
        quantize_activations: bool = True,
        **options: Any,
    ) -> None:
        options.pop("quant_method", None)  # given when a library rebuilds a config from its dict
        self.request = LoadRequest.of(
            spec,
            layout=layout,
            modules_to_not_convert=modules_to_not_convert,
            quantize_activations=quantize_activations,
            **options,
        )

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
        return isinstance(other, BaseNarrowcastConfig) and self.to_dict() == other.to_dict()

    def __repr__(self) -> str:
        return f"{type(self).__name__} {json.dumps(self.to_dict(), indent=2)}"
