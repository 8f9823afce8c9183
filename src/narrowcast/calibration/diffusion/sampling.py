"""What a pipeline is asked to make. Needs no torch."""

import inspect
import math
import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

from narrowcast.errors import InvalidValueError

_SIZE = re.compile(r"([1-9]\d{0,4})x([1-9]\d{0,4})(?:x([1-9]\d{0,4}))?", re.IGNORECASE)
_WHOLE_NUMBERS = (("samples", 1), ("steps", 1), ("seed", 0))  # each with its least value
_LARGEST = 2**62
_TRUE_SCALE = "true_cfg_scale"


@dataclass(frozen=True)
class Sampling:
    """None is for a flag that was not given. The steps, the size and the guidance are then the pipeline's own."""

    flag_prefix: str
    samples: int | None
    steps: int | None
    size: str | None  # WIDTHxHEIGHT, or WIDTHxHEIGHTxFRAMES
    seed: int | None
    guidance: float | None

    def __post_init__(self) -> None:
        for name, least in _WHOLE_NUMBERS:
            value = getattr(self, name)
            if value is not None and (type(value) is not int or not least <= value < _LARGEST):
                raise InvalidValueError(f"{self.flag(name)} is {value!r}. Give a whole number, {least} or more.")
        if self.size is not None and not (isinstance(self.size, str) and _SIZE.fullmatch(self.size)):
            raise InvalidValueError(
                f"{self.flag('size')} is {self.size!r}. Give a width and a height, such as 1024x768, "
                "or for a video the frames too, such as 832x480x33."
            )
        guidance = self.guidance
        if guidance is not None and not (isinstance(guidance, int | float) and 0 <= guidance < math.inf):
            raise InvalidValueError(f"{self.flag('guidance')} is {guidance!r}. Give a number, 0 or more.")

    def flag(self, name: str) -> str:
        return self.flag_prefix + name

    @property
    def given_flags(self) -> list[str]:
        return [self.flag(name) for name, value in asdict(self).items() if value is not None and name != "flag_prefix"]

    def require_none(self, label: str) -> None:
        """For a source that is one model."""
        for flag in self.given_flags:
            raise InvalidValueError(
                f"{label} is no diffusers pipeline, which {flag} is for. Leave it out, or give the pipeline's folder. "
                f"A language model takes {self.flag('windows')} and {self.flag('length')}."
            )

    def seed_of(self, sample: int) -> int:
        return (self.seed or 0) + sample

    def keywords(self, accepted: Mapping[str, inspect.Parameter], kind: str) -> dict[str, Any]:
        """For the call of a pipeline of this `kind`. A flag that it has no keyword for is refused."""
        found = _SIZE.fullmatch(self.size or "")
        width, height, frames = (side and int(side) for side in found.groups()) if found else (None, None, None)
        # Qwen-Image ignores its guidance_scale, and has a second scale that takes effect with a negative prompt.
        is_unused = "guidance_scale" in accepted and accepted["guidance_scale"].default is None
        scale = _TRUE_SCALE if is_unused and _TRUE_SCALE in accepted else "guidance_scale"
        rows = (
            ("steps", "num_inference_steps", self.steps),
            ("size", "width", width),
            ("size", "height", height),
            ("size", "num_frames", frames),
            ("guidance", scale, self.guidance),
        )
        keywords: dict[str, Any] = {}
        for name, keyword, value in rows:
            if value is None:
                continue
            if keyword not in accepted:
                raise InvalidValueError(f"A {kind} takes no {keyword}, which {self.flag(name)} sets. Leave that out.")
            keywords[keyword] = value
        if keywords.get(_TRUE_SCALE, 0) > 1:
            keywords["negative_prompt"] = " "
        if found and "use_resolution_binning" in accepted:  # or it would run at another size, and resize the result
            keywords["use_resolution_binning"] = False
        return keywords

    def summary(self, samples: int, steps: int | None) -> dict[str, Any]:
        """For the JSON output, given what really ran."""
        return {
            "samples": samples,
            "steps": steps,
            "size": self.size,
            "seed": self.seed_of(0),
            "guidance": self.guidance,
        }
