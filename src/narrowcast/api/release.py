"""`narrowcast.release_checkpoint`: several formats of one model, checked, scored, described and perhaps pushed."""

import os
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Unpack

from narrowcast.api.release_run import ReleaseRun
from narrowcast.calibration import require_torch
from narrowcast.calibration.samples_file import is_self
from narrowcast.checkpoint.lora import LoraSpec
from narrowcast.checkpoint.source import open_source
from narrowcast.errors import InvalidValueError
from narrowcast.execute.job import WriteOptions
from narrowcast.io.locating import Location, locate
from narrowcast.io.remote import stores
from narrowcast.io.remote.store_output import destination_for
from narrowcast.publishing.folders import folders_for
from narrowcast.publishing.origin import names_of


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
    outputs = sorted((output for folder in folders for output in folder.outputs), key=lambda output: output.number)
    run = ReleaseRun(source, root, folders, making, scoring, options)
    if not options.get("dry_run"):
        with run.record.working(root):
            run.write()
            run.score()
            run.publish(private)
    documents = [run.documents[output] for output in outputs]
    # What every output says is about the source.
    common = [own for own in documents[0]["warnings"] if all(own in other["warnings"] for other in documents)]
    warnings += [*run.warnings, *common]
    for output, document in zip(outputs, documents, strict=True):
        warnings += [f"{output.format}: {own}" for own in document["warnings"] if own not in common]
    return {
        "command": "release",
        "dry_run": bool(options.get("dry_run")),
        "source": source.label,
        "output": root,
        "ok": all(document.get("passes_check", True) for document in documents),
        "outputs": documents,
        "eval": run.scores,
        "repositories": [folder.repository for folder in folders if folder.repository],
        "pushed": run.pushed,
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
