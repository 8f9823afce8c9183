"""A pipeline and its calibration prompts, and the passes that are made over them."""

import copy
import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from narrowcast.calibration.diffusion.denoiser import Room, StreamedDenoiser
from narrowcast.calibration.diffusion.pipeline import Interrupted, PromptedPipeline, denoisers_of
from narrowcast.calibration.diffusion.prompts import read_prompts
from narrowcast.calibration.diffusion.sampling import Sampling
from narrowcast.calibration.drivers.language import fast_dtype, pick_device
from narrowcast.calibration.passes.feedback import input_metric, round_matrix
from narrowcast.calibration.passes.metric import gram
from narrowcast.calibration.passes.recording import Recorder
from narrowcast.calibration.refining import Refinement, layers_of
from narrowcast.calibration.statistics import Statistics
from narrowcast.checkpoint.source import Source
from narrowcast.errors import InvalidValueError, naming_errors
from narrowcast.io.locating import Location
from narrowcast.plan.extra_scales import PENDING
from narrowcast.plan.steps import ComponentPlan
from narrowcast.torch.loading.live_weights import read_dense

SAMPLES = 16
# Neighbouring steps give a layer nearly the same inputs. Each prompt starts at another, so that all are covered.
_STEP_STRIDE = 4
GRAM_BYTES = 4 << 30  # of one pass


@dataclass
class _Gram:
    matrix: torch.Tensor
    rows: int = 0


class PipelineRun:
    """Making one reads the prompts and the headers, and no weight."""

    def __init__(self, source: Source, prompts: Location, sampling: Sampling, trust_remote_code: bool) -> None:
        self.denoisers, self._sampling, self._trust = denoisers_of(source), sampling, trust_remote_code
        texts = read_prompts(prompts, sampling.samples or SAMPLES)
        self._pipeline = PromptedPipeline(source, self.denoisers, texts, sampling)
        self._device = pick_device()
        is_narrow = all(own.dtype == "BF16" for own in source.components if own.folder in self.denoisers)
        self._dtype = fast_dtype(self._device) if is_narrow else torch.float32
        # By their names in the statistics, which tell one denoiser's from another's.
        self._linears = {
            f"{folder}.{layer}": module
            for folder, denoiser in self.denoisers.items()
            for layer, module in denoiser.linears.items()
        }
        self.chosen: list[str] = []
        self.warnings: list[str] = []
        self._calls: dict[str, list[Any]] = {}  # the arguments of some of each denoiser's calls
        self._advance: Callable[[float], None] = lambda _: None

    @property
    def identity(self) -> object:
        return self._pipeline.prompts, self._sampling, str(self._dtype)

    @property
    def summary(self) -> dict[str, Any]:
        return self._sampling.summary(len(self._pipeline.prompts), self._pipeline.step or self._sampling.steps)

    @property
    def layers(self) -> list[str]:
        """Those of all its models, so that `choose` is the one to refuse static scales that cannot be measured."""
        components = self._pipeline.source.components
        return [own.prefix + weight.layer for own in components for weight in own.weights.values()]

    def choose(self, plans: Sequence[ComponentPlan]) -> None:
        """Note which denoisers these plans quantize."""
        for planned in plans:
            folder, layers = planned.component.folder, layers_of(planned)
            if layers and folder in self.denoisers:
                self._require_own_names(self.denoisers[folder], [own.weight.name for own in layers.values()])
                self.chosen.append(folder)
            elif any(step.input_maximum == PENDING for step in planned.steps):
                raise InvalidValueError(
                    f"{planned.component.files.label}: Only denoisers are calibrated, so it can have no static "
                    "activation scales. Give it other activations in the recipe, or leave it dense."
                )
            elif any(step.encoding for step in planned.steps):
                self.warnings.append(f"Only denoisers are calibrated, so {folder} is quantized without data.")
        if not self.chosen:
            raise InvalidValueError(
                f"{self._pipeline.source.label}: Only denoisers are calibrated, and none is to be quantized. "
                "Leave out --calibrate."
            )

    @staticmethod
    def _require_own_names(denoiser: StreamedDenoiser, names: list[str]) -> None:
        if strange := [name for name in names if name not in denoiser.weights]:
            raise InvalidValueError(
                f"{denoiser.label}: diffusers has another name for {strange[0]}, so its inputs cannot be measured. "
                "Start from the pipeline as diffusers saves it."
            )

    @contextmanager
    def running(self, threads: int | None, advance: Callable[[float], None]) -> Iterator[None]:
        """`advance` is told how many of the two stages, measuring and feeding back, are done."""
        before, self._advance = torch.get_num_threads(), advance
        torch.set_num_threads(threads or before)
        try:
            yield
        finally:
            torch.set_num_threads(before)

    def measure(self) -> Statistics:
        """Make every sample, and watch every step."""
        pipeline, recorder, room = self._pipeline, Recorder(), Room(self._device)
        for denoiser in self.denoisers.values():
            denoiser.load(self._dtype, room)
        pipeline.load(self._dtype, room, self._trust)
        count = len(pipeline.prompts)
        stride = min(_STEP_STRIDE, count)

        def keep(folder: str, _model: Any, arguments: Any, named: Any) -> None:
            calls = self._calls.setdefault(folder, [])
            if pipeline.step % stride == sample % stride:
                calls.append(tree_map_only(torch.Tensor, torch.Tensor.cpu, copy.deepcopy((arguments, named))))

        with recorder.watching_inputs(self._linears), ExitStack() as stack:
            for folder in self.chosen:
                hook = functools.partial(keep, folder)
                stack.enter_context(self.denoisers[folder].model.register_forward_pre_hook(hook, with_kwargs=True))
            for sample in range(count):
                pipeline.make(sample, "latent")
                for folder in self.chosen:
                    if folder not in self._calls:
                        raise pipeline.never_ran(folder)
                self._advance((sample + 1) / count)
        return recorder.statistics()

    def feed_back(self, refinements: dict[str, Refinement], statistics: Statistics) -> None:
        """Round the layers that were reached, as many at a time as have Gram matrices that fit in memory."""
        passes = []
        for folder, refinement in refinements.items():
            # The statistics are in the order in which the layers run, so early passes need only the first blocks.
            reached = [name.partition(".")[2] for name in statistics.maxima if name.startswith(f"{folder}.")]
            layers = [layer for layer in reached if layer in refinement.layers and not refinement.kept(layer)]
            passes += [(folder, batch) for batch in _batches(layers, self.denoisers[folder])]
        for done, (folder, layers) in enumerate(passes, 1):
            refinement, grams = refinements[folder], self._grams(self.denoisers[folder], layers)
            for layer in layers:
                found, encoder = grams.pop(layer), refinement.encoders[layer]
                if found.rows:  # else it is an expert that only other steps reached
                    with naming_errors(f"{folder}.{layer}"):
                        weight = read_dense(refinement.layers[layer].weight).to(self._device, torch.float32)
                        metric = input_metric(found.matrix, found.rows, encoder.encoding.format)
                        refinement.keep(layer, round_matrix(weight, encoder, metric))
            self._advance(1 + done / len(passes))

    def _grams(self, denoiser: StreamedDenoiser, layers: list[str]) -> dict[str, _Gram]:
        widths = {layer: denoiser.linears[layer].in_features for layer in layers}
        grams = {layer: _Gram(torch.zeros(width, width, device=self._device)) for layer, width in widths.items()}
        waiting: set[str] = set()

        def watch(layer: str, _module: Any, arguments: tuple[Any, ...], named: dict[str, Any]) -> None:
            if layer in grams:
                rows = next(iter((*arguments, *named.values()))).reshape(-1, widths[layer])
                grams[layer].matrix += gram(rows)
                grams[layer].rows += len(rows)
                waiting.discard(layer)
            elif not waiting:
                raise Interrupted

        with ExitStack() as stack, torch.no_grad():
            for layer, module in denoiser.linears.items():
                stack.enter_context(module.register_forward_pre_hook(functools.partial(watch, layer), with_kwargs=True))
            for call in self._calls[denoiser.folder]:
                arguments, named = tree_map_only(torch.Tensor, lambda own: own.to(self._device), copy.deepcopy(call))
                waiting.update(layers)
                with suppress(Interrupted):
                    denoiser.model(*arguments, **named)
        return grams


def _batches(layers: list[str], denoiser: StreamedDenoiser) -> list[list[str]]:
    batches: list[list[str]] = []
    left = 0
    for layer in layers:
        size = 4 * denoiser.linears[layer].in_features ** 2
        if size > left:
            batches.append([])
            left = GRAM_BYTES
        batches[-1].append(layer)
        left -= size
    return batches
