"""The other runtimes of language models, and what vllm-ascend fails on. Comments name modules of `vllm_ascend`."""

from narrowcast.formats.format import Scheme
from narrowcast.models.projections import single_expert
from narrowcast.runtimes.loadable import Layer, Loadable
from narrowcast.runtimes.rules.mlx import MLX
from narrowcast.runtimes.runtime import ModelRule, Rule, Runtime, is_expert

_ASCEND = ("ascend",)


def _has_unpaired_scales(layer: Layer) -> bool:
    """quantization.methods pads an odd count of scales in linear layers and in MXFP4 experts, but not in MXFP8 ones."""
    multiple = 64 if layer.format.name == "mxfp8" else 32
    return is_expert(layer) and layer.weight.matrix_shape[1] % multiple != 0


def _is_absorbed(layer: Layer) -> bool:
    """attention.mla_v1 multiplies this layer into its neighbours, and decodes no format to do so."""
    return layer.weight.layer.endswith(".kv_b_proj")


def _mixes_within_experts(subject: Loadable) -> bool:
    """quantization.configs.modelslim_config wants one label for all the layers of a block's first expert."""
    schemes: dict[str, Scheme] = {}
    for layer in subject.kinds:
        expert = single_expert(layer.weight.layer)
        if expert and schemes.setdefault(expert[0], layer.scheme) != layer.scheme:
            return True
    return False


_ASCEND_RULES: list[Rule | ModelRule] = [
    Rule(_ASCEND, (), "needs whole groups in experts, and in MXFP8 whole pairs of them", _has_unpaired_scales),
    Rule(_ASCEND, (), "takes kv_b_proj only dense; skip it", _is_absorbed),
    ModelRule(_ASCEND, "needs one scheme for all of a block's experts", _mixes_within_experts, "runtime-caveat"),
]
VLLM_ASCEND = Runtime(
    "vllm-ascend",
    _ASCEND_RULES,
    version="0.35.0rc1",
    # It builds these with vLLM's own classes, which look each layer up under its stored name.
    read_for=("llama", "mistral", "qwen3", "qwen3_moe", "glm4_moe", "deepseek_v2", "deepseek_v3"),
    serves_diffusion=False,
)

OTHER_SERVERS = (
    Runtime("llama.cpp", serves_diffusion=False, only_layout="gguf", runs_gguf_rows=True),
    VLLM_ASCEND,
    MLX,
    # Their loaders have not been read for any architecture, so they are promised for none.
    *(Runtime(name, serves_diffusion=False) for name in ("TensorRT-LLM", "GPTQModel", "AutoAWQ")),
)
