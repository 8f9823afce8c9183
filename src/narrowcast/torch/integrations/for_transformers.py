"""Loading a transformers model: the quantizer that the library calls, and `load_model`'s way of calling it."""

import inspect
import re
from dataclasses import dataclass, field, replace
from typing import Any

import torch
import transformers
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key
from transformers.quantizers.auto import register_quantization_config, register_quantizer
from transformers.quantizers.base import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from narrowcast.checkpoint.source import Component
from narrowcast.errors import InvalidValueError, naming_errors
from narrowcast.models.experts import stack_experts
from narrowcast.torch.loading.configs import transformers_config
from narrowcast.torch.loading.live_weights import read_dense
from narrowcast.torch.loading.request import METHOD, BaseNarrowcastConfig, LoadRequest
from narrowcast.torch.loading.session import LoadSession, quantize_loaded, require_complete, unknown_model
from narrowcast.torch.loading.slots import Rename
from narrowcast.weights.views import Stack
from narrowcast.weights.weight import Weight

_RESTACKING = ("MergeModulelist", "Concatenate", "Transpose")


class NarrowcastConfig(BaseNarrowcastConfig, QuantizationConfigMixin):
    """For `from_pretrained(..., quantization_config=)`: quantize each weight as it is read.

    `spec` is a recipe or its file, with the options of `build_quant_config`. `layout` is what `save_pretrained` writes.
    """

    _handover: "Handover | None" = None


@dataclass
class Handover:
    """How `load_model` gives the quantizer its checkpoint, and gets the dense weights into the loader's hands."""

    component: Component | None
    offload_folder: str | None
    state_dict: dict[str, Any] = field(default_factory=dict)

    def __deepcopy__(self, _: object) -> "Handover":
        return self


@dataclass(frozen=True)
class Deferred:
    """A weight that is read when indexed, as the loader does with a safetensors slice."""

    weight: Weight

    def get_shape(self) -> list[int]:
        return list(self.weight.shape)

    def get_dtype(self) -> str:
        return self.weight.dtype or "F32"

    def __getitem__(self, index: Any) -> torch.Tensor:
        return read_dense(self.weight)[index]


class TransformersQuantizer(HfQuantizer):
    quantization_config: NarrowcastConfig
    _session: LoadSession | None = None
    _device_map: Any = None

    def __init__(self, quantization_config: NarrowcastConfig, **options: Any) -> None:
        super().__init__(quantization_config, **options)
        self._handover = getattr(quantization_config, "_handover", None)  # that for diffusers has none

    def _process_model_before_weight_loading(self, model: Any, **options: Any) -> None:
        request, rename = self.quantization_config.request, _renaming(model)
        parallel = getattr(model.config, "distributed_config", None)
        if any((getattr(parallel, name, None) or 1) > 1 for name in ("pp_size", "fsdp_size", "dp_size")):
            raise InvalidValueError("Packed weights can be split by tensor parallelism only. Give just a tp_size.")
        session: LoadSession | None
        if self._handover and self._handover.component:
            session = LoadSession(model, self._handover.component, request, rename)
        else:
            session = LoadSession.from_files(model, options.get("checkpoint_files") or (), request, rename)
        self._session, self._device_map = session, options.get("device_map")
        if session is None:
            return
        if self._handover:
            self._handover.state_dict |= _deferred_weights(session)
            _expect_unused(model, session.taken, rename)
        else:
            component = session.component
            scales = component.files.tensors.keys() - component.weights.keys()
            _expect_unused(model, session.taken | scales, rename)
        if isinstance(self._device_map, str):
            session.installation.show_sizes()
        elif parallel is None:
            self.validate_environment(device_map=self._device_map)

    def validate_environment(self, *_: Any, device_map: Any = None, **__: Any) -> None:
        """Called again with the device map that 'auto' has become."""
        if self._session:
            self._device_map = device_map
            self._session.installation.drop_placeholders()
            if self._handover and "disk" in (device_map or {}).values():
                _offer_tied_weights(self._session, self._handover.state_dict)

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> None:
        session, handover = self._session, self._handover
        self._session = self._handover = self.quantization_config._handover = None
        if session is None:
            quantize_loaded(model, self.quantization_config.request)
            return
        session.finish(self._device_map, handover.offload_folder if handover else None)
        if handover:
            session.warn_of_unused()
            handover.component, handover.state_dict = None, {}  # copies of the config still point to it
        if session.is_dense:
            conversions = model._weight_conversions
            self.remove_quantization_config(model)  # type: ignore[no-untyped-call]
            model._weight_conversions = conversions

    def is_serializable(self) -> bool:
        """Not by the library's own method. The model is given another."""
        return False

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
    label = component.files.label
    with naming_errors(label):
        config = transformers_config(document)
    # As in `from_pretrained`, which leaves a config object alone.
    overrides = {name: value for name, value in options.items() if name in config.to_dict()}
    config.update(overrides)
    named = (getattr(transformers, str(name), None) for name in document.get("architectures") or ())
    kind: Any = next(filter(None, named), None) or transformers.MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config), None)
    if kind is None:
        raise unknown_model(label, document.get("architectures") or document["model_type"], "transformers")
    has_pooler = any(".pooler." in f".{name}" for name in component.weights)
    if not has_pooler and "add_pooling_layer" in inspect.signature(kind.__init__).parameters:
        options = {"add_pooling_layer": False, **options}  # an encoder in GGUF has none, and its states need none
    quantization = NarrowcastConfig(None)
    quantization.request = request
    quantization._handover = handover = Handover(component, options.get("offload_folder"))
    model, report = kind.from_pretrained(
        None,
        config=config,
        state_dict=handover.state_dict,
        quantization_config=quantization,
        dtype=dtype,
        device_map=device_map,
        output_loading_info=True,
        ignore_mismatched_sizes=True,  # to raise an error of ours below
        **{name: value for name, value in options.items() if name not in overrides},
    )
    require_complete(label, report["missing_keys"], [entry[0] for entry in report["mismatched_keys"]])
    model.name_or_path = model.config.name_or_path = label
    return model


def _deferred_weights(session: LoadSession) -> dict[str, Deferred]:
    component = session.component
    dense = [weight for name, weight in component.weights.items() if name not in session.taken]
    dense = [_as_the_model_has_it(w, session.places.rename) for w in stack_experts(dense, component.model)]
    # The loader notes which renamings it used, for saving, so it must see the packed weights' names too.
    packed = [component.weights[name] for name in session.taken]
    return {weight.name: Deferred(weight) for weight in (*dense, *packed)}


def _expect_unused(model: Any, names: set[str], rename: Rename) -> None:
    """Keep the loader from reporting tensors that the packed layers take. It tries every pattern on every name."""
    unused = {renamed[0] for name in names if (renamed := rename(name))}
    prefix = re.escape(f"{model.base_model_prefix}.")
    patterns = {rf"^({prefix})?" + re.sub(r"\d+", r"\\d+", re.escape(name)) + "$" for name in unused}
    model._keys_to_ignore_on_load_unexpected = {*(model._keys_to_ignore_on_load_unexpected or ()), *patterns}


def _as_the_model_has_it(weight: Weight, rename: Rename) -> Weight:
    """Where the loader would turn a stack round, it goes by the shape, and so would miss a square one."""
    if not isinstance(weight, Stack) or not (rename(weight.name) or ("", False))[1]:
        return weight
    return replace(weight, shape=(weight.count, *weight.matrix_shape), transposed=False)


def _offer_tied_weights(session: LoadSession, state_dict: dict[str, Any]) -> None:
    """From a state dict, the loader offloads a tied weight only under the name that it was given by."""
    given = {renamed[0]: name for name in state_dict if (renamed := session.places.rename(name))}
    for copy, original in getattr(session.installation.model, "all_tied_weights_keys", {}).items():
        if copy not in given and original in given:
            state_dict[copy] = state_dict[given[original]]


def _renaming(model: PreTrainedModel) -> Rename:
    conversions, names = get_model_conversion_mapping(model), model.state_dict(keep_vars=True)
    renamings = [entry for entry in conversions if isinstance(entry, WeightRenaming)]
    converters = [entry for entry in conversions if isinstance(entry, WeightConverter)]
    by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}
    present = dict.fromkeys(names, True)

    def rename(name: str) -> tuple[str, bool] | None:
        renamed, pattern = rename_source_key(name, renamings, converters, model.base_model_prefix, present)
        if renamed not in present and name in present:
            return name, False
        if pattern is None:
            return renamed, False
        converter = by_pattern[pattern]
        only_restacks = all(type(operation).__name__ in _RESTACKING for operation in converter.operations)
        return (renamed, True) if only_restacks and len(converter.target_patterns) == 1 else None

    return rename


register_quantization_config(METHOD)(NarrowcastConfig)
register_quantizer(METHOD)(TransformersQuantizer)
