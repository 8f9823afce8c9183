"""Comparing a smoothed checkpoint with one that is not, by smoothing that in the same way."""

from dataclasses import replace

from narrowcast.checkpoint.source import Source
from narrowcast.checkpoint.transforms import folded, folds_of
from narrowcast.errors import InvalidValueError


def bring_into_one_basis(expected: Source, actual: Source) -> list[str]:
    """Changes the weights of the side that has no record. Returns the warnings."""
    ours, theirs = folds_of(expected), folds_of(actual)
    if ours == theirs:
        return []
    if ours and theirs:
        return ["The two sides are smoothed in different ways, so their weights differ. Compare each with its source."]
    plain, smoothed = (actual, expected) if ours else (expected, actual)
    weights, counterparts = plain.components[0].weights, smoothed.components[0].weights
    try:
        changed = folded(weights, ours or theirs)
    except InvalidValueError as error:
        return [f"{smoothed.label} is smoothed, which cannot be done to {plain.label}. {error}"]
    for name, weight in changed.items():
        other = counterparts.get(name)
        is_dense = other is not None and not other.was_quantized
        weights[name] = replace(weight, dtype=other.dtype) if other and is_dense else weight
    return [
        f"{smoothed.label} is smoothed. Its record was applied to {len(changed):,} tensors of {plain.label} "
        "before comparing."
    ]
