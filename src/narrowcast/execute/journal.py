"""Which files of an unfinished output are done, so that the same command can go on from there."""

import hashlib
import json
import os
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Literal

from narrowcast.checkpoint.source import Source
from narrowcast.errors import file_errors
from narrowcast.plan.files import Plan
from narrowcast.plan.steps import Step
from narrowcast.version import VERSION

JOURNAL_VERSION = 1
WORK_FOLDER = "work"  # beside the journal, and not its to delete


def files_mark(paths: Iterable[Path]) -> str:
    digest = hashlib.sha256()
    for path in sorted({os.path.realpath(path) for path in paths if path.is_file()}):
        with file_errors(path, "read"):
            status = os.stat(path)
        digest.update(repr((path, status.st_size, status.st_mtime_ns, status.st_ctime_ns)).encode())
    return digest.hexdigest()


def source_mark(source: Source) -> str:
    remote = sorted((file.location, file.size, file.version) for file in source.model_files if file.is_remote)
    return files_mark(source.paths) + (hashlib.sha256(repr(remote).encode()).hexdigest() if remote else "")


def fingerprint(plan: Plan) -> dict[str, object]:
    """All that decides the output's bytes, in parts that can be named when one changes."""
    recipe = hashlib.sha256()
    read_as = [component.layout_name for component in plan.source.components]  # --from-layout changes the values
    recipe.update(repr((read_as, plan.documents, sorted(plan.copies))).encode())
    for shard, steps in plan.shards:
        recipe.update(shard.name.encode() + shard.header)
        for step in steps:
            recipe.update(repr(list(_settings(step))).encode())
    source = source_mark(plan.source)
    return {"journal": JOURNAL_VERSION, "version": VERSION, "source": source, "recipe": recipe.hexdigest()}


def _settings(step: Step) -> Iterator[object]:
    yield step.action, step.scale_group, step.input_maximum, step.row and step.row.tag
    yield step.scheme and (step.scheme.format.name, step.scheme.format.block, step.scheme.format.scale_type.name)
    yield step.encoding and (step.encoding.format.element.name, step.encoding.scale_rule, step.encoding.rounding)
    for importance in step.importance:
        yield importance is not None and hashlib.sha256(importance.tobytes()).hexdigest()
    for weight in step.weight.lineage():
        yield from weight.settings()


class Journal:
    """A line of JSON for the fingerprint, then one for each file that is whole and flushed.

    A file that takes long also gets lines of `[name, numbers]`, for those of its steps that are done and flushed.
    """

    def __init__(self, folder: Path, mark: dict[str, object]) -> None:
        """Takes over, into an empty `folder`, what earlier runs finished in theirs, and deletes the rest."""
        self._folder, self._path, self.mark = folder, folder.with_name("journal"), mark
        self._finished: set[str] = set()
        self._begun: dict[str, set[int]] = {}
        self.resumed = 0
        self.changed: str | None = None  # why earlier work could not be used

        earlier, *lines = self._lines() or [None]
        others = [path for path in folder.parent.glob("*/") if path != folder and path.name != WORK_FOLDER]
        if earlier == mark:
            self._finished = {name for name in lines if isinstance(name, str) and self._take(name, others)}
            for name, numbers in (line for line in lines if isinstance(line, list) and line[0] not in lines):
                if name in self._begun or self._take(name, others):
                    self._begun.setdefault(name, set()).update(numbers)
        elif lines:
            old = earlier if isinstance(earlier, dict) else {}
            differing = [key for key in ("version", "source", "recipe") if old.get(key) != mark[key]]
            self.changed = differing[0] if differing else "version"  # of the journal itself
        # First, so that no journal outlives the files it lists. A shard has its full size from the start, so one that
        # is listed and written again would look finished after a second interruption.
        self._write_anew()
        for path in others:
            shutil.rmtree(path, ignore_errors=True)

    def _take(self, name: str, folders: list[Path]) -> bool:
        for folder in folders:
            if (folder / name).is_file():
                (self._folder / name).parent.mkdir(parents=True, exist_ok=True)
                os.rename(folder / name, self._folder / name)
                return True
        return False

    def _lines(self) -> list[object]:
        found = []
        for line in self._path.read_bytes().splitlines() if self._path.exists() else ():
            try:
                found.append(json.loads(line))
            except ValueError:  # torn by a crash
                continue
        return found

    def has(self, name: str, size: int) -> bool:
        """Whether a file is done. One that is listed but cut is struck out, before it is written again."""
        if name not in self._finished:
            return False
        if (self._folder / name).stat().st_size == size:
            self.resumed += 1
            return True
        self._finished.remove(name)
        self._write_anew()
        (self._folder / name).unlink()
        return False

    def steps_done(self, name: str, size: int) -> set[int]:
        """Of a file that was begun."""
        if name in self._begun and (self._folder / name).stat().st_size != size:
            del self._begun[name]
            self._write_anew()
        self.resumed += name in self._begun
        return set(self._begun.get(name, ()))

    def record(self, name: str, steps: list[int] | None = None) -> None:
        """Without `steps`, the whole file."""
        self._write("ab", name if steps is None else [name, steps])
        if steps is None:
            self._finished.add(name)
            self._begun.pop(name, None)
        else:
            self._begun.setdefault(name, set()).update(steps)

    @property
    def is_worth_keeping(self) -> bool:
        return any(name.endswith((".safetensors", ".gguf")) for name in (*self._finished, *self._begun))

    def _write_anew(self) -> None:
        begun = ([name, sorted(numbers)] for name, numbers in self._begun.items())
        self._write("wb", self.mark, *sorted(self._finished), *begun)

    def _write(self, mode: Literal["wb", "ab"], *values: object) -> None:
        with open(self._path, mode) as stream:
            stream.write(b"".join(b"\n" + json.dumps(value).encode() for value in values))
            stream.flush()
            os.fsync(stream.fileno())
