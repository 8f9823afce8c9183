"""The pictures in the docs."""

from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

OURS, THEIRS, LLAMA_CPP = "narrowcast", "llmcompressor", "llama.cpp"
_COLORS = {OURS: "#1f6fb2", THEIRS: "#c8552b", LLAMA_CPP: "#c8552b"}


def speed_chart(ratios: dict[str, float], path: Path) -> None:
    figure, axes = _figure(7, 2.4)
    colors = ["#8a8f98", *[_COLORS[OURS]] * len(ratios)]
    bars = axes.barh(
        ["cp -r, then sync", *(f"quantize: {name}" for name in ratios)], [1, *ratios.values()], color=colors
    )
    axes.bar_label(bars, fmt="%.2f", padding=4)
    axes.invert_yaxis()
    axes.margins(x=0.1)
    axes.set(xlabel="Time, as a share of a copy's (2.7 GB, 2 threads)")
    _save(figure, path)


def quality_chart(results: list[dict], path: Path) -> None:
    figure, axes = _figure(8, 5)
    for tool, marker in ((OURS, "o"), (THEIRS, "s")):
        rows, color = [row for row in results if row["tool"] == tool], _COLORS[tool]
        axes.scatter([row["bits"] for row in rows], [row["kl"] for row in rows], marker=marker, c=color, label=tool)
        for row in rows:
            label = row["recipe"].replace("--format ", "").replace(" TEXT", "").replace("--calibration-level ", "")
            side = -1 if row["bits"] > 5.5 or tool == THEIRS else 1
            options = {"textcoords": "offset points", "ha": "left" if side > 0 else "right", "va": "center"}
            axes.annotate(label, (row["bits"], row["kl"]), (7 * side, 0), fontsize=8, color=color, **options)
    axes.set(xlabel="Bits per weight, decoder linear layers", ylabel="KL divergence from the source (nats)")
    axes.set(yscale="log", xlim=(3.7, 6.2))
    axes.yaxis.set_minor_formatter("{x:g}")
    axes.yaxis.set_major_formatter("{x:g}")
    axes.grid(alpha=0.2, which="both")
    axes.legend()
    _save(figure, path)


def gguf_chart(results: list[dict[str, Any]], path: Path) -> None:
    figure, axes = _figure(7, 4)
    for tool, data in ((LLAMA_CPP, "importance matrix"), (OURS, "calibrated")):
        for has_data in (False, True):
            own = [row for row in results if (row["tool"], row["has_data"]) == (tool, has_data)]
            points = [row["MB"] for row in own], [row["kl"][0] for row in own]
            label = f"{tool}, {data if has_data else 'no data'}"
            axes.plot(*points, "o-" if has_data else "o--", color=_COLORS[tool], label=label)
    for row in own:
        axes.annotate(row["preset"], (row["MB"], row["kl"][0]), (0, -14), textcoords="offset points", ha="center")
    axes.set(xlabel="File size, MB", ylabel="KL divergence from BF16 (lower is better)", yscale="log")
    axes.margins(0.08, 0.12)
    axes.legend(frameon=False)
    _save(figure, path)


def _figure(width: float, height: float) -> tuple[Any, Any]:
    figure = Figure(figsize=(width, height), layout="constrained")
    axes = figure.subplots()
    axes.spines[["top", "right"]].set_visible(False)
    return figure, axes


def _save(figure: Any, path: Path) -> None:
    import matplotlib

    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": OURS}):  # small, and the same each time
        figure.savefig(path, metadata={"Date": None})
