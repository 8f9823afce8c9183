"""The `narrowcast` command: arguments in, text or JSON out."""

import gc
import os
import signal
import sys
from typing import NoReturn

from narrowcast.cli.app import app
from narrowcast.cli.terminal import FAILED, fail


def main() -> NoReturn:
    # Nothing here multiplies matrices, and idle BLAS threads spin while NumPy loads.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    gc.set_threshold(100_000)  # importing makes many objects and no garbage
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
