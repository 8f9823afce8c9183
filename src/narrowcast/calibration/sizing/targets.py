"""What `--target-bits` and `--target-size` ask of a budget."""

from collections.abc import Callable
from typing import Any, Protocol

from narrowcast.calibration.sizing.budget import Budget
from narrowcast.containers import gguf
from narrowcast.errors import InvalidValueError, readable_size
from narrowcast.formats.bits import ceil_div
from narrowcast.recipes.config import QuantConfig


class SizeTarget(Protocol):
    """Making one refuses, from headers, what cannot be met."""

    key: str  # in the run's document
    budget: Budget

    def choose(self) -> tuple[QuantConfig, dict[str, Any]]:
        """Once the budget is measured: the recipe, and what the document says of it."""


class AverageBits:
    key = "target_bits"

    def __init__(self, budget: Budget, bits: float) -> None:
        self.budget, self._bits = budget, bits
        if (least := budget.least_bits / budget.values) > bits:
            raise InvalidValueError(
                f"--target-bits {bits:g} is too few: {budget.narrowest.format_name} throughout takes "
                f"{ceil_div(round(least * 1e6), 1000) / 1000:g}. Give at least that, or a narrower --format."
            )

    def choose(self) -> tuple[QuantConfig, dict[str, Any]]:
        recipe, taken = self.budget.choose(self._bits * self.budget.values)
        if recipe is None:
            raise InvalidValueError(f"The model already fits --target-bits {self._bits:g}. Give fewer.")
        return recipe, {"asked": self._bits, "chosen": round(taken / self.budget.values, 4)}


class WholeSize:
    """`bytes_of` gives the size of all files of the output, under a recipe or under the budget's own plan."""

    key = "target_size"

    def __init__(self, budget: Budget, size: int, bytes_of: Callable[[QuantConfig | None], int]) -> None:
        self.budget, self._size, self._bytes_of = budget, size, bytes_of
        self._fixed = bytes_of(None) - budget.planned_bits // 8
        self._require_room(self._fixed + budget.least_bits // 8)

    def choose(self) -> tuple[QuantConfig, dict[str, Any]]:
        """A mix has a longer config, so the first choice may be a little too large."""
        bits = 8 * (self._size - self._fixed)
        while True:
            recipe, taken = self.budget.choose(bits)
            if recipe is None:
                raise InvalidValueError(f"The model already fits --target-size {readable_size(self._size)}. Give less.")
            if (size := self._bytes_of(recipe)) <= self._size:
                return recipe, {"asked": self._size}
            if taken == self.budget.least_bits:
                self._require_room(size)
            bits = taken - 8 * (size - self._size)

    def _require_room(self, least: int) -> None:
        if least > self._size:
            narrowest, planned = self.budget.narrowest.format_name, self.budget.planned
            other = "" if planned.container is gguf.CONTAINER else ", or choose GGUF, which quantizes the embedding too"
            raise InvalidValueError(
                f"--target-size is too small: with {narrowest} wherever it can be, the output takes {least:,} bytes "
                f"({readable_size(least)}). Give more{other}."
            )
