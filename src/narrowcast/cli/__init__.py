"""The `narrowcast` command: arguments in, text or JSON out."""

import ctypes
import gc
import os
import signal
import sys
from typing import NoReturn

from narrowcast.cli.app import app
from narrowcast.cli.terminal import FAILED, fail

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def main() -> NoReturn:
    _tune_process()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    status = run(sys.argv[1:])
    gc.freeze()  # spares the last collection
    sys.exit(status)


def run(arguments: list[str]) -> int:
    try:
        return int(app(arguments or ["--help"], prog_name="narrowcast", standalone_mode=False) or 0)
    except Exception as error:
        # Typer has its own copy of Click in some versions, so its usage errors are known by their method.
        if not hasattr(error, "format_message"):
            raise
        return fail(f"{error.format_message()} Try --help.", FAILED, "--json" in arguments)


def _tune_process() -> None:
    """Settings that a library may not make for its host, and a command may."""
    # File work multiplies no matrices, and idle BLAS threads spin while NumPy loads.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    gc.set_threshold(100_000)  # importing makes many objects and no garbage
    if sys.platform == "linux" and (mallopt := getattr(ctypes.CDLL(None), "mallopt", None)):
        # Otherwise glibc returns each slab's temporary arrays to the kernel, and the next slab faults them in again.
        mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        mallopt(_M_TRIM_THRESHOLD, 128 << 20)
