"""What llama.cpp is promised for: the architectures and formats in which a tiny model gave transformers' outputs."""

from narrowcast.containers.gguf import ARCHITECTURE_KEY
from narrowcast.findings import Finding
from narrowcast.layouts.packed import packed_source
from narrowcast.models.diffusion.encoder_files import implied_config
from narrowcast.models.gguf.common import TOKENS
from narrowcast.models.gguf.verified import BLOCKS, all_verified, scale_kind, unscaled_in
from narrowcast.runtimes.diffusion.encoders import by_own_names
from narrowcast.runtimes.loadable import Layer, Loadable
from narrowcast.runtimes.verdicts import Verdicts, case_of
from narrowcast.weights.placed import Placed

_TRIED_ON_THEIR_OWN = ("mxfp4", "nvfp4")


def build_that_ran(subject: Loadable) -> str | Finding:
    """The newest one, or the finding that none did."""
    architecture = str(subject.metadata.get(ARCHITECTURE_KEY))
    rows = [row for row in all_verified() if row.architecture == architecture]
    model = subject.model.kinds[0] if subject.model.kinds else implied_config(by_own_names(subject)).get("model_type")
    if not rows or not model:  # a file that its row does not fit is given no config
        cause = f"llama.cpp has not been verified with this {architecture} model."
        return Finding.of("runtime-unverified", subject.label, cause)
    # A multimodal model's file is read as its language model, which may have been run only inside it.
    row = next((row for row in rows if row.kind == model), rows[0])

    names = {entry.name for weight in subject.weights for entry in weight.entries}
    names.update(weight.name for weight in subject.weights)
    unscaled, case = unscaled_in(architecture), BLOCKS
    for layer in subject.kinds:
        case = layer.format.name if layer.format.name in _TRIED_ON_THEIR_OWN else BLOCKS
        kind = scale_kind(_stored_name(layer), names) if layer.format.has_tensor_scale else None
        if kind in unscaled:
            cause = f"A tested build of llama.cpp misreads NVFP4's tensor scale for {kind} in {architecture} models."
            return Finding.of("runtime-failed", layer.weight.name, cause)
        if case not in row.passed or (kind and kind not in row.scaled):
            what = f"{kind} in {case}" if kind else case
            cause = f"llama.cpp has not been verified with {what} in {row.kind} models."
            return Finding.of("runtime-unverified", subject.label, cause)
    return row.passed[case][0]


def _stored_name(layer: Layer) -> str:
    packed = None if isinstance(layer.weight, Placed) else packed_source(layer.weight)
    return packed.entries[0].name.removesuffix(".weight") if packed else layer.weight.layer


def verdicts_for(kind: str, runtime: str) -> Verdicts:
    """For a `model_type`, over all the architectures that it may be written as."""
    rows = [row for row in all_verified() if row.kind == kind]
    passed = [case for case in rows[0].passed if all(case in row.passed for row in rows)]
    verdicts = Verdicts(kind, runtime, rows[0].passed[BLOCKS][0], [case_of("gguf", case) for case in passed])
    # The embedding is left out, since it stays dense unless a rule names it.
    if unscaled := sorted({own for row in rows for own in row.unscaled} - {TOKENS.removesuffix(".weight")}):
        verdicts.foreseen[case_of("gguf", "nvfp4")] = f"A build misreads the tensor scale of {', '.join(unscaled)}."
    return verdicts
