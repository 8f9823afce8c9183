"""`narrowcast.check_checkpoint`, which joins the checks of files with a trial in transformers."""

from typing import Any

from narrowcast.codec.threads import Progress
from narrowcast.extras import require
from narrowcast.io.locating import Location
from narrowcast.verify.check.command import run_check
from narrowcast.verify.check.serving import Serving
from narrowcast.verify.loading.trial import TrialLoader


def check_checkpoint(
    src: Location,
    *,
    runtime: str | None = None,
    tp: int | None = None,
    gpu: str | None = None,
    load: bool = False,
    from_layout: str | None = None,
    threads: int | None = None,
    progress: Progress | None = None,
) -> dict[str, Any]:
    """Read every tensor, and return the document that `narrowcast check --json` prints.

    With `load`, also give the tensors to the installed transformers' loader, without holding the model in memory.
    """
    serving, loader = Serving.of(runtime, tp, gpu), _transformers() if load else None
    return run_check(src, serving, from_layout=from_layout, threads=threads, progress=progress, loader=loader)


def _transformers() -> TrialLoader:
    require("torch", "--load")
    version = require("transformers", "--load").__version__
    from narrowcast.torch.integrations.trial_load import try_loading

    return TrialLoader("transformers", version, try_loading)
