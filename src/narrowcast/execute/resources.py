"""How many threads work on slabs of what size, within a memory budget."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from narrowcast.codec.tensor import SLAB_VALUES
from narrowcast.codec.threads import thread_count
from narrowcast.errors import InvalidValueError
from narrowcast.execute.slabs import REPACKED_SHARE, slab_rows
from narrowcast.plan.steps import Step
from narrowcast.weights.weight import WHOLE

_INTERPRETER_BYTES = 80_000_000  # Python, NumPy and the libraries, before any weight
_BYTES_PER_STEP = 4000  # its weight, its tensors in both headers, and its line of a dry run
_BYTES_PER_VALUE = 12  # a slab as stored, decoded to float32, encoded and repacked
_LEAST_SLAB_VALUES = 1 << 14
_SHARE_AHEAD, _LEAST_AHEAD, _MOST_AHEAD = 0.75, 1 << 22, 1 << 33
_UNITS = {
    "": 1,
    "k": 1000,
    "m": 1000**2,
    "g": 1000**3,
    "t": 1000**4,
    "ki": 2**10,
    "mi": 2**20,
    "gi": 2**30,
    "ti": 2**40,
}


class Resources(NamedTuple):
    threads: int
    slab_values: int
    warnings: list[str]
    room_ahead: int = 0  # for the source's bytes, where it is read ahead


def parse_size(size: int | str, option: str) -> int:
    match = re.fullmatch(r"(\d{1,18}(?:\.\d+)?)\s*([kmgt]i?|)b?", str(size).strip().lower())
    if not match or (count := int(float(match[1]) * _UNITS[match[2]])) < 1:
        raise InvalidValueError(f"{option} {size!r} is no size. Write it as 500MB, 2GiB or a number of bytes.")
    return count


def fit(steps: Sequence[Step], threads: int | None, max_memory: int, reads_ahead: bool = False) -> Resources:
    plan_bytes = _BYTES_PER_STEP * len(steps)
    # Where the plan leaves no room for one usual slab, tiny slabs would only make the run slow as well.
    is_too_long = plan_bytes > max(max_memory - _INTERPRETER_BYTES - SLAB_VALUES * _BYTES_PER_VALUE, _INTERPRETER_BYTES)
    free = max_memory - _INTERPRETER_BYTES - (0 if is_too_long else plan_bytes)
    room = min(_MOST_AHEAD, max(_LEAST_AHEAD, int(free * _SHARE_AHEAD))) * reads_ahead
    budget = max(0, free - room) // _BYTES_PER_VALUE
    count = thread_count(threads)
    slab_values = max(_LEAST_SLAB_VALUES, min(SLAB_VALUES, budget // count))
    need, neediest = _largest_slab(steps, slab_values)
    count, warnings = max(1, min(count, budget // need)), []
    if need > budget or is_too_long:
        cause = f"{neediest.weight.name} cannot be cut finer" if neediest else "Python itself needs most of that"
        cause = f"the plan for {len(steps):,} weights takes most of that" if is_too_long else cause
        total = (_INTERPRETER_BYTES + plan_bytes + room + count * need * _BYTES_PER_VALUE) // 10**6
        warnings.append(f"Memory may reach {total} MB, more than --max-memory: {cause}.")
    return Resources(count, slab_values, warnings, room)


def _largest_slab(steps: Sequence[Step], slab_values: int) -> tuple[int, Step | None]:
    """Its values, and its step if it is larger than asked for."""
    kinds: dict[object, Step] = {}
    for step in steps:
        weight = step.weight
        if not step.is_flat:
            kinds.setdefault(
                (step.action, weight.shape, weight.transposed, weight.row_step, step.fields_row_step), step
            )
    need, neediest = slab_values, None
    for step in kinds.values():
        # One expert's half of a stack may need the whole expert.
        whole = 2 if step.weight.row_step == WHOLE else 1
        values = whole * slab_rows(step, slab_values) * step.weight.matrix_shape[1] if step.weight.size else 0
        if step.action == "repack" and step.row_step != WHOLE:
            values //= REPACKED_SHARE
        if values > need:
            need, neediest = values, step
    return need, neediest
