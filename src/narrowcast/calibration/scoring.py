"""Scoring quantized copies of a language model against it."""

import math
import tempfile
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from narrowcast.calibration.advice import PREDICTORS
from narrowcast.calibration.drivers.language import StreamedModel, load_config, refusing, running_dtype
from narrowcast.calibration.drivers.own_samples import FOR_EVALUATION
from narrowcast.calibration.drivers.predicting import Logits, way_to_predict
from narrowcast.calibration.drivers.text import Text
from narrowcast.calibration.drivers.tokenizer import Tokenizer
from narrowcast.calibration.figures import estimate
from narrowcast.calibration.pace import Pace
from narrowcast.calibration.passes.layer_costs import QuantizedLayer, layer_costs
from narrowcast.calibration.passes.serving import AsServed, quantized_inputs
from narrowcast.calibration.samples_file import samples_bytes
from narrowcast.calibration.statistics import save_bytes
from narrowcast.checkpoint.source import Source
from narrowcast.checkpoint.transforms import folded, folds_of
from narrowcast.codec.threads import Progress
from narrowcast.errors import InvalidValueError
from narrowcast.execute.work import WorkStore
from narrowcast.formats.bits import Array
from narrowcast.io.locating import Location

_PASS_TOKENS = 4096  # the weights are read once for so many
_GRADIENT_TOKENS = 2048
_SCORED_ROWS = 128
_SAMPLING_COST = 1.5  # in the time of one model's pass
_BOOKKEEPING = ("_name_or_path", "dtype", "quantization_config", "transformers_version", "use_cache")


@dataclass(frozen=True)
class ScoringOptions:
    text: Location
    windows: int
    length: int
    trust_remote_code: bool
    with_activations: bool
    with_layers: bool
    save_samples: Location | None


class _Candidate:
    """One checkpoint. Making it reads headers only."""

    def __init__(self, quantized: Source, expected: StreamedModel, config: Any, options: ScoringOptions) -> None:
        self.source, self.component = quantized, quantized.components[0]
        shapes = {
            weight.name: weight.shape for weight in filter(None, map(expected.weight_of, expected.linears.values()))
        }
        changed = _changed_settings(config, quantized, options.trust_remote_code)
        for name, weight in self.component.weights.items():
            if (original := shapes.get(name, weight.shape)) != weight.shape:
                raise InvalidValueError(
                    f"{quantized.label}: Its {name} has the shape {list(weight.shape)}, and that of {expected.label} "
                    f"{list(original)}. They are not the same model; give its own source."
                )
        self.model = StreamedModel(quantized, config, torch.float32, options.trust_remote_code)
        if extra := self.model.unused_matrices() - expected.unused_matrices():
            raise InvalidValueError(
                f"{quantized.label}: It has {min(extra)}, which {expected.label} lacks. Give its own source."
            )
        self.serving: AsServed | None = None
        self.warnings: list[str] = []
        if changed:
            self.warnings.append(
                f"The two configs differ in {', '.join(changed)}. Both models ran with that of {expected.label}, "
                f"so a runtime may do worse with {quantized.label}."
            )
        if not options.with_activations and (quantized_inputs(self.component) or self.component.contents.kv_scales):
            self.warnings.append(
                "These figures are for the weights. Quantized activations or KV caches will lose more, "
                "which --with-activations measures."
            )

    def layers(self, source: Source) -> dict[str, QuantizedLayer]:
        folds = folds_of(self.source)
        transforms = folded(source.components[0].weights, [] if folds == folds_of(source) else folds)
        found = {}
        for layer, module in self.model.linears.items():
            if (weight := self.model.weight_of(module)) and weight.was_quantized:
                inputs = self.serving.inputs.get(layer) if self.serving else None
                found[layer] = QuantizedLayer(weight, inputs, transforms.get(weight.name))
        return found

    def facts(self) -> dict[str, Any]:
        size = sum(weight.size for weight in self.component.weights.values())
        return {
            "quantized": self.source.label,
            "layout": self.component.layout_name,
            "weight_bytes": self.source.weight_bytes,
            "bits_per_weight": 8 * self.source.weight_bytes / size,
            "rounded_inputs": len(self.serving.inputs) if self.serving else 0,
            "rounded_cache": bool(self.serving and self.serving.cache_scales),
            "warnings": [*map(str, self.source.faults), *self.warnings],
        }


def score_checkpoints(
    source: Source, checkpoints: Sequence[Source], options: ScoringOptions, progress: Progress | None
) -> dict[str, Any]:
    """The first checkpoint's figures also stand at the top of the document."""
    config, trust = load_config(source, options.trust_remote_code), options.trust_remote_code
    if config.architectures and not any(name.endswith(PREDICTORS) for name in config.architectures):
        raise InvalidValueError(
            f"{source.label}: A {config.architectures[0]} does not predict the next token, so it cannot be scored "
            "on text. Compare its weights with 'narrowcast diff'."
        )
    tokenizer = Tokenizer(source, config, trust)
    text = Text(options.text, tokenizer, options.windows, options.length, 1, ("--windows", "--length"))
    model = StreamedModel(source, config, torch.float32, trust)
    candidates = [_Candidate(own, model, config, options) for own in checkpoints]
    for each in (source, *checkpoints):
        each.fetch()
    for candidate in candidates if options.with_activations else ():
        candidate.serving = AsServed(candidate.model, candidate.component)

    pace = Pace(progress, source.weight_bytes)
    writing, *passes = (pace.stage(cost) for cost in (_SAMPLING_COST * text.is_own, 1, *[1] * len(candidates)))
    with tempfile.TemporaryDirectory() as scratch:
        store = WorkStore(Path(scratch, "work"))
        dtype = running_dtype(source)
        ids = text.ids(lambda: StreamedModel(source, config, dtype, trust), FOR_EVALUATION, store, writing)
        if options.save_samples is not None:
            save_bytes(options.save_samples, samples_bytes(ids.tolist(), tokenizer.decode), None)
        rows = _scored(model, candidates, ids, passes)
        warnings = [str(fault) for fault in source.faults]
        if options.with_layers:
            warnings += _add_layers(rows, source, model, candidates, ids, store)

    for row in rows:
        warnings += [f"{row['quantized']}: {own}" if rows[1:] else own for own in row["warnings"]]
    shared = {"windows": ids.shape[0], "length": ids.shape[1], "with_activations": options.with_activations}
    return rows[0] | shared | {"own_samples": text.is_own, "checkpoints": rows, "warnings": warnings}


@torch.no_grad()
def _scored(
    model: StreamedModel, candidates: list[_Candidate], ids: torch.Tensor, passes: Sequence[Any]
) -> list[dict[str, Any]]:
    """The source's last states are kept, so that only one other model's tables are in memory at a time."""
    model.rehearse(ids, head=True)
    predict, batches = way_to_predict(model, ids), torch.split(ids, max(1, _PASS_TOKENS // ids.shape[1]))
    references, rows = [], []
    for done, batch in enumerate(batches):
        passes[0](done / len(batches))
        references.append(predict(model, batch))
    for candidate, advance in zip(candidates, passes[1:], strict=True):
        candidate.model.rehearse(ids, head=True)
        scores = []
        with candidate.serving.rounding() if candidate.serving else nullcontext():
            for done, (batch, reference) in enumerate(zip(batches, references, strict=True)):
                advance(done / len(batches))
                pair = (model.label, reference), (candidate.model.label, predict(candidate.model, batch))
                scores += _score(pair, batch)
        candidate.model.drop_tables()
        losses, quantized_losses, divergences, agreements = np.array(scores).T
        figures = {
            "source_perplexity": _perplexity(losses),
            "perplexity": _perplexity(quantized_losses),
            "perplexity_ratio": _perplexity(quantized_losses - losses),
            "kl": estimate(divergences),
            "top1_agreement": estimate(agreements),
        }
        rows.append(candidate.facts() | figures)
    return rows


def _add_layers(
    rows: list[dict[str, Any]],
    source: Source,
    model: StreamedModel,
    candidates: list[_Candidate],
    ids: torch.Tensor,
    store: WorkStore,
) -> list[str]:
    """Returns a warning if that fails, since the figures stand without it."""
    try:
        layers = [candidate.layers(source) for candidate in candidates]
        with refusing(model.label):
            costs = layer_costs(model, layers, ids[: max(1, _GRADIENT_TOKENS // ids.shape[1])], store)
    except InvalidValueError as error:
        return [f"The cost of each layer is not measured. {error}"]
    for row, own in zip(rows, costs, strict=True):
        row["layers"] = [{"layer": layer, "kl": own[layer]} for layer in sorted(own, key=lambda layer: -own[layer])]
    return []


def _changed_settings(config: Any, quantized: Source, trust_remote_code: bool) -> list[str]:
    """A lone file has no config to compare, and that of a GGUF file holds only some settings."""
    component = quantized.components[0]
    if "model_type" not in component.files.config or (component.layout and component.layout.rebuilds_config):
        return []
    expected, actual = (c.get_text_config().to_dict() for c in (config, load_config(quantized, trust_remote_code)))
    return [key for key, value in expected.items() if key not in _BOOKKEEPING and actual.get(key) != value]


def _score(models: Sequence[tuple[str, Logits]], batch: Any) -> list[list[float]]:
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
