"""What a tensor is for. Patterns are searched for in `.layer.name.`, dots included."""

import functools
import re
from dataclasses import dataclass


@dataclass(frozen=True, eq=False)
class Role:
    """Only LINEAR is always quantized. Roles are told apart by identity, never by their words."""

    description: str  # shown as the reason why a tensor stays dense
    pattern: str = "(?!)"  # for the roles that a name gives away
    is_optional: bool = False  # a rule that names it quantizes it, and so may a runtime's demand
    is_built_dense: bool = False  # its loaders never expect codes, so no skip list need name it

    def fits(self, layer: str) -> bool:
        return self._compiled.search(f".{layer}.") is not None

    def telling_part(self, layer: str) -> str:
        """What gives the role away, in the name of a layer that has it."""
        found = self._compiled.search(f".{layer}.")
        return found[0] if found else ""

    @functools.cached_property
    def _compiled(self) -> re.Pattern[str]:
        return re.compile(self.pattern)


TOWERS = (
    "visual|vision|vision_tower|vision_model|vision_encoder|vision_backbone|image_encoder|vpm|audio_tower|audio_model"
    "|audio_encoder|image_tower|video_tower|multi_modal_projector|mm_projector|vision_projector|vision_adapter"
    "|connector|resampler"
)

LINEAR = Role("linear layer")  # or a stack of them
VECTOR = Role("norm, bias or other vector")
OTHER_TYPE = Role("not float32, bfloat16 or float16")
OTHER = Role("not a linear layer")
ODD_STACK = Role("stack of experts that loaders take only dense")
BUILT_DENSE = Role("vLLM always builds it dense")
OUTSIDE_BLOCKS = Role("outside the repeated blocks")

TOWER = Role("vision or audio tower", rf"\.({TOWERS})\.")
DRAFT = Role("draft (MTP) layer", r"\.(mtp|mtp_layers|mtp_block|nextn|eh_proj)\.")
HEAD = Role("output head", r"\.(lm_head|shared_head|embed_out|classifier|score|cls|lm_heads)\.")
EMBEDDING = Role(
    "embedding",
    r"\.[^.]*(embed|_emb\.|time_emb|rel_pos|pos_bias|position_bias|codebook)"
    r"|\.(wte|wpe|emb|relative_attention_bias)\.|^\.([^.]+\.)?shared\.$",
)
NORM = Role("norm", r"\.([^.]*norm[^.]*|ln|ln_[^.]+)\.$")
ROUTER = Role("router", r"\.(gate|router|shared_expert_gate|coefficient|gate\.wg|router\.[^.]+|router_gate)\.$")
CONVOLUTION = Role("convolution", r"\.[^.]*conv[^.]*\.$")
SMALL_GATE = Role(
    "small gate of a recurrent or sparse layer",
    r"\.(in_proj_(a|b|ba)|linear_attn\.[ab]_proj|dt_proj|x_proj|indexer\.weights_proj)\.$",
)
# Wherever these are, a model's own code makes them dense in FP8.
INDEX_WEIGHTS = Role("weights of an indexer's heads", r"\.indexer\.weights_proj\.$")
DRAFT_INPUT = Role("input of a draft layer", r"\.eh_proj\.$")
ADAPTER = Role("adapter", r"\.lora_(A|B|up|down)\.")

# They turn the timestep into every block's gains, so an error there reaches all tokens alike.
MODULATION = Role(
    "modulation", r"\.((img|txt)_mod|modulation|adaLN_modulation|norm1?(_context)?\.linear)\.", is_optional=True
)
SHARED_MODULATION = Role("modulation of all blocks", r"\.\w+_stream_modulation\w*\.", is_optional=True)

# What a file may hold beside its denoiser.
BUNDLED_ENCODER = Role(
    "text encoder, which only a rule quantizes",
    r"^\.text_encoders\.(?!clip_)[^.]+\.transformer\.",
    is_optional=True,
)
BUNDLED = Role("not part of the denoiser")

# The roles that every model has. The first that fits is a layer's.
BY_NAME = (TOWER, DRAFT, HEAD, EMBEDDING, NORM, ROUTER, CONVOLUTION, SMALL_GATE, ADAPTER)

# The usual names of a language model's first and last layer, which may be tied.
TOKEN_TABLE, OUTPUT_HEAD = "embed_tokens", "lm_head"
BLOCK_NORM = "input_layernorm"  # every block has one, as wide as the final norm
ROUTER_BIAS = "e_score_correction_bias"  # a router that has one is a module of its own, and no linear layer
CLASSIFIERS = r"classif|score|head|qa_outputs|logits?_proj|\bcls\b"

# Buffers that a model computes for itself: as old checkpoints store them, as running models hold them, and as any
# checkpoint may have them beside its parameters.
ROTARY_TABLE = "rotary_emb.inv_freq"
STORED_BUFFERS = (rf"{re.escape(ROTARY_TABLE)}$", r"position_ids$")
LIVE_BUFFERS = ("cos_sin_cache", "inv_freq", "freqs_cis", "_weight_fp32")
NO_PARAMETER = r"(inv_freq|position_ids|masked_bias|\.attn\.bias|_scale|num_batches_tracked)$"
MASK = r"(masked_bias|mask|(attn|attention)_bias)$"  # which holds minus infinity on purpose

# Layers that are often made as zeros, so that a new block or branch at first changes nothing.
STARTS_AT_ZERO = (
    r"\.(o_proj|out_proj|proj_out|to_out(\.0)?|to_add_out|down_proj|c_proj|proj|dense|dense_4h_to_h|o|wo|w2|fc2|linear2"
    r"|net\.2|ffn\.2|mlp\.2|conv[23]|out_layers\.3|bn[23]|(before|after)_proj|(add_)?[kv]_(img|proj_img)|add_[kv]_proj"
    r"|to_[kv]_ip(\.\d+)?|gate|router)\.$|lora|adapter|zero|controlnet|modulation|adaLN|_mod\.|norm\w*\.linear"
    r"|final_layer|conv_out|\.out\.2\.|head\.head|hint_block|middle_block_out|pos_emb|position"
)
TABLES = r"embed|_emb\.|\.(wte|wpe|lm_head|shared|output|head|decoder|token_embd)\.$"  # often padded with rows of zeros
NEVER_ZERO = (
    r"\.([qkv]_proj|(to_)?(q|k|v|qkv)|w[qkv13]|query|key|value|qkv_proj|query_key_value|c_attn|(gate|up|gate_up)_proj"
    r"|fc1|c_fc|embed_tokens|word_embeddings|tok_embeddings|wte|shared|lm_head"
    r"|net\.0\.proj|ffn\.0|(intermediate|pooler)\.dense|patch_embedding|context_embedder)\.$"
)

# What only some blocks of a sound model have.
ONLY_SOME_BLOCKS = r"sampl|shortcut|skip|relative_attention_bias|pre_ln|attn_norm|inv_freq|_scale$|time_conv"
