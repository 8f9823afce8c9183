"""Gives a checkpoint's tensors, hollow, to stock `from_pretrained`, and notes what becomes of each."""

from collections.abc import Mapping, Sequence, Set
from types import SimpleNamespace
from typing import Any

import torch
from transformers.quantizers.auto import AUTO_QUANTIZER_MAPPING

from narrowcast.checkpoint.source import Component
from narrowcast.containers.entry import DTYPES, Entry
from narrowcast.errors import some_of
from narrowcast.formats.bits import Array, Shape
from narrowcast.torch.arrays import to_torch
from narrowcast.torch.integrations import trial_classes, trial_errors
from narrowcast.torch.integrations.trial_setting import sealed
from narrowcast.torch.trial.hollow import Hollow, hollow_like
from narrowcast.torch.trial.tracer import Tracer
from narrowcast.verify.loading.offer import offered_tensors, sample_weights, small_values
from narrowcast.verify.loading.outcome import NotJudgedError, Outcome
from narrowcast.verify.loading.samples import DecodeWatch, true_values


def try_loading(component: Component, may_request: bool) -> Outcome:
    """`may_request` allows reading a few weights from the hub."""
    config = component.files.config
    extra_files = getattr(trial_classes.config_class(config), "extra_files", ())
    architecture = trial_classes.architecture_of(config)
    tensors = offered_tensors(component.files, extra_files)
    if not tensors:
        names = some_of(component.files.weight_files, 2)
        error = f"OSError: there is no model.safetensors or model.safetensors.index.json, only {names}"
        return Outcome(architecture or config["model_type"], failures={"": error})
    samples = true_values(sample_weights(component, may_request))
    values = small_values(component) | {entry.name: entry.read() for weight in samples for entry in weight.entries}
    has_codes = any(weight.scheme for weight in component.weights.values())

    outcomes = []
    with sealed(config) as folder:
        named = trial_classes.named_class(config)
        if has_codes and not _has_quantizer(config):
            return Outcome(architecture or config["model_type"], has_quantizer=False)
        for model_class in [named] if named else trial_classes.automatic_classes(config):
            watches = [DecodeWatch(weight, expected) for weight, expected in samples.items()]
            outcomes.append(_try_class(model_class, folder, tensors, values, watches))
    best = min(outcomes, key=lambda outcome: outcome.complaints, default=None)
    # Where another class stood in for the one that is named, a complaint may be about that choice.
    if best is None or (architecture and not named and (best.failures or best.missing or best.misshapen)):
        raise trial_classes.lacking(config, f"the class {architecture or 'of this model'}")
    best.unopened = component.files.tensors.keys() - tensors.keys()
    return best


def _has_quantizer(config: Mapping[str, Any]) -> bool:
    """Without one, the library logs a line and loads the files as if they were dense."""
    for holder in (config, *(value for value in config.values() if isinstance(value, dict))):
        if isinstance(declared := holder.get("quantization_config"), dict):
            return "quant_method" in declared and declared["quant_method"] in AUTO_QUANTIZER_MAPPING
    return False


def _try_class(
    model_class: Any,
    folder: str,
    tensors: Mapping[str, Entry],
    values: Mapping[str, Array],
    watches: Sequence[DecodeWatch],
) -> Outcome:
    def on_values(origins: Set[str], tensor: torch.Tensor) -> None:
        for watch in watches:
            if tensor.is_floating_point() and watch.wants(origins, tensor.numel()):
                watch.see(tensor.detach().float().numpy())

    outcome, tracer = Outcome(model_class.__name__), Tracer(on_values)
    state = {name: _hollow(entry, values.get(name)) for name, entry in tensors.items()}
    try:
        with tracer:
            model, report = model_class.from_pretrained(
                None,
                config=folder,
                state_dict=state,
                output_loading_info=True,
                ignore_mismatched_sizes=True,  # to hear of them all
                local_files_only=True,
                trust_remote_code=False,
                use_kernels=False,
            )
            _note_report(outcome, model, report, tensors)
            if not outcome.missing and not outcome.misshapen:
                _finish_loading(model)
                outcome.misshapen = _unlike_the_dense_model(model) if hasattr(model, "hf_quantizer") else {}
    except MemoryError:
        raise
    except Exception as error:  # the loader, its quantizers and each model raise what they like
        if not tracer.stuck_at:
            outcome.failures = trial_errors.failures_of(error)
    if tracer.stuck_at:
        raise NotJudgedError(
            f"Its loader decides by the weights' values (at {tracer.stuck_at}), which a trial does not read. "
            "Load it in transformers, or leave out --load."
        )
    outcome.used |= tracer.consulted
    outcome.taken, outcome.overwritten = tracer.taken, tracer.overwritten
    outcome.misread = {watch.weight.name: watch.error for watch in watches if watch.error is not None}
    return outcome


def _hollow(entry: Entry, values: Array | None) -> Hollow:
    if values is None:
        tensor = torch.empty(entry.shape, dtype=getattr(torch, DTYPES[entry.dtype].name), device="meta")
    else:
        tensor = to_torch(values.copy())  # a loader may write into it
    if entry.sub_byte and entry.sub_byte.dtype == "F4" and hasattr(torch, "float4_e2m1fn_x2"):
        tensor = tensor.view(torch.float4_e2m1fn_x2)
    return hollow_like(tensor, {entry.name})


def _note_report(outcome: Outcome, model: Any, report: Mapping[str, Any], tensors: Mapping[str, Entry]) -> None:
    held = dict(model.named_parameters(remove_duplicate=False)) | dict(model.named_buffers(remove_duplicate=False))
    for tensor in held.values():
        if isinstance(tensor, Hollow):
            outcome.used |= tensor.memory.origins
    outcome.missing = set(report["missing_keys"])
    outcome.misshapen = {name: (tuple(given), tuple(wanted)) for name, given, wanted in report["mismatched_keys"]}

    # The report has the model's names, and leaves out what the class declares that it does without.
    rest = SimpleNamespace(missing_keys=set(), unexpected_keys=tensors.keys() - outcome.used)
    outcome.ignored = set(rest.unexpected_keys)
    if report["unexpected_keys"]:
        model._adjust_missing_and_unexpected_keys(rest)
        outcome.ignored -= rest.unexpected_keys


def _finish_loading(model: Any) -> None:
    """compressed-tensors leaves the decoding to the first forward pass."""
    if hasattr(model, "ct_decompress_hook"):
        model.hf_quantizer.compressor.decompress_model(model)


def _unlike_the_dense_model(model: Any) -> dict[str, tuple[Shape, Shape]]:
    """Older versions of the library compare no shapes once there is a quantizer."""
    with torch.device("meta"):
        wanted = dict(type(model)(model.config).named_parameters())
    unlike = {}
    for name, parameter in model.named_parameters():
        is_decoded = parameter.is_floating_point() and parameter.element_size() > 1
        if is_decoded and name in wanted and parameter.shape != wanted[name].shape:
            unlike[name] = tuple(parameter.shape), tuple(wanted[name].shape)
    return unlike
