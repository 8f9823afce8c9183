"""`narrowcast.release_checkpoint`: several formats of one model, checked, scored, described and perhaps pushed."""

import hashlib
import os
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Unpack

from narrowcast.api.check import check_checkpoint
from narrowcast.api.quantize import quantizing
from narrowcast.calibration import require_torch
from narrowcast.calibration.evaluate import LENGTH, WINDOWS, evaluate_checkpoint
from narrowcast.calibration.pace import Pace
from narrowcast.calibration.samples_file import is_self
from narrowcast.checkpoint.lora import LoraSpec
from narrowcast.checkpoint.source import Source, open_source
from narrowcast.errors import InvalidValueError, NarrowcastError, naming_errors
from narrowcast.execute.command import Command
from narrowcast.execute.job import WriteOptions, write_checkpoints
from narrowcast.execute.journal import files_mark, source_mark
from narrowcast.io.locating import Location, locate
from narrowcast.io.remote import stores
from narrowcast.io.remote.store_output import destination_for
from narrowcast.publishing import pushing
from narrowcast.publishing.commands import listed
from narrowcast.publishing.folders import Edition, Folder, describe, folders_for
from narrowcast.publishing.origin import Origin, names_of
from narrowcast.publishing.record import Made, ReleaseRecord
from narrowcast.version import VERSION


def release_checkpoint(
    src: Location,
    out: Location,
    formats: str | Sequence[str],
    *,
    calibrate: Location | None = None,
    calibration_level: str | None = None,
    calibration_windows: int | None = None,
    calibration_length: int | None = None,
    imatrix: Location | None = None,
    skip: str | Sequence[str] = (),
    lora: LoraSpec | Sequence[LoraSpec] = (),
    gpu: str | None = None,
    trust_remote_code: bool = False,
    eval_text: Location | None = None,
    eval_windows: int | None = None,
    eval_length: int | None = None,
    push: str | None = None,
    private: bool = False,
    **options: Unpack[WriteOptions],
) -> dict[str, Any]:
    """Write each format below `out`, and return the document that `narrowcast release --json` prints.

    `formats` is a list of names, or one text with commas between them.
    """
    start = time.perf_counter()
    sizes = {"calibration_windows": calibration_windows, "calibration_length": calibration_length}
    making: dict[str, Any] = {
        "calibrate": calibrate,
        "calibration_level": calibration_level,
        **sizes,
        "imatrix": imatrix,
    }
    making |= {"skip": skip, "lora": lora, "gpu": gpu, "trust_remote_code": trust_remote_code}
    making = {key: value for key, value in making.items() if value is not None}
    scoring = {"eval_text": eval_text, "eval_windows": eval_windows, "eval_length": eval_length}
    if destination_for(out, False).lone:
        raise InvalidValueError(f"{out}: A release has several files. Name a folder.")
    root = str(out).rstrip("/") if stores.is_address(out) else os.path.realpath(Path(out).expanduser())
    _require_usable(root, scoring, push, private)

    source = open_source(src, options.get("from_layout"), locate(src, options.get("stream", False))).require_sound()
    folders, warnings = folders_for(formats, root, names_of(source, options.get("base_model"))[1], push)
    release = _Release(source, root, folders, making, scoring, options)
    documents = release.make()
    outputs = [output for folder in folders for output in folder.outputs]
    report: dict[str, Any] = {"command": "release", "source": source.label, "output": root, "eval": None, "pushed": []}
    if not options.get("dry_run"):
        with release.record.working(root):
            release.write()
            warnings += release.score() + release.publish(private)
        report |= {"eval": release.scores, "pushed": release.pushed}
    for output in outputs:
        warnings += [f"{output.format}: {warning}" for warning in documents[output]["warnings"]]
    return report | {
        "dry_run": bool(options.get("dry_run")),
        "ok": all(documents[output].get("passes_check", True) for output in outputs),
        "outputs": [documents[output] for output in sorted(outputs, key=lambda output: output.number)],
        "seconds": round(time.perf_counter() - start, 3),
        "warnings": warnings,
    }


def _require_usable(root: str, scoring: dict[str, Any], push: str | None, private: bool) -> None:
    text = scoring["eval_text"]
    for flag, value in (("--eval-windows", scoring["eval_windows"]), ("--eval-length", scoring["eval_length"])):
        if value is not None and text is None:
            raise InvalidValueError(f"{flag} needs text to score on. Pass --eval-text self too.")
    if text is not None:
        require_torch("--eval-text")
        if not is_self(text) and not Path(text).expanduser().exists():
            raise InvalidValueError(f"--eval-text {text} does not exist. Give a file of text, or 'self'.")
    if private and push is None:
        raise InvalidValueError("--private is for the repositories that --push makes. Pass --push OWNER too.")
    if push is not None and stores.is_address(root):
        raise InvalidValueError(f"--push uploads from this disk, and {root} is not on it. Name a local folder.")


@dataclass
class _Release:
    source: Source
    root: str
    folders: list[Folder]
    making: dict[str, Any]  # keywords of `quantize_checkpoint`
    scoring: dict[str, Any]
    options: WriteOptions

    def __post_init__(self) -> None:
        self.record, self.outputs = ReleaseRecord(self.root), [own for folder in self.folders for own in folder.outputs]
        self.documents: dict[Edition, dict[str, Any]] = {}
        self.scores: dict[str, Any] | None = None
        self.pushed: list[str] = []
        formats = ",".join(output.format for output in sorted(self.outputs, key=lambda output: output.number))
        self._flags = {"formats": formats, **self.making, **self.scoring, "shard_size": self.options.get("shard_size")}
        self._flags |= {key: listed(self.making[key]) for key in ("skip", "lora")}
        self._left = [output for output in self.outputs if not self._take(output)]

    def make(self) -> dict[Edition, dict[str, Any]]:
        """Refuses what it must of every output, before the long work on any."""
        if self._left and (self.options.get("dry_run") or "calibrate" in self.making):
            self.documents |= zip(self._left, self._run(self._left, dry_run=True, progress=None), strict=True)
        return self.documents

    def write(self) -> None:
        is_calibrated, is_scored = "calibrate" in self.making, self.scoring["eval_text"] is not None
        # Each calibrated output has a pass of its own, and so is finished before the next is begun.
        groups = [[output] for output in self._left] if is_calibrated else [self._left] * bool(self._left)
        for output in self._left:
            self.record.state.outputs.pop(output.name, None)
        pace = Pace(self.options.get("progress"), self.source.weight_bytes * len(self.outputs))
        stages = [pace.stage(10 if is_calibrated else 1) for _ in groups]
        self._scoring_progress = _as_progress(pace.stage(len(self.outputs) * is_scored))
        for group, stage in zip(groups, stages, strict=True):
            for output, document in zip(group, self._run(group, progress=_as_progress(stage)), strict=True):
                self.documents[output] = document | {"reused": False}
                made = Made(self._settings(output), output.files_mark(document), document)
                self.record.state.outputs[output.name] = made
            self.record.save()

    def score(self) -> list[str]:
        """Returns a warning if that fails, since the outputs stand without it."""
        text, state = self.scoring["eval_text"], self.record.state
        outputs = [own for own in sorted(self.outputs, key=lambda own: own.number) if self._passes(own)]
        if text is None or not outputs:
            return []
        key = _digest(self.scoring, _mark_of(text), [(own.name, state.outputs[own.name].files) for own in outputs])
        if key not in state.scores:
            try:
                state.scores = {key: self._scored(outputs, text)}
            except InvalidValueError as error:
                return [f"The outputs are not scored. {error}"]
            self.record.save()
        self.scores = state.scores[key]
        return list(state.scores[key].get("warnings", ()))

    def _scored(self, outputs: list[Edition], text: Location) -> dict[str, Any]:
        paths = [self.documents[output]["output"] for output in outputs]
        options: dict[str, Any] = {"text": text, "trust_remote_code": self.making["trust_remote_code"]}
        options |= {"progress": self._scoring_progress, "stream": self.options.get("stream", False)}
        if self.source.components[0].folder:
            each = (evaluate_checkpoint(self.source.label, path, **options) for path in paths)
            return {"pipelines": {output.format: scores for output, scores in zip(outputs, each, strict=True)}}
        options |= {"windows": self.scoring["eval_windows"] or WINDOWS, "length": self.scoring["eval_length"] or LENGTH}
        scores = evaluate_checkpoint(self.source.label, paths, with_activations=True, **options)
        for output, own in zip(outputs, scores["checkpoints"], strict=True):
            own["format"] = output.format
        return scores

    def publish(self, private: bool) -> list[str]:
        """Writes the cards, and pushes what passes `check`. Returns the warnings."""
        origin, warnings = Origin.of(self.source, self.options.get("base_model")), []
        if self.folders[0].repository and not origin.hub_id:
            warnings.append("The cards name no base model, since the source is local. Give --base-model OWNER/NAME.")
        for folder in self.folders:
            for output in folder.outputs if folder.repository else ():
                document = self.documents[output]  # it may have changed on disk since
                document["passes_check"] = check_checkpoint(document["output"], threads=self.options.get("threads"))[
                    "ok"
                ]
            sound = {output: self.documents[output] for output in folder.outputs if self._passes(output)}
            for output in (output for output in folder.outputs if output not in sound):
                path = self.documents[output]["output"]
                warnings.append(f"{output.format} is not fit to publish: 'narrowcast check {path}' says why.")
            if sound:
                names, notes = describe(folder, sound, self.source, origin, self._flags, self.scores)
                warnings += notes
                if folder.repository:
                    self._push(folder.repository, Path(folder.path), names, private)
        return warnings

    def _push(self, repository: str, folder: Path, names: list[str], private: bool) -> None:
        present = [] if pushing.create(repository, private) else pushing.files_in(repository)
        is_ours = repository in self.record.state.repositories
        if not (is_ours or self.options.get("overwrite")) and set(present) - {".gitattributes"}:
            raise NarrowcastError(f"{repository} already has files. Pass --overwrite to push a new commit over them.")
        if not is_ours:
            self.record.state.repositories.append(repository)
            self.record.save()
        self.pushed.append(pushing.upload(repository, folder, names, present))

    def _passes(self, output: Edition) -> bool:
        return bool(self.documents[output]["passes_check"])

    def _run(self, outputs: list[Edition], **changes: Any) -> list[dict[str, Any]]:
        options: dict[str, Any] = {**self.options, **changes}
        orders = [(self._command(output, options), output.path) for output in outputs]
        if "calibrate" in self.making:
            options = options | {"progress": None}  # calibration has filled the bar
        return write_checkpoints(self.source.label, orders, **options)

    def _command(self, output: Edition, options: dict[str, Any]) -> Command:
        with naming_errors(output.format):
            keywords = self.making | {"format": output.format, "layout": output.layout}
            return quantizing(output.path, keywords, options, self.record.shared)

    def _take(self, output: Edition) -> bool:
        """An earlier run's, if making it again would give the same bytes."""
        made = self.record.state.outputs.get(output.name)
        if made is None or made.settings != self._settings(output):
            return False
        document = output.relocated(made.document)
        if made.files != output.files_mark(document):
            return False
        self.documents[output] = document | {"reused": True}
        return True

    def _settings(self, output: Edition) -> str:
        repository = self.source.located.repository
        source = (self.source.label, repository.commit) if repository else source_mark(self.source)
        adapters = [own[0] if isinstance(own, tuple) else own for own in listed(self.making["lora"])]
        inputs = [_mark_of(own) for own in (self.making.get("calibrate"), self.making.get("imatrix"), *adapters)]
        asked = {key: self._flags[key] for key in (*self.making, "shard_size")}
        return _digest(VERSION, source, output.format.lower(), asked, inputs, self.options.get("from_layout"))


def _mark_of(location: Any) -> str:
    if not isinstance(location, str | os.PathLike):
        return ""
    path = Path(location).expanduser()
    return files_mark([path, Path(str(path).rpartition(":")[0]), *(path.iterdir() if path.is_dir() else ())])


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()


def _as_progress(advance: Any) -> Any:
    return lambda done, total: advance(done / max(total, 1))
