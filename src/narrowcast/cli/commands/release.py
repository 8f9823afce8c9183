"""`release`."""

from typing import Annotated, Any

import typer

import narrowcast as nc
from narrowcast.cli import options
from narrowcast.cli.options import option, run_writer
from narrowcast.cli.terminal import table
from narrowcast.errors import counted, readable_size


def release(
    context: typer.Context,
    src: options.Src,
    out: Annotated[str, typer.Argument(metavar="OUT", help="A folder, which gets one for each repository.")],
    formats: Annotated[list[str], option("A,B,...", "Such as Q4_K_M,Q8_0,fp8,nvfp4; see 'formats'.")],
    skip: options.Skip = None,
    gpu: options.Gpu = None,
    calibrate: options.Calibrate = None,
    calibration_level: options.CalibrationLevel = None,
    calibration_windows: options.CalibrationWindows = None,
    calibration_length: Annotated[int | None, option("TOKENS", "Tokens in each window. Default: 512.")] = None,
    imatrix: options.Imatrix = None,
    trust_remote_code: options.TrustRemoteCode = False,
    eval_text: Annotated[str | None, option("FILE", "Score every output on this text, or on 'self'.")] = None,
    eval_windows: Annotated[int | None, option("N", "The most windows to score. Default: 32.")] = None,
    eval_length: Annotated[int | None, option("TOKENS", "Tokens in each of those. Default: 512.")] = None,
    push: Annotated[str | None, option("OWNER", "Upload what passes 'check' to this user or organization.")] = None,
    private: Annotated[bool, typer.Option("--private", help="Make new repositories private.")] = False,
    base_model: options.BaseModel = None,
    lora: options.Lora = None,
    from_layout: options.FromLayout = None,
    stream: options.Stream = False,
    dry_run: options.DryRun = False,
    overwrite: options.Overwrite = False,
    threads: options.Threads = None,
    max_memory: options.MaxMemory = "512MB",
    shard_size: options.ShardSize = None,
    scheduler: options.Scheduler = None,
    json: options.Json = False,
    quiet: options.Quiet = False,
) -> int:
    """Write several formats of a model, each checked and with a model card."""
    flags = context.params | {"skip": skip or (), "lora": lora or ()}
    return run_writer("Releasing", lambda **given: nc.release_checkpoint(**given), flags, _render)


def _render(document: dict[str, Any]) -> list[str]:
    outputs, root = document["outputs"], document["output"]
    scores = {own["quantized"]: own for own in (document["eval"] or {}).get("checkpoints", ())}
    rows = [("Output", "Size", "Bits", "Check", "KL divergence" * bool(scores), "Loads in")]
    for own in outputs:
        check = {True: "passed", False: "FAILED", None: ""}[own.get("passes_check")]
        divergence = f"{scores[own['output']]['kl']['value']:.5f}" if own["output"] in scores else ""
        runtimes = dict.fromkeys(name for component in own["components"] for name in component["runtimes"])
        name = own["output"].removeprefix(f"{root}/") + " (made earlier)" * own.get("reused", False)
        size, bits = readable_size(own["output_bytes"]), f"{own['bits_per_weight']:.2f}"
        otherwise = "no runtime that we know of" if own["quantized_layers"] else "(dense)"
        rows.append((name, size, bits, check, divergence, ", ".join(runtimes) or otherwise))
    what = f"{counted(len(outputs), 'format')} to {root}"
    head = f"Would write {what}" if document["dry_run"] else f"Wrote {what} in {document['seconds']:.1f} s"
    advice = next(filter(None, (own.get("calibration_advice") for own in outputs)), None)
    notes = [f"Not calibrated. {advice}"] if advice else []
    notes += [f"Would push to {name}" for name in document["repositories"] if document["dry_run"]]
    return [head, *table(rows), *notes, *(f"Pushed {address}" for address in document["pushed"])]
