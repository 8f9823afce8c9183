"""Stock diffusers: what it loads in a process that has not imported `narrowcast.diffusers`."""

from typing import NamedTuple

from narrowcast.formats.registry import FORMATS
from narrowcast.runtimes.diffusion.evidence import family_verdicts
from narrowcast.runtimes.loadable import Loadable
from narrowcast.runtimes.rules.transformers import SHORT_AUTO_ROUND_GROUP
from narrowcast.runtimes.runtime import Runtime, only_denoisers, only_diffusers_folders
from narrowcast.runtimes.verdicts import case_of

_FOR_PIPELINES = "auto-round"  # the one layout of ours that `from_pretrained` has a quantizer for

DIFFUSERS = Runtime(
    "diffusers",
    [only_denoisers(_FOR_PIPELINES, "gguf"), only_diffusers_folders(_FOR_PIPELINES), SHORT_AUTO_ROUND_GROUP],
    has_family_table=True,
    borrows=("gguf",),
    leaves_encoders_to="transformers",
)


class Offer(NamedTuple):
    """Another output of the same model, which a runtime is known to load."""

    runtime: str
    layout: str
    format: str


def offer_for(subject: Loadable) -> Offer | None:
    """In the format nearest to the one that most layers have. `from_pretrained` needs diffusers' own config."""
    model = subject.model
    if model.config.get("_class_name") not in model.family.diffusers_classes:
        return None
    passed = {case for row in family_verdicts(DIFFUSERS.name) if row.kind == model.family.key for case in row.passed}
    formats = [format for format in FORMATS.values() if case_of(_FOR_PIPELINES, format.name) in passed]
    if not formats:
        return None
    elements = [layer.format.element for layer in subject.layers]
    own = max(dict.fromkeys(elements), key=elements.count)
    nearest = min(formats, key=lambda format: (abs(format.element.bits - own.bits), format.element != own))
    return Offer(DIFFUSERS.name, _FOR_PIPELINES, nearest.name)
