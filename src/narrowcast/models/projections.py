"""The linear layers of a block: which belong together, and what they are called once merged or stacked."""

import re

from narrowcast.weights.weight import Weight

KEY, VALUE = "k_proj", "v_proj"
GATE, UP, DOWN = "gate_proj", "up_proj", "down_proj"
QKV, GATE_UP = "qkv_proj", "gate_up_proj"
MLP = "mlp"  # the module that holds gate, up and down

# Siblings that runtimes merge into one matrix.
FUSED = (
    ("q_proj", KEY, VALUE),
    ("wq", "wk", "wv"),
    ("to_q", "to_k", "to_v"),
    ("q", "k", "v"),
    ("query", "key", "value"),
    ("q_lin", "k_lin", "v_lin"),
    ("add_q_proj", "add_k_proj", "add_v_proj"),
    (GATE, UP),
    ("w1", "w3"),
    ("wi_0", "wi_1"),
    ("q_a_proj", "kv_a_proj_with_mqa"),
    ("wq_a", "wkv"),
    ("in_proj_b", "in_proj_a"),
    ("in_proj_qkv", "in_proj_z"),
)

# Here queries and keys have different inputs, so nothing is merged.
CROSS_ATTENTION = frozenset(
    ("attn2", "cross_attn", "encoder_attn", "cross_attention", "crossattention", "EncDecAttention")
)

GATES_AND_UPS = ((GATE, UP), ("w1", "w3"), ("wi_0", "wi_1"), ("ffn_gate", "ffn_up"))
MERGED_GATES_AND_UPS = ("gate_up", "w13")  # in the name of one tensor that holds both

# Each name of an expert's projection, as transformers calls it.
EXPERT_PROJECTIONS = {GATE: GATE, "w1": GATE, UP: UP, "w3": UP, DOWN: DOWN, "w2": DOWN}

# The layers that make keys; and the attention module, with its own, whose cache calibration can measure.
KEY_PROJECTIONS = (KEY, QKV, "query_key_value", "kv_b_proj")
SELF_ATTENTION = "self_attn"

_ACTIVATIONS = ("act", "act_fn", "gelu_impl", "activation_fn")
_AFTER_ACTIVATION = (DOWN, "c_proj", "dense_4h_to_h", "fc_out", "fc2")

# What vLLM calls the layers that it merges.
_MERGED_NAMES = {"q_proj": QKV, KEY: QKV, VALUE: QKV, GATE: GATE_UP, UP: GATE_UP}
# From a diffusers layer to the module that vllm-omni builds for it.
_OMNI_NAMES = (
    (re.compile(r"(\b(?:attn1|attn|attention))\.to_[qkv]$"), r"\1.to_qkv"),
    (re.compile(r"\.add_[qkv]_proj$(?<!attn2\.add_._proj)"), ".add_kv_proj"),
    (re.compile(r"(\bfeed_forward)\.w[13]$"), r"\1.w13"),
    (re.compile(r"\.to_out\.0$"), ".to_out"),
    (re.compile(r"\bffn\.net\.(\d)"), r"ffn.net_\1"),
)

_FUSED_WITH = {member: group for group in FUSED for member in group}
_EXPERT = re.compile(r"(.*\bexperts)\.(\d+)\.([^.]+)")
_EXPERT_NUMBER = re.compile(r"experts\.\d+")
# How the name of a stack ends, and the projection that it holds. Single experts go under the parent's `experts`.
_STACKS = {
    **{f"{parent}.{name}": name for parent in ("experts", "moe") for name in (GATE_UP, GATE, UP, DOWN)},
    "block_sparse_moe.input_linear": GATE_UP,  # Granite
    "block_sparse_moe.output_linear": DOWN,
    "experts.fc1": GATE_UP,  # Aria
    "experts.fc2": DOWN,
}


def is_matrix(weight: Weight) -> bool:
    """Or a stack of them. The biases of stacked experts have two axes too."""
    return len(weight.shape) > 1 and "bias" not in weight.name


def attention_module(layer: str) -> str | None:
    """The self-attention module whose keys this layer makes."""
    parent, _, own = layer.rpartition(".")
    return parent if own in (KEY, QKV) and parent.endswith(f".{SELF_ATTENTION}") else None


def layers_after_activation(module: str) -> list[str]:
    """What the layer that takes an activation function's output may be called; nothing for another module."""
    parent, _, own = module.rpartition(".")
    return [f"{parent}.{name}" for name in _AFTER_ACTIVATION] if own in _ACTIVATIONS else []


def looks_like_experts(weight: Weight) -> bool:
    return len(weight.shape) == 3 and re.search(r"experts?\.|moe\.", weight.name) is not None


def stacked_experts(weight: Weight) -> tuple[str, str] | None:
    """The experts module and the projection, for a stack that we know how to take apart."""
    return as_stack(weight.layer) if len(weight.shape) == 3 else None


def as_stack(layer: str) -> tuple[str, str] | None:
    """Likewise by its name alone."""
    parent, _, own = layer.rpartition(".")
    holder = parent.rpartition(".")[2]
    projection = _STACKS.get(f"{holder}.{own}")
    if projection is None:
        return None
    return (parent if holder == "experts" else f"{parent}.experts"), projection


def single_expert(layer: str) -> tuple[str, int, str] | None:
    """The experts module, the expert's number and the projection."""
    match = _EXPERT.fullmatch(layer)
    return (match[1], int(match[2]), match[3]) if match else None


def experts_module(layer: str) -> str | None:
    """The module that holds a single expert or a stack of them."""
    expert = single_expert(layer) or as_stack(layer)
    return expert[0] if expert else None


def any_expert(layer: str, number: str = "0") -> str:
    """One name for the same projection of all a block's experts."""
    return _EXPERT_NUMBER.sub(f"experts.{number}", layer)


def fused_group(layer: str) -> str:
    """`ModelMap.fused_group`, as far as names tell."""
    parent, _, member = layer.rpartition(".")
    if member not in _FUSED_WITH or not CROSS_ATTENTION.isdisjoint(parent.split(".")):
        return layer
    return f"{parent}.{{{','.join(_FUSED_WITH[member])}}}"


def omni_name(layer: str) -> str:
    for pattern, replacement in _OMNI_NAMES:
        layer = pattern.sub(replacement, layer)
    return layer


def merged_name(layer: str) -> str:
    """What vLLM and SGLang usually call the module that holds a layer."""
    parent, dot, last = layer.rpartition(".")
    return parent + dot + _MERGED_NAMES.get(last, last)


def members_of(merged: str) -> list[str]:
    """The layers that `merged_name` calls so."""
    parent, dot, last = merged.rpartition(".")
    return [parent + dot + member for member, name in _MERGED_NAMES.items() if name == last]


def with_runtime_names(*names: str) -> list[str]:
    """A layer's names, and those of the fused module that a runtime makes it part of."""
    return list(dict.fromkeys([*names, omni_name(merged_name(names[0]))]))
