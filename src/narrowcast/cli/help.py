"""Help in which a command's flags stand in groups, with examples below."""

from typing import Any

from typer.core import TyperCommand

# The first group with a start that a flag's name has.
_GROUPS = {
    "Calibration": ("calibrat", "imatrix", "activation_stats", "smoothing", "kv_cache", "save_", "trust_"),
    "Scoring and publishing": ("eval_", "push", "private", "base_model"),
    "Details of a format": ("block_size", "zero_point", "scale_", "rounding", "activations"),
    "Source": ("from_layout", "lora", "stream"),
    "Running": ("dry_run", "overwrite", "threads", "max_memory", "shard_size", "scheduler", "json", "quiet", "help"),
}
_LEAST_GROUPED, _LEAST_IN_A_GROUP = 12, 3
_EXAMPLES = {
    "quantize": (
        "Qwen/Qwen3-8B out --gpu h100                          says which formats suit it",
        "Qwen/Qwen3-8B out --format fp8                        for vLLM, SGLang and transformers",
        "Qwen/Qwen3-8B out.gguf --format Q4_K_M --calibrate self",
        "Qwen/Qwen3-8B out.gguf --target-size 4.5GB --calibrate self",
        "Qwen/Qwen3-8B s3://bucket/out --format W4A16 --stream",
    ),
    "release": (
        "Qwen/Qwen3-8B out --formats Q4_K_M,Q8_0,fp8,nvfp4",
        "Qwen/Qwen3-8B out --formats Q4_K_M,nvfp4 --calibrate self --eval-text self --push OWNER",
    ),
    "convert": ("nvfp4-model out.gguf --layout gguf", "Qwen/Qwen3-8B dense.gguf --layout gguf"),
    "dequantize": ("model.gguf out --dtype bfloat16",),
    "inspect": ("Qwen/Qwen3-8B-FP8",),
    "check": ("out --runtime vllm --gpu h100 --tp 2",),
    "diff": ("Qwen/Qwen3-8B out --html diff.html",),
    "eval": ("Qwen/Qwen3-8B fp8-model nvfp4-model --text self --html eval.html",),
    "models": ("qwen3_moe",),
}


class GroupedCommand(TyperCommand):
    """Typer has its own copy of Click in some versions, so its classes are not named here."""

    def format_options(self, ctx: Any, formatter: Any) -> None:
        parameters = self.get_params(ctx)
        groups: dict[str, list[tuple[str, str]]] = {title: [] for title in ("Arguments", "Options", *_GROUPS)}
        for parameter in parameters:
            fitting = (title for title, starts in _GROUPS.items() if str(parameter.name).startswith(starts))
            title = next(fitting, "Options") if len(parameters) >= _LEAST_GROUPED else "Options"
            if record := parameter.get_help_record(ctx):
                groups["Arguments" if parameter.param_type_name == "argument" else title].append(record)
        for title in _GROUPS:
            if len(groups[title]) < _LEAST_IN_A_GROUP:
                groups["Options"] += groups.pop(title)
        for title, records in groups.items():
            if records:
                with formatter.section(title):
                    formatter.write_dl(records)
        if examples := _EXAMPLES.get(str(self.name)):
            with formatter.section("Examples"):
                formatter.write("".join(f"  narrowcast {self.name} {line}\n" for line in examples))
