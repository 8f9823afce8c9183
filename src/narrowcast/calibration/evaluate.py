"""`narrowcast.evaluate_checkpoint`: how far quantizing moves a language model's predictions, or a denoiser's."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from narrowcast.calibration import page, require_torch
from narrowcast.calibration.diffusion.sampling import Sampling
from narrowcast.calibration.figures import Pictures
from narrowcast.calibration.samples_file import is_self, require_samples_path
from narrowcast.checkpoint.source import open_source
from narrowcast.codec.threads import Progress
from narrowcast.errors import InvalidValueError
from narrowcast.extras import require
from narrowcast.io.locating import Location, locate
from narrowcast.verify.diff.page import destination

WINDOWS, LENGTH = 32, 512


def evaluate_checkpoint(
    src: Location,
    quantized: Location | Sequence[Location],
    *,
    text: Location,
    windows: int = WINDOWS,
    length: int = LENGTH,
    from_layout: str | None = None,
    trust_remote_code: bool = False,
    progress: Progress | None = None,
    html: Location | None = None,
    samples: int | None = None,
    steps: int | None = None,
    size: str | None = None,
    seed: int | None = None,
    guidance: float | None = None,
    with_activations: bool = False,
    layers: bool = False,
    save_samples: Location | None = None,
    stream: bool = False,
) -> dict[str, Any]:
    """Return the document that `narrowcast eval --json` prints. Both models run in float32.

    `windows` and `length` are for a language model, and `samples` to `guidance` for a diffusers pipeline.
    """
    sampling = Sampling("--", samples, steps, size, seed, guidance)
    require_torch("eval")
    names = [quantized] if isinstance(quantized, str | os.PathLike) else list(quantized)
    if not names:
        raise InvalidValueError("There is nothing to score. Give one or more quantized checkpoints.")
    source = open_source(src, None, locate(src, stream)).require_sound()
    others = [open_source(own, from_layout, locate(own, stream)).require_sound() for own in names]
    target = None if html is None else _page_path(html, text, [path for own in (source, *others) for path in own.paths])
    if save_samples is not None:
        require_samples_path(save_samples, text, "--text", overwrite=False)
    pictures: list[Pictures] = []
    if source.components[0].folder:
        if (windows, length) != (WINDOWS, LENGTH):
            raise InvalidValueError(
                f"{source.label} is a pipeline, which --windows and --length are not for. Give --samples and --steps."
            )
        for what, is_given in (
            ("--with-activations", with_activations),
            ("--layers", layers),
            ("--stream", source.located.streams),
            ("--text self", is_self(text)),
            ("a second checkpoint", others[1:]),
        ):
            if is_given:
                raise InvalidValueError(
                    f"{source.label} is a pipeline, and {what} is for language models. Leave it out."
                )
        require("diffusers", "eval on a pipeline")
        from narrowcast.calibration.diffusion.evaluate import evaluate_pipeline

        figures, pictures = evaluate_pipeline(source, others[0], text, sampling, trust_remote_code, progress)
    else:
        sampling.require_none(source.label)
        from narrowcast.calibration.scoring import ScoringOptions, score_checkpoints

        wishes = with_activations, layers or html is not None, save_samples
        options = ScoringOptions(text, windows, length, trust_remote_code, *wishes)
        figures = score_checkpoints(source, others, options, progress)
    document = {"command": "eval", "source": source.label, "quantized": others[0].label, **figures}
    if target:
        page.write(target, document, pictures)
    return document


def _page_path(html: Location, text: Location, checkpoints: list[Path]) -> Path:
    path = destination(html, checkpoints, "eval.html")
    if isinstance(text, str | os.PathLike) and path == Path(text).expanduser().resolve():
        raise InvalidValueError(f"--html {html} would replace the text. Give a name such as eval.html.")
    return path
