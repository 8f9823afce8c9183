"""How far quantizing moves a denoiser's output at each step, and the pictures that its pipeline ends with."""

import functools
from collections import defaultdict
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_leaves

from narrowcast.calibration.diffusion.denoiser import Room, StreamedDenoiser
from narrowcast.calibration.diffusion.pipeline import PromptedPipeline, denoisers_of
from narrowcast.calibration.diffusion.prompts import read_prompts
from narrowcast.calibration.diffusion.sampling import Sampling
from narrowcast.calibration.drivers.language import pick_device
from narrowcast.calibration.figures import Pictures, estimate
from narrowcast.checkpoint.source import Component, Source
from narrowcast.codec.threads import Progress
from narrowcast.errors import InvalidValueError
from narrowcast.formats.bits import Array
from narrowcast.io.locating import Location
from narrowcast.torch.loading.configs import without_quantization
from narrowcast.torch.loading.live_weights import read_dense

SAMPLES = 4
_SHOWN_FRAMES = 4
_COMPARED_LAYERS = 8


def evaluate_pipeline(
    source: Source,
    quantized: Source,
    text: Location,
    sampling: Sampling,
    trust_remote_code: bool,
    progress: Progress | None,
) -> tuple[dict[str, Any], list[Pictures]]:
    """The figures, and for each sample the frames that a page shows."""
    prompts, originals = read_prompts(text, sampling.samples or SAMPLES), denoisers_of(source)
    expected = PromptedPipeline(source, originals, prompts, sampling)
    components = _by_folder(source, quantized, originals)
    judged = {folder: _stand_in(source, originals[folder], own) for folder, own in components.items()}
    # A pipeline brings its own encoders, which may be quantized too.
    home = quantized if quantized.components[0].folder else source
    actual = PromptedPipeline(home, originals | judged, prompts, sampling)

    room = Room(pick_device())
    source.fetch()
    quantized.fetch()
    for denoiser in (*originals.values(), *judged.values()):
        denoiser.load(torch.float32, room)
    for pipeline in (expected, actual):
        pipeline.load(torch.float32, room, trust_remote_code)

    by_step: defaultdict[tuple[int, str], list[float]] = defaultdict(list)
    samples: list[dict[str, Any]] = []
    pictures = []
    for sample, prompt in enumerate(prompts):
        if progress:
            progress(sample * source.weight_bytes, len(prompts) * source.weight_bytes)
        output, errors = _make_beside(expected, sample, judged)
        for place, error in errors.items():
            by_step[place].append(error)
        pair = _frames(output, source.label), _frames(actual.make(sample, "np"), quantized.label)
        if pair[0].shape != pair[1].shape:
            raise InvalidValueError(f"{quantized.label}: Its pictures have another size. Give its own source.")
        samples.append(
            {
                "prompt": prompt,
                "seed": sampling.seed_of(sample),
                "output_error": float(np.mean(list(errors.values()))),
                "image_error": float(np.sqrt(np.mean(np.square(pair[0] - pair[1])))) if pair[0].size else None,
            }
        )
        pictures.append(Pictures(_shown(pair[0]), _shown(pair[1])))

    steps = []
    for (step, folder), found in by_step.items():
        timestep = expected.timesteps[step] if step < len(expected.timesteps) else None
        steps.append({"step": step + 1, "timestep": timestep, "denoiser": folder, "output_error": estimate(found)})
    image_errors = [own["image_error"] for own in samples if own["image_error"] is not None]
    document = {
        "layout": next(
            (own.layout_name for own in (*components.values(), *quantized.components) if own.layout), "dense"
        ),
        **sampling.summary(len(prompts), expected.step),
        "denoisers": list(judged),
        "output_error": estimate([own["output_error"] for own in samples]),
        "image_error": estimate(image_errors) if image_errors else None,
        "by_step": steps,
        "by_sample": samples,
        "warnings": _warnings(source, quantized, components, originals),
    }
    return document, pictures


def _by_folder(source: Source, quantized: Source, originals: Mapping[str, StreamedDenoiser]) -> dict[str, Component]:
    """The quantized denoisers, by the folders of those that they stand for."""
    if quantized.components[0].folder:
        found = {own.folder: own for own in quantized.components if own.folder in originals}
        if lacking := originals.keys() - found.keys():
            raise InvalidValueError(
                f"{quantized.label}: It has no {min(lacking)}, which {source.label} has. Give its own source."
            )
        return found
    [lone] = quantized.components
    fitting, errors = [], []
    for original in originals.values():
        try:
            fitting.append((original, _stand_in(source, original, lone)))
        except InvalidValueError as error:
            errors.append(error)
    if not fitting:
        raise errors[0]
    if len(fitting) > 1:  # one file does not say which of them it came from, but its values do
        source.fetch()
        quantized.fetch()
        fitting.sort(key=lambda pair: _distance(*pair))
    return {fitting[0][0].folder: lone}


def _stand_in(source: Source, original: StreamedDenoiser, component: Component) -> StreamedDenoiser:
    denoiser = StreamedDenoiser(next(own for own in source.components if own.folder == original.folder), component)
    if extra := denoiser.unused_matrices() - original.unused_matrices():
        raise InvalidValueError(
            f"{denoiser.label}: It has {min(extra)}, which {original.label} lacks. Give its own source."
        )
    return denoiser


def _distance(one: StreamedDenoiser, other: StreamedDenoiser) -> float:
    names, total = [f"{layer}.weight" for layer in one.linears], 0.0
    for name in names[:: max(1, len(names) // _COMPARED_LAYERS)]:
        total += float((read_dense(one.weights[name]).float() - read_dense(other.weights[name])).square().sum())
    return total


def _make_beside(
    pipeline: PromptedPipeline, sample: int, judged: Mapping[str, StreamedDenoiser]
) -> tuple[Any, dict[tuple[int, str], float]]:
    """The source's sample, and by step and folder the error of a quantized denoiser that gets the same inputs."""
    sums: defaultdict[tuple[int, str], Array] = defaultdict(lambda: np.zeros(2))

    def compare(folder: str, _model: Any, arguments: Any, named: Any, output: Any) -> None:
        expected = _values(output, pipeline.denoisers[folder].label)
        actual = _values(judged[folder].model(*arguments, **named), judged[folder].label)
        sums[pipeline.step, folder] += [float((actual - expected).square().sum()), float(expected.square().sum())]

    with ExitStack() as stack:
        for folder in judged:
            model = pipeline.denoisers[folder].model
            stack.enter_context(model.register_forward_hook(functools.partial(compare, folder), with_kwargs=True))
        output = pipeline.make(sample, "np")
    if idle := judged.keys() - {folder for _, folder in sums}:
        raise pipeline.never_ran(min(idle))
    return output, {place: float(np.sqrt(error / max(size, 1e-300))) for place, (error, size) in sums.items()}


def _values(output: Any, label: str) -> torch.Tensor:
    """All that a denoiser returns, which may be a list of pictures, or a video and its sound."""
    tensors = [own for own in tree_leaves(output) if isinstance(own, torch.Tensor) and own.is_floating_point()]
    values = torch.cat([own.flatten().double() for own in tensors])
    if not values.isfinite().all():
        raise InvalidValueError(f"{label}: Its output holds NaN or infinity. Run 'narrowcast check' on it.")
    return values


def _frames(output: Any, label: str) -> Array:
    """As [frames, height, width, colours], from 0 to 1. Empty for a pipeline that makes something else."""
    first = output[0]
    if not isinstance(first, np.ndarray) or first.ndim not in (3, 4) or first.shape[-1] not in (1, 3, 4):
        return np.zeros((0, 0, 0, 3), np.float32)
    if not np.isfinite(first).all():
        raise InvalidValueError(f"{label}: Its pictures hold NaN or infinity. Run 'narrowcast check' on it.")
    frames: Array = first.reshape(-1, *first.shape[-3:]).astype(np.float32)
    return frames / 255 if first.dtype == np.uint8 else frames


def _shown(frames: Array) -> list[Array]:
    numbers = np.linspace(0, len(frames) - 1, min(len(frames), _SHOWN_FRAMES)).round().astype(int)
    return [(frames[number].clip(0, 1) * 255).round().astype(np.uint8) for number in numbers]


def _warnings(
    source: Source, quantized: Source, components: Mapping[str, Component], originals: Mapping[str, StreamedDenoiser]
) -> list[str]:
    warnings = [str(fault) for each in (source, quantized) for fault in each.faults]
    if others := originals.keys() - components.keys():
        warnings.append(
            f"{quantized.label} is judged as the {next(iter(components))}, which its weights are nearest to. "
            f"The source's own {min(others)} ran the other steps."
        )
    for own in source.components:
        if component := components.get(own.folder):
            ours, theirs = (without_quantization(each.files.config) for each in (own, component))
            if changed := [key for key in ours if key in theirs and ours[key] != theirs[key] and key[0] != "_"]:
                warnings.append(
                    f"The two configs differ in {', '.join(changed)}. Both denoisers ran with that of "
                    f"{own.files.label}, so a runtime may do worse with {component.files.label}."
                )
            if any(map(component.model.is_bundled, component.weights)):
                warnings.append(f"Only the denoiser of {quantized.label} is judged, not the models bundled with it.")
    encoders = [own.folder for own in quantized.components if own.is_quantized and own not in components.values()]
    if encoders:
        warnings.append(f"The quantized {' and '.join(encoders)} shows in the pictures, but not in the output error.")
    schemes = [weight.scheme for own in quantized.components for weight in own.weights.values() if weight.scheme]
    if any(scheme.activations != "none" for scheme in schemes):
        warnings.append("These figures and pictures are for the weights. Quantized activations will lose more.")
    return warnings
