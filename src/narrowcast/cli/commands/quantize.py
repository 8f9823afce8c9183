"""`quantize`."""

from typing import Annotated

import typer

import narrowcast as nc
from narrowcast.cli import options
from narrowcast.cli.options import option, run_writer


def quantize(
    context: typer.Context,
    src: options.Src,
    out: options.Out,
    format: Annotated[str | None, option("FORMAT", "Such as Q4_K_M, nvfp4, mxfp4, fp8 or int8; see 'formats'.")] = None,
    recipe: Annotated[
        str | None, option("FILE_OR_JSON", "Formats per component and per layer, as JSON or YAML.")
    ] = None,
    layout: Annotated[str | None, option("LAYOUT", "Default: what the model is usually served from.")] = None,
    skip: Annotated[list[str] | None, option("PATTERN", "Keep layers dense: a name, a glob or re:REGEX.")] = None,
    block_size: Annotated[str | None, option("N[xM]", "For fp8-block and int4 (128), and affine (64).")] = None,
    zero_point: Annotated[bool, typer.Option("--zero-point", help="Asymmetric integers, which lose less.")] = False,
    scale_rule: Annotated[str | None, option("RULE", "search or max; for MX also floor, ceil, even.")] = None,
    scale_type: Annotated[str | None, option("TYPE", "float32, bfloat16, float16 or ue8m0.")] = None,
    rounding: Annotated[str | None, option("MODE", "rint (the default), round or floor.")] = None,
    activations: Annotated[str | None, option("MODE", "none, dynamic, static or a format.")] = None,
    target_bits: Annotated[float | None, option("BITS", "Mix formats to lose least within this average.")] = None,
    calibrate: Annotated[
        str | None, option("FILE", "Run the model on this text, these prompts or 'self', to lose less.")
    ] = None,
    calibration_level: Annotated[str | None, option("LEVEL", "feedback (the default), or the quicker search.")] = None,
    calibration_windows: Annotated[int | None, option("N", "Windows of text. Default: 32, or 64 of 'self'.")] = None,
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
    imatrix: Annotated[str | None, option("FILE", "One of llama.cpp's importance matrices, to lose less.")] = None,
    activation_stats: options.ActivationStats = None,
    trust_remote_code: Annotated[bool, typer.Option("--trust-remote-code", help="Run the model's own code.")] = False,
    lora: options.Lora = None,
    gpu: options.Gpu = None,
    from_layout: options.FromLayout = None,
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
    flags = context.params | {"skip": skip or (), "lora": lora or ()}
    if calibration_windows is None:
        del flags["calibration_windows"]
    return run_writer("Quantizing", lambda **given: nc.quantize_checkpoint(**given), flags)
