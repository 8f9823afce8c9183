"""The one judge of whether a runtime loads a checkpoint. `check --runtime` and "Loads in" both ask `assess`."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from narrowcast.containers.safetensors import CONTAINER
from narrowcast.findings import WARNING, Finding
from narrowcast.layouts.layout import Layout
from narrowcast.layouts.registry import LAYOUTS
from narrowcast.models.model_map import ModelMap
from narrowcast.models.projections import single_expert
from narrowcast.runtimes.diffusion.comfyui import COMFYUI, COMFYUI_GGUF
from narrowcast.runtimes.diffusion.diffusers import DIFFUSERS, Offer, offer_for
from narrowcast.runtimes.diffusion.lightx2v import LIGHTX2V
from narrowcast.runtimes.diffusion.vllm_omni import VLLM_OMNI
from narrowcast.runtimes.evidence import Evidence, evidence_for
from narrowcast.runtimes.hardware import gpus_for
from narrowcast.runtimes.loadable import Layer, Loadable
from narrowcast.runtimes.own_loaders import takes_form
from narrowcast.runtimes.rules.transformers import TRANSFORMERS
from narrowcast.runtimes.rules.vendors import OTHER_SERVERS
from narrowcast.runtimes.rules.vllm import VLLM
from narrowcast.runtimes.runtime import Demand, Runtime
from narrowcast.runtimes.sglang.rules import SGLANG
from narrowcast.runtimes.skip_lists import check_skips
from narrowcast.weights.weight import Weight

_FOR_DIFFUSION = (DIFFUSERS, VLLM_OMNI, COMFYUI, COMFYUI_GGUF, LIGHTX2V)
RUNTIMES = {runtime.name: runtime for runtime in (TRANSFORMERS, VLLM, SGLANG, *OTHER_SERVERS, *_FOR_DIFFUSION)}

_NOT_KNOWN = ("runtime-unsupported", "runtime-unknown")


def runtime_names() -> list[str]:
    """Those that some row of some layout lists."""
    rows = (row for layout in LAYOUTS.values() for row in layout.rows)
    return list(dict.fromkeys(name for row in rows for name in row.runtimes))


def demands_on(layer: str, model: ModelMap, layout: Layout, format: str) -> list[Demand]:
    """Those of all runtimes, on a layer that is to have this format."""
    demands = (demand for runtime in RUNTIMES.values() for demand in runtime.demands) if model.has_demands else ()
    return [demand for demand in demands if demand.covers(layer, model, layout.name, format)]


def needs_codes(weight: Weight, model: ModelMap, layout: Layout) -> bool:
    """Whether a runtime takes this matrix only quantized, in whichever format."""
    return len(weight.shape) == 2 and any(demand.is_required for demand in demands_on(weight.layer, model, layout, ""))


def assess(subject: Loadable, name: str) -> list[Finding]:
    """All that speaks against the runtime loading it: nothing, if it is known to."""
    return _judged(subject, name)[0]


def _judged(subject: Loadable, name: str, in_full: bool = True) -> tuple[list[Finding], Evidence | None]:
    runtime, findings = RUNTIMES.get(name, Runtime(name)), []
    if runtime.leaves_encoders_to and subject.is_part and not subject.model.is_diffusion:
        return _judged(subject, runtime.leaves_encoders_to, in_full)
    if subject.layout and subject.layout.is_only_read and not runtime.only_layout:
        untried = f"{name} has not been verified with the {subject.layout.name} layout."
        return [Finding.of("runtime-unverified", subject.label, untried)], None
    if cause := _wrong_kind(subject, runtime):
        findings.append(Finding.of("runtime-unsupported", subject.label, cause))
    elif subject.layout and runtime.may_load(subject):
        untried = f"{name} has a loader for this form of the {subject.layout.name} layout, which has not been verified."
        findings.append(Finding.of("runtime-unverified", subject.label, untried))
    elif subject.layout and subject.layers:
        unloaded: dict[str, Finding] = {}  # each cause once, with its first tensor
        for layer in () if subject.layout.name in runtime.borrows else subject.kinds:
            if not takes_form(subject, name, layer) and (finding := _unloaded(subject.layout, layer, name)):
                unloaded.setdefault(finding.cause, finding)
        is_meant = subject.layout.name in runtime.borrows or any(name in row.runtimes for row in subject.layout.rows)
        for rule in (*runtime.rules, *runtime.demands) if is_meant else ():
            if (not rule.layouts or subject.layout.name in rule.layouts) and (finding := rule.finding(subject, name)):
                findings.append(finding)
        findings += [*unloaded.values(), *_single_experts(subject, runtime)]
        if not unloaded:
            findings += _missing_kernels(subject, runtime)
    is_known = not any(finding.code in _NOT_KNOWN for finding in findings)
    if is_known:
        findings += runtime.config_findings(subject)
    if in_full or is_known:
        findings += check_skips(subject, name)
    # A misread setting must not hide that the loader has failed on this architecture.
    if not subject.layers or any(finding.code != "runtime-setting" for finding in findings):
        return findings, None
    evidence = evidence_for(subject, runtime)
    if isinstance(evidence, Finding):
        return [*findings, evidence], None
    return findings, None if findings else evidence


def check_gpu(subject: Loadable) -> list[Finding]:
    """With no runtime named, a missing kernel is an error only if no server that takes these layers has one."""
    if not subject.gpu:
        return []
    servers = [runtime for runtime in RUNTIMES.values() if runtime.needs]
    servers = [server for server in servers if all(server.name in layer.row.runtimes for layer in subject.kinds)]
    findings = [finding for server in servers for finding in _missing_kernels(subject, server)]
    return findings if len(findings) == len(servers) else [found._replace(severity=WARNING) for found in findings]


def _missing_kernels(subject: Loadable, runtime: Runtime) -> Iterator[Finding]:
    if subject.gpu and (gpus := gpus_for(subject, runtime.needs)) and not gpus.has(subject.gpu):
        cause = f"{runtime.name} has no kernel for it on sm{subject.gpu}: it needs {gpus}."
        yield Finding.of("runtime-hardware", subject.label, cause)


@dataclass
class Outlook:
    verified: dict[str, Evidence] = field(default_factory=dict)  # the runtimes against which there is no finding
    gpus: dict[str, str] = field(default_factory=dict)  # that those need
    unverified: dict[str, str] = field(default_factory=dict)  # those that may load it, and what has not been tried
    warnings: list[str] = field(default_factory=list)  # of those that a user might try in vain
    offers: list[Offer] = field(default_factory=list)  # for a runtime that does not load this output


def loads_in(subject: Loadable) -> Outlook:
    outlook = Outlook()
    if not subject.layers:
        return outlook
    warnings: dict[object, str] = {}
    for name in dict.fromkeys([*subject.layers[0].row.runtimes, *runtime_names()]):
        findings, evidence = _judged(subject, name, in_full=False)
        if evidence:
            outlook.verified[name] = evidence
            if name in RUNTIMES and (gpus := gpus_for(subject, RUNTIMES[name].needs)):
                outlook.gpus[name] = str(gpus)
        for finding in () if _only_borrows(name, subject) else findings:
            if finding.code in _NOT_KNOWN:
                break
            if finding.code == "runtime-unverified":
                outlook.unverified[name] = finding.cause
            elif finding.code.startswith("runtime-"):
                warnings[finding.cause] = finding.cause
            else:  # of the skip list, which several runtimes may misread alike
                warnings.setdefault(finding.code, f"{finding.tensor}: {finding.cause}")
    if not (outlook.verified or outlook.unverified):
        # Then even a runtime that is not meant for this model is worth a word, as is a fault in the skip list.
        own = subject.layers[0].row.runtimes
        if not warnings and own:
            warnings[own[0]] = assess(subject, own[0])[0].cause
        for finding in check_skips(subject, None):
            warnings.setdefault(finding.code, f"{finding.tensor}: {finding.cause}")
    outlook.warnings += warnings.values()
    if DIFFUSERS.name not in outlook.verified and (offer := offer_for(subject)):
        outlook.offers.append(offer)
    return outlook


def _only_borrows(name: str, subject: Loadable) -> bool:
    """Then the output is meant for another runtime, and what this one cannot load is no news."""
    runtime = RUNTIMES.get(name, Runtime(name))
    return subject.layout is not None and (subject.layout.name in runtime.borrows or runtime.may_load(subject))


def _wrong_kind(subject: Loadable, runtime: Runtime) -> str | None:
    """Why the runtime would not load it, whatever the formats of its layers."""
    layout, name = subject.layout, runtime.name
    if subject.is_part and not subject.is_quantized:
        return None
    if runtime.only_layout and (layout is None or layout.name != runtime.only_layout):
        return f"{name} loads only the {runtime.only_layout} layout."
    if subject.is_consolidated and not runtime.reads_params:
        return f"{name} is not known to load consolidated files with a params.json."
    if layout is None or not subject.is_quantized:
        return None
    if subject.model.is_diffusion and not runtime.serves_diffusion:
        return f"{name} is not known to load a quantized diffusion model."
    if not subject.has_config_file and (runtime.is_judged or runtime.read_for) and layout.container is CONTAINER:
        return f"{name} loads a folder with a config.json, and no lone file. Name a folder as the output."
    if unserved := [kind for kind in subject.model.kinds if kind in runtime.unserved]:
        return f"{name} does not serve {unserved[0]} models."
    if not subject.layers and not any(name in row.runtimes for row in layout.rows):
        return f"{name} is not known to load the {layout.name} layout."
    return None


def _unloaded(layout: Layout, layer: Layer, runtime: str) -> Finding | None:
    row, name, what = layer.row, layer.weight.name, f"{layer.format.label} in the {layout.name} layout"
    if runtime in row.runtimes:
        misfit = row.multiple != (1, 1) and row.misfit(layer.format, *layer.weight.matrix_shape)
        return (
            Finding.of("runtime-caveat", name, f"{runtime} cannot take this {what}: its {misfit}.") if misfit else None
        )
    if not row.runtimes and any(runtime in other.runtimes for other in layout.rows):
        return Finding.of("runtime-unknown", name, f"Whether {runtime} loads this form of {what} is not known.")
    return Finding.of("runtime-unsupported", name, f"{runtime} is not known to load {what}.")


def _single_experts(subject: Loadable, runtime: Runtime) -> Iterator[Finding]:
    family = subject.model.family
    if runtime.fuses and family.never_single:
        for layer in subject.kinds:
            if single_expert(layer.weight.layer):
                cause = f"{runtime.name} does not load {family.name} experts one by one; mxfp4 keeps their stacks."
                yield Finding.of("runtime-caveat", layer.weight.layer, cause)
                return
