"""The course of one release: taking what an earlier one made, writing the rest, scoring and publishing."""

import hashlib
import os
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from narrowcast.api.check import check_checkpoint
from narrowcast.api.quantize import quantizing
from narrowcast.calibration.evaluate import LENGTH, WINDOWS, evaluate_checkpoint
from narrowcast.calibration.pace import Pace
from narrowcast.checkpoint.lora import listed, path_and_strength
from narrowcast.checkpoint.source import Source
from narrowcast.codec.threads import Progress
from narrowcast.errors import InvalidValueError, naming_errors
from narrowcast.execute.command import Command
from narrowcast.execute.job import WriteOptions, write_checkpoints
from narrowcast.execute.journal import files_mark, source_mark
from narrowcast.io.locating import Location
from narrowcast.plan.steps import ComponentPlan
from narrowcast.publishing.folders import Edition, Folder, describe
from narrowcast.publishing.origin import Origin
from narrowcast.publishing.pushing import push
from narrowcast.publishing.record import Made, ReleaseRecord, Scored
from narrowcast.version import VERSION

_CALIBRATION_COST = 10  # in the time of scoring one output
_CHANGES = {
    "files": "its files have",
    "version": "narrowcast's version has",
    "source": "the source has",
    "options": "the options have",
    "inputs": "a file that it was made with has",
}


class ReleaseRun:
    """Making one refuses what it must of every output. `making` has keywords of `quantize_checkpoint`."""

    def __init__(
        self,
        source: Source,
        root: str,
        folders: list[Folder],
        making: dict[str, Any],
        scoring: dict[str, Any],
        options: WriteOptions,
    ) -> None:
        self._source, self._folders, self._scoring, self._options = source, folders, scoring, options
        self._making = making | {key: listed(making[key]) for key in ("skip", "lora")}
        self._flags = self._making | {"shard_size": options.get("shard_size")}
        self.record, self._settings = ReleaseRecord(root), self._digests()
        self.documents: dict[Edition, dict[str, Any]] = {}
        self.scores: dict[str, Any] | None = None
        self.pushed: list[str] = []
        self.warnings: list[str] = []
        self._left = [output for output in self._outputs() if not self._take(output)]
        for output in () if options.get("overwrite") else self._left:
            if (changed := self._what_changed(output)) and output.exists(
                self.record.state.outputs[output.name].document
            ):
                raise InvalidValueError(
                    f"The output {output.path} already exists, and {changed} changed since it was made. "
                    "Pass --overwrite to replace it, or choose another folder."
                )
        self._add_earlier_files()
        if self._left and (options.get("dry_run") or "calibrate" in making):
            self.documents |= zip(self._left, self._run(self._left, dry_run=True, progress=None), strict=True)

    def write(self) -> None:
        is_calibrated, count = "calibrate" in self._making, len(self._outputs())
        # Each calibrated output has a pass of its own, and so is finished before the next is begun.
        groups = [[output] for output in self._left] if is_calibrated else [self._left] * bool(self._left)
        pace = Pace(self._options.get("progress"), self._source.weight_bytes * count)
        stages = [pace.stage(_CALIBRATION_COST if is_calibrated else 1) for _ in groups]
        self._scoring_progress = _as_progress(pace.stage(count * (self._scoring["eval_text"] is not None)))
        for group, stage in zip(groups, stages, strict=True):
            for output, document in zip(group, self._run(group, progress=_as_progress(stage)), strict=True):
                self.documents[output] = document | {"reused": False}
                made = Made(output.format, self._settings, output.files_mark(document), document)
                self.record.state.outputs[output.name] = made
            self.record.save()

    def score(self) -> None:
        """A failure is a warning, since the outputs stand without it."""
        text, state = self._scoring["eval_text"], self.record.state
        outputs = [output for output in self._outputs() if self.documents[output]["passes_check"]]
        if text is None or not outputs:
            return
        key, files = _digest(self._scoring, _mark_of(text)), self._marks(outputs)
        if state.scored is None or (state.scored.key, state.scored.files) != (key, files):
            flags = self._scoring | {"eval_text": Path(text).name}
            try:
                state.scored = Scored(key, files, flags, self._evaluated(outputs, text))
            except InvalidValueError as error:
                self.warnings.append(f"The outputs are not scored. {error}")
                return
            self.record.save()
        self.scores = state.scored.document
        self.warnings += self.scores.get("warnings", ())

    def publish(self, private: bool) -> None:
        """Writes the cards, and pushes what passes `check`."""
        origin, scored = Origin.of(self._source, self._options.get("base_model")), self.record.state.scored
        if self._folders[0].repository and not origin.hub_id:
            self.warnings.append("The cards name no base model, as the source is local. Give --base-model OWNER/NAME.")
        for folder in self._folders:
            if not (sound := self._sound_in(folder)):
                continue
            flags = {"formats": ",".join(output.format for output in self._outputs())} | self._flags
            marks, scores = self._marks(list(sound)), None
            if scored and marks.items() <= scored.files.items():
                flags, scores = flags | scored.flags, scored.document
            elif scored and marks.keys() & scored.files.keys():
                self.warnings.append(f"The card of {folder.path} has no scores now. --eval-text measures them again.")
            names, notes = describe(folder, sound, self._source, origin, flags, scores)
            self.warnings += notes
            if folder.repository:
                overwrite = self._options.get("overwrite", False)
                address, notes = push(folder.repository, Path(folder.path), names, self.record, private, overwrite)
                self.pushed.append(address)
                self.warnings += notes

    def _outputs(self) -> list[Edition]:
        return sorted((own for folder in self._folders for own in folder.outputs), key=lambda own: own.number)

    def _marks(self, outputs: list[Edition]) -> dict[str, str]:
        return {output.name: self.record.state.outputs[output.name].files for output in outputs}

    def _sound_in(self, folder: Folder) -> dict[Edition, dict[str, Any]]:
        sound = {}
        for output in folder.outputs:
            document = self.documents[output]
            if folder.repository:  # it may have been damaged on disk since
                report = check_checkpoint(document["output"], threads=self._options.get("threads"))
                document["passes_check"] = report["ok"]
            if document["passes_check"]:
                sound[output] = document
            else:
                why = f"'narrowcast check {document['output']}' says why"
                self.warnings.append(f"{output.format} is not fit to publish: {why}.")
        return sound

    def _evaluated(self, outputs: list[Edition], text: Location) -> dict[str, Any]:
        label, paths = self._source.label, [self.documents[output]["output"] for output in outputs]
        options: dict[str, Any] = {"text": text, "trust_remote_code": self._making["trust_remote_code"]}
        options |= {"progress": self._scoring_progress, "stream": self._options.get("stream", False)}
        if self._source.components[0].folder:
            each = (evaluate_checkpoint(label, path, **options) for path in paths)
            return {"pipelines": {output.format: scores for output, scores in zip(outputs, each, strict=True)}}
        windows, length = self._scoring["eval_windows"] or WINDOWS, self._scoring["eval_length"] or LENGTH
        scores = evaluate_checkpoint(label, paths, windows=windows, length=length, with_activations=True, **options)
        for output, own in zip(outputs, scores["checkpoints"], strict=True):
            own["format"] = output.format
        return scores

    def _run(self, outputs: list[Edition], **changes: Any) -> list[dict[str, Any]]:
        options: dict[str, Any] = {**self._options, **changes}
        orders = [(self._command(output, options), output.path) for output in outputs]
        if "calibrate" in self._making:
            options = options | {"progress": None}  # calibration has filled the bar
        return write_checkpoints(self._source.label, orders, **options)

    def _command(self, output: Edition, options: dict[str, Any]) -> Command:
        def decide(source: Source) -> list[ComponentPlan]:
            with naming_errors(f"The format {output.format}"):
                return command.decide(source)

        keywords = self._making | {"format": output.format, "layout": output.layout}
        command = quantizing(output.path, keywords, options, self.record.shared)
        return replace(command, decide=decide)

    def _take(self, output: Edition) -> bool:
        """An earlier run's, if making it again would give the same bytes."""
        made = self.record.state.outputs.get(output.name)
        if made and not self._what_changed(output):
            self.documents[output] = output.relocated(made.document) | {"reused": True}
        return output in self.documents

    def _what_changed(self, output: Edition) -> str | None:
        if (made := self.record.state.outputs.get(output.name)) is None:
            return None
        if made.files != output.files_mark(made.document):
            return _CHANGES["files"]
        return next((_CHANGES[key] for key, digest in self._settings.items() if made.settings.get(key) != digest), None)

    def _add_earlier_files(self) -> None:
        """GGUF files share a folder and a card, so those of an earlier run stay on it."""
        for folder in self._folders:
            first, asked = folder.outputs[0], {output.name for output in folder.outputs}
            for name, made in self.record.state.outputs.items():
                if name not in asked and name.partition("/")[0] == first.name.partition("/")[0]:
                    output = replace(first, number=self._outputs()[-1].number + 1, format=made.format, name=name)
                    if self._take(output):
                        folder.outputs.append(output)
                    else:
                        self.warnings.append(f"{name} is left off the card: {self._what_changed(output)} changed.")

    def _digests(self) -> dict[str, str]:
        """Of all that decides an output's bytes, besides its format."""
        source, repository = self._source, self._source.located.repository
        adapters = [path_and_strength(own)[0] for own in self._making["lora"]]
        inputs = [_mark_of(own) for own in (self._making.get("calibrate"), self._making.get("imatrix"), *adapters)]
        return {
            "version": VERSION,
            "source": _digest((source.label, repository.commit) if repository else source_mark(source)),
            "options": _digest(self._flags, self._options.get("from_layout")),
            "inputs": _digest(inputs),
        }


def _mark_of(location: Any) -> str:
    """An adapter may be a folder."""
    if not isinstance(location, str | os.PathLike):
        return ""
    path = Path(location).expanduser()
    return files_mark(path.iterdir() if path.is_dir() else [path])


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()


def _as_progress(advance: Callable[[float], None]) -> Progress:
    return lambda done, total: advance(done / max(total, 1))
