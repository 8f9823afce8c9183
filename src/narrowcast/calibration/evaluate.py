"""`narrowcast.evaluate_checkpoint`: how far quantizing moves a language model's predictions, or a denoiser's."""

import math
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from narrowcast.calibration import page, require_torch
from narrowcast.calibration.diffusion.sampling import Sampling
from narrowcast.calibration.figures import Pictures, estimate
from narrowcast.checkpoint.source import Source, open_source
from narrowcast.codec.threads import Progress
from narrowcast.errors import InvalidValueError
from narrowcast.extras import require
from narrowcast.formats.bits import Array
from narrowcast.io.locating import Location
from narrowcast.verify.diff.page import destination

if TYPE_CHECKING:
    from narrowcast.calibration.drivers.predicting import Logits

WINDOWS, LENGTH = 32, 512
_PASS_TOKENS = 4096  # the weights are read once for so many
_SCORED_ROWS = 128
_PREDICTORS = ("CausalLM", "LMHeadModel", "WithLMHead", "Generation", "GenerationDecoder", "2Text")
_BOOKKEEPING = ("_name_or_path", "dtype", "quantization_config", "transformers_version", "use_cache")


def evaluate_checkpoint(
    src: Location,
    quantized: Location,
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
) -> dict[str, Any]:
    """Return the document that `narrowcast eval --json` prints. Both models run in float32.

    `windows` and `length` are for a language model, and `samples` to `guidance` for a diffusers pipeline.
    """
    sampling = Sampling("--", samples, steps, size, seed, guidance)
    require_torch("eval")
    source, other = open_source(src).require_sound(), open_source(quantized, from_layout).require_sound()
    target = None if html is None else _page_path(html, text, [*source.paths, *other.paths])
    pictures: list[Pictures] = []
    if source.components[0].folder:
        if (windows, length) != (WINDOWS, LENGTH):
            raise InvalidValueError(
                f"{source.label} is a pipeline, which --windows and --length are not for. Give --samples and --steps."
            )
        require("diffusers", "eval on a pipeline")
        from narrowcast.calibration.diffusion.evaluate import evaluate_pipeline

        figures, pictures = evaluate_pipeline(source, other, text, sampling, trust_remote_code, progress)
    else:
        sampling.require_none(source.label)
        figures = _evaluate_language_model(source, other, text, windows, length, trust_remote_code, progress)
    document = {"command": "eval", "source": source.label, "quantized": other.label, **figures}
    if target:
        page.write(target, document, pictures)
    return document


def _page_path(html: Location, text: Location, checkpoints: list[Path]) -> Path:
    path = destination(html, checkpoints, "eval.html")
    if isinstance(text, str | os.PathLike) and path == Path(text).expanduser().resolve():
        raise InvalidValueError(f"--html {html} would replace the text. Give a name such as eval.html.")
    return path


def _evaluate_language_model(
    source: Source,
    quantized: Source,
    text: Location,
    windows: int,
    length: int,
    trust_remote_code: bool,
    progress: Progress | None,
) -> dict[str, Any]:
    import torch

    from narrowcast.calibration.drivers.language import StreamedModel, load_config
    from narrowcast.calibration.drivers.predicting import way_to_predict
    from narrowcast.calibration.drivers.text import Tokens

    config = load_config(source, trust_remote_code)
    if config.architectures and not any(name.endswith(_PREDICTORS) for name in config.architectures):
        raise InvalidValueError(
            f"{source.label}: A {config.architectures[0]} does not predict the next token, so it cannot be scored "
            "on text. Compare its weights with 'narrowcast diff'."
        )
    ids = Tokens(text, source, config, trust_remote_code).windows(windows, length, 1, ("--windows", "--length"))
    sources = [source, quantized]
    changed = _changed_settings(config, quantized, trust_remote_code)
    models = [StreamedModel(each, config, torch.float32, trust_remote_code) for each in sources]
    if extra := models[1].unused_matrices() - models[0].unused_matrices():
        raise InvalidValueError(
            f"{quantized.label}: It has {min(extra)}, which {source.label} lacks. Give its own source."
        )
    for each in sources:
        each.fetch()
    for model in models:
        model.rehearse(ids, head=True)
    predict = way_to_predict(models[0], ids)

    batches, scores = torch.split(ids, max(1, _PASS_TOKENS // ids.shape[1])), []
    with torch.no_grad():
        for done, batch in enumerate(batches):
            if progress:
                progress(done * source.weight_bytes, len(batches) * source.weight_bytes)
            scores += _score([(model.label, predict(model, batch)) for model in models], batch)
    losses, quantized_losses, divergences, agreements = np.array(scores).T

    schemes = [weight.scheme for weight in quantized.components[0].weights.values() if weight.scheme]
    warnings = [str(fault) for each in sources for fault in each.faults]
    if changed:
        warnings.append(
            f"The two configs differ in {', '.join(changed)}. Both models ran with that of {source.label}, "
            f"so a runtime may do worse with {quantized.label}."
        )
    if any(scheme.activations != "none" for scheme in schemes) or quantized.components[0].contents.kv_scales:
        warnings.append("These figures are for the weights. Quantized activations or KV caches will lose more.")
    return {
        "layout": quantized.components[0].layout_name,
        "windows": ids.shape[0],
        "length": ids.shape[1],
        "source_perplexity": _perplexity(losses),
        "perplexity": _perplexity(quantized_losses),
        "perplexity_ratio": _perplexity(quantized_losses - losses),
        "kl": estimate(divergences),
        "top1_agreement": estimate(agreements),
        "warnings": warnings,
    }


def _changed_settings(config: Any, quantized: Source, trust_remote_code: bool) -> list[str]:
    """A lone file has no config to compare, and that of a GGUF file holds only some settings."""
    from narrowcast.calibration.drivers.language import load_config

    component = quantized.components[0]
    if "model_type" not in component.files.config or (component.layout and component.layout.rebuilds_config):
        return []
    expected, actual = (c.get_text_config().to_dict() for c in (config, load_config(quantized, trust_remote_code)))
    return [key for key, value in expected.items() if key not in _BOOKKEEPING and actual.get(key) != value]


def _score(models: "list[tuple[str, Logits]]", batch: Any) -> list[list[float]]:
    """For each window: the mean loss of each model, the mean KL divergence, and how often their first choices agree."""
    scores = []
    for index, window in enumerate(batch):
        totals = np.zeros(4)
        for start in range(0, len(window), _SCORED_ROWS):
            rows, logs = slice(start, start + _SCORED_ROWS), []
            for label, logits in models:
                # Clamped, a masked token adds nothing instead of NaN.
                logs.append(logits(index, rows).log_softmax(-1).clamp_(min=-1e4))
                if logs[-1].isnan().any():
                    raise InvalidValueError(f"{label}: Its predictions are NaN. Run 'narrowcast check' on it.")
            following = window[start + 1 : start + _SCORED_ROWS + 1, None].to(logs[0].device)
            expected, actual = logs
            totals += [
                *(-float(log.gather(1, following).sum()) for log in logs),
                float((expected.exp() * (expected - actual)).sum()),
                float((expected.argmax(-1) == actual.argmax(-1)).sum()),
            ]
        scores.append((totals / [len(window) - 1, len(window) - 1, len(window), len(window)]).tolist())
    return scores


def _perplexity(losses: Array) -> dict[str, Any]:
    loss = estimate(losses)
    value = math.exp(min(loss["value"], 700))
    return {"value": value, "standard_error": loss["standard_error"] and value * loss["standard_error"]}
