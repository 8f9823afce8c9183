"""`narrowcast.record_activations`."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from narrowcast.calibration.statistics import require_statistics_path
from narrowcast.extras import require
from narrowcast.io.locating import Location


@contextmanager
def record_activations(model: Any, path: Location, *, overwrite: bool = False) -> Iterator[None]:
    """Measure the inputs of the model's linear layers over the forward passes made inside the `with` block.

    Leaving it saves them to `path`, a .safetensors file for `quantize --activation-stats`.
    """
    torch = require("torch", "Recording activations")
    from narrowcast.calibration.passes.recording import Recorder
    from narrowcast.torch.loading.in_place import require_module

    require_module(model)
    require_statistics_path(path, overwrite)
    recorder = Recorder()
    linears = {name: module for name, module in model.named_modules() if isinstance(module, torch.nn.Linear)}
    with recorder.watching_inputs(linears):
        yield
    statistics = recorder.statistics()
    statistics.cover_experts(list(linears))
    statistics.save(path)
