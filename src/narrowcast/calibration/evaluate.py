"""`narrowcast.evaluate_checkpoint`: how far quantizing moves a language model's predictions."""

import math
from typing import TYPE_CHECKING, Any

import numpy as np

from narrowcast.calibration import require_torch
from narrowcast.checkpoint.source import Source, open_source
from narrowcast.codec.threads import Progress
from narrowcast.errors import InvalidValueError
from narrowcast.formats.bits import Array
from narrowcast.io.locating import Location

if TYPE_CHECKING:
    from narrowcast.calibration.drivers.predicting import Logits

_PASS_TOKENS = 4096  # the weights are read once for so many
_SCORED_ROWS = 128
_PREDICTORS = ("CausalLM", "LMHeadModel", "WithLMHead", "Generation", "GenerationDecoder", "2Text")
_BOOKKEEPING = ("_name_or_path", "dtype", "quantization_config", "transformers_version", "use_cache")


def evaluate_checkpoint(
    src: Location,
    quantized: Location,
    *,
    text: Location,
    windows: int = 32,
    length: int = 512,
    from_layout: str | None = None,
    trust_remote_code: bool = False,
    progress: Progress | None = None,
) -> dict[str, Any]:
    """Return the document that `narrowcast eval --json` prints. Both models run in float32, a block at a time."""
    require_torch("eval")
    import torch

    from narrowcast.calibration.drivers.language import StreamedModel, load_config
    from narrowcast.calibration.drivers.predicting import way_to_predict
    from narrowcast.calibration.drivers.text import Tokens

    source = open_source(src).require_sound()
    config = load_config(source, trust_remote_code)
    if config.architectures and not any(name.endswith(_PREDICTORS) for name in config.architectures):
        raise InvalidValueError(
            f"{source.label}: A {config.architectures[0]} does not predict the next token, so it cannot be scored "
            "on text. Compare its weights with 'narrowcast diff'."
        )
    ids = Tokens(text, source, config, trust_remote_code).windows(windows, length, 1, ("--windows", "--length"))
    sources = [source, open_source(quantized, from_layout).require_sound()]
    changed = _changed_settings(config, sources[1], trust_remote_code)
    models = [StreamedModel(each, config, torch.float32, trust_remote_code) for each in sources]
    if extra := models[1].unused_matrices() - models[0].unused_matrices():
        raise InvalidValueError(
            f"{sources[1].label}: It has {min(extra)}, which {source.label} lacks. Give its own source."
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

    schemes = [weight.scheme for weight in sources[1].components[0].weights.values() if weight.scheme]
    warnings = [str(fault) for each in sources for fault in each.faults]
    if changed:
        warnings.append(
            f"The two configs differ in {', '.join(changed)}. Both models ran with that of {source.label}, "
            f"so a runtime may do worse with {sources[1].label}."
        )
    if any(scheme.activations != "none" for scheme in schemes) or sources[1].components[0].contents.kv_scales:
        warnings.append("These figures are for the weights. Quantized activations or KV caches will lose more.")
    return {
        "command": "eval",
        "source": source.label,
        "quantized": sources[1].label,
        "layout": sources[1].components[0].layout_name,
        "windows": ids.shape[0],
        "length": ids.shape[1],
        "source_perplexity": _perplexity(losses),
        "perplexity": _perplexity(quantized_losses),
        "perplexity_ratio": _perplexity(quantized_losses - losses),
        "kl": _estimate(divergences),
        "top1_agreement": _estimate(agreements),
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


def _estimate(by_window: Array) -> dict[str, Any]:
    """Tokens of one window are not independent, so the error is that of the windows' means."""
    error = float(by_window.std(ddof=1)) / math.sqrt(len(by_window)) if len(by_window) > 1 else None
    return {"value": float(by_window.mean()), "standard_error": error}


def _perplexity(losses: Array) -> dict[str, Any]:
    loss = _estimate(losses)
    value = math.exp(min(loss["value"], 700))
    return {"value": value, "standard_error": loss["standard_error"] and value * loss["standard_error"]}
