"""A language model and its calibration text, and the passes that are made over them."""

import functools
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress

import numpy as np
import torch

from narrowcast.calibration.drivers.attention import quick_attention
from narrowcast.calibration.drivers.batches import Followers, batches_of
from narrowcast.calibration.drivers.language import StreamedModel, load_config, refusing, running_dtype
from narrowcast.calibration.drivers.own_samples import FOR_CALIBRATION
from narrowcast.calibration.drivers.resuming import SavedPass
from narrowcast.calibration.drivers.text import Text
from narrowcast.calibration.drivers.tokenizer import Tokenizer
from narrowcast.calibration.options import CalibrationOptions
from narrowcast.calibration.pace import Pace, part_of
from narrowcast.calibration.passes.paired import PairedPass
from narrowcast.calibration.passes.recording import Recorder
from narrowcast.calibration.passes.smoothing import Smoother
from narrowcast.calibration.passes.survey import Survey
from narrowcast.calibration.refining import Refinement, layers_of
from narrowcast.calibration.samples_file import samples_bytes
from narrowcast.calibration.statistics import Statistics
from narrowcast.checkpoint.source import Source
from narrowcast.checkpoint.transforms import Fold, parse_record, record_bytes
from narrowcast.errors import InvalidValueError, NarrowcastError, first_line
from narrowcast.execute.work import WorkStore
from narrowcast.formats.bits import Array
from narrowcast.io.locating import Location
from narrowcast.plan.steps import ComponentPlan
from narrowcast.torch.layers.input_rounding import InputRounding
from narrowcast.weights.rescaled import Rescaled

_FLAGS = ("--calibration-windows", "--calibration-length")
_SAMPLING_COST, _SURVEY_COST, _FEEDBACK_COST = 3, 2.5, 5  # in the time of one forward pass
_Watching = Callable[[], AbstractContextManager[None]]


class CalibrationRun:
    """Making one reads the text and the headers, and no weight."""

    def __init__(self, source: Source, text: Location, windows: int, length: int, trust_remote_code: bool) -> None:
        config = load_config(source, trust_remote_code)
        self.text = Text(text, Tokenizer(source, config, trust_remote_code), windows, length, windows, _FLAGS)
        dtype = running_dtype(source)
        self.model = StreamedModel(source, config, dtype, trust_remote_code)
        self._exact_model = functools.partial(StreamedModel, source, config, torch.float32, trust_remote_code)
        self.survey = Survey()
        self.limits: dict[str, float] = {}  # the largest inputs that static scales are to hold, where they were fitted
        self.warnings: list[str] = []

    @property
    def identity(self) -> object:
        """An interrupted run goes on only if this is the same."""
        return self.text.identity, str(self.model.dtype)

    @contextmanager
    def running(self, threads: int | None, store: WorkStore) -> Iterator[None]:
        before, self._store = torch.get_num_threads(), store
        torch.set_num_threads(threads or before)
        try:
            yield
        finally:
            torch.set_num_threads(before)

    def prepare(
        self,
        options: CalibrationOptions,
        may_smooth: bool,
        pace: Pace,
        save_samples: Callable[[bytes], None],
        shared: WorkStore | None,
    ) -> None:
        """Get the text, and the gradients if they are needed. No format changes them, so runs may share their store."""
        with_gradients, store = options.feeds_back or options.has_target, shared or self._store
        writing, surveying = pace.stage(_SAMPLING_COST * self.text.is_own), pace.stage(_SURVEY_COST * with_gradients)
        self._advance = pace.stage(_FEEDBACK_COST if options.feeds_back else 1)
        self._ids = self.text.ids(lambda: self.model, FOR_CALIBRATION, store, writing)
        if options.save_samples is not None:
            save_samples(samples_bytes(self._ids.tolist(), self.text.tokenizer.decode))
        self.model.rehearse(self._ids)
        try:
            if with_gradients:  # half of the windows are enough to tell which directions of an output matter
                with quick_attention(self.model):
                    self.survey.measure(self.model, self._ids[::2], store, may_smooth or bool(shared), surveying)
        except (NarrowcastError, MemoryError, torch.OutOfMemoryError):
            raise
        except Exception as error:  # model code may raise anything
            cause = first_line(error)
            self.warnings.append(f"This model gives no gradients ({cause}), so only its inputs guide calibration.")

    def smooth(self, planned: ComponentPlan, everywhere: bool) -> list[Fold]:
        """Unless `everywhere`, for the inputs whose rounding depends on their channels' sizes. That of FP8 does not."""
        widths = dict.fromkeys(layers_of(planned), 1) if everywhere else {}
        for layer, rounding in _roundings(planned).items():
            if everywhere or rounding.format.element.integer or rounding.format.element.bits < 8:
                widths[layer] = rounding.format.block[1] or 1
        if not widths:
            return []
        if saved := self._store.get("folds"):
            return parse_record(saved["record"].tobytes(), str(self._store.folder))
        with refusing(self.model.label):
            smoother = Smoother(planned.component.weights, self.survey, widths)
            folds = smoother.choose(self._exact_model(), self._ids[:4, :8])
        self._store.put("folds", {"record": np.frombuffer(record_bytes(folds), np.uint8)})
        return folds

    def measure(
        self, attentions: Collection[str], refinement: Refinement | None, changed: Mapping[str, Rescaled] | None = None
    ) -> Statistics:
        """One pass over the text, with the `changed` weights. With a `refinement`, it also quantizes each layer."""
        recorder, model, changed = Recorder(), self.model, changed or {}
        caches = functools.partial(recorder.watching_caches, model.parents_of(attentions))
        with torch.no_grad(), refusing(model.label, RuntimeError), model.substituting(changed), quick_attention(model):
            if refinement:
                findings = self._feed_back(recorder, caches, refinement, changed)
            else:
                findings = self._record(recorder, caches)
        for found in findings:
            recorder.add(found)
        statistics = recorder.statistics()
        statistics.cover_experts(list(model.linears))
        return statistics

    def _record(self, recorder: Recorder, caches: _Watching) -> list[dict[str, Array]]:
        model, findings, batches = self.model, [], batches_of(self.model, self._ids)
        for number, ids in enumerate(batches):
            saved = SavedPass(model, ids, self._store, f"inputs-{number}", part_of(self._advance, number, len(batches)))
            with caches(), recorder.watching_inputs(model.linears), saved.running(lambda _: recorder.take()):
                model.run_blocks(ids)
            findings += saved.findings
        return findings

    def _feed_back(
        self, recorder: Recorder, caches: _Watching, refinement: Refinement, changed: Mapping[str, Rescaled]
    ) -> list[dict[str, Array]]:
        model, followers = self.model, Followers(self.model, self._ids, self._store)

        def gram(layer: str) -> torch.Tensor | None:
            matrix = self.survey.gram(layer)
            if matrix is not None and (weight := changed.get(f"{layer}.weight")):
                order, factors = map(torch.from_numpy, weight.rows)
                matrix = matrix[order[:, None], order] / factors[:, None] / factors
            return None if matrix is None else matrix.to(model.device)

        saved = SavedPass(model, self._ids, self._store, "feedback", self._advance, followers.have_reached)
        followers.start_at(saved.skipped)
        paired = PairedPass(model, followers, refinement, _roundings(refinement.planned), gram, recorder.observe)
        for found in saved.findings:
            paired.add(found)
        with caches(), saved.running(lambda states: paired.take(states) | recorder.take()):
            paired.run()
        for found in saved.findings:
            paired.add(found)
        self.limits = paired.limits
        return saved.findings


def _roundings(planned: ComponentPlan) -> dict[str, InputRounding]:
    """Of the layers whose inputs the runtime will round, in a way that we can simulate."""
    roundings, layout = {}, planned.layout.name if planned.layout else None
    for layer, (_, step) in layers_of(planned).items():
        if step.scheme and step.scheme.activations != "none" and not step.scheme.format.rotation:
            with suppress(InvalidValueError):
                roundings[layer] = InputRounding.of(*step.scheme, layout)
    return roundings
