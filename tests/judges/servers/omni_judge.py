"""vllm-omni builds a denoiser and loads it. Its weights must be those that it gets from the dequantized model."""

from judges.servers import omni_pretence  # isort: skip

import importlib
import inspect
import json
import types

import torch
import vllm_omni
from vllm.config import LoadConfig
from vllm.model_executor.layers.linear import LinearBase
from vllm_omni.diffusion import registry
from vllm_omni.diffusion.data import DiffusionParallelConfig, TransformerConfig
from vllm_omni.diffusion.model_loader.diffusers_loader import DiffusersPipelineLoader

from judges.comparing import distance, failing_on_warnings, four_bit_floats
from judges.servers.denoisers import DENOISERS

# By family and variant: the module of its pipeline, and that pipeline.
PIPELINES = {
    ("Wan", ""): ("wan2_2.pipeline_wan2_2", "Wan22Pipeline"),
    ("Wan", "i2v"): ("wan2_2.pipeline_wan2_2", "Wan22Pipeline"),
    ("Wan", "vace"): ("wan2_2.pipeline_wan2_2_vace", "Wan22VACEPipeline"),
    ("Flux", ""): ("flux.pipeline_flux", "FluxPipeline"),
    ("Flux 2", ""): ("flux2.pipeline_flux2", "Flux2Pipeline"),
    ("Flux 2", "klein"): ("flux2_klein.pipeline_flux2_klein", "Flux2KleinPipeline"),
    ("Qwen-Image", ""): ("qwen_image.pipeline_qwen_image", "QwenImagePipeline"),
    ("Z-Image", ""): ("z_image.pipeline_z_image", "ZImagePipeline"),
    ("HunyuanVideo 1.5", ""): ("hunyuan_video.pipeline_hunyuan_video_1_5", "HunyuanVideo15Pipeline"),
    ("SD3", ""): ("sd3.pipeline_sd3", "StableDiffusion3Pipeline"),
    ("LTX-2", ""): ("ltx2.pipeline_ltx2", "LTX2Pipeline"),
    ("HiDream", ""): ("hidream_image.pipeline_hidream_image", "HiDreamImagePipeline"),
}
VERSION, SKIPS = vllm_omni.__version__, True
ADVISED_SKIPS = {"Flux": "re:transformer_blocks", "Wan": "ffn"}  # where a rule says that these would mend an output
MODELS = [tiny for tiny in DENOISERS if (tiny.family, tiny.variant) in PIPELINES]
TOLERANCE = 6e-3  # the reference is loaded in bfloat16


def build(tiny, folder):
    """The pipeline with nothing in it but its denoiser, and the settings that it is served with."""
    module_name, pipeline_name = PIPELINES[tiny.family, tiny.variant]
    module = importlib.import_module(f"vllm_omni.diffusion.models.{module_name}")
    config = TransformerConfig.from_dict(json.loads((folder / "config.json").read_text()))
    settings = types.SimpleNamespace(model=str(folder), tf_model_config=config, quantization_config=config.quant_config)
    settings.dtype, settings.parallel_config = torch.bfloat16, DiffusionParallelConfig()
    settings.enable_cpu_offload = False
    pipeline = object.__new__(getattr(module, pipeline_name))
    torch.nn.Module.__init__(pipeline)
    registry._prepare_diffusion_quant_config(settings, type(pipeline))

    kind = getattr(module, tiny.kind, None) or vars(importlib.import_module(module.__package__))[tiny.kind]
    given = config.to_dict() | {"od_config": settings, "quant_config": config.quant_config}
    taken = set()
    for base in kind.__mro__[: kind.__mro__.index(torch.nn.Module)]:
        taken.update(inspect.signature(base.__init__).parameters)
    pipeline.transformer = kind(**{key: value for key, value in given.items() if key in taken})
    pipeline.od_config = settings
    pipeline.vae, pipeline.text_encoder = torch.nn.Module(), torch.nn.Module()
    pipeline.weights_sources = [DiffusersPipelineLoader.ComponentSource(str(folder), None, None, "transformer.")]
    return pipeline, settings


def load(tiny, folder):
    with omni_pretence.in_a_worker():
        pipeline, settings = build(tiny, folder)
        for parameter in pipeline.parameters():
            if parameter.is_floating_point() and not getattr(parameter, "is_checkpoint_optional", False):
                parameter.fill_(torch.nan)
        with failing_on_warnings("vllm_omni"):
            DiffusersPipelineLoader(LoadConfig(use_tqdm_on_load=False), settings).load_weights(pipeline)
    return pipeline.transformer


def spread(scales, height, width):
    scales = 2.0 ** (scales.float() - 127) if scales.dtype == torch.uint8 else scales.float()
    scales = scales.reshape(len(scales), -1)
    return scales.repeat_interleave(height // len(scales), 0).repeat_interleave(width // scales.shape[1], 1)


def decoded(layer):
    """A linear layer's matrix, from the parameters that its kernel would be given."""
    parts = dict(layer.named_parameters(recurse=False))
    heights, width = getattr(layer, "output_partition_sizes", [layer.output_size]), layer.input_size
    height = sum(heights)
    if "input_scale" in parts:
        assert parts["input_scale"].isfinite().all(), "an input scale is not loaded"
    if "qweight" in parts:
        bits = 32 * len(parts["qweight"]) // width
        codes = (parts["qweight"].T[..., None] >> torch.arange(0, 32, bits)) % 2**bits - 2 ** (bits - 1)
        return codes.reshape(height, width) * spread(parts["scales"].T, height, width)
    values, scales = parts["weight"], parts.get("weight_scale", parts.get("weight_scale_inv"))
    if scales is None:
        return values
    if values.dtype == torch.uint8:
        values = four_bit_floats(values)
    if scales.ndim == 1 and len(scales) == len(heights):
        # A layer that was stored fused fills one slot, and vLLM takes the largest.
        scales = scales.nan_to_num(scales[0].item()).repeat_interleave(torch.tensor(heights))
    values = values.float() * spread(scales, height, width)
    if "weight_dual_scale" in parts:
        values = values * parts["weight_dual_scale"].reshape(height, -1).repeat_interleave(512, 1)[:, :width]
    if "weight_scale_2" in parts:  # one serves a fused layer, so unequal ones come out wrong here too
        values = values * parts["weight_scale_2"].nan_to_num(0).max()
    return values * parts.get("mul_scale", 1)


def judge(tiny, out, dense, source):
    model, expected = load(tiny, out), load(tiny, dense)
    for name, weight in expected.named_parameters():
        path, _, last = name.rpartition(".")
        layer = model.get_submodule(path)
        found = decoded(layer) if last == "weight" and isinstance(layer, LinearBase) else getattr(layer, last)
        assert found.shape == weight.shape and distance(found.data, weight.data) < TOLERANCE, f"it misreads {name}"
