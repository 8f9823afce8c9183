"""A model in Mistral's own form, as transformers' class for it has it."""

from dataclasses import replace

import numpy as np

from narrowcast.checkpoint.source import Component
from narrowcast.errors import InvalidValueError
from narrowcast.models.families import CONSOLIDATED, ROTATED_IN_PAIRS
from narrowcast.models.sglang_names import renamed
from narrowcast.weights.rearranged import Gathered
from narrowcast.weights.weight import Weight

_SETTINGS = {
    "dim": "hidden_size",
    "hidden_dim": "intermediate_size",
    "n_layers": "num_hidden_layers",
    "n_heads": "num_attention_heads",
    "n_kv_heads": "num_key_value_heads",
    "norm_eps": "rms_norm_eps",
    "tied_embeddings": "tie_word_embeddings",
    **{key: key for key in ("head_dim", "vocab_size", "rope_theta", "sliding_window", "max_position_embeddings")},
}
_CHANGE_NOTHING = ("quantization", "quantization_config", "max_seq_len", "dtype")


def as_transformers_has_it(component: Component) -> Component:
    params = component.files.config
    unknown = [key for key, value in params.items() if value and key not in (*_SETTINGS, *_CHANGE_NOTHING)]
    if isinstance(params.get("sliding_window"), list):
        unknown.append("sliding_window")
    head_size = params.get("head_dim")
    if unknown or type(head_size) is not int or head_size < 2 or head_size % 2:
        key = unknown[0] if unknown else "head_dim"
        raise InvalidValueError(
            f"{component.files.label}: narrowcast cannot translate the '{key}' of its params.json "
            "for transformers. Load the model's release for transformers, which has a config.json."
        )
    config = {"model_type": "mistral", "architectures": ["MistralForCausalLM"], "sliding_window": None}
    config |= {_SETTINGS[key]: value for key, value in params.items() if key in _SETTINGS}
    weights = {}
    for weight in component.weights.values():
        if weight.layer.rpartition(".")[2] in ROTATED_IN_PAIRS and weight.shape[0] % head_size == 0:
            weight = _in_halves(weight, head_size)
        name = renamed(weight.name, CONSOLIDATED.usual_names)
        weights[name] = replace(weight, name=name)
    files = replace(component.files, config=config, is_consolidated=False)
    return replace(component, files=files, contents=replace(component.contents, weights=weights))


def _in_halves(weight: Weight, head_size: int) -> Weight:
    """Mistral rotates neighbouring rows together, and transformers each row with its like in the head's other half."""
    order = np.arange(weight.shape[0]).reshape(-1, head_size // 2, 2).transpose(0, 2, 1)
    return Gathered.of([weight], order.ravel())
