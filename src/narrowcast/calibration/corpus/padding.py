"""Taking the padding out of rows of token ids."""

import itertools
from collections.abc import Callable
from typing import NamedTuple

from narrowcast.calibration.corpus.records import TokenRow

_IGNORED_LABEL = -100
_LONG_RUN = 16  # text hardly ever starts or ends with one token so many times


class SpecialIds(NamedTuple):
    pad: set[int]  # all that people pad with: the pad token, the end tokens, and zero
    first: set[int]  # those that start a text
    last: set[int]  # those that end one


def unpadded(row: TokenRow, special_ids: Callable[[], SpecialIds]) -> list[int]:
    """A mask decides. Without one, padding shows as a run of one id; only then is `special_ids` called."""
    if row.mask is not None:
        return list(itertools.compress(row.ids, row.mask))
    kept: list[int] = []
    end = 0
    for token, run in itertools.groupby(row.ids):
        start, end = end, end + len(list(run))
        kept += [token] * _real_tokens(row, start, end, special_ids)
    return kept


def _real_tokens(row: TokenRow, start: int, end: int, special_ids: Callable[[], SpecialIds]) -> int:
    """How many of a run of equal ids are no padding."""
    token, count = row.ids[start], end - start
    opens, closes = start == 0, end == len(row.ids)
    is_long = count >= _LONG_RUN
    if count == 1 or not (opens or closes or is_long):
        return count
    special = special_ids()
    if opens and closes:
        return 0 if token in special.pad else count
    # Labels also hide the prompt, so they tell padding from text only at the end.
    if closes and row.labels is not None and row.labels[-1] == _IGNORED_LABEL:
        return count - row.labels[start:].count(_IGNORED_LABEL)
    if token in special.pad or (is_long and (opens or closes)):
        marks_text = token in (special.first if opens else special.last)
        return int(marks_text)
    return count
