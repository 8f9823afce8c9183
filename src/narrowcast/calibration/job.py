"""What calibration adds to one `quantize` run. It imports torch only when there is text to run."""

import math
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from narrowcast.calibration import imatrix, require_torch
from narrowcast.calibration.budget import Budget, Sensitivity
from narrowcast.calibration.diffusion.sampling import Sampling
from narrowcast.calibration.refining import (
    Matrix,
    Refinement,
    attention_modules,
    layers_of,
    mean_squares_of,
    with_cache_scales,
)
from narrowcast.calibration.statistics import Statistics, is_imatrix_path, require_statistics_path, save_bytes
from narrowcast.checkpoint.source import Source
from narrowcast.codec.threads import Progress, thread_count
from narrowcast.errors import InvalidValueError, canonical, file_errors, parse_choice
from narrowcast.execute.job import Refine
from narrowcast.extras import require
from narrowcast.formats.format import TENSOR
from narrowcast.io.destination import Destination
from narrowcast.io.file import SourceFile, json_bytes
from narrowcast.io.locating import Location
from narrowcast.io.occupants import RECIPE_FILE
from narrowcast.models import gguf_roles
from narrowcast.models.names import DENOISERS
from narrowcast.plan.extra_scales import PENDING
from narrowcast.plan.steps import ComponentPlan
from narrowcast.recipes.config import QuantConfig

if TYPE_CHECKING:
    from narrowcast.calibration.diffusion.run import PipelineRun
    from narrowcast.calibration.run import CalibrationRun

WINDOWS, LENGTH = 32, 512
Planner = Callable[[Source, QuantConfig, Mapping[str, float]], list[ComponentPlan]]  # given a recipe and input maxima


@dataclass(frozen=True)
class CalibrationOptions:
    """The keywords of `quantize_checkpoint` that concern calibration."""

    calibrate: Location | None
    calibration_level: str | None
    calibration_windows: int
    calibration_length: int
    activation_stats: Location | None
    save_stats: Location | None
    kv_cache: str | None
    target_bits: float | None
    trust_remote_code: bool
    imatrix: Location | None
    sampling: Sampling

    def check(self, destination: Destination) -> None:
        if self.calibrate is not None and self.activation_stats is not None:
            raise InvalidValueError("--calibrate measures what --activation-stats holds. Give one of them.")
        if self.imatrix is not None and (self.calibrate is not None or self.activation_stats is not None):
            other = "--activation-stats" if self.calibrate is None else "--calibrate"
            raise InvalidValueError(f"--imatrix and {other} both say which inputs matter. Give one of them.")
        given = {
            "--calibration-level": self.calibration_level is not None,
            "--calibration-windows": self.calibration_windows != WINDOWS,
            "--calibration-length": self.calibration_length != LENGTH,
            "--save-stats": self.save_stats is not None,
            **dict.fromkeys(self.sampling.given_flags, True),
        }
        for flag, is_given in given.items():
            if is_given and self.calibrate is None:
                raise InvalidValueError(f"{flag} needs text to run the model on. Pass --calibrate FILE too.")
        bits = self.target_bits
        if bits is not None and not (isinstance(bits, int | float) and 0 < bits < math.inf):
            raise InvalidValueError(f"--target-bits is {bits!r}. Give a positive number, such as 5.0.")
        if self.save_stats is not None:
            path = Path(self.save_stats).expanduser().resolve()
            if path.is_relative_to(destination.path):
                raise InvalidValueError(f"{self.save_stats} would be replaced by the output. Save it elsewhere.")
            require_statistics_path(self.save_stats, destination.overwrite or destination.has_saved(path), True)
        if self.calibrate is not None:
            require_torch("--calibrate")

    def check_for_pipeline(self, label: str) -> None:
        instead = "Give --calibration-samples and --calibration-steps."
        rows = (
            ("--calibration-windows", self.calibration_windows != WINDOWS, instead),
            ("--calibration-length", self.calibration_length != LENGTH, instead),
            ("--kv-cache", canonical(self.kv_cache or "none") != "none", "Leave it out."),
            ("--save-stats NAME.gguf", self.save_stats and is_imatrix_path(self.save_stats), "Name it .safetensors."),
        )
        for flag, is_given, remedy in rows:
            if is_given:
                raise InvalidValueError(f"{label} is a pipeline, and {flag} is for language models. {remedy}")
        require("diffusers", "--calibrate on a pipeline")


class Job:
    """`decide` and `refine` are the two halves that `write_checkpoint` calls."""

    def __init__(
        self,
        settings: CalibrationOptions,
        config: QuantConfig,
        plan: Planner,
        destination: Destination,
        options: Mapping[str, Any],
    ) -> None:
        self._destination = destination
        self._settings, self._config, self._plan, self._options = settings, config, plan, options
        self._level = parse_choice(
            "calibration level", settings.calibration_level or "feedback", ("feedback", "search")
        )
        self._caches = parse_choice("KV-cache type", settings.kv_cache or "none", ("none", "fp8")) == "fp8"
        saved = settings.activation_stats
        self._statistics = Statistics() if saved is None else Statistics.read(saved)
        self._imatrix = {} if settings.imatrix is None else imatrix.read_imatrix(settings.imatrix)
        self._session: CalibrationRun | None = None
        self._pipeline: PipelineRun | None = None
        self._budget: Budget | None = None
        self.summary: dict[str, Any] = {}

    @property
    def has_importance(self) -> bool:
        return self._settings.calibrate is not None or bool(self._statistics.mean_squares or self._imatrix)

    def refiner(self, plans: list[ComponentPlan]) -> Refine | None:
        return self.refine if self.refines(plans) else None

    def refines(self, plans: list[ComponentPlan]) -> bool:
        """Placed weights take their importance with them, and are then written, and resumed, like any others."""
        asked = self._settings.calibrate is not None or self._settings.target_bits is not None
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
        if settings.target_bits is not None:
            quantized = [planned for planned in plans if not planned.untouched]
            if len(quantized) > 1 or self._config.default is None or self._config.rules:
                raise InvalidValueError(
                    "--target-bits chooses the formats of one model. Give one model and no rules, and at most "
                    "the narrowest --format."
                )
            self._budget = Budget(quantized[0], self._config.default, settings.target_bits)
            if self._options.get("dry_run"):  # the one plan that headers cannot give
                source.fetch()
                with tempfile.TemporaryDirectory() as scratch, self._running(Path(scratch), feeds_back=False):
                    return self._within_budget(self._budget)
        return self._finished(plans, {}) if self.has_importance and not self.refines(plans) else plans

    def _open_run(self, source: Source, text: Location) -> dict[str, Any]:
        """Returns what the summary says of it."""
        settings = self._settings
        if source.components[0].folder:
            settings.check_for_pipeline(source.label)
            from narrowcast.calibration.diffusion.run import PipelineRun

            self._pipeline = PipelineRun(source, text, settings.sampling, settings.trust_remote_code)
            return self._pipeline.summary
        from narrowcast.calibration.run import CalibrationRun

        settings.sampling.require_none(source.label)
        sizes = settings.calibration_windows, settings.calibration_length
        self._session = CalibrationRun(source, text, *sizes, settings.trust_remote_code)
        windows, length = self._session.ids.shape
        return {"windows": windows, "length": length}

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
        if self._level == "feedback" or self._caches or settings.save_stats or settings.target_bits:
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
            maxima = dict.fromkeys(self._session.model.linears, PENDING)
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
    def _running(self, scratch: Path, feeds_back: bool) -> Iterator[None]:
        session, progress = self._session, self._options.get("progress")
        with_gradients = feeds_back or self._budget is not None
        total, passes = self._source.weight_bytes, 3 if with_gradients else 1
        if self._pipeline:
            passes = 2 if feeds_back else 1

        def advance(done: float) -> None:
            if progress:
                progress(round(total * min(done / passes, 1)), total)

        run = session or self._pipeline
        with run.running(self._options.get("threads"), advance) if run else nullcontext():
            if self._pipeline:
                self._statistics = self._pipeline.measure()
                self.summary["calibration"] |= self._pipeline.summary
            if session and with_gradients:
                session.measure_gradients(scratch)
            yield

    def _within_budget(self, budget: Budget) -> list[ComponentPlan]:
        measured = self._session.sensitivities if self._session else {}

        def sensitivity(layer: Matrix) -> Sensitivity | None:
            rows, cols = layer.weight.matrix_shape
            if measured:  # a layer that no token reached costs nothing
                return measured.get(layer.weight.layer, Sensitivity(np.zeros(rows), np.zeros(cols)))
            squares = mean_squares_of(budget.planned, layer.weight, self._statistics)
            return None if squares is None else Sensitivity(None, squares)

        recipe, bits = budget.choose(sensitivity)
        if folder := budget.planned.component.folder:
            recipe = QuantConfig(components=((folder, recipe),))
        sizes = {"asked": budget.target_bits, "chosen": round(bits, 4)}
        self.summary["target_bits"] = sizes | {"recipe": recipe.to_dict()}
        return self._planned(recipe)

    def refine(self, plans: list[ComponentPlan], scratch: Path) -> list[ComponentPlan]:
        session, feeds_back = self._session, self._settings.calibrate is not None and self._level == "feedback"
        # Made first, because it reads each weight and names any that is not finite.
        refinements = self._refinements(plans, scratch)
        with self._running(scratch, feeds_back):
            if self._budget:
                plans = self._within_budget(self._budget)
                refinements = self._refinements(plans, scratch)
                with file_errors(scratch, "write"):
                    (scratch / RECIPE_FILE).write_bytes(json_bytes(self.summary["target_bits"]["recipe"]))
                self._source.side_files[RECIPE_FILE] = SourceFile.local(scratch / RECIPE_FILE)
            if session:
                attentions = self._attentions(plans[0]) if self._caches or self._settings.save_stats else []
                self._statistics = session.measure(attentions, refinements[0] if feeds_back else None)
            if self._pipeline and feeds_back:
                by_folder = {plans[number].component.folder: own for number, own in refinements.items()}
                self._pipeline.feed_back(by_folder, self._statistics)
        if self._settings.save_stats is not None:
            self._save(plans[0], self._settings.save_stats)
        return self._finished(list(plans), refinements)

    def _save(self, planned: ComponentPlan, path: Location) -> None:
        if not is_imatrix_path(path):
            self._statistics.save(path, self._destination.note_saved)
            return
        assert self._session is not None and self._settings.calibrate is not None
        means, text = imatrix.from_statistics(planned, self._statistics), Path(self._settings.calibrate).name
        save_bytes(path, imatrix.imatrix_bytes(means, text, *self._session.ids.shape), self._destination.note_saved)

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

    def _refinements(self, plans: list[ComponentPlan], scratch: Path) -> dict[int, Refinement]:
        """By the number of the plan."""
        if self._pipeline:
            chosen = [n for n, planned in enumerate(plans) if planned.component.folder in self._pipeline.chosen]
            return {n: Refinement(plans[n], scratch / str(n)) for n in chosen}
        if not self.has_importance or (self._is_placed(plans) and not self._needs_whole_layers(plans[0])):
            return {}
        return {n: Refinement(planned, scratch / str(n)) for n, planned in enumerate(plans) if not planned.untouched}

    def _needs_whole_layers(self, planned: ComponentPlan) -> bool:
        is_pending = any(step.input_maximum == PENDING for step in planned.steps)
        return bool(self._session) and (self._level == "feedback" or is_pending)

    def writing_progress(self) -> Progress | None:
        """After a model has run, the bar is full and writing is quick."""
        return self._options.get("progress") if self._settings.calibrate is None else None


def _warned(plans: list[ComponentPlan], *warnings: str) -> list[ComponentPlan]:
    """On the first that changes, since a lone file leaves out the rest of a pipeline."""
    first = next((planned for planned in plans if not planned.untouched), plans[0])
    return [planned.with_warnings(*warnings) if planned is first else planned for planned in plans]
