"""The text encoders that ComfyUI builds. It reads no config, so a model is one of them only at that one's sizes."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from narrowcast.models import roles
from narrowcast.models.roles import Role
from narrowcast.weights.weight import Weight

SENTENCEPIECE, TEKKEN = "spiece_model", "tekken_model"  # tensors of bytes, each of which is a tokenizer's file
CLIP_LAYER = Role("layer of CLIP", r"(^|\.text_model)\.encoder\.layers\.\d+\.|\.transformer\.resblocks\.")
_CLIP_MARKS = (
    "text_model.encoder.layers.0.mlp.fc1.weight",
    "embeddings.token_embedding.weight",  # as transformers 5 saves it
    "transformer.resblocks.0.ln_1.weight",
)
_T5_MARK = "encoder.block.0.layer.0.SelfAttention.o.weight"


class Anatomy(NamedTuple):
    """Where one kind of encoder keeps its tensors, after the prefix that they all share."""

    embedding: str
    blocks: str
    down: str  # the layer of a block whose shape is [width, inner]
    last_block: tuple[str, ...]  # all its tensors


def _weights(*layers: str) -> tuple[str, ...]:
    return tuple(f"{layer}.weight" for layer in layers)


def _decoder(*more: str) -> Anatomy:
    linear = [f"self_attn.{name}_proj" for name in "qkvo"] + [f"mlp.{name}_proj" for name in ("gate", "up", "down")]
    block = _weights(*linear, "input_layernorm", "post_attention_layernorm")
    return Anatomy("embed_tokens.weight", "layers.", "mlp.down_proj.weight", (*block, *more))


T5_POSITIONS = "layer.0.SelfAttention.relative_attention_bias.weight"
T5_QUERIES, T5_GATE = _weights("layer.0.SelfAttention.q", "layer.1.DenseReluDense.wi_0")
_T5_BLOCK = _weights(
    *(f"layer.0.SelfAttention.{name}" for name in "qkvo"),
    *(f"layer.1.DenseReluDense.{name}" for name in ("wi_0", "wi_1", "wo")),
    *("layer.0.layer_norm", "layer.1.layer_norm"),
)
T5 = Anatomy("shared.weight", "encoder.block.", "layer.1.DenseReluDense.wo.weight", _T5_BLOCK)
_UMT5 = T5._replace(last_block=(*_T5_BLOCK, T5_POSITIONS))
_HEAD_NORMS = _weights("self_attn.q_norm", "self_attn.k_norm")
_GEMMA_NORMS = _weights("pre_feedforward_layernorm", "post_feedforward_layernorm")


class Extents(NamedTuple):
    depth: int
    width: int
    inner: int
    vocabulary: int


@dataclass(frozen=True, eq=False)
class Encoder:
    name: str
    build: Anatomy
    sizes: Extents
    settings: Mapping[str, Any] = field(default_factory=dict)  # of the published model, where shapes do not tell them
    comfy_gguf: tuple[str, ...] = ()  # the values of general.architecture from which ComfyUI-GGUF builds it
    prefixes: tuple[str, ...] = ("model.", "")  # ComfyUI's own, and then those of other checkpoints
    tokenizer: str = ""  # the tensor that holds it, where ComfyUI ships none
    tower: str = ""  # a tensor without which these sizes are another model's
    needs: tuple[str, ...] = ()  # tensors of other parts that ComfyUI builds
    parts: Mapping[str, str] = field(default_factory=dict)  # from other checkpoints' prefixes of those to ComfyUI's

    @property
    def key(self) -> str:
        """What the tables of verdicts, and `narrowcast models`, call it."""
        return self.name.lower().replace(" ", "-")


def _heads(kind: str, queries: int, keys: int, rope_theta: float, epsilon: float, context: int) -> dict[str, Any]:
    heads = {"num_attention_heads": queries, "num_key_value_heads": keys, "head_dim": 128}
    others = {"rope_theta": rope_theta, "rms_norm_eps": epsilon, "max_position_embeddings": context}
    return {"model_type": kind} | heads | others


_NESTED = ("model.", "model.language_model.", "language_model.model.", "language_model.")
_HEAD = (f"{roles.OUTPUT_HEAD}.weight",)


def _qwen3(name: str, sizes: Extents, heads: int, needs: tuple[str, ...] = ()) -> Encoder:
    settings = _heads("qwen3", heads, 8, 1e6, 1e-6, 40960)
    return Encoder(name, _decoder(*_HEAD_NORMS), sizes, settings, ("qwen3",), needs=needs)


def _with_vision(name: str, qwen3: Encoder) -> Encoder:
    """ComfyUI-GGUF reads no tower for it, and so would build a plain Qwen3, with other positions."""
    tower = "model.visual.deepstack_merger_list.0.norm.weight"
    return replace(qwen3, name=name, settings={"rope_theta": 5e6}, comfy_gguf=(), prefixes=_NESTED, tower=tower)


_T5_XXL = Encoder("T5-XXL", T5, Extents(24, 4096, 10240, 32128), comfy_gguf=("t5encoder",), prefixes=("",))
_QWEN3_4B = _qwen3("Qwen3 4B", Extents(36, 2560, 9728, 151936), 32)
_QWEN3_8B = _qwen3("Qwen3 8B", Extents(36, 4096, 12288, 151936), 32, needs=_HEAD)
_LLAVA = _heads("llama", 32, 8, 5e5, 1e-5, 8192)
_LLAMA_3_1 = _heads("llama", 32, 8, 5e5, 1e-5, 131072)
_LLAMA_3_1["rope_scaling"] = {"rope_type": "llama3", "factor": 8.0, "original_max_position_embeddings": 8192}
_MISTRAL = Encoder(
    "Mistral Small 24B",
    _decoder(),
    Extents(40, 5120, 32768, 131072),
    _heads("mistral", 32, 8, 1e9, 1e-5, 131072) | {"sliding_window": None},
    ("llama",),
    prefixes=(*_NESTED, ""),
    tokenizer=TEKKEN,
)

# The first that fits is taken.
ENCODERS = [
    _T5_XXL,
    replace(_T5_XXL, name="UMT5-XXL", build=_UMT5, sizes=Extents(24, 4096, 10240, 256384), tokenizer=SENTENCEPIECE),
    Encoder(
        "Qwen2.5-VL 7B",
        _decoder(*(f"self_attn.{name}_proj.bias" for name in "qkv")),
        Extents(28, 3584, 18944, 152064),
        _heads("qwen2_5_vl", 28, 4, 1e6, 1e-6, 128000),
        ("qwen2vl",),
        prefixes=_NESTED,
        tower="visual.blocks.0.mlp.gate_proj.weight",
        parts={"model.visual.": "visual."},
    ),
    _with_vision("Qwen3-VL 4B", _QWEN3_4B),
    _with_vision("Qwen3-VL 8B", _QWEN3_8B),
    _qwen3("Qwen3 0.6B", Extents(28, 1024, 3072, 151936), 16),
    _qwen3("Qwen3 1.7B", Extents(28, 2048, 6144, 151936), 16),
    _QWEN3_4B,
    _QWEN3_8B,
    Encoder("Llama 3.1 8B", _decoder(), Extents(32, 4096, 14336, 128256), _LLAMA_3_1, ("llama",)),
    Encoder("LLaVA Llama 3 8B", _decoder(), Extents(32, 4096, 14336, 128320), _LLAVA, ("llama",)),
    _MISTRAL,
    replace(_MISTRAL, name="Mistral Small 24B pruned", sizes=_MISTRAL.sizes._replace(depth=30)),
    Encoder("Gemma 2 2B", _decoder(*_GEMMA_NORMS), Extents(26, 2304, 9216, 256000), tokenizer=SENTENCEPIECE),
    Encoder(
        "Gemma 3 12B",
        _decoder(*_GEMMA_NORMS, *_HEAD_NORMS),
        Extents(48, 3840, 15360, 262208),
        prefixes=_NESTED,
        tokenizer=SENTENCEPIECE,
        needs=("vision_model.embeddings.patch_embedding.weight",),
        parts={
            "model.multi_modal_projector.": "multi_modal_projector.",
            **{
                f"{outer}vision_tower.{inner}": "vision_model."
                for outer in ("model.", "")
                for inner in ("vision_model.", "")
            },
        },
    ),
]


class Recognized(NamedTuple):
    """An encoder, as one checkpoint names its tensors."""

    encoder: Encoder
    prefix: str

    def in_comfyui(self, name: str) -> str:
        for given, wanted in self.encoder.parts.items():
            if name.startswith(given):
                return wanted + name.removeprefix(given)
        own = name.removeprefix(self.prefix)
        is_inside = own.startswith((self.encoder.build.blocks, "embed_tokens.", "norm."))
        return self.encoder.prefixes[0] + own if is_inside and name.startswith(self.prefix) else name


def recognize(weights: Mapping[str, Weight], architecture: str | None = None) -> Recognized | None:
    """In GGUF a tower has a file of its own, so there the file's `architecture` says whether the model has one."""
    for encoder in ENCODERS:
        if architecture is None:
            may_be = not encoder.tower or encoder.tower in weights or f"model.{encoder.tower}" in weights
        else:
            may_be = architecture in encoder.comfy_gguf
        for prefix in encoder.prefixes if may_be else ():
            if sizes_of(weights, encoder.build, prefix) == encoder.sizes and _is_built_so(weights, encoder, prefix):
                return Recognized(encoder, prefix)
    return None


def sizes_of(weights: Mapping[str, Weight], build: Anatomy, prefix: str = "") -> Extents | None:
    embedding, down = weights.get(prefix + build.embedding), weights.get(f"{prefix}{build.blocks}0.{build.down}")
    if embedding is None or down is None or len(embedding.shape) != 2 or len(down.shape) != 2:
        return None
    depth = 1
    while f"{prefix}{build.blocks}{depth}.{build.down}" in weights:
        depth += 1
    return Extents(depth, down.shape[0], down.shape[1], embedding.shape[0])


def _is_built_so(names: Collection[str], encoder: Encoder, prefix: str) -> bool:
    last = f"{prefix}{encoder.build.blocks}{encoder.sizes.depth - 1}."
    found = {name.removeprefix(last) for name in names if name.startswith(last) and name.endswith((".weight", ".bias"))}
    return found == set(encoder.build.last_block)


def is_clip(names: Collection[str]) -> bool:
    """Of any size, and alone in its file."""
    return any(mark in names for mark in _CLIP_MARKS)


def is_t5(names: Collection[str]) -> bool:
    return _T5_MARK in names


def is_encoder(weights: Mapping[str, Weight]) -> bool:
    return is_clip(weights) or is_t5(weights) or recognize(weights) is not None


def bundled_as(name: str) -> tuple[str, str] | None:
    """For a tensor of an all-in-one file: what its text encoder is called there, and its name within that."""
    holder, _, own = name.partition(".transformer.")
    return (holder.removeprefix("text_encoders."), own) if own and holder.startswith("text_encoders.") else None
