"""Printing. Whatever came from a file or a user stays text: no markup is read and no escape gets through."""

import json
import math
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TextIO

from narrowcast.errors import NarrowcastError, NoFormatError, printable

FAULT_FOUND, FAILED, INTERRUPTED = 1, 2, 130


def say(lines: Iterable[str], stream: TextIO | None = None) -> None:
    _write("".join(printable(line) + "\n" for line in lines), stream or sys.stdout)


def _write(text: str, stream: TextIO) -> None:
    encoding = stream.encoding or "utf-8"
    try:
        stream.write(text.encode(encoding, "backslashreplace").decode(encoding))
        stream.flush()
    except BrokenPipeError:  # as under `| head`: the reader has what it wanted
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def table(rows: Sequence[Sequence[object]], indent: str = "  ") -> list[str]:
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return [(indent + "  ".join(map(str.ljust, row, widths))).rstrip() for row in cells]


def fail(message: str, status: int, as_json: bool) -> int:
    say([f"error: {message}"], sys.stderr)
    if as_json:
        _write(json.dumps({"error": message, "exit_status": status}) + "\n", sys.stdout)
    return status


def finish(
    work: Callable[[], dict[str, Any]], render: Callable[[dict[str, Any]], list[str]], as_json: bool, quiet: bool
) -> int:
    """Do a command's work, print its document, and return the exit status: 1 if the document is not "ok"."""
    if quiet or not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    try:
        document = work()
    except KeyboardInterrupt as error:
        advice = _notes(error) or " Run the same command again; finished shards and calibration are kept."
        return fail(f"Interrupted.{advice}", INTERRUPTED, as_json)
    except NoFormatError as error:
        say([f"error: {error.headline}", *table(error.rows)], sys.stderr)
        if as_json:
            failure = {"error": str(error), "exit_status": FAILED, "suggestions": error.suggestions}
            _write(json.dumps(failure) + "\n", sys.stdout)
        return FAILED
    except NarrowcastError as error:
        return fail(f"{error}{_notes(error.__cause__)}", FAILED, as_json)
    except MemoryError:
        return fail("Out of memory. Give fewer --threads or a smaller --max-memory.", FAILED, as_json)
    except Exception as error:
        if os.environ.get("NARROWCAST_DEBUG"):
            raise
        advice = "This is a bug in narrowcast; set NARROWCAST_DEBUG=1 for the traceback, and please report it."
        return fail(f"{type(error).__name__}: {error}. {advice}", FAILED, as_json)
    if as_json:
        _write(json.dumps(document, indent=2) + "\n", sys.stdout)
    else:
        say([] if quiet else render(document))
        say((f"warning: {warning}" for warning in document.get("warnings", ())), sys.stderr)
    return 0 if document.get("ok", True) else FAULT_FOUND


def _notes(error: BaseException | None) -> str:
    return "".join(f" {note}" for note in getattr(error, "__notes__", ()))


@contextmanager
def progress_bar(title: str, quiet: bool, runs_model: bool = False) -> Iterator[Callable[[int, int], object] | None]:
    """A callback that draws a bar on stderr, or None where that is no terminal."""
    if quiet or not sys.stderr.isatty():
        yield None
        return
    from rich import progress
    from rich.console import Console

    amounts: list[progress.ProgressColumn] = [progress.DownloadColumn(), progress.TransferSpeedColumn()]
    options: dict[str, Any] = {"console": Console(stderr=True), "transient": True}
    if runs_model:  # one block may take minutes
        amounts, options["speed_estimate_period"] = [progress.TaskProgressColumn()], math.inf
    bar = progress.Progress(title, progress.BarColumn(), *amounts, progress.TimeRemainingColumn(), "left", **options)

    def advance(done: int, total: int) -> None:
        if not bar.task_ids:  # not before, since a download draws its own bars
            bar.add_task(title, total=total)
            bar.start()
        bar.update(bar.task_ids[0], completed=done)

    try:
        yield advance
    finally:
        if bar.task_ids:
            bar.stop()
