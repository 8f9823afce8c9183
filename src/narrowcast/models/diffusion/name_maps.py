"""Each family's tensors under its authors' ("native") names and under diffusers'."""

from collections.abc import Iterable, Iterator

from narrowcast.models.family import Renaming, renamings


def _within(native: str, diffusers: str, rows: Iterable[Renaming]) -> Iterator[Renaming]:
    for row in rows:
        pieces = tuple(f"{diffusers}.{piece}" for piece in row.diffusers)
        yield row._replace(native=f"{native}.{row.native}", diffusers=pieces)


def _two_layers(native: str, first: str, second: str, diffusers: str) -> list[Renaming]:
    return renamings({f"{native}.{first}": f"{diffusers}.linear_1", f"{native}.{second}": f"{diffusers}.linear_2"})


def _norms(names: dict[str, str]) -> Iterator[Renaming]:
    """Flux's authors call a norm's weight its scale, and ComfyUI saves it as a weight."""
    for native, diffusers in names.items():
        yield from renamings({f"{native}.scale": f"{diffusers}.weight", native: diffusers})


_QKV, _ADDED_QKV = "attn.to_q attn.to_k attn.to_v", "attn.add_q_proj attn.add_k_proj attn.add_v_proj"
_LAST_LAYER = (
    Renaming("final_layer.adaLN_modulation.1", ("norm_out.linear",), swaps_halves=True),
    Renaming("final_layer.linear", ("proj_out",)),
)

_WAN_ATTENTION = renamings(
    {
        "q": "to_q",
        "k": "to_k",
        "v": "to_v",
        "o": "to_out.0",
        "norm_q": "norm_q",
        "norm_k": "norm_k",
        "k_img": "add_k_proj",
        "v_img": "add_v_proj",
        "norm_k_img": "norm_added_k",
    }
)
_WAN_BLOCK = (
    *_within("self_attn", "attn1", _WAN_ATTENTION),
    *_within("cross_attn", "attn2", _WAN_ATTENTION),
    *renamings({"ffn.0": "ffn.net.0.proj", "ffn.2": "ffn.net.2", "norm3": "norm2", "modulation": "scale_shift_table"}),
    *renamings({"before_proj": "proj_in", "after_proj": "proj_out"}),
)
_WAN_IMAGE = {"proj.0": "norm1", "proj.1": "ff.net.0.proj", "proj.3": "ff.net.2", "proj.4": "norm2"}
WAN = (
    *_within("blocks.*", "blocks.*", _WAN_BLOCK),
    *_within("vace_blocks.*", "vace_blocks.*", _WAN_BLOCK),
    *_two_layers("text_embedding", "0", "2", "condition_embedder.text_embedder"),
    *_two_layers("time_embedding", "0", "2", "condition_embedder.time_embedder"),
    *_within("img_emb", "condition_embedder.image_embedder", renamings(_WAN_IMAGE | {"emb_pos": "pos_embed"})),
    *renamings({"time_projection.1": "condition_embedder.time_proj"}),
    *renamings({"head.head": "proj_out", "head.modulation": "scale_shift_table"}),
)

_TWO_STREAM_ATTENTION = (
    *renamings({"img_attn.qkv": _QKV, "img_attn.proj": "attn.to_out.0"}),
    *renamings({"txt_attn.qkv": _ADDED_QKV, "txt_attn.proj": "attn.to_add_out"}),
    *_norms({"img_attn.norm.query_norm": "attn.norm_q", "img_attn.norm.key_norm": "attn.norm_k"}),
    *_norms({"txt_attn.norm.query_norm": "attn.norm_added_q", "txt_attn.norm.key_norm": "attn.norm_added_k"}),
)
_ONE_STREAM_NORMS = tuple(_norms({"norm.query_norm": "attn.norm_q", "norm.key_norm": "attn.norm_k"}))
_DOUBLE, _SINGLE = ("double_blocks.*", "transformer_blocks.*"), ("single_blocks.*", "single_transformer_blocks.*")
_FLUX_DOUBLE = {
    "img_mod.lin": "norm1.linear",
    "txt_mod.lin": "norm1_context.linear",
    "img_mlp.0": "ff.net.0.proj",
    "img_mlp.2": "ff.net.2",
    "txt_mlp.0": "ff_context.net.0.proj",
    "txt_mlp.2": "ff_context.net.2",
}
_FLUX_SINGLE = {"linear1": f"{_QKV} proj_mlp", "linear2": "proj_out", "modulation.lin": "norm.linear"}
_FLUX_BLOCKS = (
    *_within(*_DOUBLE, (*_TWO_STREAM_ATTENTION, *renamings(_FLUX_DOUBLE))),
    *_within(*_SINGLE, (*_ONE_STREAM_NORMS, *renamings(_FLUX_SINGLE))),
)
_FLUX_ENDS = (*renamings({"img_in": "x_embedder", "txt_in": "context_embedder"}), *_LAST_LAYER)
_FLUX_CONDITIONS = (
    *_two_layers("time_in", "in_layer", "out_layer", "time_text_embed.timestep_embedder"),
    *_two_layers("guidance_in", "in_layer", "out_layer", "time_text_embed.guidance_embedder"),
    *_two_layers("vector_in", "in_layer", "out_layer", "time_text_embed.text_embedder"),
)
FLUX = (*_FLUX_BLOCKS, *_FLUX_ENDS, *_FLUX_CONDITIONS)

_APPROXIMATOR = "distilled_guidance_layer"
CHROMA = (
    *_FLUX_BLOCKS,
    *_FLUX_ENDS,
    *_two_layers(f"{_APPROXIMATOR}.layers.*", "in_layer", "out_layer", f"{_APPROXIMATOR}.layers.*"),
    *_norms({f"{_APPROXIMATOR}.norms.*": f"{_APPROXIMATOR}.norms.*"}),
)

_FLUX_2_DOUBLE = {
    "img_mlp.0": "ff.linear_in",
    "img_mlp.2": "ff.linear_out",
    "txt_mlp.0": "ff_context.linear_in",
    "txt_mlp.2": "ff_context.linear_out",
}
_FLUX_2_MODULATIONS = ("double_stream_modulation_img", "double_stream_modulation_txt", "single_stream_modulation")
FLUX_2 = (
    *_within(*_DOUBLE, (*_TWO_STREAM_ATTENTION, *renamings(_FLUX_2_DOUBLE))),
    *_within(*_SINGLE, (*_ONE_STREAM_NORMS, *renamings({"linear1": "attn.to_qkv_mlp_proj", "linear2": "attn.to_out"}))),
    *_FLUX_ENDS,
    *_two_layers("time_in", "in_layer", "out_layer", "time_guidance_embed.timestep_embedder"),
    *_two_layers("guidance_in", "in_layer", "out_layer", "time_guidance_embed.guidance_embedder"),
    *renamings({f"{name}.lin": f"{name}.linear" for name in _FLUX_2_MODULATIONS}),
)

_HUNYUAN_DOUBLE = {
    "img_attn_qkv": _QKV,
    "txt_attn_qkv": _ADDED_QKV,
    "img_attn_q_norm": "attn.norm_q",
    "img_attn_k_norm": "attn.norm_k",
    "txt_attn_q_norm": "attn.norm_added_q",
    "txt_attn_k_norm": "attn.norm_added_k",
    "img_attn_proj": "attn.to_out.0",
    "txt_attn_proj": "attn.to_add_out",
    "img_mod.linear": "norm1.linear",
    "txt_mod.linear": "norm1_context.linear",
    "img_mlp.fc1": "ff.net.0.proj",
    "img_mlp.fc2": "ff.net.2",
    "txt_mlp.fc1": "ff_context.net.0.proj",
    "txt_mlp.fc2": "ff_context.net.2",
}
_HUNYUAN_REFINER = {
    "self_attn_qkv": _QKV,
    "self_attn_proj": "attn.to_out.0",
    "self_attn.qkv": _QKV,
    "self_attn.proj": "attn.to_out.0",
    "adaLN_modulation.1": "norm_out.linear",
    "mlp.fc1": "ff.net.0.proj",
    "mlp.fc2": "ff.net.2",
    "mlp.0": "ff.net.0.proj",
    "mlp.2": "ff.net.2",
    "norm1": "norm1",
    "norm2": "norm2",
}
_HUNYUAN_TEXT = (
    *_within("individual_token_refiner.blocks.*", "token_refiner.refiner_blocks.*", renamings(_HUNYUAN_REFINER)),
    *_two_layers("t_embedder", "mlp.0", "mlp.2", "time_text_embed.timestep_embedder"),
    *_two_layers("t_embedder", "in_layer", "out_layer", "time_text_embed.timestep_embedder"),
    *_two_layers("c_embedder", "linear_1", "linear_2", "time_text_embed.text_embedder"),
    *_two_layers("c_embedder", "in_layer", "out_layer", "time_text_embed.text_embedder"),
    *renamings({"input_embedder": "proj_in"}),
)
# Tencent's names come first, and are written. ComfyUI's repackaged files have Flux's.
HUNYUAN_VIDEO = (
    *_within(*_DOUBLE, renamings(_HUNYUAN_DOUBLE)),
    *_within(
        *_SINGLE, renamings({"q_norm": "attn.norm_q", "k_norm": "attn.norm_k", "modulation.linear": "norm.linear"})
    ),
    *_within("txt_in", "context_embedder", _HUNYUAN_TEXT),
    *_two_layers("time_in", "mlp.0", "mlp.2", "time_text_embed.timestep_embedder"),
    *_two_layers("guidance_in", "mlp.0", "mlp.2", "time_text_embed.guidance_embedder"),
    *renamings({"img_in": "x_embedder"}),
    *_LAST_LAYER,
    *_FLUX_BLOCKS,
    *_FLUX_CONDITIONS,
)

_Z_ATTENTION = renamings({"qkv": "to_q to_k to_v", "out": "to_out.0", "q_norm": "norm_q", "k_norm": "norm_k"})
Z_IMAGE = (
    *_within("layers.*.attention", "layers.*.attention", _Z_ATTENTION),
    *_within("noise_refiner.*.attention", "noise_refiner.*.attention", _Z_ATTENTION),
    *_within("context_refiner.*.attention", "context_refiner.*.attention", _Z_ATTENTION),
    *renamings({"final_layer": "all_final_layer.2-1", "x_embedder": "all_x_embedder.2-1"}),
)

_SD3_ATTENTION = renamings({"qkv": "to_q to_k to_v", "proj": "to_out.0", "ln_q": "norm_q", "ln_k": "norm_k"})
_SD3_TEXT_ATTENTION = {"proj": "to_add_out", "ln_q": "norm_added_q", "ln_k": "norm_added_k"}
_SD3_BLOCK = (
    *_within("x_block.attn", "attn", _SD3_ATTENTION),
    *_within("x_block.attn2", "attn2", _SD3_ATTENTION),
    *_within("x_block.mlp", "ff", renamings({"fc1": "net.0.proj", "fc2": "net.2"})),
    *renamings({"x_block.adaLN_modulation.1": "norm1.linear", "context_block.attn.qkv": _ADDED_QKV}),
    *_within("context_block.attn", "attn", renamings(_SD3_TEXT_ATTENTION)),
    *_within("context_block.mlp", "ff_context", renamings({"fc1": "net.0.proj", "fc2": "net.2"})),
    Renaming("context_block.adaLN_modulation.1", ("norm1_context.linear",), swaps_halves=True),
)
SD3 = (
    *_within("joint_blocks.*", "transformer_blocks.*", _SD3_BLOCK),
    *_two_layers("t_embedder", "mlp.0", "mlp.2", "time_text_embed.timestep_embedder"),
    *_two_layers("y_embedder", "mlp.0", "mlp.2", "time_text_embed.text_embedder"),
    *renamings({"x_embedder.proj": "pos_embed.proj", "pos_embed": "pos_embed.pos_embed"}),
    *_LAST_LAYER,
)

_LTX_NORMS = renamings({"q_norm": "norm_q", "k_norm": "norm_k"})
LTX_VIDEO = (
    *_within("transformer_blocks.*.attn1", "transformer_blocks.*.attn1", _LTX_NORMS),
    *_within("transformer_blocks.*.attn2", "transformer_blocks.*.attn2", _LTX_NORMS),
    *renamings({"patchify_proj": "proj_in", "adaln_single": "time_embed"}),
)

_RESIDUAL = renamings(
    {
        "in_layers.0": "norm1",
        "in_layers.2": "conv1",
        "emb_layers.1": "time_emb_proj",
        "out_layers.0": "norm2",
        "out_layers.3": "conv2",
        "skip_connection": "conv_shortcut",
    }
)
_SPATIAL = renamings({name: name for name in ("norm", "proj_in", "transformer_blocks", "proj_out")})


def _unet_level(level: int) -> Iterator[Renaming]:
    """A level has two layers on the way down and three on the way up, which the native names count straight through."""
    down, up = f"down_blocks.{level}", f"up_blocks.{level}"
    for layer in range(3):
        places = [(f"output_blocks.{3 * level + layer}", up)]
        if layer < 2:
            places.append((f"input_blocks.{3 * level + layer + 1}", down))
        for native, diffusers in places:
            yield from _within(f"{native}.0", f"{diffusers}.resnets.{layer}", _RESIDUAL)
            yield from _within(f"{native}.1", f"{diffusers}.attentions.{layer}", _SPATIAL)
    yield Renaming(f"input_blocks.{3 * level + 3}.0.op", (f"{down}.downsamplers.0.conv",))
    yield Renaming(f"output_blocks.{3 * level + 2}.2.conv", (f"{up}.upsamplers.0.conv",), needs=f"{up}.attentions")
    yield Renaming(f"output_blocks.{3 * level + 2}.1.conv", (f"{up}.upsamplers.0.conv",))


UNET = (
    *(row for level in range(4) for row in _unet_level(level)),
    *_within("middle_block.0", "mid_block.resnets.0", _RESIDUAL),
    *_within("middle_block.1", "mid_block.attentions.0", _SPATIAL),
    *_within("middle_block.2", "mid_block.resnets.1", _RESIDUAL),
    *_two_layers("time_embed", "0", "2", "time_embedding"),
    *_two_layers("label_emb.0", "0", "2", "add_embedding"),
    *renamings({"input_blocks.0.0": "conv_in", "out.0": "conv_norm_out", "out.2": "conv_out"}),
)
