"""What mlx-lm makes of a model's config, and of layouts that are not its own."""

from collections.abc import Iterator

from narrowcast.findings import Finding
from narrowcast.models.mlx.readings import lacking_settings, misread_settings
from narrowcast.runtimes.loadable import Layer, Loadable
from narrowcast.runtimes.runtime import Runtime, is_expert

_ADD_IT = "Put that into config.json, as --layout mlx does."
_LIKE_DEEPSEEK = ("deepseek_v3", "kimi_k2", "joyai_llm_flash", "mistral4")
_DECODE_FP8 = (*_LIKE_DEEPSEEK, "deepseek_v32", "glm_moe_dsa", "minimax_m2")
# By layout and format: the architectures whose classes take it, or none for all.
_FOREIGN = {
    ("awq", "int4"): (),
    ("gpt-oss", "mxfp4"): (),
    ("compressed-tensors", "int4"): _LIKE_DEEPSEEK,
    ("hf-fp8", "fp8-block"): _DECODE_FP8,
}
_GROUPS = (32, 64, 128)


def _config_findings(subject: Loadable) -> Iterator[Finding]:
    for text in lacking_settings(subject.model):
        yield Finding.of("runtime-config", subject.label, f"mlx-lm {text}.")._replace(remedy=_ADD_IT)
    for text in misread_settings(subject.model):
        yield Finding.of("runtime-setting", subject.label, f"mlx-lm {text}.")


def _may_load(subject: Loadable) -> bool:
    layout = subject.layout
    return bool(layout and subject.layers and all(_is_taken(own, layout.name, subject) for own in subject.kinds))


def _is_taken(layer: Layer, layout: str, subject: Loadable) -> bool:
    kinds = _FOREIGN.get((layout, layer.format.name))
    if kinds is None or (kinds and set(kinds).isdisjoint(subject.model.kinds)):
        return False
    if layout == "hf-fp8":
        return layer.format.block == (128, 128) and layer.scale_dtype in ("F32", "BF16", "F16")
    if layer.format.name != "int4":
        return True
    if layout == "awq":  # it stacks experts before it repacks them, under names that they do not have yet
        return layer.format.block[1] in _GROUPS and layer.row.tag == "gemm" and not is_expert(layer)
    return layer.format.block[1] in _GROUPS and not layer.format.zero_point and not layer.is_reordered


MLX = Runtime(
    "MLX", is_judged=True, fuses=False, serves_diffusion=False, config_findings=_config_findings, may_load=_may_load
)
