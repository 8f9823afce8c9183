"""What one writing command does differently from the others."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Protocol, TypeAlias

from narrowcast.checkpoint.source import Source
from narrowcast.execute.work import WorkStore
from narrowcast.io.locating import Location
from narrowcast.plan.files import Plan
from narrowcast.plan.steps import ComponentPlan

CardWriter: TypeAlias = Callable[[dict[str, Any]], bytes]  # given the run's document


class Refiner(NamedTuple):
    """What replaces a command's plans before a real run."""

    refine: Callable[[list[ComponentPlan], WorkStore], list[ComponentPlan]]
    settings: object  # all that decides its result, besides the plans; None if it always starts over


class Auditor(Protocol):
    """Says, as warnings, what `check` would say."""

    def of_source(self, source: Source) -> list[str]: ...

    def of_output(
        self, plan: Plan, folder: Path, passed: Collection[tuple[str, str]], threads: int
    ) -> tuple[list[str], bool]:
        """And whether it would pass."""


@dataclass(frozen=True)
class Command:
    name: str
    decide: Callable[[Source], list[ComponentPlan]]  # sees headers only
    auditor: Auditor
    card: Callable[[Source, str | None], CardWriter]  # given the source's id on the hub, if the user gave it
    refiner: Callable[[list[ComponentPlan]], Refiner | None] = lambda _: None
    inputs: Collection[Location | None] = ()  # files that it reads besides the source
    summary: Mapping[str, Any] = field(default_factory=dict)  # its own keys of the document, filled in as it runs
