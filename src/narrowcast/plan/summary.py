"""What a plan does, as the document that the commands return and print."""

from typing import Any

from narrowcast.containers.entry import DTYPES
from narrowcast.plan.configs import as_loadable
from narrowcast.plan.files import Plan
from narrowcast.plan.steps import ComponentPlan, Step
from narrowcast.runtimes.cautions import cautions
from narrowcast.runtimes.judge import Outlook, loads_in
from narrowcast.weights.weight import WHOLE, Weight


def report(plan: Plan, with_tensors: bool) -> dict[str, Any]:
    weights = [weight for component in plan.source.components for weight in component.weights.values()]
    warnings = [str(fault) for fault in plan.source.faults]
    quantized: list[Weight] = []
    components, layouts = [], []
    for planned, config in plan.components:
        component, subject = planned.component, as_loadable(planned, config, plan.destination.lone)
        outlook = loads_in(subject)
        caveats = [*outlook.warnings, *dict.fromkeys(cautions(subject, component.dtype, bool(component.folder)))]
        folder = f"{component.folder}: " if component.folder else ""
        warnings += [folder + warning for warning in (*planned.warnings, *caveats)]
        warnings += planned.source_warnings
        components.append(_component(planned) | _runtimes(outlook))
        quantized += [layer.weight for layer in subject.layers]
        if planned.layout and planned.steps:
            layouts.append(planned.layout.name)

    shown = plan.destination.shown
    document = {
        "source": plan.source.label,
        "output": shown(plan.output),
        "model_file": plan.model_file and shown(plan.destination.folder / plan.model_file),
        "projector_file": plan.projector_file and shown(plan.destination.folder / plan.projector_file),
        "layout": ", ".join(dict.fromkeys(layouts)) or "dense",
        "source_weight_bytes": plan.source.weight_bytes,
        "output_weight_bytes": plan.weight_bytes,
        "output_bytes": plan.output_bytes,
        "quantized_layers": len(quantized),
        "quantized_share": _ratio(sum(w.stored_bytes for w in quantized), sum(w.stored_bytes for w in weights)),
        "bits_per_weight": _ratio(8 * plan.weight_bytes, sum(weight.size for weight in weights)),
        "components": components,
        "files": plan.files,
        "left_behind": plan.left_behind,
        "warnings": warnings,
    }
    if with_tensors:
        prefixes: dict[Step, str] = {}
        for planned, _ in plan.components:
            prefixes |= dict.fromkeys(planned.steps, planned.component.prefix)
        tensors: list[dict[str, Any]] = []
        document["tensors"] = tensors
        for shard, steps in plan.shards:
            tensors += [_tensor(step, prefixes[step], shard.name) for step in steps]
    return document


def _runtimes(outlook: Outlook) -> dict[str, Any]:
    verified = []
    for name, (how, version) in outlook.verified.items():
        verified.append({"runtime": name, "how": how, "version": version or None, "gpus": outlook.gpus.get(name)})
    return {
        "runtimes": list(outlook.verified),
        "verified": verified,
        "not_verified": [{"runtime": name, "detail": cause} for name, cause in outlook.unverified.items()],
        "faults": outlook.warnings,
        "offers": [offer._asdict() for offer in outlook.offers],
    }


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


def _component(planned: ComponentPlan) -> dict[str, Any]:
    schemes: dict[object, list[Step]] = {}
    dense: dict[str, list[Step]] = {}
    for step in planned.steps:
        if step.scheme:
            schemes.setdefault((step.scheme, step.encoding), []).append(step)
        else:
            dense.setdefault(step.reason, []).append(step)

    def totals(steps: list[Step]) -> dict[str, Any]:
        size = sum(step.output_bytes for step in steps)
        bits = _ratio(8 * size, sum(step.weight.size for step in steps))
        return {"count": len(steps), "bytes": size, "bits_per_weight": bits, "example": steps[0].weight.name}

    layout = planned.layout.name if planned.layout else "dense"
    return {
        "name": planned.component.folder,
        "layout": planned.component.layout_name if planned.untouched else layout,
        "copied": planned.untouched,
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
