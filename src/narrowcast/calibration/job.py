"""What calibration adds to one `quantize` run. It imports torch only when there is text to run."""

import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from narrowcast.calibration import imatrix
from narrowcast.calibration.advice import advice_for
from narrowcast.calibration.options import CalibrationOptions
from narrowcast.calibration.pace import Pace
from narrowcast.calibration.refining import (
    Refinement,
    attention_modules,
    layers_of,
    mean_squares_of,
    with_cache_scales,
)
from narrowcast.calibration.samples_file import is_self
from narrowcast.calibration.sizing.choosing import bytes_of_notes, meet, target_for
from narrowcast.calibration.sizing.targets import SizeTarget
from narrowcast.calibration.statistics import Statistics, is_imatrix_path, save_bytes
from narrowcast.checkpoint.source import Source
from narrowcast.checkpoint.transforms import folded, record_bytes
from narrowcast.codec.threads import thread_count
from narrowcast.errors import InvalidValueError, file_errors
from narrowcast.execute.command import Refiner
from narrowcast.execute.journal import source_mark
from narrowcast.execute.resources import parse_size
from narrowcast.execute.work import WorkStore
from narrowcast.formats.format import TENSOR
from narrowcast.io.destination import Destination
from narrowcast.io.file import SourceFile, json_bytes
from narrowcast.io.file_kinds import TRANSFORMS_FILE
from narrowcast.io.locating import Location
from narrowcast.io.occupants import RECIPE_FILE
from narrowcast.models import gguf_roles
from narrowcast.models.names import DENOISERS
from narrowcast.plan.extra_scales import PENDING
from narrowcast.plan.files import lay_out
from narrowcast.plan.steps import ComponentPlan
from narrowcast.recipes.config import QuantConfig

if TYPE_CHECKING:
    from narrowcast.calibration.diffusion.run import PipelineRun
    from narrowcast.calibration.run import CalibrationRun

Planner = Callable[[Source, QuantConfig, Mapping[str, float]], list[ComponentPlan]]  # given a recipe and input maxima


class Job:
    """`decide` and `refine` are the two halves that `write_checkpoint` calls."""

    def __init__(
        self,
        settings: CalibrationOptions,
        config: QuantConfig,
        plan: Planner,
        destination: Destination,
        options: Mapping[str, Any],
        shared: Path | None = None,
    ) -> None:
        """In the folder `shared`, runs on one source and text keep what does not depend on their formats."""
        self._destination, self._shared = destination, shared
        self._settings, self._config, self._plan, self._options = settings, config, plan, options
        self._level, self._caches = settings.level, settings.caches
        saved = settings.activation_stats
        self._statistics = Statistics() if saved is None else Statistics.read(saved)
        self._imatrix = {} if settings.imatrix is None else imatrix.read_imatrix(settings.imatrix)
        self._session: CalibrationRun | None = None
        self._pipeline: PipelineRun | None = None
        self._target: SizeTarget | None = None
        self.summary: dict[str, Any] = {}

    @property
    def has_importance(self) -> bool:
        return self._settings.calibrate is not None or bool(self._statistics.mean_squares or self._imatrix)

    def refiner(self, plans: list[ComponentPlan]) -> Refiner | None:
        run, own = self._session or self._pipeline, self._settings
        choices = (
            self._level,
            own.smoothing_mode,
            own.target_bits,
            own.target_size,
            own.trust_remote_code,
            own.save_stats is None,
        )
        return Refiner(self.refine, run and (run.identity, choices)) if self.refines(plans) else None

    def refines(self, plans: list[ComponentPlan]) -> bool:
        """Placed weights take their importance with them, and are then written, and resumed, like any others."""
        asked = self._settings.calibrate is not None or self._settings.has_target
        return asked or (self.has_importance and not self._is_placed(plans))

    def _is_placed(self, plans: list[ComponentPlan]) -> bool:
        """A pipeline's first model may be a text encoder, which says nothing of its denoisers."""
        return bool(plans[0].placement) and (bool(self._imatrix) or not plans[0].component.folder)

    def decide(self, source: Source) -> list[ComponentPlan]:
        settings, self._source = self._settings, source
        if settings.calibrate is not None:
            self.summary["calibration"] = {"level": self._level} | self._open_run(source, settings.calibrate)
        self._statistics = self._statistics_for(source)
        plans = self._planned(self._config)
        if self._imatrix:
            self._statistics = imatrix.to_statistics(plans[0], self._imatrix)
            self._require_own_imatrix(plans[0])
        if settings.save_stats is not None and is_imatrix_path(settings.save_stats):
            imatrix.placement_of(plans[0])  # refuses before the long work
        if self._session:
            self._session.model.require_linears(layers_of(plans[0]))
        elif self._pipeline:
            self._pipeline.choose(plans)
        elif self._statistics.mean_squares and not self._imatrix:
            self._require_own_statistics(plans)
        if settings.calibrate is not None and all(map(self._changes_nothing, plans)):
            plans = _warned(
                plans,
                "The search level changes nothing here, since no row's or block's scale is searched for. "
                "Pass --calibration-level feedback, or --scale-rule search where the format has such scales.",
            )
        if self._session and source.located.streams and source.is_remote:
            plans = _warned(plans, "Calibrating fetches the weights about ten times. A copy on this disk is quicker.")
        if settings.has_target:
            self._target = self._target_for(plans)
            if self._options.get("dry_run"):  # the one plan that headers cannot give
                source.fetch()
                with tempfile.TemporaryDirectory() as scratch, self._running(plans, WorkStore(Path(scratch, "work"))):
                    return self._within_target(self._target)
        if not self.has_importance and (advice := advice_for(plans)):
            self.summary["calibration_advice"] = advice
        return self._finished(plans, {}) if self.has_importance and not self.refines(plans) else plans

    def _open_run(self, source: Source, text: Location) -> dict[str, Any]:
        """Returns what the summary says of it."""
        settings = self._settings
        if source.components[0].folder:
            settings.check_for_pipeline(source.label)
            if source.located.streams:
                raise InvalidValueError(f"{source.label}: diffusers runs a pipeline only from this disk. Download it.")
            from narrowcast.calibration.diffusion.run import PipelineRun

            self._pipeline = PipelineRun(source, text, settings.sampling, settings.trust_remote_code)
            return self._pipeline.summary
        from narrowcast.calibration.run import CalibrationRun

        settings.sampling.require_none(source.label)
        sizes = settings.windows, settings.calibration_length
        self._session = CalibrationRun(source, text, *sizes, settings.trust_remote_code)
        windows, length = self._session.text.shape
        return {"windows": windows, "length": length, "own_samples": is_self(text)}

    def _statistics_for(self, source: Source) -> Statistics:
        """A pipeline's also serve one of its denoisers alone."""
        component, folders = source.components[0], self._statistics.denoisers
        if component.folder or not folders or not component.model.is_diffusion:
            return self._statistics
        if any(weight.layer in self._statistics.maxima for weight in component.weights.values()):
            return self._statistics
        # Two denoisers of one pipeline have the same layers, so only their folders tell them apart.
        own = source.located.folder.absolute().name
        if own in folders:
            return self._statistics.within(own)
        if own in DENOISERS:  # they are another's, which is refused once the layers are known
            return self._statistics
        if len(folders) > 1:
            raise InvalidValueError(
                f"{self._settings.activation_stats}: It has statistics of {' and '.join(folders)}, and nothing says "
                f"which {source.label} is. Put the model in a folder of that name, or give the whole pipeline."
            )
        return self._statistics.within(folders[0])

    def _require_own_imatrix(self, planned: ComponentPlan) -> None:
        names = [weight.name for weight in imatrix.placement_of(planned).weights if len(weight.shape) > 1]
        # One that was made with other tensors fused, or with a tied head, may still be this model's.
        if strange := sorted(self._imatrix.keys() - names):
            depth = max(map(gguf_roles.block_of, names))
            if (
                len(strange) * 2 > len(self._imatrix)
                or gguf_roles.block_of(max(strange, key=gguf_roles.block_of)) > depth
            ):
                raise InvalidValueError(
                    f"{self._settings.imatrix}: It has {len(strange)} tensors that the model lacks, such as "
                    f"{strange[-1]}. Give an importance matrix that was made for this model."
                )

    def _changes_nothing(self, planned: ComponentPlan) -> bool:
        settings = self._settings
        if self._level == "feedback" or self._caches or settings.save_stats or settings.has_target:
            return False
        encodings = (step.encoding for step in planned.steps if step.encoding)
        searches = any(encoding.search.offsets and encoding.format.block != TENSOR for encoding in encodings)
        return not searches and not any(step.input_maximum == PENDING for step in planned.steps)

    def _require_own_statistics(self, plans: list[ComponentPlan]) -> None:
        layers = [(planned, layer.weight) for planned in plans for layer in layers_of(planned).values()]
        found = [mean_squares_of(planned, weight, self._statistics) for planned, weight in layers]
        if layers and all(squares is None for squares in found):
            raise InvalidValueError(
                f"{self._settings.activation_stats}: It names layers such as {min(self._statistics.mean_squares)}, "
                f"and none that is to be quantized, such as {layers[0][1].layer}. Measure them on this model."
            )

    def _planned(self, config: QuantConfig) -> list[ComponentPlan]:
        maxima = self._statistics.maxima
        if self._session:
            # All of them, so that `require_linears` is the one to refuse those that cannot be measured.
            layers = [weight.layer for weight in self._source.components[0].weights.values()]
            maxima = dict.fromkeys([*layers, *self._session.model.linears], PENDING)
        elif self._pipeline:
            maxima = dict.fromkeys(self._pipeline.layers, PENDING)
        plans = self._plan(self._source, config, maxima)
        if self._caches:
            pending = {f"{module}.{kind}": 1.0 for module in self._attentions(plans[0]) for kind in "kv"}
            plans[0] = with_cache_scales(plans[0], pending or self._statistics.cache_maxima)
        return plans

    def _attentions(self, planned: ComponentPlan) -> list[str]:
        return list(self._session.model.parents_of(attention_modules(planned))) if self._session else []

    @contextmanager
    def _running(self, plans: list[ComponentPlan], store: WorkStore) -> Iterator[None]:
        """Does what comes before choosing formats."""
        settings, threads = self._settings, self._options.get("threads")
        pace = Pace(self._options.get("progress"), self._source.weight_bytes)
        if self._pipeline:
            stages = 2 if settings.feeds_back else 1
            advance = pace.stage(1)
            with self._pipeline.running(threads, lambda done: advance(done / stages)):
                self._statistics = self._pipeline.measure()
                self.summary["calibration"] |= self._pipeline.summary
                yield
        elif self._session:
            with self._session.running(threads, store):
                shared = None
                if self._shared:
                    shared = WorkStore(self._shared, {"source": source_mark(self._source)}, self._session.identity)
                rounds_inputs = any(step.scheme and step.scheme.activations != "none" for step in plans[0].steps)
                has_use = rounds_inputs or settings.has_target or settings.smoothing_mode == "on"
                self._session.prepare(settings, has_use and self._smooths(plans), pace, self._save_samples, shared)
                yield
        else:
            yield

    def _save_samples(self, data: bytes) -> None:
        if self._settings.save_samples is not None and not self._options.get("dry_run"):
            save_bytes(self._settings.save_samples, data, self._destination.note_saved)

    def _smooths(self, plans: list[ComponentPlan]) -> bool:
        """One file has no place for the record, and two records cannot be told apart."""
        has_place = not (self._destination.lone or plans[0].placement or TRANSFORMS_FILE in self._source.side_files)
        keeps_cache_scales = bool(plans[0].cache_steps) and not self._caches  # the source's, which would go stale
        is_wanted = self._settings.feeds_back and self._settings.smoothing_mode != "off"
        return is_wanted and has_place and not keeps_cache_scales

    def _target_for(self, plans: list[ComponentPlan]) -> SizeTarget:
        shard_size = self._options.get("shard_size")

        def bytes_of(recipe: QuantConfig | None) -> int:
            own = self._planned(recipe) if recipe else plans
            plan = lay_out(self._source, own, self._destination, shard_size and parse_size(shard_size, "--shard-size"))
            smoothing = self._settings.smoothing_mode if self._smooths(own) else "off"
            return plan.output_bytes + (0 if self._destination.lone else bytes_of_notes(own[0], recipe, smoothing))

        return target_for(plans, self._config, self._settings, bytes_of)

    def _within_target(self, target: SizeTarget) -> list[ComponentPlan]:
        survey = self._session.survey if self._session else None
        self._config, self.summary[target.key] = meet(target, survey, self._statistics)
        return self._planned(self._config)

    def refine(self, plans: list[ComponentPlan], store: WorkStore) -> list[ComponentPlan]:
        # Made first, because it reads each weight and names any that is not finite.
        settings, refinements = self._settings, self._refinements(plans, store)
        with self._running(plans, store):
            if self._target:
                plans = self._within_target(self._target)
                refinements = self._refinements(plans, store)
                if not self._destination.lone:
                    self._add_side_file(store, RECIPE_FILE, json_bytes(self._config.to_dict()))
            if self._session:
                plans, refinements = self._fit(self._session, plans, refinements, store)
            elif self._pipeline and settings.feeds_back:
                by_folder = {plans[number].component.folder: own for number, own in refinements.items()}
                self._pipeline.feed_back(by_folder, self._statistics)
            if self._pipeline and settings.save_stats is not None:
                self._save(plans[0], settings.save_stats)
        if settings.calibrate is not None:
            self.summary["calibration"]["resumed"] = store.was_resumed
        return self._finished(list(plans), refinements)

    def _fit(
        self,
        session: "CalibrationRun",
        plans: list[ComponentPlan],
        refinements: dict[int, Refinement],
        store: WorkStore,
    ) -> tuple[list[ComponentPlan], dict[int, Refinement]]:
        settings, weights = self._settings, self._source.components[0].weights
        attentions = self._attentions(plans[0]) if self._caches or settings.save_stats else []
        folds = session.smooth(plans[0], settings.smoothing_mode == "on") if self._smooths(plans) else []
        if settings.smoothing_mode == "on" and not folds:
            session.warnings.append(
                "Nothing is smoothed. That takes 512 tokens or more, and a place where it leaves the model as it is."
            )
        if folds and settings.save_stats is not None:  # they are to serve the source
            self._statistics = session.measure(attentions, None)
            self._save(plans[0], settings.save_stats)
        changed = folded(weights, folds)
        if folds:
            weights |= changed
            plans = self._planned(self._config)
            refinements = self._refinements(plans, store)
            self._add_side_file(store, TRANSFORMS_FILE, record_bytes(folds))
        self.summary["calibration"]["smoothed_layers"] = len({name for fold in folds for name in fold.readers})
        self._statistics = session.measure(attentions, refinements[0] if settings.feeds_back else None, changed)
        if not folds and settings.save_stats is not None:
            self._save(plans[0], settings.save_stats)
        self._statistics.maxima |= session.limits
        return plans, refinements

    def _add_side_file(self, store: WorkStore, name: str, data: bytes) -> None:
        with file_errors(store.folder, "write"):
            (store.folder / name).write_bytes(data)
        self._source.side_files[name] = SourceFile.local(store.folder / name)

    def _save(self, planned: ComponentPlan, path: Location) -> None:
        if not is_imatrix_path(path):
            self._statistics.save(path, self._destination.note_saved)
            return
        assert self._session is not None and self._settings.calibrate is not None
        means, text = imatrix.from_statistics(planned, self._statistics), Path(self._settings.calibrate).name
        save_bytes(path, imatrix.imatrix_bytes(means, text, *self._session.text.shape), self._destination.note_saved)

    def _finished(self, plans: list[ComponentPlan], refinements: dict[int, Refinement]) -> list[ComponentPlan]:
        run = self._session or self._pipeline
        unreached, warnings = [], list(run.warnings) if run else []
        for number, refinement in refinements.items():
            plans[number], own = refinement.finish(self._statistics, thread_count(self._options.get("threads")))
            unreached += [plans[number].component.prefix + layer for layer in own] if self._pipeline else own
            self.summary.setdefault("calibration", {"level": "search"})["unreached"] = unreached
        if self._is_placed(plans) and self.has_importance:
            means = self._imatrix or imatrix.from_statistics(plans[0], self._statistics)
            plans[0], lacking = imatrix.with_importance(plans[0], means)
            unreached = self.summary.setdefault("calibration", {"level": "search"})["unreached"] = unreached or lacking
        if unreached:
            warnings.append(self._warning_of(unreached))
        if self._caches:
            plans[0] = with_cache_scales(plans[0], self._statistics.cache_maxima)
        return _warned(plans, *warnings)

    def _warning_of(self, unreached: list[str]) -> str:
        layers = f"{len(unreached)} layers, such as {unreached[0]}"
        if self._settings.calibrate is None:
            return f"The statistics lack {layers}. They are quantized without data."
        if self._pipeline:
            return f"No step ran {layers}. They are quantized without data."
        return (
            f"No token reached {layers}. They are quantized without data; an expert's static scale is the widest of "
            "its siblings'. More varied text may reach them."
        )

    def _refinements(self, plans: list[ComponentPlan], store: WorkStore) -> dict[int, Refinement]:
        """By the number of the plan."""
        if self._pipeline:
            chosen = [n for n, planned in enumerate(plans) if planned.component.folder in self._pipeline.chosen]
            return {n: Refinement(plans[n], store, n) for n in chosen}
        if not self.has_importance or (self._is_placed(plans) and not self._needs_whole_layers(plans[0])):
            return {}
        return {n: Refinement(planned, store, n) for n, planned in enumerate(plans) if not planned.untouched}

    def _needs_whole_layers(self, planned: ComponentPlan) -> bool:
        is_pending = any(step.input_maximum == PENDING for step in planned.steps)
        return bool(self._session) and (self._level == "feedback" or is_pending)


def _warned(plans: list[ComponentPlan], *warnings: str) -> list[ComponentPlan]:
    """On the first that changes, since a lone file leaves out the rest of a pipeline."""
    first = next((planned for planned in plans if not planned.untouched), plans[0])
    return [planned.with_warnings(*warnings) if planned is first else planned for planned in plans]
