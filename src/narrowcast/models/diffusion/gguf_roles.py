"""The layers of a denoiser that GGUF's presets set apart, under their native names."""

from narrowcast.models.roles import Role

VALUES = Role("values of attention", r"\.(to_v|v|w[12]v|(add_)?v_proj)\.$")
FUSED_ATTENTION = Role("queries, keys and values", r"(attn[._]|attention\.)qkv\.$")
DOWN = Role(
    "output of a feed-forward layer",
    r"(experts\..*|\.feed_forward\.)w2\.$|\.(ffn\.2|(ff|img_mlp|txt_mlp)\.net\.2|mlp\.layer2)\.$",
)
# ComfyUI-GGUF decodes the weights of the layers that ComfyUI builds through it, and copies any other tensor's bytes.
DECODED_CONVOLUTION = Role("convolution of a U-Net", r"\.(input_blocks|middle_block|output_blocks)\.")
COPIED_MATRIX = Role("parameter that only looks like a layer", r"\.(ff_i\.gate|motion_encoder)\.")
