"""Names that adapters give to a family's layers, besides those in the map by which its whole files are renamed."""

from collections.abc import Iterator

from narrowcast.models.diffusion import name_maps
from narrowcast.models.family import Family, Renaming, renamings


def _aura_stream(attention: str, feed_forward: str, modulation: str, is_text: bool = False) -> dict[str, str]:
    projections = "add_q_proj add_k_proj add_v_proj to_add_out" if is_text else "to_q to_k to_v to_out.0"
    ending = "_context" if is_text else ""
    names = {f"attn.{attention}{own}": f"attn.{other}" for own, other in zip("qkvo", projections.split(), strict=True)}
    for own, other in {"c_fc1": "linear_1", "c_fc2": "linear_2", "c_proj": "out_projection"}.items():
        names[f"{feed_forward}.{own}"] = f"ff{ending}.{other}"
    return names | {f"{modulation}.1": f"norm1{ending}.linear"}


_AURA_DOUBLE = _aura_stream("w2", "mlpX", "modX") | _aura_stream("w1", "mlpC", "modC", is_text=True)
_AURA_ENDS = {
    "t_embedder.mlp.0": "time_step_proj.linear_1",
    "t_embedder.mlp.2": "time_step_proj.linear_2",
    "cond_seq_linear": "context_embedder",
    "init_x_linear": "pos_embed.proj",
    "final_linear": "proj_out",
}
_AURA_FLOW = (
    *renamings(_AURA_DOUBLE, "double_layers.*.", "joint_transformer_blocks.*."),
    *renamings(_aura_stream("w1", "mlp", "modCX"), "single_layers.*.", "single_transformer_blocks.*."),
    *renamings(_AURA_ENDS),
    Renaming("modF.1", ("norm_out.linear",), swaps_halves=True),
)

_PIXART_BLOCK = {
    "attn.qkv": "attn1.to_q attn1.to_k attn1.to_v",
    "attn.proj": "attn1.to_out.0",
    "cross_attn.q_linear": "attn2.to_q",
    "cross_attn.kv_linear": "attn2.to_k attn2.to_v",
    "cross_attn.proj": "attn2.to_out.0",
    "mlp.fc1": "ff.net.0.proj",
    "mlp.fc2": "ff.net.2",
}
_PIXART_ENDS = {
    "x_embedder.proj": "pos_embed.proj",
    "y_embedder.y_proj.fc1": "caption_projection.linear_1",
    "y_embedder.y_proj.fc2": "caption_projection.linear_2",
    "t_block.1": "adaln_single.linear",
    "final_layer.linear": "proj_out",
}
_TWO_LAYERS = {"mlp.0": "linear_1", "mlp.2": "linear_2"}
_PIXART = (
    *renamings(_PIXART_BLOCK, "blocks.*.", "transformer_blocks.*."),
    *renamings(_PIXART_ENDS),
    *renamings(_TWO_LAYERS, "t_embedder.", "adaln_single.emb.timestep_embedder."),
    *renamings(_TWO_LAYERS, "csize_embedder.", "adaln_single.emb.resolution_embedder."),
    *renamings(_TWO_LAYERS, "ar_embedder.", "adaln_single.emb.aspect_ratio_embedder."),
)

_KREA_BLOCK = {f"attn.w{letter}": f"attn.to_{letter}" for letter in "qkv"}
_KREA_BLOCK |= {"attn.wo": "attn.to_out.0", "attn.gate": "attn.to_gate", "mlp": "ff"}
_KREA_ENDS = {
    "first": "img_in",
    "tmlp.0": "time_embed.linear_1",
    "tmlp.2": "time_embed.linear_2",
    "tproj.1": "time_mod_proj",
    "txtmlp.1": "txt_in.linear_1",
    "txtmlp.3": "txt_in.linear_2",
    "txtfusion.projector": "text_fusion.projector",
    "last.linear": "final_layer.linear",
}


def _in_krea_blocks(names: dict[str, str]) -> Iterator[Renaming]:
    yield from renamings(names, "blocks.*.", "transformer_blocks.*.")
    for blocks in ("layerwise_blocks", "refiner_blocks"):
        yield from renamings(names, f"txtfusion.{blocks}.*.", f"text_fusion.{blocks}.*.")


_KREA_2 = (*_in_krea_blocks(_KREA_BLOCK), *renamings(_KREA_ENDS))
_UNET_CLASSES = tuple(renamings({"0": "linear_1", "2": "linear_2"}, "label_emb.0.", "class_embedding."))

_MAPS = {
    "AuraFlow": (_AURA_FLOW,),
    "HunyuanVideo 1.5": (name_maps.HUNYUAN_VIDEO,),
    "Krea 2": (_KREA_2, tuple(_in_krea_blocks({"attn.wo": "attn.to_out"}))),
    "Lumina 2": (name_maps.Z_IMAGE,),
    "PixArt": (_PIXART,),
    "SDXL": (_UNET_CLASSES,),
    # ComfyUI takes the names of either generation for all of these.
    **dict.fromkeys(("Flux", "Flux 2", "Chroma"), (name_maps.FLUX, name_maps.FLUX_2)),
}
ADAPTER_MAPS = {name: [Family(name, names=rows) for rows in maps] for name, maps in _MAPS.items()}
GROUPED_QUERIES = ("Lumina 2",)  # their fused layers may have fewer rows of keys and values than of queries
# Trainers see only this module, and so leave its name out.
TRAINED_PARTS = {"ACE-Step 1.5": "decoder.", "PixelDiT": "core."}
