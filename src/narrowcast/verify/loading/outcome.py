"""What came of giving a checkpoint to a loader."""

from dataclasses import dataclass, field

from narrowcast.errors import NarrowcastError
from narrowcast.formats.bits import Shape


class NotJudgedError(NarrowcastError):
    """The loader cannot be tried here, which is not to say that the checkpoint is wrong."""


@dataclass
class Outcome:
    model_class: str
    has_quantizer: bool = True
    failures: dict[str, str] = field(default_factory=dict)  # each error, by its tensor or layer; "" if none shows

    # By the model's names.
    missing: set[str] = field(default_factory=set)
    misshapen: dict[str, tuple[Shape, Shape]] = field(default_factory=dict)  # as given, and as wanted

    # By the names in the files.
    used: set[str] = field(default_factory=set)  # they have a part in the loaded model
    taken: set[str] = field(default_factory=set)  # the loader had a place for them, and read them
    overwritten: set[str] = field(default_factory=set)
    unopened: set[str] = field(default_factory=set)  # in files that the loader does not look at
    ignored: set[str] = field(default_factory=set)  # the class declares that it does without them
    misread: dict[str, float] = field(default_factory=dict)  # a weight's relative error as the loader decodes it

    @property
    def complaints(self) -> tuple[int, int]:
        """Less is better, among classes that might be the model's."""
        return len(self.failures), len(self.missing) + len(self.misshapen) - len(self.used)
