"""The NumPy definition of the arithmetic, and the choice of a native back end that gives the same bytes."""

import functools
import os

from narrowcast.errors import naming_errors, parse_choice
from narrowcast.kernels import reference
from narrowcast.kernels._codec import targets
from narrowcast.kernels.native import NativeKernels
from narrowcast.kernels.spec import Kernels

# What this processor can run, slowest first.
AVAILABLE: dict[str, Kernels] = {"reference": reference} | {
    name: NativeKernels(target) for name, target in targets().items()
}


def active_name() -> str:
    return _chosen(os.environ.get("NARROWCAST_KERNELS"))


def active() -> Kernels:
    return AVAILABLE[active_name()]


@functools.cache
def _chosen(forced: str | None) -> str:
    with naming_errors("NARROWCAST_KERNELS"):
        return parse_choice("kernels for this processor", forced, AVAILABLE) if forced else list(AVAILABLE)[-1]
