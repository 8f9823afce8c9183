"""One measure of progress for stages that take different times."""

from collections.abc import Callable

from narrowcast.codec.threads import Progress


class Pace:
    """Work that an interrupted run did is never announced, so that it does not spoil an estimate of the time left."""

    def __init__(self, progress: Progress | None, total: int) -> None:
        self._progress, self._total, self._cost, self._done = progress, total, 0.0, 0

    def stage(self, cost: float) -> Callable[[float], None]:
        """The next stage, which is told its share that is done. All are to be made before the first runs."""
        start, self._cost = self._cost, self._cost + cost

        def advance(share: float) -> None:
            self._done = max(self._done, round(self._total * (start + cost * min(share, 1)) / self._cost))
            if self._progress:
                self._progress(self._done, self._total)

        return advance


def part_of(advance: Callable[[float], None], number: int, count: int) -> Callable[[float], None]:
    """For one of `count` equal parts of a stage."""
    return lambda share: advance((number + share) / count)
