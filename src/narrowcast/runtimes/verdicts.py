"""Which architectures passed their runtime's real loader, and in what, as `tests/sweep.py` recorded it."""

from collections.abc import Iterator

import msgspec

from narrowcast.formats.format import Format
from narrowcast.layouts.layout import Layout
from narrowcast.layouts.registry import rows_for
from narrowcast.layouts.row import by_activations
from narrowcast.models import roles
from narrowcast.models.tables import all_rows, look_up

FILE_NAME = "verdicts.jsonl"
# Beside each format, two more things are tried in a layout: several formats, and dense layers inside the blocks.
MIXED, SKIPPED = "mixed", "skipped"
# After a format's name, where stacks of experts fail if they are quantized and are therefore left dense.
WITHOUT_EXPERTS = "without experts"
ZERO_POINTS = "with zero points"  # likewise
# After a format's name, where a rule gives it to the output head, or to the token embedding.
TABLES = {roles.HEAD: "head", roles.EMBEDDING: "embedding"}


class Verdicts(msgspec.Struct, omit_defaults=True):
    kind: str  # `model_type`, or a family's key
    runtime: str
    version: str
    passed: list[str] = []  # cases
    failed: dict[str, str] = {}  # by case: what the judge saw, where no rule foresees it
    foreseen: dict[str, str] = {}  # and the words of the rule, where one does. Other variants may have passed
    unbuilt: str = ""  # why no tiny model could be judged
    layers: list[str] = []  # for a diffusion model: the kinds of layer that were quantized in cases that passed
    modules: list[str] = []  # and, if given, the outermost modules of all its matrices


def case_of(layout: str, what: str) -> str:
    return f"{layout} {what}"


def are_usual_activations(layout: Layout, format: Format, activations: str) -> bool:
    return activations == next(iter(by_activations(rows_for(layout, format))), activations)


def with_activations(format: str, activations: str) -> str:
    """For those that are not the format's default."""
    return f"{format} activations {activations}"


def verdicts_of(kind: str, runtime: str) -> Verdicts | None:
    return look_up("narrowcast.runtimes", FILE_NAME, Verdicts, kind=kind, runtime=runtime)


def all_verdicts() -> Iterator[Verdicts]:
    return all_rows("narrowcast.runtimes", FILE_NAME, Verdicts)
