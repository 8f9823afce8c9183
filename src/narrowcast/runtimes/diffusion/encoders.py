"""Which text encoder ComfyUI or ComfyUI-GGUF would build from a checkpoint, and what they need of it."""

from collections.abc import Mapping
from typing import Any

from narrowcast.containers.gguf import ARCHITECTURE_KEY, BYTE_LEVEL, TOKENIZER_KEY, UNIGRAM
from narrowcast.models import roles
from narrowcast.models.diffusion import encoders
from narrowcast.models.diffusion.encoder_files import TOKENIZERS
from narrowcast.models.diffusion.encoders import Recognized
from narrowcast.runtimes.loadable import Loadable
from narrowcast.runtimes.runtime import Demand, ModelRule, Rule
from narrowcast.weights.placed import origin
from narrowcast.weights.weight import Weight

_COMFYUI, _GGUF = ("comfyui",), ("gguf",)


def by_own_names(subject: Loadable) -> dict[str, Weight]:
    """Its weights as the model knows them, which in a plan for GGUF is not as they are stored."""
    return {origin(weight).name: origin(weight) for weight in subject.weights}


def encoder_in(subject: Loadable) -> Recognized | None:
    found = encoders.recognize(by_own_names(subject), subject.metadata.get(ARCHITECTURE_KEY))
    if found is None:
        return None
    stated, built = _rope_theta(subject), found.encoder.settings.get("rope_theta")
    return found if stated is None or built in (None, stated) else None


def _rope_theta(subject: Loadable) -> Any:
    """Later releases of a model, such as Qwen3 4B's, keep its sizes and change this."""
    parameters = subject.model.setting("rope_parameters")
    nested = parameters.get("rope_theta") if isinstance(parameters, Mapping) else None
    return nested or subject.model.setting("rope_theta")


def _names(subject: Loadable) -> set[str]:
    return {weight.name for weight in subject.weights}


def _is_small_t5(subject: Loadable) -> bool:
    """ComfyUI passes scales to the T5 that it takes for an XXL, by its depth and its feed-forward layers."""
    weights = by_own_names(subject)
    if not encoders.is_t5(weights) or encoders.recognize(weights):
        return False
    sizes = encoders.sizes_of(weights, encoders.T5)
    return sizes is not None and (sizes.depth < 24 or sizes.inner < 10240)


def _has_other_names(subject: Loadable) -> bool:
    found = encoder_in(subject)
    return found is not None and any(found.in_comfyui(name) != name for name in _names(subject))


def _lacks(tensor: str, what: str, remedy: str) -> ModelRule:
    def applies(subject: Loadable) -> bool:
        found = encoder_in(subject)
        needed = (found.encoder.tokenizer, *found.encoder.needs) if found else ()
        return tensor in needed and tensor not in _names(subject)

    return ModelRule(_COMFYUI, f"looks for this encoder's {what} in the tensor {tensor}; {remedy}", applies)


def _lacks_in_gguf(tensor: str, algorithm: str, remedy: str) -> ModelRule:
    def applies(subject: Loadable) -> bool:
        found = encoder_in(subject)
        is_needed = found is not None and found.encoder.tokenizer == tensor
        return is_needed and subject.metadata.get(TOKENIZER_KEY) != algorithm

    return ModelRule(_GGUF, f"rebuilds this encoder's tokenizer from the file; {remedy}", applies)


_BESIDE = "put its {} beside the source's weights"
_TOKENIZER_FILES = ("spiece.model or tokenizer.model", "tekken.json")
_OTHER_PARTS = dict.fromkeys(tensor for encoder in encoders.ENCODERS for tensor in encoder.needs)

COMFYUI_RULES: tuple[Rule | ModelRule, ...] = (
    ModelRule(_COMFYUI, "applies no scales in a T5 smaller than XXL, and computes noise; keep it dense", _is_small_t5),
    ModelRule(_COMFYUI, "does not know this encoder's tensor names; 'narrowcast convert' mends them", _has_other_names),
    Rule(
        _COMFYUI,
        (),
        "renames an output head and loses its scales",
        lambda layer: layer.weight.layer == roles.OUTPUT_HEAD,
    ),
    *(
        _lacks(tensor, "tokenizer", _BESIDE.format(files))
        for tensor, files in zip(TOKENIZERS, _TOKENIZER_FILES, strict=True)
    ),
    *(_lacks(tensor, "other parts", "start from the whole model") for tensor in _OTHER_PARTS),
)
DENSE_CLIP = Demand(_COMFYUI, encoders.CLIP_LAYER.pattern, "ComfyUI applies no scales in CLIP")
GGUF_RULES = (
    ModelRule(
        _GGUF,
        "is known to load only diffusion models and their text encoders",
        lambda subject: not subject.model.is_diffusion and encoder_in(subject) is None,
        "runtime-unknown",
    ),
    _lacks_in_gguf(encoders.SENTENCEPIECE, UNIGRAM, _BESIDE.format("spiece.model")),
    _lacks_in_gguf(encoders.TEKKEN, BYTE_LEVEL, _BESIDE.format("tekken.json")),
)
