"""A transformers language model that holds the weights of one decoder block at a time."""

import copy
import functools
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
import transformers
from accelerate import init_empty_weights  # type: ignore[import-untyped, unused-ignore]
from torch import nn

from narrowcast.calibration.drivers import embedding
from narrowcast.calibration.drivers.supply import Supply
from narrowcast.checkpoint.source import Source
from narrowcast.errors import InvalidValueError, NarrowcastError, first_line, naming_errors
from narrowcast.models.roles import TOWERS
from narrowcast.torch.loading.configs import hub_arguments, transformers_config
from narrowcast.weights.weight import Weight

_TOWER = re.compile(rf"(^|\.)({TOWERS})\.")
_OTHERWISE = (
    "To calibrate it, give --activation-stats from narrowcast.record_activations; to judge it, use 'narrowcast diff'."
)


class Finished(Exception):
    """Ends a forward pass early, such as before it makes logits for every token at once."""


def pick_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def fast_dtype(device: torch.device) -> torch.dtype:
    """bfloat16 where the hardware multiplies it, else float32."""
    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        native = getattr(torch.cpu, "_is_avx512_bf16_supported", bool)()
    return torch.bfloat16 if native else torch.float32


def running_dtype(source: Source) -> torch.dtype:
    return fast_dtype(pick_device()) if source.components[0].dtype == "BF16" else torch.float32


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
            f"{source.label}: This is no transformers language model, so it cannot be run on text. "
            f"Of a diffusion model, give the whole pipeline's folder. {_OTHERWISE}"
        )
    with refusing(source.label):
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
def refusing(label: str, errors: type[Exception] = Exception) -> Iterator[None]:
    try:
        yield
    except (NarrowcastError, MemoryError, torch.OutOfMemoryError):
        raise
    except errors as error:  # model code may raise anything
        raise cannot_run(label, f"{type(error).__name__}: {first_line(error)}") from error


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
        with refusing(self.label):
            with init_empty_weights(include_buffers=False):
                options = {"dtype": dtype, "trust_remote_code": trust_remote_code}
                self.model = _factory(config).from_config(copy.deepcopy(config), **options)
            self._supply = Supply(self.model, source.components[0])
        self.model.eval().requires_grad_(False)
        self.experts, self._map = self._supply.experts, source.components[0].model
        self._expected = {name: value for name, value in self.model.state_dict().items() if not _TOWER.search(name)}
        self._paths = {module: name for name, module in self.model.named_modules()}
        self._require_weights()
        self.blocks = self._find_blocks()
        self.linears: dict[str, nn.Linear] = {}  # by their names in the checkpoint
        for module in self.blocks.modules():
            if isinstance(module, nn.Linear) and (weight := self.weight_of(module)):
                self.linears[weight.layer] = module
        for block in self.blocks:
            block.forward = functools.partial(self._run_block, block, block.forward)
        self._resident: set[str] = set()
        self._loaded: set[nn.Module] = set()
        self._leave_embedding()

    @functools.cached_property
    def head(self) -> Weight | None:
        """The output head's weight in the checkpoint, which where it is tied is the embedding's."""
        module = self.model.get_output_embeddings()
        return self.weight_of(module) if isinstance(module, nn.Linear) else None

    def require_linears(self, layers: Collection[str]) -> None:
        for layer in layers:
            if layer in self.linears or self._map.table_role(layer):
                continue
            if self._supply.is_rearranged(layer):
                raise cannot_run(self.label, f"transformers splits or merges {layer}, which --skip can leave dense")
            raise cannot_run(self.label, f"{layer} is no linear layer of a decoder block")

    def parents_of(self, names: Collection[str]) -> dict[str, nn.Module]:
        """Those of the named modules that hold one of `linears`, again by their names in the checkpoint."""
        paths = {layer.rpartition(".")[0]: self._paths[module] for layer, module in self.linears.items()}
        return {name: self.model.get_submodule(paths[name].rpartition(".")[0]) for name in names if name in paths}

    def _require_weights(self) -> None:
        kind = type(self.model).__name__
        for name, expected in self._expected.items():
            shape = self._supply.shapes.get(name)
            if shape is None and expected.is_meta:
                raise cannot_run(self.label, f"{kind} needs {name}, which is not in the files")
            if shape is not None and shape != tuple(expected.shape):
                stored = self._supply.direct[name].name if name in self._supply.direct else name
                needs = f"{kind} needs {list(expected.shape)}"
                raise cannot_run(self.label, f"{stored} has the shape {list(shape)}, but {needs}")

    def _find_blocks(self) -> nn.ModuleList:
        """The largest list, of those nearest the top of the language model."""
        sizes: dict[nn.ModuleList, tuple[int, int]] = {}
        decoder = self.model.get_decoder()  # which in some classes is the head
        for module in (self.model if isinstance(decoder, nn.Linear) else decoder).modules():
            path = self._paths[module]
            holds_blocks = isinstance(module, nn.ModuleList) and any(list(block.children()) for block in module)
            if holds_blocks and not _TOWER.search(f"{path}."):
                sizes[module] = -path.count("."), sum(parameter.numel() for parameter in module.parameters())
        if not sizes or getattr(self.model.config, "is_encoder_decoder", False):
            raise cannot_run(self.label, "it is not one stack of decoder blocks")
        return max(sizes, key=sizes.__getitem__)

    def _read(self, names: Iterable[str]) -> dict[str, torch.Tensor]:
        tensors = {}
        for name, tensor in self._supply.read(names):
            expected = self._expected[name]
            if expected.is_floating_point():
                tensor = tensor.to(expected.dtype if expected.dtype == torch.float32 else self.dtype)
            tensors[name] = tensor.to(self.device)
        return tensors

    def _assign(self, tensors: Mapping[str, torch.Tensor]) -> None:
        for name, tensor in tensors.items():
            path, _, attribute = name.rpartition(".")
            owner = self.model.get_submodule(path)
            is_parameter = isinstance(getattr(owner, attribute), nn.Parameter)
            setattr(owner, attribute, nn.Parameter(tensor, requires_grad=False) if is_parameter else tensor)

    def _run_block(self, block: nn.Module, forward: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
        with self.loaded(block):
            return forward(*arguments, **named)

    def _names_in(self, block: nn.Module) -> list[str]:
        return [name for name in block.state_dict(prefix=f"{self._paths[block]}.") if name in self._supply.shapes]

    def bytes_of(self, block: nn.Module) -> int:
        return sum(self._expected[name].nbytes for name in self._names_in(block))

    @contextmanager
    def loaded(self, block: nn.Module) -> Iterator[None]:
        """The block keeps its weights between calls."""
        if block in self._loaded:
            yield
            return
        names = self._names_in(block)
        self._assign(self._read(names))
        self._loaded.add(block)
        try:
            yield
        finally:
            self._loaded.remove(block)
            self._assign({name: self._expected[name] for name in names})

    def _leave_embedding(self) -> None:
        """Its rows are read as they are looked up. It holds NaN, so that no other use of it goes unseen."""
        module, self._left = self.model.get_input_embeddings(), set[str]()
        if isinstance(module, nn.Embedding) and (weight := self.weight_of(module)) and embedding.can_stay(weight):
            self._left.add(name := f"{self._paths[module]}.weight")
            self._blank(name)
            module.forward = functools.partial(embedding.looking_up, weight, module, module.forward)  # type: ignore[method-assign]

    def _blank(self, name: str) -> None:
        like = self._expected[name]
        self._assign({name: torch.full((), torch.nan, dtype=like.dtype, device=self.device).expand_as(like)})

    @contextmanager
    def substituting(self, weights: Mapping[str, Weight]) -> Iterator[None]:
        """Blocks read these in place of the checkpoint's weights of the same names."""
        before, self._supply.substitutes = self._supply.substitutes, weights
        try:
            yield
        finally:
            self._supply.substitutes = before

    def weight_of(self, module: nn.Module) -> Weight | None:
        return self._supply.direct.get(f"{self._paths[module]}.weight")

    def size(self, name: str) -> int | None:
        """A setting of the config, unless it is absent or differs between blocks."""
        config = self.model.config.get_text_config()
        value = config.to_dict().get(config.attribute_map.get(name, name))
        return value if isinstance(value, int) and value > 0 else None

    def is_rearranged(self, layer: str) -> bool:
        return self._supply.is_rearranged(layer)

    def drop_tables(self) -> None:
        """Free the embedding and the head until the next `load_ends`. They keep their shapes, and hold NaN."""
        for module in (self.model.get_input_embeddings(), self.model.get_output_embeddings()):
            if module in self._paths and (name := f"{self._paths[module]}.weight") in self._resident:
                self._blank(name)
                self._resident.remove(name)

    def load_ends(self, head: bool) -> None:
        """Read the weights outside the blocks, which then stay in memory."""
        left_out = [self.blocks, *([] if head else [self.model.get_output_embeddings()])]
        prefixes = tuple(f"{self._paths[module]}." for module in left_out if module is not None)
        firsts: dict[object, str] = {}
        read_as = {}  # a tied pair is read once
        absent = self._supply.shapes.keys() - self._resident - self._left
        for name in self._expected:
            if name in absent and not name.startswith(prefixes):
                read_as[name] = firsts.setdefault(self._supply.direct.get(name, name), name)
        tensors = self._read(firsts.values())
        self._assign({name: tensors[first] for name, first in read_as.items()})
        self._resident.update(read_as)
        for name, buffer in list(self.model.named_buffers()):
            if not buffer.is_meta:
                self._assign({name: buffer.to(self.device)})
        # A model asks its first parameter where it lives, and that may be of a tower, which is never read.
        name, first = next(self.model.named_parameters())
        if first.is_meta and _TOWER.search(name):
            self._assign({name: torch.empty(0, dtype=first.dtype, device=self.device)})

    def rehearse(self, ids: torch.Tensor, head: bool = False) -> None:
        """Run a few tokens through the first block, so that a model that cannot run is refused early."""
        self.load_ends(head)
        with torch.no_grad(), refusing(self.label):
            self.run_blocks(ids[:2, :8], last=0)

    def unused_matrices(self) -> set[str]:
        """Those in the files that the model has no place for, such as draft layers."""
        names = (name for name, shape in self._supply.shapes.items() if len(shape) > 1)
        return {name for name in names if name not in self._expected and not _TOWER.search(name)}

    def run_blocks(self, ids: torch.Tensor, last: int = -1) -> Any:
        """What the last block returns."""

        def finish(_module: nn.Module, _inputs: Any, output: Any) -> None:
            outputs.append(output)
            raise Finished

        outputs: list[Any] = []
        with self.blocks[last].register_forward_hook(finish), suppress(Finished):
            self.model(input_ids=ids.to(self.device), use_cache=False)
        if not outputs:
            raise cannot_run(self.label, "its forward pass does not call its blocks")
        return outputs.pop()

    def run_to_head(self, ids: torch.Tensor) -> torch.Tensor | None:
        """The output head's inputs; None if the model does not call it as a module."""

        def finish(_module: nn.Module, given: tuple[torch.Tensor, ...]) -> None:
            inputs.append(given[0])
            raise Finished

        inputs: list[torch.Tensor] = []
        with self.model.get_output_embeddings().register_forward_pre_hook(finish), suppress(Finished):
            self.model(input_ids=ids.to(self.device), use_cache=False)
        return inputs.pop() if inputs else None


@contextmanager
def in_place_of_blocks(model: StreamedModel, call: Callable[..., Any]) -> Iterator[None]:
    """`call` gets the block and its forward pass, and then their arguments."""
    with ExitStack() as stack:
        for block in model.blocks:
            stack.enter_context(replacing_forward(block, functools.partial(call, block, block.forward)))
        yield


def states_of(output: Any) -> torch.Tensor:
    """The hidden states in what a block returns."""
    states: torch.Tensor = output[0] if isinstance(output, tuple | list) else output
    return states


def with_states(output: Any, states: torch.Tensor) -> Any:
    """What a block returns, with other hidden states."""
    return (states, *output[1:]) if isinstance(output, tuple | list) else states
