"""Planning time for many tensors, and memory and time as a checkpoint or one tensor grows."""

from setting import Setting
from synthetic import deepseek_shaped, matrices
from timing import NARROWCAST, measure, remove, table, take_turns

_SIZES = {"2.7 GB": [(81920, 4096)] * 4, "27 GB": [(81920, 4096)] * 40, "One 4.3 GB tensor": [(131072, 16384)]}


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
