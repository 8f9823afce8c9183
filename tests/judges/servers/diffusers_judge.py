"""Stock diffusers loads a denoiser and runs it. Its layers and its output must be those of the dequantized model."""

import os
import sys

os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1", AR_LOG_LEVEL="WARNING", TQDM_DISABLE="1")

import diffusers
import torch
from diffusers.loaders import single_file_utils

from judges.comparing import distance, failing_on_warnings
from judges.servers.denoisers import DENOISERS

VERSION, MODELS, SKIPS = diffusers.__version__, DENOISERS, True
TOLERANCE = 8e-3  # AutoRound's integer layers compute only in 16 bits
_REAL_WIDTH, _TINY_WIDTH = 3072, 256
# Of speed, which any file gets, and of widening Wan's time embedder, which GGUF stores in bfloat16.
_NOTICES = ("Better backend is found", "pip install", "speed might be slow", "is required to remain in FP32")


def _narrowed(code):
    constants = [_narrowed(own) if hasattr(own, "co_consts") else own for own in code.co_consts]
    return code.replace(co_consts=tuple(_TINY_WIDTH if own == _REAL_WIDTH else own for own in constants))


# These split fused layers at the width of the published models.
for converter in (
    single_file_utils.convert_flux_transformer_checkpoint_to_diffusers,
    single_file_utils.convert_chroma_transformer_checkpoint_to_diffusers,
    single_file_utils.convert_hunyuan_video_transformer_to_diffusers,
):
    converter.__code__ = _narrowed(converter.__code__)


def load(tiny, folder, dtype):
    """A folder as a pipeline would load it, or the GGUF file in one."""
    kind = getattr(diffusers, tiny.kind)
    for file in folder.glob("*.gguf"):
        settings = diffusers.GGUFQuantizationConfig(compute_dtype=dtype)
        return kind.from_single_file(file, config=str(folder), quantization_config=settings, dtype=dtype)
    model, notes = kind.from_pretrained(folder, dtype=dtype, output_loading_info=True)
    assert not any(notes.values()), f"it reports {notes}"
    return model


def output(model, tiny, dtype):
    parts = model(**tiny.arguments(dtype), return_dict=False)
    return torch.cat([tensor.flatten() for part in parts for tensor in part])


def _compare_layers(model, reference, dtype):
    """No format rounds a one-hot input, so each layer shows its matrix."""
    for name, expected in reference.named_modules():
        found = model.get_submodule(name)
        if isinstance(expected, torch.nn.Linear) and type(found) is not torch.nn.Linear:
            inputs = torch.eye(expected.in_features)
            off = distance(found(inputs.to(dtype)), expected(inputs))
            assert off < TOLERANCE, f"{name} is off by {off:.2g}"


@torch.no_grad()
def judge(tiny, out, dense, source):
    assert "narrowcast.diffusers" not in sys.modules, "our own quantizer is registered"
    dtype = torch.float32 if any(out.glob("*.gguf")) else torch.bfloat16
    with failing_on_warnings(
        "diffusers.models", "diffusers.loaders", "diffusers.quantizers", "autoround", but=_NOTICES
    ):
        model = load(tiny, out, dtype)
    reference = load(tiny, dense, torch.float32)
    expected, bound = output(reference, tiny, torch.float32), TOLERANCE
    if dtype != torch.float32:
        _compare_layers(model, reference, dtype)
        bound = 3 * distance(output(load(tiny, dense, dtype), tiny, dtype), expected)
        if "act_bits" in model.config.quantization_config.to_dict():
            # Rounding the inputs costs about what rounding the weights does.
            bound += 3 * distance(expected, output(load(tiny, source, torch.float32), tiny, torch.float32))
    off = distance(output(model, tiny, dtype), expected)
    assert off < bound, f"its output is off by {off:.2g}"
