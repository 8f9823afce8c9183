"""`narrowcast.list_models`: which architecture is verified in which runtime."""

import difflib
from collections.abc import Collection
from typing import Any

from narrowcast.errors import InvalidValueError, canonical
from narrowcast.models.gguf.verified import all_verified
from narrowcast.runtimes.diffusion.evidence import family_verdicts
from narrowcast.runtimes.evidence import READ, RUN
from narrowcast.runtimes.judge import RUNTIMES
from narrowcast.runtimes.rules import llama_cpp
from narrowcast.runtimes.verdicts import Verdicts, all_verdicts


def list_models(model_type: str | None = None) -> list[dict[str, Any]]:
    """For each `model_type`, or just the one given: the runtimes that were run or read for it, and what came of it."""
    cells: dict[str, list[dict[str, Any]]] = {}
    for row in sorted(all_verdicts(), key=lambda row: list(RUNTIMES).index(row.runtime)):
        cells.setdefault(row.kind, []).append(_judged(row))
    for runtime in RUNTIMES.values():
        for kind in runtime.read_for:
            cells.setdefault(kind, []).append(_cell(runtime.name, READ, runtime.version))
        for kind in dict.fromkeys(row.kind for row in all_verified()) if runtime.runs_gguf_rows else ():
            cells.setdefault(kind, []).append(_judged(llama_cpp.verdicts_for(kind, runtime.name)))
        for row in family_verdicts(runtime.name) if runtime.has_family_table else ():
            cells.setdefault(row.kind, []).append(_judged(row))
    picked = sorted(cells) if model_type is None else [_known(model_type, cells)]
    return [{"model_type": kind, "runtimes": cells[kind]} for kind in picked]


def _known(model_type: str, kinds: Collection[str]) -> str:
    for kind in kinds:
        if canonical(kind) == canonical(model_type):
            return kind
    near = difflib.get_close_matches(model_type.lower(), kinds)
    hint = f"Did you mean {' or '.join(near)}? " if near else ""
    raise InvalidValueError(
        f"No runtime is verified for the model type '{model_type}'. {hint}'narrowcast models' lists the types, "
        "and 'narrowcast check --load' tries a checkpoint of any other."
    )


def _cell(runtime: str, how: str | None, version: str) -> dict[str, Any]:
    return {"runtime": runtime, "how": how, "version": version or None, "loads": [], "fails": [], "detail": None}


def _judged(row: Verdicts) -> dict[str, Any]:
    if row.unbuilt:
        return _cell(row.runtime, None, row.version) | {"detail": f"No tiny model could be judged: {row.unbuilt}"}
    fails = []
    for case, cause in (row.foreseen | row.failed).items():
        fails.append({"case": case, "detail": cause, "in_some_variants": case in row.passed})
    return _cell(row.runtime, RUN, row.version) | {"loads": row.passed, "fails": fails}
