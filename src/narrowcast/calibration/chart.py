"""KL divergence against size, as SVG for the page of `eval`. Points have numbers, so no text of the user's is in it."""

import math
from collections.abc import Sequence
from typing import Any

_WIDTH, _HEIGHT, _LEFT, _RIGHT, _TOP, _BOTTOM = 720, 380, 70, 700, 20, 330
_LEAST_KL = 1e-6  # an exact copy is drawn here
_NAMESPACE = "http://www.w3.org/2000/svg"
_STYLE = (
    "text{font:12px sans-serif;fill:#222;text-anchor:middle;dominant-baseline:middle}text.left{text-anchor:end}"
    ".grid{stroke:#8884}.error{stroke:#3b82f6}circle{fill:#3b82f6}"
)


def size_chart(checkpoints: Sequence[dict[str, Any]]) -> str:
    sizes = [own["weight_bytes"] / 1e6 for own in checkpoints]
    losses = [max(own["kl"]["value"], _LEAST_KL) for own in checkpoints]
    step = _round_step(max(max(sizes) - min(sizes), max(sizes) / 10) / 5)
    first, last = max(0, math.ceil(min(sizes) / step) - 1), math.floor(max(sizes) / step) + 1
    low, high = math.floor(math.log10(min(losses) / 1.1)), math.ceil(math.log10(max(losses) * 1.1))

    def x(size: float) -> str:
        return f"{_LEFT + (size / step - first) / (last - first) * (_RIGHT - _LEFT):.1f}"

    def y(loss: float) -> str:
        share = (math.log10(max(loss, 10**low)) - low) / (high - low)
        return f"{_BOTTOM - min(share, 1) * (_BOTTOM - _TOP):.1f}"

    parts = []
    for size in (tick * step for tick in range(first, last + 1)):
        parts.append(f'<path class="grid" d="M{x(size)} {_TOP}V{_BOTTOM}"/>')
        parts.append(f'<text x="{x(size)}" y="{_BOTTOM + 16}">{size:,g}</text>')
    digits = (1, 2, 5) if high - low < 4 else (1,)
    for loss in [digit * 10.0**power for power in range(low, high) for digit in digits] + [10.0**high]:
        parts.append(f'<path class="grid" d="M{_LEFT} {y(loss)}H{_RIGHT}"/>')
        parts.append(f'<text class="left" x="{_LEFT - 6}" y="{y(loss)}">{loss:g}</text>')
    for number, (size, loss, own) in enumerate(zip(sizes, losses, checkpoints, strict=True), 1):
        error = own["kl"]["standard_error"] or 0
        parts.append(f'<path class="error" d="M{x(size)} {y(loss - error)}V{y(loss + error)}"/>')
        parts.append(f'<circle cx="{x(size)}" cy="{y(loss)}" r="4"/>')
        parts.append(f'<text x="{x(size)}" y="{y(loss)}" dx="{14 if number % 2 else -14}">{number}</text>')
    parts.append(f'<text x="{(_LEFT + _RIGHT) // 2}" y="{_HEIGHT - 10}">Weights, MB</text>')
    parts.append(f'<text transform="translate(10 {(_TOP + _BOTTOM) // 2}) rotate(-90)">KL divergence, nats</text>')
    opening = f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" aria-label="KL divergence against size">'
    return f"{opening}{''.join(parts)}</svg>"


def chart_file(checkpoints: Sequence[dict[str, Any]]) -> str:
    """The same, with all that a file of its own needs. It has a ground, since a page around it may be dark."""
    opening, _, rest = size_chart(checkpoints).partition(">")
    ground = f'<rect width="{_WIDTH}" height="{_HEIGHT}" fill="#fff"/>'
    return f'{opening} xmlns="{_NAMESPACE}" width="{_WIDTH}"><style>{_STYLE}</style>{ground}{rest}\n'


def _round_step(least: float) -> float:
    power = 10.0 ** math.floor(math.log10(least))
    return next(digit * power for digit in (1, 2, 5, 10) if digit * power >= least)
