"""A language model and its calibration text, and the passes that are made over them."""

import itertools
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np
import torch

from narrowcast.calibration.budget import Sensitivity
from narrowcast.calibration.drivers.language import StreamedModel, fast_dtype, load_config, pick_device, refusing
from narrowcast.calibration.drivers.text import Tokens
from narrowcast.calibration.passes.feedback import gram
from narrowcast.calibration.passes.gradients import backpropagate
from narrowcast.calibration.passes.paired import PairedPass
from narrowcast.calibration.passes.recording import Recorder
from narrowcast.calibration.refining import Refinement
from narrowcast.calibration.statistics import Statistics
from narrowcast.checkpoint.source import Source
from narrowcast.errors import NarrowcastError, file_errors
from narrowcast.io.locating import Location

_FLAGS = ("--calibration-windows", "--calibration-length")


class CalibrationRun:
    """Making one reads the text and the headers, and no weight."""

    def __init__(self, source: Source, text: Location, windows: int, length: int, trust_remote_code: bool) -> None:
        config = load_config(source, trust_remote_code)
        self.ids = Tokens(text, source, config, trust_remote_code).windows(windows, length, windows, _FLAGS)
        dtype = fast_dtype(pick_device()) if source.components[0].dtype == "BF16" else torch.float32
        self.model = StreamedModel(source, config, dtype, trust_remote_code)
        self.sensitivities: dict[str, Sensitivity] = {}
        self.warnings: list[str] = []
        self._grams: dict[str, Path] = {}

    @contextmanager
    def running(self, threads: int | None, advance: Callable[[float], None]) -> Iterator[None]:
        """`advance` is told, after each block, how many passes over the model are done."""
        before, calls = torch.get_num_threads(), itertools.count(1)
        torch.set_num_threads(threads or before)
        try:
            self.model.rehearse(self.ids)
            self.model.after_block = lambda: advance(next(calls) / len(self.model.blocks))
            yield
        finally:
            torch.set_num_threads(before)

    def measure_gradients(self, scratch: Path) -> None:
        """On half of the windows, which is enough to tell which directions of an output matter."""

        def observe(layer: str, inputs: torch.Tensor, gradients: torch.Tensor) -> None:
            squares = gradients.float().square()
            sizes = squares.sum(dim=1, keepdim=True)
            if not 0 < float(total := sizes.sum()) < float("inf"):
                return
            columns = (sizes.T / total) @ inputs.float().square()
            self.sensitivities[layer] = Sensitivity(squares.sum(dim=0).cpu().numpy(), columns[0].cpu().numpy())
            # Wide outputs feed a gate, which leaves little in common between them.
            if 2 * gradients.shape[1] <= min(len(gradients), 4 * inputs.shape[1]):
                matrix = gram(gradients / sizes.clamp(min=1e-30) ** 0.25)  # so that no few tokens decide
                self._grams[layer] = path = scratch / f"gradients-{len(self.sensitivities)}.npy"
                with file_errors(path, "write"):
                    np.save(path, matrix.bfloat16().view(torch.int16).cpu().numpy())

        try:
            with file_errors(scratch, "write"):
                backpropagate(self.model, self.ids[::2], self.model.linears, observe, scratch)
        except (NarrowcastError, MemoryError, torch.OutOfMemoryError):
            raise
        except Exception as error:  # model code may raise anything
            self.sensitivities, self._grams = {}, {}
            cause = str(error).partition("\n")[0].rstrip(".")
            self.warnings.append(f"This model gives no gradients ({cause}), so only its inputs guide calibration.")

    def measure(self, attentions: Collection[str], refinement: Refinement | None) -> Statistics:
        """One pass over the text. With a `refinement`, it also quantizes each layer that it reaches."""
        recorder, model = Recorder(), self.model
        with ExitStack() as stack, torch.no_grad(), refusing(model.label, RuntimeError):
            stack.enter_context(recorder.watching_caches(model.parents_of(attentions)))
            if refinement:
                PairedPass(model, refinement.encoders, self._gram, recorder.observe, refinement.keep).run(self.ids)
            else:
                stack.enter_context(recorder.watching_inputs(model.linears))
                model.run_blocks(self.ids)
        statistics = recorder.statistics()
        statistics.cover_experts(list(model.linears))
        return statistics

    def _gram(self, layer: str) -> torch.Tensor | None:
        if layer not in self._grams:
            return None
        return torch.from_numpy(np.load(self._grams[layer])).view(torch.bfloat16).to(self.model.device, torch.float32)
