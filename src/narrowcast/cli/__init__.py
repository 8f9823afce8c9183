"""The `narrowcast` command: arguments in, text or JSON out."""

import os
import signal
import sys
from typing import NoReturn

from narrowcast.cli.app import app
from narrowcast.cli.terminal import FAILED, fail


def main() -> NoReturn:
    # Nothing here multiplies matrices, and idle BLAS threads spin while NumPy loads.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    sys.exit(run(sys.argv[1:]))


def run(arguments: list[str]) -> int:
    try:
        return int(app(arguments or ["--help"], prog_name="narrowcast", standalone_mode=False) or 0)
    except Exception as error:
        # Typer has its own copy of Click in some versions, so its usage errors are known by their method.
        if not hasattr(error, "format_message"):
            raise
        return fail(f"{error.format_message()} Try --help.", FAILED, "--json" in arguments)
