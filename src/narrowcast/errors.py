"""The errors narrowcast raises. Each message names the file or tensor, the cause and the way out."""

import difflib
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_MOST_LISTED = 20


class NarrowcastError(Exception):
    """Base of every error that narrowcast raises on purpose."""


class InvalidValueError(NarrowcastError, ValueError):
    """An argument, an option or a weight has a value that cannot be used."""


class NoFormatError(InvalidValueError):
    """No format was named. `suggestions` has `format`, `bytes`, `runtimes` and `why` for each."""

    def __init__(self, label: str, suggestions: list[dict[str, Any]]) -> None:
        self.suggestions = suggestions
        self.headline = "Give either --format or --recipe. " + (
            f"These suit {label}:" if suggestions else "'narrowcast formats' lists them."
        )
        self.rows = [
            (f"--format {own['format']}", readable_size(own["bytes"]), ", ".join(own["runtimes"]), own["why"])
            for own in suggestions
        ]
        super().__init__(self.headline + "".join(f" {flag} ({'; '.join(rest)})." for flag, *rest in self.rows))

    def __reduce__(self) -> tuple[object, ...]:
        return InvalidValueError, self.args


class CheckpointError(NarrowcastError, ValueError):
    """A checkpoint is damaged, contradicts itself, or is of a kind that cannot be read."""


class FileError(NarrowcastError):
    """The disk or the cluster failed, so the same command may succeed later."""


def first_line(error: BaseException) -> str:
    """Of another library's message, to stand inside one of ours."""
    return str(error).strip().partition("\n")[0].rstrip(". ")


@dataclass(frozen=True)
class Fault:
    """Something wrong with a checkpoint. A reader collects faults, so that all of them can be reported at once."""

    code: str
    subject: str
    cause: str
    remedy: str
    fatal: bool = True  # the weights cannot be trusted
    may_be_sound: bool = False  # we cannot judge the file, which is not to say that it is wrong
    spares_headers: bool = False  # names, shapes and sizes are known all the same

    def __str__(self) -> str:
        return f"{self.subject}: {self.cause} {self.remedy}"


class FaultError(CheckpointError):
    def __init__(self, fault: Fault) -> None:
        super().__init__(fault)
        self.fault = fault


class BadCodesError(CheckpointError):
    """Stored bytes that decode to nothing. Whoever reads the tensor knows its name."""

    def __init__(self, cause: str, remedy: str = "Download the model again.") -> None:
        super().__init__(f"{cause} {remedy}")
        self.cause, self.remedy = cause, remedy

    def __reduce__(self) -> tuple[object, ...]:
        return CheckpointError, self.args  # a cluster's worker sends the message alone


def printable(text: object) -> str:
    """Text from a file or a user, with whatever could steer a terminal or reorder a line spelled out."""
    return _UNPRINTABLE.sub(lambda match: match[0].encode("unicode_escape").decode(), str(text))


def some_of(names: Sequence[str], most: int = 30) -> str:
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more or "none"


def canonical(name: str) -> str:
    """The spelling under which option values are compared: case and -/_ never matter."""
    return name.strip().lower().replace("_", "-")


def parse_choice(what: str, given: object, valid: Iterable[str], listed: str = "") -> str:
    """The valid name that `given` spells, or an error that suggests the nearest. `listed` stands for a long list."""
    names = {canonical(name): name for name in valid}
    spelled = canonical(str(given))
    if spelled in names:
        return names[spelled]
    is_long = len(names) > _MOST_LISTED
    nearest = [f"'{names[own]}'" for own in difflib.get_close_matches(spelled, names, n=3 if is_long else 1)]
    hint = f" Did you mean {' or '.join(nearest)}?" if nearest else ""
    rest = listed if is_long and listed else f"Choose from: {some_of(list(names.values()), _MOST_LISTED)}."
    raise InvalidValueError(f"Unknown {what} {given!r}.{hint} {rest}")


@contextmanager
def naming_errors(subject: object) -> Iterator[None]:
    """Put the name of a file or tensor before any error of ours raised inside."""
    try:
        yield
    except NarrowcastError as error:
        if subject and not isinstance(error, FaultError):  # a fault names its own
            error.args = (f"{subject}: {error}",)
        raise


@contextmanager
def file_errors(path: object, verb: str) -> Iterator[None]:
    """Turn an operating-system error into one of ours."""
    try:
        yield
    except OSError as error:
        remedies = {
            "read": "Check the path and its permissions.",
            "write": "Free some space, or choose an output in a folder that you can write to.",
        }
        raise FileError(f"Cannot {verb} {path}: {error.strerror or error}. {remedies[verb]}") from error


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"


def readable_size(count: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if count < 999.95:
            return f"{count:.0f} B" if unit == "B" else f"{count:.1f} {unit}"
        count /= 1000
    return f"{count:.2f} TB"
