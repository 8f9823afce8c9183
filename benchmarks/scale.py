"""Planning time for many tensors and patterns, and memory and time as a checkpoint or one tensor grows."""

import functools
import re
import statistics
import time
from collections.abc import Callable
from pathlib import Path

from setting import Setting
from synthetic import deepseek_shaped, half_dense, matrices
from timing import NARROWCAST, measure, remove, table, take_turns

import narrowcast as nc
from narrowcast.checkpoint.source import open_source
from narrowcast.runtimes.skip_lists import check_skips

_SIZES = {"2.7 GB": [(81920, 4096)] * 4, "27 GB": [(81920, 4096)] * 40, "One 4.3 GB tensor": [(131072, 16384)]}

_MXFP8 = {"num_bits": 8, "type": "float", "strategy": "group", "group_size": 32, "scale_dtype": "torch.uint8"}
_WITH_EXPRESSIONS = {
    "quant_method": "compressed-tensors",
    "format": "mxfp8-quantized",
    "config_groups": {"group_0": {"targets": ["Linear"], "weights": _MXFP8}},
}
_WITH_GLOBS = {"quant_method": "modelopt", "quant_algo": "MXFP8"}
# How a skip list spells a layer, and a config that reads it so.
_SPELLINGS = {
    "`model.layers.1.up_proj`": (str, _WITH_EXPRESSIONS),
    "`*layers.1.up_proj*`": (lambda name: f"*{name.removeprefix('model.')}*", _WITH_GLOBS),
    r"`re:.*layers\.1\.up_proj$`": (lambda name: f"re:.*{re.escape(name.removeprefix('model.'))}$", _WITH_EXPRESSIONS),
    "`re:model.layers.1.up_proj$`": (lambda name: f"re:{name}$", _WITH_EXPRESSIONS),
}


def planning(setting: Setting) -> str:
    source, out, rows = setting.work / "experts", setting.work / "out", []
    for layers in (58, 580):
        count = deepseek_shaped(source, layers)
        commands = (["inspect", source], ["quantize", source, out, "--format", "nvfp4", "--dry-run", "--quiet"])
        commands = [[*NARROWCAST, *command] for command in commands]
        costs = take_turns(commands, None, setting.rounds) if layers == 58 else map(measure, commands)
        rows.append([f"{count:,}", *(f"{cost.seconds:.1f} s, {cost.megabytes:.0f} MB" for cost in costs)])
        remove(source)
    return table(["Tensors", "`inspect`", "`quantize --dry-run`"], rows)


def patterns(setting: Setting) -> str:
    rows = []
    for label, (entry, quantization) in _SPELLINGS.items():
        plans, checks, sizes = [], [], []
        sources = {layers: setting.work / f"skipping-{layers}" for layers in (4, 40)}
        for layers, source in sources.items():
            count, skipped = half_dense(source, layers, quantization, entry)
            plans.append(functools.partial(_plan, source, skipped))
            checks.append(functools.partial(_check_headers, source))
            sizes.append(f"{len(skipped):,} patterns, {count:,} tensors")
        for work, contenders in {"`quantize --dry-run`": plans, "`check`": checks}.items():
            small, large = _processor_seconds(*contenders, setting.rounds)
            rows.append([label, work, f"{small:.2f} s", f"{large:.1f} s", f"{large / small:.1f}"])
        for source in sources.values():
            remove(source)
    return table(["Patterns like", "Work", *sizes, "Times as long"], rows)


def _plan(source: Path, skipped: list[str]) -> None:
    report = nc.quantize_checkpoint(source, source.with_name("out"), "nvfp4", skip=skipped, dry_run=True)
    assert sum(tensor["reason"] == "skipped on request" for tensor in report["tensors"]) == len(skipped)


def _check_headers(source: Path) -> None:
    (component,) = open_source(source).require_sound().components
    assert not list(check_skips(component.as_loadable(), None))


def _processor_seconds(small: Callable[[], None], large: Callable[[], None], rounds: int) -> tuple[float, float]:
    """The mean of each. Five small runs go before and after each large one, so that a slow spell hits both alike."""
    seconds: dict[Callable[[], None], list[float]] = {small: [], large: []}
    small()
    for work in [*[small] * 5, large, *[small] * 5] * rounds:
        start = time.process_time()
        work()
        seconds[work].append(time.process_time() - start)
    return statistics.mean(seconds[small]), statistics.mean(seconds[large])


def growth(setting: Setting) -> str:
    source, out, rows = setting.work / "matrices", setting.work / "out", []
    for label, shapes in _SIZES.items():
        matrices(source, shapes)
        cost = measure([*NARROWCAST, "quantize", source, out, "--format", "nvfp4", "--threads", setting.threads], out)
        size = sum(2 * height * width for height, width in shapes)
        rows.append([label, f"{cost.seconds:.1f}", f"{size / cost.seconds / 1e9:.2f}", f"{cost.megabytes:.0f}"])
        remove(source)
    remove(out)
    return table(["Source, to NVFP4", "Seconds", "GB/s", "Peak MB"], rows)
