"""`save_pretrained` for a model with packed layers: the pipeline that converts files, reading from memory."""

import functools
import os
import re
import tempfile
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

from narrowcast.errors import InvalidValueError, file_errors
from narrowcast.execute import resources
from narrowcast.execute.run import Output, run
from narrowcast.io import file_kinds, listing
from narrowcast.io.destination import Destination
from narrowcast.io.file import SourceFile
from narrowcast.layouts.layout import Layout
from narrowcast.layouts.registry import get_layout
from narrowcast.plan.files import lay_out
from narrowcast.plan.lossless.convert import plan_converting
from narrowcast.torch.layers.experts import QuantExperts
from narrowcast.torch.layers.linear import QuantLinear
from narrowcast.torch.loading.configs import config_of
from narrowcast.torch.loading.live_weights import LayerWeight, TensorWeight, component_of, fetched, source_of
from narrowcast.torch.loading.slots import WHOLE
from narrowcast.weights.weight import Weight

_WEIGHT_FILE = re.compile(rf"({'|'.join(listing.STEMS)})(-\d+-of-\d+)?\.safetensors(\.index\.json)?")
_MEMORY = 512 << 20
_USUAL_OPTIONS = {"safe_serialization": True, "save_original_format": True}
_UNUSED_OPTIONS = ("save_peft_format", "token")


def enable_saving(model: nn.Module, layout: Layout, lost: Sequence[str] = ()) -> None:
    """The libraries' own method would write our packed parts, and has no way to add a layout's files.

    Models inside it, such as its decoder, are saved alike. `lost` names tensors of the source that were not loaded.
    """
    for module in model.modules():
        if hasattr(module, "save_pretrained") and any(isinstance(inner, QuantLinear) for inner in module.modules()):
            own = lost if module is model else ()
            vars(module)["save_pretrained"] = functools.partial(_save, module, layout.name, own)


def _save(
    model: Any,
    own_layout: str,
    lost: Sequence[str],
    save_directory: str | os.PathLike[str],
    is_main_process: bool = True,
    *,
    layout: str | None = None,
    max_shard_size: int | str | None = None,
    **options: Any,
) -> None:
    for name, value in options.items():
        if name not in _UNUSED_OPTIONS and value not in (None, _USUAL_OPTIONS.get(name, False)):
            raise InvalidValueError(f"A quantized model cannot be saved with this {name}. Leave it out.")
    if not is_main_process:
        return
    if lost:
        warnings.warn(f"{len(lost)} tensors, such as {lost[0]}, were not loaded and so are not saved.", stacklevel=2)
    folder, target = Path(save_directory), get_layout(layout or own_layout)
    weights = [*_dense_weights(model), *_packed_weights(model)]
    component = component_of(type(model).__name__, _config(model), weights, get_layout(own_layout))
    # GGUF keeps the tokenizer inside the weight file.
    component.files.by_name = {path.name: SourceFile.local(path) for path in folder.glob("tokenizer*")}
    planned = plan_converting(component, target, {})
    shard_size = resources.parse_size(max_shard_size, "max_shard_size") if max_shard_size else None
    if target.container.suffix == ".gguf":  # transformers loads only whole GGUF files
        shard_size = None

    # The folder may hold a tokenizer, or the very files that are mapped, so it changes only once all is written.
    with file_errors(folder, "write"):
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".narrowcast-", dir=folder) as scratch:
            written = Path(scratch)
            plan = lay_out(source_of(component), [planned], Destination.of(written, False), shard_size)
            run([Output(plan, written)], resources.fit(planned.steps, None, _MEMORY), None)
            if getattr(model, "generation_config", None) is not None and model.can_generate():
                model.generation_config.save_pretrained(written)
            new = [path.name for path in written.iterdir()]
            for name in new:
                os.replace(written / name, folder / name)
        for path in folder.iterdir():
            describes = file_kinds.why_left_behind(path.name) == file_kinds.QUANTIZATION
            if path.name not in new and (describes or _WEIGHT_FILE.fullmatch(path.name)):
                path.unlink()
    for warning in planned.warnings:
        warnings.warn(warning, stacklevel=2)


def _config(model: Any) -> dict[str, Any]:
    config = config_of(model)
    if "model_type" in config:
        config["dtype"] = str(model.dtype).removeprefix("torch.")
    of_this_load = ("_name_or_path", "_use_default_values", "_pre_quantization_dtype")
    return {key: value for key, value in config.items() if key not in of_this_load}


def _dense_weights(model: Any) -> list[Weight]:
    packed = {name for name, module in model.named_modules() if isinstance(module, QuantLinear)}
    state = model.state_dict()
    state = {name: state[name] for name in state if name.rpartition(".")[0] not in packed or name.endswith(".bias")}
    if getattr(model, "_device_mesh", None) is not None:
        raise InvalidValueError("Each process holds only its share of this model. Load it in one process to save it.")
    state = {name: _fetched(model, name, value) for name, value in state.items()}
    if _is_transformers(model):
        from transformers.core_model_loading import revert_weight_conversion

        for copy, original in model.get_expanded_tied_weights_keys(all_submodels=True).items():
            if copy in state and original in state and torch.equal(state[copy].cpu(), state[original].cpu()):
                del state[copy]
        state = revert_weight_conversion(model, state)
    return [TensorWeight.of(name, value.detach) for name, value in state.items()]


def _fetched(model: nn.Module, name: str, value: torch.Tensor) -> torch.Tensor:
    if not value.is_meta:
        return value
    path, _, attribute = name.rpartition(".")
    with fetched(owner := model.get_submodule(path)):
        return getattr(owner, attribute).detach()  # type: ignore[no-any-return]


def _packed_weights(model: nn.Module) -> Iterator[Weight]:
    named = _reverse_renaming(model)
    in_stacks: set[nn.Module] = set()
    for path, module in model.named_modules():
        if isinstance(module, QuantExperts):
            in_stacks.update(module.modules())
            if WHOLE in module[0]:
                layers = [expert.pieces()[0] for expert in module]
                yield LayerWeight.of(named(path), layers, stacked=True, transposed=module[0].transposed)
                continue
            for number, expert in enumerate(module):
                for piece, layer in zip(expert, expert.pieces(), strict=True):
                    yield LayerWeight.of(named(f"{path.rpartition('.')[0]}.{number}.{piece}.weight"), [layer])
        elif isinstance(module, QuantLinear) and module not in in_stacks:
            yield LayerWeight.of(named(f"{path}.weight"), [module])


def _is_transformers(model: nn.Module) -> bool:
    return hasattr(model, "base_model_prefix")


def _reverse_renaming(model: Any) -> Callable[[str], str]:
    if not _is_transformers(model):
        return str
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import PrefixChange, WeightRenaming, apply_renamings

    if (used := getattr(model, "_weight_conversions", None)) is None:
        used = [c for c in get_model_conversion_mapping(model, add_legacy=False) if not isinstance(c, PrefixChange)]
    undo: Any = [
        conversion.reverse_transform() for conversion in reversed(used) if isinstance(conversion, WeightRenaming)
    ]
    return lambda name: apply_renamings(name, undo)
