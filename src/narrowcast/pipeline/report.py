"""What a plan does, as the document that the commands return and print."""

from typing import Any

from narrowcast.containers.files import DTYPES
from narrowcast.layouts.packing import WHOLE
from narrowcast.pipeline.loaders import runtimes_of
from narrowcast.pipeline.plan import Plan
from narrowcast.pipeline.steps import Outcome, Step


def report(plan: Plan, with_tensors: bool) -> dict[str, Any]:
    steps = [step for outcome in plan.outcomes for step in outcome.steps]
    quantized = [step for step in steps if step.scheme]
    weights = [weight for component in plan.source.components for weight in component.weights.values()]
    warnings = [str(fault) for fault in plan.source.faults]
    components = []
    for outcome in plan.outcomes:
        runtimes, caveats = runtimes_of(outcome)
        folder = f"{outcome.component.folder}: " if outcome.component.folder else ""
        warnings += [folder + warning for warning in (*outcome.warnings, *caveats)]
        warnings += outcome.source_warnings
        components.append(_component(outcome) | {"runtimes": runtimes})

    document = {
        "source": plan.source.label,
        "output": str(plan.destination.path),
        "layout": ", ".join(dict.fromkeys(o.layout.name for o in plan.outcomes if o.layout and o.steps)) or "dense",
        "source_weight_bytes": plan.source.weight_bytes,
        "output_weight_bytes": plan.weight_bytes,
        "output_bytes": plan.output_bytes,
        "quantized_layers": len(quantized),
        "quantized_share": _ratio(sum(s.weight.stored_bytes for s in quantized), sum(w.stored_bytes for w in weights)),
        "bits_per_weight": _ratio(8 * plan.weight_bytes, sum(weight.size for weight in weights)),
        "components": components,
        "files": plan.files,
        "left_behind": plan.left_behind,
        "warnings": warnings,
    }
    if with_tensors:
        prefixes = {step: outcome.component.prefix for outcome in plan.outcomes for step in outcome.steps}
        document["tensors"] = [
            _tensor(step, prefixes[step], shard.name) for shard, held in plan.shards for step in held
        ]
    return document


def _ratio(part: float, whole: float) -> float:
    return round(part / max(whole, 1), 4)


def _settings(step: Step) -> dict[str, Any]:
    assert step.scheme is not None
    format = step.scheme.format
    return {
        "format": format.name,
        "block": list(format.block),
        "scale_type": format.scale_type.name,
        "scale_rule": step.encoding and step.encoding.scale_rule,
        "rounding": step.encoding and step.encoding.rounding,
        "activations": step.scheme.activations,
    }


def _component(outcome: Outcome) -> dict[str, Any]:
    schemes: dict[object, list[Step]] = {}
    dense: dict[str, list[Step]] = {}
    for step in outcome.steps:
        if step.scheme:
            schemes.setdefault((step.scheme, step.encoding), []).append(step)
        else:
            dense.setdefault(step.reason, []).append(step)

    def totals(steps: list[Step]) -> dict[str, Any]:
        size = sum(step.output_bytes for step in steps)
        bits = _ratio(8 * size, sum(step.weight.size for step in steps))
        return {"count": len(steps), "bytes": size, "bits_per_weight": bits, "example": steps[0].weight.name}

    layout = outcome.layout.name if outcome.layout else "dense"
    return {
        "name": outcome.component.folder,
        "layout": outcome.component.layout_name if outcome.untouched else layout,
        "copied": outcome.untouched,
        "quantized": [_settings(steps[0]) | totals(steps) for steps in schemes.values()],
        "dense": [{"reason": reason} | totals(steps) for reason, steps in dense.items()],
    }


def _tensor(step: Step, prefix: str, file: str) -> dict[str, Any]:
    return {
        "name": prefix + step.weight.name,
        "shape": list(step.weight.shape),
        "action": step.action,
        "reason": step.reason,
        **(_settings(step) if step.scheme else {"format": DTYPES[step.outputs[0].dtype].name}),
        "whole": step.row_step == WHOLE,
        "bytes": step.output_bytes,
        "file": file,
    }
