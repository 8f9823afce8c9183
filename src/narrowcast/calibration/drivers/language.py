"""A transformers language model that holds the weights of one decoder block at a time."""

import copy
import functools
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
import transformers
from accelerate import init_empty_weights  # type: ignore[import-untyped, unused-ignore]
from torch import nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming, rename_source_key

from narrowcast.calibration.drivers import experts
from narrowcast.checkpoint.source import Component, Source
from narrowcast.errors import InvalidValueError, naming_errors
from narrowcast.models.experts import split_experts
from narrowcast.models.projections import stacked_experts
from narrowcast.models.roles import TOWERS
from narrowcast.torch.loading.configs import hub_arguments, transformers_config
from narrowcast.torch.loading.live_weights import read_dense
from narrowcast.weights.weight import Weight

_TOWER = re.compile(rf"(^|\.)({TOWERS})\.")
_OTHERWISE = (
    "To calibrate it, give --activation-stats from narrowcast.record_activations; to judge it, use 'narrowcast diff'."
)


class _Finished(Exception):
    """Ends a forward pass after the last block, before it makes logits for every token at once."""


def pick_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def fast_dtype(device: torch.device) -> torch.dtype:
    """bfloat16 where the hardware multiplies it, else float32."""
    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        native = getattr(torch.cpu, "_is_avx512_bf16_supported", bool)()
    return torch.bfloat16 if native else torch.float32


@contextmanager
def replacing_forward(module: nn.Module, forward: Callable[..., Any]) -> Iterator[None]:
    before, module.forward = module.forward, forward
    try:
        yield
    finally:
        module.forward = before


def load_config(source: Source, trust_remote_code: bool) -> Any:
    settings = source.components[0].files.config
    kind = settings.get("model_type")
    if source.components[0].folder or not isinstance(kind, str):
        raise InvalidValueError(
            f"{source.label}: This is no transformers language model, so it cannot be run on text. {_OTHERWISE}"
        )
    with _refusing(source.label):
        if trust_remote_code and "auto_map" in settings:
            return transformers.AutoConfig.from_pretrained(**hub_arguments(source), trust_remote_code=True)
        if kind not in transformers.CONFIG_MAPPING:
            remedy = "If you trust the code that comes with it, pass --trust-remote-code."
            raise InvalidValueError(
                f"{source.label}: transformers does not know the model type '{kind}'. "
                + (remedy if "auto_map" in settings else "Upgrade transformers.")
            )
    with naming_errors(source.label):
        return transformers_config(settings)


@contextmanager
def _refusing(label: str) -> Iterator[None]:
    try:
        yield
    except (InvalidValueError, torch.OutOfMemoryError):
        raise
    except Exception as error:  # model code may raise anything
        cause = str(error).strip().partition("\n")[0].rstrip(".")
        raise cannot_run(label, f"{type(error).__name__}: {cause}") from error


def cannot_run(label: str, cause: str) -> InvalidValueError:
    return InvalidValueError(f"{label}: This model cannot be run block by block ({cause}). {_OTHERWISE}")


def _factory(config: Any) -> Any:
    """A model that also takes images is run on text alone."""
    kind = type(config)
    if (
        kind in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
        and kind not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    ):
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM


class StreamedModel:
    """Making one reads headers only. Decoder blocks read their weights when called, and drop them afterwards."""

    def __init__(self, source: Source, config: Any, dtype: torch.dtype, trust_remote_code: bool = False) -> None:
        self.label, self.dtype, self.device = source.label, dtype, pick_device()
        component = source.components[0]
        with _refusing(self.label), init_empty_weights(include_buffers=False):
            options = {"dtype": dtype, "trust_remote_code": trust_remote_code}
            self.model = _factory(config).from_config(copy.deepcopy(config), **options)
        self.model.eval().requires_grad_(False)
        renamings = [rule for rule in get_model_conversion_mapping(self.model) if isinstance(rule, WeightRenaming)]
        stacked = [module for module in self.model.modules() if experts.is_stacked(module)]
        self.experts = [experts.Unstacked(module, component.model.family.expert_names) for module in stacked]
        self._expected = {name: value for name, value in self.model.state_dict().items() if not _TOWER.search(name)}
        self._weights = {
            rename_source_key(weight.name, renamings, [], self.model.base_model_prefix, self._expected)[0]: weight
            for weight in _matrices(component, split=bool(stacked))
        }
        self._paths = {module: name for name, module in self.model.named_modules()}
        self._tie_head()
        self._require_weights()
        self.blocks = self._find_blocks()
        self.linears: dict[str, nn.Linear] = {  # by their names in the checkpoint
            self._weights[f"{self._paths[module]}.weight"].layer: module
            for module in self.blocks.modules()
            if isinstance(module, nn.Linear)
        }
        for block in self.blocks:
            block.forward = functools.partial(self._run_block, block, block.forward)
        self._resident: set[str] = set()
        self.after_block: Callable[[], None] = lambda: None

    def parents_of(self, names: Collection[str]) -> dict[str, nn.Module]:
        """Those of the named modules that hold one of `linears`, again by their names in the checkpoint."""
        paths = {layer.rpartition(".")[0]: self._paths[module] for layer, module in self.linears.items()}
        return {name: self.model.get_submodule(paths[name].rpartition(".")[0]) for name in names if name in paths}

    def _tie_head(self) -> None:
        head, table = self.model.get_output_embeddings(), self.model.get_input_embeddings()
        configs = self.model.config, self.model.config.get_text_config()
        tied = any(getattr(config, "tie_word_embeddings", False) for config in configs)
        if tied and head is not None and (weight := self._weights.get(f"{self._paths[table]}.weight")):
            self._weights.setdefault(f"{self._paths[head]}.weight", weight)

    def _require_weights(self) -> None:
        for name, expected in self._expected.items():
            weight = self._weights.get(name)
            if weight is None and expected.is_meta:
                raise cannot_run(self.label, f"{type(self.model).__name__} needs {name}, which is not in the files")
            if weight is not None and weight.shape != tuple(expected.shape):
                shapes = f"{list(weight.shape)}, but {type(self.model).__name__} needs {list(expected.shape)}"
                raise cannot_run(self.label, f"{weight.name} has the shape {shapes}")

    def _find_blocks(self) -> nn.ModuleList:
        lists = [m for m, name in self._paths.items() if isinstance(m, nn.ModuleList) and not _TOWER.search(f"{name}.")]
        if not lists or getattr(self.model.config, "is_encoder_decoder", False):
            raise cannot_run(self.label, "it is not one stack of decoder blocks")
        return max(lists, key=lambda blocks: sum(parameter.numel() for parameter in blocks.parameters()))

    def _read(self, name: str) -> torch.Tensor:
        tensor, expected = read_dense(self._weights[name]), self._expected[name]
        if not expected.is_floating_point():
            return tensor.to(self.device)
        return tensor.to(self.device, expected.dtype if expected.dtype == torch.float32 else self.dtype)

    def _assign(self, tensors: Mapping[str, torch.Tensor]) -> None:
        for name, tensor in tensors.items():
            path, _, attribute = name.rpartition(".")
            owner = self.model.get_submodule(path)
            is_parameter = isinstance(getattr(owner, attribute), nn.Parameter)
            setattr(owner, attribute, nn.Parameter(tensor, requires_grad=False) if is_parameter else tensor)

    def _run_block(self, block: nn.Module, forward: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
        names = [name for name in block.state_dict(prefix=f"{self._paths[block]}.") if name in self._weights]
        self._assign({name: self._read(name) for name in names})
        try:
            return forward(*arguments, **named)
        finally:
            self._assign({name: self._expected[name] for name in names})
            self.after_block()

    def load_ends(self, head: bool) -> None:
        """Read the weights outside the blocks, which then stay in memory."""
        left_out = [self.blocks, *([] if head else [self.model.get_output_embeddings()])]
        prefixes = tuple(f"{self._paths[module]}." for module in left_out if module is not None)
        wanted = [name for name in self._expected if name in self._weights and not name.startswith(prefixes)]
        by_weight = {self._weights[name]: name for name in wanted if name not in self._resident}
        read = {weight: self._read(name) for weight, name in by_weight.items()}  # a tied pair is read once
        self._assign({name: read[self._weights[name]] for name in wanted if self._weights[name] in read})
        self._assign(
            {name: buffer.to(self.device) for name, buffer in self.model.named_buffers() if not buffer.is_meta}
        )
        self._resident.update(wanted)

    def rehearse(self, ids: torch.Tensor, head: bool = False) -> None:
        """Run a few tokens through the first block, so that a model that cannot run is refused early."""
        self.load_ends(head)
        with torch.no_grad(), _refusing(self.label):
            output = self.run_blocks(few := ids[:2, :8], last=0)
        if head and states_of(output).shape[:2] != few.shape:
            raise cannot_run(self.label, "its blocks do not return one state for each token")

    def unused_matrices(self) -> set[str]:
        """Those in the files that the model has no place for, such as draft layers."""
        names = (name for name, weight in self._weights.items() if len(weight.shape) > 1)
        return {name for name in names if name not in self._expected and not _TOWER.search(name)}

    def run_blocks(self, ids: torch.Tensor, last: int = -1) -> Any:
        """What the last block returns."""

        def finish(_module: nn.Module, _inputs: Any, output: Any) -> None:
            outputs.append(output)
            raise _Finished

        outputs: list[Any] = []
        with self.blocks[last].register_forward_hook(finish), suppress(_Finished):
            self.model(input_ids=ids.to(self.device), use_cache=False)
        if not outputs:
            raise cannot_run(self.label, "its forward pass does not call its blocks")
        return outputs.pop()

    def logits(self, ids: torch.Tensor, output: Any, states: torch.Tensor) -> torch.Tensor:
        """The model's own ending, given the `states` for `ids` that are a part of the last block's `output`."""
        result = (states, *output[1:]) if isinstance(output, tuple | list) else states
        with ExitStack() as stack:
            for block in self.blocks:
                stack.enter_context(replacing_forward(block, lambda *_, **__: result))
            logits: torch.Tensor = self.model(input_ids=ids.to(self.device), use_cache=False).logits
        return logits.float()


def states_of(output: Any) -> torch.Tensor:
    """The hidden states in what a block returns."""
    states: torch.Tensor = output[0] if isinstance(output, tuple | list) else output
    return states


def _matrices(component: Component, split: bool) -> Iterator[Weight]:
    for weight in component.weights.values():
        if split and stacked_experts(weight):
            yield from split_experts(weight, component.weights, component.model)
        else:
            yield weight
