"""Building each architecture of transformers and diffusers without weights, to see which tensors it would save."""

import copy
import inspect
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

import diffusers
import torch
import transformers
from transformers.core_model_loading import revert_weight_conversion
from transformers.models.auto import modeling_auto

Settings = dict[str, Any]  # by dotted path, such as text_config.hidden_size

# A model type is recorded in the first of these that has it.
_CLASS_TABLES = (
    modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    modeling_auto.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING_NAMES,
    modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
    modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    modeling_auto.MODEL_MAPPING_NAMES,
)
# Other buffers can be computed again, and older checkpoints lack them.
_TRAINED_BUFFER = re.compile(r"(correction|expert)_bias$")
# Of the models with no language head, those that people quantize: text and image encoders.
_ENCODERS = re.compile(r"text|bert|^(clip|siglip|dinov|vit$|wav2vec2$|t5|qwen|gemma)")
# U-Nets and autoencoders are made from lists of block types, which one change at a time cannot explore.
_DIFFUSERS_CLASSES = re.compile(r"Transformer|DiT|(Flux|SD3|QwenImage|Sana|Cosmos)ControlNetModel")


@dataclass
class Saved:
    shapes: dict[str, tuple[int, ...]]
    optional: set[str] = field(default_factory=set)  # buffers, and what the loader does not miss
    tied: dict[str, str] = field(default_factory=dict)  # a name that is not saved, and the one that is


class TransformersModel:
    def __init__(self, kind: str) -> None:
        names = next(table[kind] for table in _CLASS_TABLES if kind in table)
        self.kind, self.model_class = kind, getattr(transformers, names if isinstance(names, str) else names[0])
        self.prefix = self.model_class.base_model_prefix
        self._config = transformers.AutoConfig.for_model(kind)
        self._parts = dict(_nested_configs(self._config))
        self._saved_names: dict[str, str] = {}

    def settings(self) -> Settings:
        """Those that the constructor reads. One that it asks for in vain is None."""
        with _recording_reads() as reads, torch.device("meta"):
            self.model_class(copy.deepcopy(self._config))
        found = {}
        for path, config in self._parts.items():
            stored = config.to_dict()
            if path:
                found[path + "model_type"] = config.model_type
            for key in sorted(key for kind, key in reads if kind is type(config)):
                key = config.attribute_map.get(key, key)
                is_setting = key in stored or not hasattr(config, key)
                if is_setting and not key.startswith("_") and f"{path}{key}." not in self._parts:
                    found[path + key] = stored.get(key)
        return found

    def aliases(self) -> dict[str, list[str]]:
        """Other keys under which a config file may give a setting."""
        found: dict[str, list[str]] = {}
        for path, config in self._parts.items():
            for alias, key in config.attribute_map.items():
                found.setdefault(path + key, []).append(path + alias)
        return found

    def divides_heads(self) -> bool:
        """Whether a config without `head_dim` means the width divided by the number of heads."""
        with suppress(Exception):
            config = type(self._config)(hidden_size=960, num_attention_heads=4, num_key_value_heads=4)
            return bool(config.head_dim == 240)
        return False

    def other_classes(self) -> Iterator[Any]:
        """Those with another head, or a part of the model."""
        for value in list(vars(sys.modules[self.model_class.__module__]).values()):
            is_model = inspect.isclass(value) and issubclass(value, transformers.PreTrainedModel)
            if is_model and value.config_class is type(self._config) and re.search("Model$|For|Head", value.__name__):
                yield value

    def build(self, changes: Settings, model_class: Any = None) -> Saved:
        config = copy.deepcopy(self._config)
        parts = dict(_nested_configs(config))
        for path, value in changes.items():
            key = path.rpartition(".")[2]
            object.__setattr__(parts[path.removesuffix(key)], key, value)
        with torch.device("meta"):
            model = (model_class or self.model_class)(config)
            state, tied = model.state_dict(), model.get_expanded_tied_weights_keys(all_submodels=True)

            def saved_name(name: str) -> str | None:
                if name not in self._saved_names and name in state:
                    with suppress(Exception):  # half of what one conversion takes
                        self._saved_names[name] = next(iter(revert_weight_conversion(model, {name: state[name]})))
                return self._saved_names.get(name)

            stored = revert_weight_conversion(model, {name: state[name] for name in state.keys() - tied.keys()})
            saved = Saved({name: tuple(tensor.shape) for name, tensor in stored.items()})
            ignored, buffers = model._keys_to_ignore_on_load_missing or (), dict(model.named_buffers())
            for name in state:
                is_derived = name in buffers and not _TRAINED_BUFFER.search(name)
                if is_derived or any(re.search(pattern, name) for pattern in ignored):
                    saved.optional.add(saved_name(name) or name)
            for name, original in tied.items():
                saved.tied[saved_name(name) or name] = saved_name(original) or original
        return saved


class DiffusersModel:
    prefix = ""

    def __init__(self, kind: str) -> None:
        self.kind, self.model_class = kind, getattr(diffusers, kind)

    def settings(self) -> Settings:
        found = {}
        for name, parameter in inspect.signature(self.model_class.__init__).parameters.items():
            if parameter.default is not parameter.empty:
                found[name] = list(parameter.default) if isinstance(parameter.default, tuple) else parameter.default
        return found

    def aliases(self) -> dict[str, list[str]]:
        return {}

    def divides_heads(self) -> bool:
        return False

    def other_classes(self) -> Iterator[Any]:
        return iter(())

    def build(self, changes: Settings, model_class: Any = None) -> Saved:
        with torch.device("meta"):
            model = self.model_class(**changes)
        shapes = {name: tuple(tensor.shape) for name, tensor in model.state_dict().items()}
        return Saved(shapes, {name for name, _ in model.named_buffers()})


def skip_initialization() -> None:
    """Even without storage, drawing the initial values takes most of a build's time."""
    for name in ("kaiming_uniform_", "uniform_", "normal_", "trunc_normal_", "xavier_uniform_", "ones_", "zeros_"):
        setattr(torch.nn.init, name, lambda tensor, *_, **__: tensor)


def builders() -> dict[str, Any]:
    """The builder's class for each `model_type` and `_class_name`."""
    found: dict[str, Any] = {}
    for table in _CLASS_TABLES:
        kinds = filter(_ENCODERS.search, table) if table is modeling_auto.MODEL_MAPPING_NAMES else table
        found |= dict.fromkeys(kinds, TransformersModel)
    for name in dir(diffusers.models):
        if _DIFFUSERS_CLASSES.search(name) and not name.startswith("Flax"):
            found[name] = DiffusersModel
    return dict(sorted(found.items()))


def _nested_configs(config: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    yield path, config
    for key, value in vars(config).items():
        if isinstance(value, transformers.PreTrainedConfig):
            yield from _nested_configs(value, f"{path}{key}.")


@contextmanager
def _recording_reads() -> Iterator[set[tuple[type, str]]]:
    """The attributes of configs that models' own code reads."""
    reads: set[tuple[type, str]] = set()
    original = transformers.PreTrainedConfig.__getattribute__

    def recording(config: Any, key: str) -> Any:
        caller = sys._getframe(1).f_globals["__name__"]
        if caller.startswith("transformers.models.") or key == "tie_word_embeddings":
            reads.add((type(config), key))
        return original(config, key)

    transformers.PreTrainedConfig.__getattribute__ = recording
    try:
        yield reads
    finally:
        transformers.PreTrainedConfig.__getattribute__ = original
