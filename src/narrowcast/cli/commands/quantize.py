"""`quantize`."""

from typing import Annotated, Any

import typer

import narrowcast as nc
from narrowcast.cli import options
from narrowcast.cli.options import option, run_writer


def quantize(
    context: typer.Context,
    src: options.Src,
    out: options.Out,
    format: Annotated[
        list[str] | None, option("FORMAT", "Such as Q4_K_M, nvfp4, fp8 or W4A16. Leave it out for advice.")
    ] = None,
    recipe: Annotated[
        str | None, option("FILE_OR_JSON", "Formats per component and per layer, as JSON or YAML.")
    ] = None,
    layout: Annotated[str | None, option("LAYOUT", "Default: what the model is usually served from.")] = None,
    skip: options.Skip = None,
    block_size: Annotated[str | None, option("N[xM]", "For fp8-block (128), affine (64), int4 (what fits).")] = None,
    zero_point: Annotated[bool, typer.Option("--zero-point", help="Asymmetric integers, which lose less.")] = False,
    scale_rule: Annotated[str | None, option("RULE", "search or max; for MX also floor, ceil, even.")] = None,
    scale_type: Annotated[str | None, option("TYPE", "float32, bfloat16, float16 or ue8m0.")] = None,
    rounding: Annotated[str | None, option("MODE", "rint (the default), round or floor.")] = None,
    activations: Annotated[str | None, option("MODE", "none, dynamic, static or a format.")] = None,
    target_bits: Annotated[float | None, option("BITS", "Mix formats to lose least within this average.")] = None,
    target_size: Annotated[str | None, option("SIZE", "The same, so that the whole output fits: 4.5GB.")] = None,
    calibrate: options.Calibrate = None,
    calibration_level: options.CalibrationLevel = None,
    calibration_windows: options.CalibrationWindows = None,
    calibration_length: Annotated[int, option("TOKENS", "Tokens in each window.")] = 512,
    calibration_samples: Annotated[int | None, option("N", "The most prompts for a pipeline. Default: 16.")] = None,
    calibration_steps: options.Steps = None,
    calibration_size: options.Size = None,
    calibration_seed: options.Seed = None,
    calibration_guidance: options.Guidance = None,
    smoothing: Annotated[str | None, option("MODE", "auto (for 4-bit, 6-bit and INT8 inputs), on or off.")] = None,
    save_samples: options.SaveSamples = None,
    kv_cache: Annotated[str | None, option("TYPE", "fp8 writes measured KV-cache scales.")] = None,
    save_stats: Annotated[
        str | None, option("FILE", "Keep what --calibrate measured: .safetensors, or a .gguf imatrix.")
    ] = None,
    imatrix: options.Imatrix = None,
    activation_stats: options.ActivationStats = None,
    trust_remote_code: options.TrustRemoteCode = False,
    lora: options.Lora = None,
    gpu: options.Gpu = None,
    from_layout: options.FromLayout = None,
    stream: options.Stream = False,
    base_model: options.BaseModel = None,
    dry_run: options.DryRun = False,
    overwrite: options.Overwrite = False,
    threads: options.Threads = None,
    max_memory: options.MaxMemory = "512MB",
    shard_size: options.ShardSize = None,
    scheduler: options.Scheduler = None,
    json: options.Json = False,
    quiet: options.Quiet = False,
) -> int:
    """Write a quantized copy of a checkpoint."""
    flags = context.params | {"skip": skip or (), "lora": lora or (), "format": format[-1] if format else None}
    if calibration_windows is None:
        del flags["calibration_windows"]

    def call(**given: Any) -> dict[str, Any]:
        document = nc.quantize_checkpoint(**given)
        if format and format[1:]:
            several = f"For several, use 'narrowcast release --formats {','.join(format)}'."
            document["warnings"].insert(0, f"--format is repeated, and only the last, {format[-1]}, counts. {several}")
        return document

    return run_writer("Quantizing", call, flags)
