"""Replacing a checkpoint file by file, in a folder whose other contents must never move.

The moves are written down first, so that any later run can undo them.
"""

import json
import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from narrowcast.io.disk import flush
from narrowcast.io.listing import PARAMS, PIPELINE_INDEX, PROJECTOR, series_of

RECORD = "exchange"
_VERSION = 1
ASIDE = "replaced"


def exchange(folder: Path, leaving: Iterable[str], staged: Path, arriving: Iterable[str]) -> None:
    """Configs leave first and arrive last, so no loader opens a model that is half of one and half of the other."""
    staging = staged.parent
    leaving, arriving = sorted(leaving, key=rank_of, reverse=True), sorted(arriving, key=rank_of)
    draft = staging / f"{RECORD}.draft"
    marks = {name: mark_of(staged / name) for name in arriving}
    draft.write_text(json.dumps({"version": _VERSION, "staged": staged.name, "leaving": leaving, "arriving": marks}))
    flush(draft)
    os.rename(draft, staging / RECORD)
    flush(staging)
    for name in leaving:
        _move(folder, staging / ASIDE, name)
    for name in arriving:
        _move(staged, folder, name)
    for parent in {(folder / name).parent for name in arriving} | {folder}:
        flush(parent)
    os.unlink(staging / RECORD)
    flush(staging)


def undo(folder: Path, staging: Path) -> None:
    """Put back the old checkpoint, if an exchange was begun and not finished. What its owner has restored stays."""
    if not (staging / RECORD).exists():
        return
    record = json.loads((staging / RECORD).read_bytes())
    for name, mark in reversed(record["arriving"].items()):
        if mark_of(folder / name) == mark and not os.path.lexists(staging / record["staged"] / name):
            _move(folder, staging / record["staged"], name)
    for name in reversed(record["leaving"]):
        if os.path.lexists(staging / ASIDE / name) and not os.path.lexists(folder / name):
            _move(staging / ASIDE, folder, name)
    os.unlink(staging / RECORD)


def mark_of(path: Path) -> list[int] | None:
    """What a rename keeps, and no other file of that name has."""
    status = path.lstat() if os.path.lexists(path) else None
    return status and [status.st_size, status.st_mtime_ns]


def rank_of(name: str) -> int:
    """Higher for the files by which a loader finds the others."""
    own = name.rpartition("/")[2]
    if own.lower().endswith(".gguf") and not own.startswith(PROJECTOR):
        return int(series_of(own) is None or "-00001-of-" in own)
    return 3 if name == PIPELINE_INDEX else 2 * (own in ("config.json", PARAMS))


def _move(origin: Path, target: Path, name: str) -> None:
    (target / name).parent.mkdir(parents=True, exist_ok=True)
    os.rename(origin / name, target / name)
    with suppress(OSError):  # a folder that this has emptied
        for parent in Path(name).parents[:-1]:
            os.rmdir(origin / parent)
