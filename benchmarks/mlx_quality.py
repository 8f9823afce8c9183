"""KL divergence in MLX's 4-bit format, ours beside `mlx_lm.convert`'s, with mlx-lm decoding and running both."""

import importlib.util
import sys
from pathlib import Path

from setting import MissingInputError, Setting
from timing import NARROWCAST, measure, table

WINDOWS, LENGTH = 8, 512


def against_mlx_lm(setting: Setting) -> str:
    if not (importlib.util.find_spec("mlx_lm") and setting.calibration_text and setting.evaluation_text):
        raise MissingInputError("it needs mlx-lm, --calibration-text and --evaluation-text")
    theirs, plain, calibrated = (setting.work / f"mlx-{name}" for name in ("theirs", "plain", "calibrated"))
    measure([sys.executable, "-m", "mlx_lm", "convert", "--hf-path", setting.smollm2, "--mlx-path", theirs, "-q"])
    for out, data in ((plain, []), (calibrated, ["--calibrate", setting.calibration_text])):
        measure([*NARROWCAST, "quantize", setting.smollm2, out, "--format", "affine4", *data])
    folders = {"`mlx_lm.convert -q`": theirs, "`--format affine4`": plain, "The same, calibrated": calibrated}
    rows = []
    for name, folder in folders.items():
        size = (folder / "model.safetensors").stat().st_size / 1e6
        scores = [divergence(setting.smollm2, folder, text) for text in (setting.evaluation_text, setting.prose)]
        rows.append([name, f"{size:.1f}", *(f"{score:.4f}" for score in scores)])
    return table(["Made by", "MB", "KL, text like the data", "KL, technical prose"], rows)


def divergence(source: Path, quantized: Path, text: Path) -> float:
    import mlx.core as mx
    from mlx import nn
    from mlx_lm import utils

    ids = mx.array(utils.load_tokenizer(source).encode(text.read_text())[: WINDOWS * LENGTH])
    models = [utils.load_model(folder)[0] for folder in (source, quantized)]
    for model in models:
        model.set_dtype(mx.float32)
    models[1] = utils.dequantize_model(models[1])  # its packed kernels are slow on a CPU
    total = 0.0
    for window in ids.reshape(WINDOWS, 1, LENGTH):
        expected, actual = (nn.log_softmax(model(window)) for model in models)
        total += (expected.exp() * (expected - actual)).sum(-1).mean().item()
    return total / WINDOWS
