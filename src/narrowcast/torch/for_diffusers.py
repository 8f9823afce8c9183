"""The quantizer that diffusers calls while it loads a model."""

import enum
from typing import Any

from diffusers.quantizers import auto
from diffusers.quantizers.base import DiffusersQuantizer
from diffusers.quantizers.quantization_config import QuantizationConfigMixin

from narrowcast.torch.session import METHOD, Session, Settings, quantize_loaded


class _Method(enum.StrEnum):
    NARROWCAST = METHOD


class NarrowcastConfig(Settings, QuantizationConfigMixin):
    """For `from_pretrained(..., quantization_config=)`: quantize each weight as it is read.

    `spec` and further options are those of `narrowcast.build_quant_config`. `layout` is what `save_pretrained` writes.
    """

    quant_method: Any = _Method.NARROWCAST


class Quantizer(DiffusersQuantizer):
    quantization_config: NarrowcastConfig
    use_keep_in_fp32_modules = True
    _session: Session | None = None
    _device_map: Any = None

    def maybe_update_loaded_keys(self, loaded_keys: list[str], checkpoint_files: list[str]) -> list[str]:
        self._keys, self._files = list(loaded_keys), checkpoint_files
        return self._keys

    def _process_model_before_weight_loading(self, model: Any, **options: Any) -> None:
        self._session = session = Session.from_files(model, self._files, self.quantization_config.request)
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
        if session is None:
            quantize_loaded(model, self.quantization_config.request)
            return
        session.finish(self._device_map)
        if session.is_dense:
            model.is_quantized = False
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


auto.AUTO_QUANTIZATION_CONFIG_MAPPING[METHOD] = NarrowcastConfig
auto.AUTO_QUANTIZER_MAPPING[METHOD] = Quantizer
