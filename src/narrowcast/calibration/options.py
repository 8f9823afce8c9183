"""The options of `quantize` that concern calibration, and what they refuse by themselves. Needs no torch."""

import math
from dataclasses import dataclass
from pathlib import Path

from narrowcast.calibration import require_torch
from narrowcast.calibration.diffusion.sampling import Sampling
from narrowcast.calibration.samples_file import is_self, require_samples_path, saved_tokens
from narrowcast.calibration.statistics import is_imatrix_path, require_statistics_path
from narrowcast.errors import InvalidValueError, parse_choice
from narrowcast.extras import require
from narrowcast.io.destination import Destination
from narrowcast.io.locating import Location


class _NotGiven(int):
    """A default that can be told from the same number, given."""


WINDOWS, LENGTH = _NotGiven(32), 512
_OWN_WINDOWS = 64  # a model's own samples are free, and twice as many lose a sixth less


@dataclass(frozen=True)
class CalibrationOptions:
    """The keywords of `quantize_checkpoint` that concern calibration."""

    sampling: Sampling
    calibrate: Location | None = None
    calibration_level: str | None = None
    calibration_windows: int = WINDOWS
    calibration_length: int = LENGTH
    activation_stats: Location | None = None
    save_stats: Location | None = None
    kv_cache: str | None = None
    target_bits: float | None = None
    target_size: int | str | None = None
    trust_remote_code: bool = False
    imatrix: Location | None = None
    smoothing: str | None = None
    save_samples: Location | None = None

    @property
    def has_target(self) -> bool:
        return self.target_bits is not None or self.target_size is not None

    @property
    def windows(self) -> int:
        if self.calibration_windows is not WINDOWS:
            return self.calibration_windows
        if is_self(self.calibrate):
            return _OWN_WINDOWS
        tokens, length = saved_tokens(self.calibrate), self.calibration_length
        return tokens // length if isinstance(length, int) and 0 < length <= tokens else int(WINDOWS)

    @property
    def level(self) -> str:
        return parse_choice("calibration level", self.calibration_level or "feedback", ("feedback", "search"))

    @property
    def smoothing_mode(self) -> str:
        return parse_choice("smoothing", self.smoothing or "auto", ("auto", "on", "off"))

    @property
    def feeds_back(self) -> bool:
        return self.calibrate is not None and self.level == "feedback"

    @property
    def caches(self) -> bool:
        return parse_choice("KV-cache type", self.kv_cache or "none", ("none", "fp8")) == "fp8"

    def check(self, destination: Destination) -> None:
        if self.calibrate is not None and self.activation_stats is not None:
            raise InvalidValueError("--calibrate measures what --activation-stats holds. Give one of them.")
        if self.imatrix is not None and (self.calibrate is not None or self.activation_stats is not None):
            other = "--activation-stats" if self.calibrate is None else "--calibrate"
            raise InvalidValueError(f"--imatrix and {other} both say which inputs matter. Give one of them.")
        given = {
            "--calibration-level": self.calibration_level is not None,
            "--calibration-windows": self.calibration_windows != WINDOWS,
            "--calibration-length": self.calibration_length != LENGTH,
            "--save-stats": self.save_stats is not None,
            **dict.fromkeys(self.sampling.given_flags, True),
        }
        for flag, is_given in given.items():
            if is_given and self.calibrate is None:
                raise InvalidValueError(f"{flag} needs text to run the model on. Pass --calibrate FILE too.")
        bits = self.target_bits
        if bits is not None and self.target_size is not None:
            raise InvalidValueError(
                "--target-bits and --target-size both say how large the output is. Give one of them."
            )
        if bits is not None and not (isinstance(bits, int | float) and 0 < bits < math.inf):
            raise InvalidValueError(f"--target-bits is {bits!r}. Give a positive number, such as 5.0.")
        if self.save_stats is not None:
            path = Path(self.save_stats).expanduser().resolve()
            if path.is_relative_to(destination.path):
                raise InvalidValueError(f"{self.save_stats} would be replaced by the output. Save it elsewhere.")
            require_statistics_path(self.save_stats, destination.overwrite or destination.has_saved(path), True)
        if self.smoothing_mode == "on" and not self.feeds_back:
            raise InvalidValueError(
                "--smoothing on needs --calibrate at the feedback level. Pass --calibrate self too."
            )
        if self.smoothing_mode == "on" and destination.lone:
            raise InvalidValueError("--smoothing on needs a folder as the output, to hold its record. Name a folder.")
        if self.save_samples is not None:
            path = Path(self.save_samples).expanduser().resolve()
            if path.is_relative_to(destination.path):
                raise InvalidValueError(f"{self.save_samples} would be replaced by the output. Save it elsewhere.")
            require_samples_path(
                path, self.calibrate, "--calibrate", destination.overwrite or destination.has_saved(path)
            )
        if self.calibrate is not None:
            require_torch("--calibrate")

    def check_for_pipeline(self, label: str) -> None:
        instead = "Give --calibration-samples and --calibration-steps."
        rows = (
            ("--calibration-windows", self.calibration_windows != WINDOWS, instead),
            ("--calibration-length", self.calibration_length != LENGTH, instead),
            ("--kv-cache", self.caches, "Leave it out."),
            ("--calibrate self", is_self(self.calibrate), "Give a file of prompts."),
            ("--smoothing on", self.smoothing_mode == "on", "Leave it out."),
            ("--save-stats NAME.gguf", self.save_stats and is_imatrix_path(self.save_stats), "Name it .safetensors."),
        )
        for flag, is_given, remedy in rows:
            if is_given:
                raise InvalidValueError(f"{label} is a pipeline, and {flag} is for language models. {remedy}")
        require("diffusers", "--calibrate on a pipeline")
