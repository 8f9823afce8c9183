"""KL divergence in MLX's 4-bit format, ours beside `mlx_lm.convert`'s, with mlx-lm decoding both."""

import importlib.util
import sys
from pathlib import Path

from setting import MissingInputError, Setting
from timing import NARROWCAST, measure, table

import narrowcast as nc

WINDOWS = 8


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
        size, dense, scores = (folder / "model.safetensors").stat().st_size / 1e6, decoded(folder), []
        for text in (setting.evaluation_text, setting.prose):
            scores.append(nc.evaluate_checkpoint(setting.smollm2, dense, text=text, windows=WINDOWS)["kl"]["value"])
        rows.append([name, f"{size:.1f}", *(f"{score:.4f}" for score in scores)])
    return table(["Made by", "MB", "KL, text like the data", "KL, technical prose"], rows)


def decoded(folder: Path) -> Path:
    """A dense copy, since MLX takes an hour to score it on a CPU."""
    import mlx.core as mx
    from mlx_lm import utils

    model, config = utils.load_model(folder)
    model.set_dtype(mx.float32)
    dense = folder.with_name(f"{folder.name}-dense")
    utils.save_model(dense, utils.dequantize_model(model))
    utils.save_config({key: value for key, value in config.items() if "quantization" not in key}, dense / "config.json")
    return dense
