"""Loading a diffusers model: the quantizer that the library calls, and a loader for files that it cannot read."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import diffusers
import torch
from diffusers.quantizers import auto
from diffusers.quantizers.base import DiffusersQuantizer
from diffusers.quantizers.quantization_config import QuantizationConfigMixin

from narrowcast.checkpoint.source import Component
from narrowcast.errors import InvalidValueError
from narrowcast.extras import require
from narrowcast.models.diffusion.renaming import DIFFUSERS, NATIVE, translated
from narrowcast.torch.loading.in_place import kept_in_float32
from narrowcast.torch.loading.live_weights import read_dense
from narrowcast.torch.loading.request import METHOD, BaseNarrowcastConfig, LoadRequest
from narrowcast.torch.loading.session import STRATEGIES, LoadSession, quantize_loaded, require_complete, unknown_model


class NarrowcastConfig(BaseNarrowcastConfig, QuantizationConfigMixin):
    """For `from_pretrained(..., quantization_config=)`: quantize each weight as it is read.

    `spec` is a recipe or its file, with the options of `build_quant_config`. `layout` is what `save_pretrained` writes.
    """


class PipelineQuantizer(DiffusersQuantizer):
    quantization_config: NarrowcastConfig
    use_keep_in_fp32_modules = True
    _session: LoadSession | None = None
    _device_map: Any = None
    _files: Sequence[str] = ()

    def maybe_update_state_dict(self, state_dict: dict[str, Any]) -> dict[str, Any]:
        """Where the library reads a file itself, it takes codes for values and drops their scales."""
        for name, tensor in state_dict.items() if self._session is None else ():
            if tensor.ndim > 1 and tensor.dtype.itemsize == 1 and tensor.dtype != torch.bool:
                raise InvalidValueError(
                    f"{name}: diffusers would misread this quantized weight. Use narrowcast.torch.load_model."
                )
        return state_dict

    def maybe_update_loaded_keys(self, loaded_keys: list[str], checkpoint_files: list[str]) -> list[str]:
        self._keys, self._files = list(loaded_keys), checkpoint_files
        return self._keys

    def _process_model_before_weight_loading(self, model: Any, **options: Any) -> None:
        self._session = session = LoadSession.from_files(model, self._files, self.quantization_config.request)
        if session:
            stored = session.component.weights
            self._keys[:] = [key for key in self._keys if key in stored and key not in session.taken]
            session.installation.show_sizes()

    def validate_environment(self, *_: Any, device_map: Any = None, **__: Any) -> None:
        """Called again once the device map is settled."""
        if self._session:
            self._device_map = device_map
            self._session.installation.drop_placeholders()

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> None:
        session, self._session = self._session, None
        model.is_quantized = False  # which would refuse `to(dtype)`, although that leaves packed layers alone
        if session is None:
            quantize_loaded(model, self.quantization_config.request)
            return
        session.finish(self._device_map)
        if session.is_dense:
            model._internal_dict = type(model.config)(
                {k: v for k, v in model.config.items() if k != "quantization_config"}
            )

    @property
    def is_serializable(self) -> bool:
        """A model with packed layers is given a method of its own; this one is for those that stayed dense."""
        return True

    @property
    def is_trainable(self) -> bool:
        return False


def load(
    component: Component,
    document: dict[str, Any],
    dtype: torch.dtype,
    device_map: Any,
    request: LoadRequest,
    options: Any,
) -> Any:
    accelerate, label = require("accelerate"), component.files.label
    if unknown := sorted(options.keys() - {"max_memory", "offload_folder"}):
        raise InvalidValueError(f"{label}: load_model takes no {unknown[0]} for a diffusers model. Leave it out.")
    max_memory, offload_folder = options.get("max_memory"), options.get("offload_folder")
    kind = getattr(diffusers, str(document["_class_name"]), None)
    if not isinstance(kind, type) or not issubclass(kind, diffusers.ModelMixin):
        raise unknown_model(label, document["_class_name"], "diffusers")
    with accelerate.init_empty_weights():
        model = kind.from_config(document)  # type: ignore[no-untyped-call]
    wide = set(kept_in_float32(model))
    for name, parameter in model.named_parameters():
        if parameter.is_floating_point():
            parameter.data = parameter.data.to(dtype if wide.isdisjoint(name.split(".")) else torch.float32)

    component = with_diffusers_names(component)
    session = LoadSession(model, component, request, lambda name: (name, False))
    expected = model.state_dict()
    dense = {name: weight for name, weight in component.weights.items() if name not in session.taken}
    packed = {slot.name for slot in session.installation.slots}
    require_complete(
        label,
        expected.keys() - dense.keys(),
        [name for name in expected.keys() & dense.keys() - packed if expected[name].numel() != dense[name].size],
    )
    if device_map in STRATEGIES:
        session.installation.show_sizes()
        whole = model._get_no_split_modules(device_map)
        device_map = accelerate.infer_auto_device_map(model, max_memory, no_split_module_classes=whole)
    elif device_map is not None and not isinstance(device_map, Mapping):
        device_map = {"": device_map}
    session.installation.drop_placeholders()
    values = {name: read_dense(dense[name]).to(old.dtype).reshape(old.shape) for name, old in expected.items()}
    model.load_state_dict(values, assign=True)
    if device_map is not None:
        if "disk" in device_map.values() and offload_folder is None:
            raise InvalidValueError(f"{label}: The device map leaves weights on disk. Give an offload_folder for them.")
        accelerate.dispatch_model(model, dict(device_map), offload_dir=offload_folder)
    session.finish(device_map, offload_folder)
    session.warn_of_unused()
    return model.eval()


def with_diffusers_names(component: Component) -> Component:
    family = component.model.family
    if component.model.naming != NATIVE:
        return component
    if not family.names:
        raise InvalidValueError(
            f"{component.files.label}: This {family.name} model has its authors' tensor names, and narrowcast has no "
            "map from them to those of diffusers. Start from the model's diffusers checkpoint."
        )
    weights = {own.weight.name: own.weight for own in translated(component.weights, family, DIFFUSERS)}
    return replace(component, contents=replace(component.contents, weights=weights))


auto.AUTO_QUANTIZATION_CONFIG_MAPPING[METHOD] = NarrowcastConfig
auto.AUTO_QUANTIZER_MAPPING[METHOD] = PipelineQuantizer
