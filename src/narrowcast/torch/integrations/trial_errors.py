"""What an error from `from_pretrained` is about: a tensor, a layer, or the machine."""

import re
import traceback
from collections.abc import Iterator
from types import FrameType
from typing import Any

from torch import nn

from narrowcast.verify.loading.outcome import NotJudgedError

_MOST_CHARACTERS = 300
_LAST_LINE = re.compile(r"^[\w.]*(Error|Exception)\b.*", re.MULTILINE)


def failures_of(error: Exception) -> dict[str, str]:
    """Each error by its tensor or layer, or by "" where none shows."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    said = _short(f"{type(error).__name__}: {error}")
    if _blames_the_machine(error, frames):
        raise NotJudgedError(
            f"Its loader needs a package, a device or a download that it does not get here ({said}). "
            "Run the check where that loader works, or leave out --load."
        )
    # For a tensor that cannot be merged or split, the library raises only "see the report", and logs that.
    for report in _locals_named("loading_info", frames):
        if failed := getattr(report, "conversion_errors", None):
            return {name: _from_traceback(text) for name, text in failed.items()}
    model = next((found for found in _locals_named("model", frames) if isinstance(found, nn.Module)), None)
    names = {id(module): name for name, module in model.named_modules()} if model is not None else {}
    for frame in reversed(frames):
        for variable in ("self", "module", "mod"):
            if name := names.get(id(frame.f_locals.get(variable))):
                return {name: said}
    return {"": said}


def _blames_the_machine(error: BaseException, frames: list[FrameType]) -> bool:
    for frame in frames:
        package = frame.f_globals.get("__name__", "").partition(".")[0]
        if frame.f_code.co_name == "validate_environment" or package == "kernels":
            return True
    if frames[-1].f_globals.get("__name__", "").endswith(".hub_kernels"):  # a trial has them switched off
        return True
    cause: BaseException | None = error
    while cause is not None:
        if isinstance(cause, ImportError | OSError):  # it opens no file of the checkpoint
            return True
        cause = cause.__cause__
    return False


def _locals_named(name: str, frames: list[FrameType]) -> Iterator[Any]:
    return (frame.f_locals[name] for frame in frames if name in frame.f_locals)


def _from_traceback(text: str) -> str:
    lines = [match[0] for match in _LAST_LINE.finditer(text) if not match[0].startswith("Error")]
    return _short(lines[-1] if lines else text)


def _short(text: str) -> str:
    text = " ".join(text.split()).rstrip(".")
    return text if len(text) <= _MOST_CHARACTERS else text[:_MOST_CHARACTERS] + " [cut]"
