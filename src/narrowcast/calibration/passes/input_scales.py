"""Rounding a layer's inputs as its checkpoint declares, under the static scale that loses least."""

import torch

from narrowcast.calibration.drivers.spool import Rows, chunks
from narrowcast.torch.layers.input_rounding import InputRounding

_SAMPLED_ROWS, _LARGEST_ROWS = 512, 32
_CANDIDATES = [2 ** (1 - step / 2) for step in range(15)]  # times the largest input, the widest first
_AS_GOOD = 1.02  # of scales that lose alike the widest is taken, since other text may have larger inputs


def sizes_of(rows: Rows) -> torch.Tensor:
    return torch.cat([torch.linalg.vector_norm(own, dim=1, keepdim=True, dtype=torch.float32) for own in chunks(rows)])


def weights_by_size(sizes: torch.Tensor) -> torch.Tensor:
    """What a token's squared error counts for. A few are thousands of times the rest, and norms scale them back."""
    return torch.as_tensor((sizes.median() / sizes).nan_to_num(1).clamp(max=1))


def rounded(rows: torch.Tensor, rounding: InputRounding, limit: float | None) -> torch.Tensor:
    """`limit` is the largest magnitude that a static scale holds."""
    scale = None
    if limit is not None:
        scale = torch.full((1, 1), limit / rounding.format.reach, device=rows.device)
    out = torch.empty_like(rows)
    for chunk, result in zip(chunks(rows), chunks(out), strict=True):
        result.copy_(rounding.simulate(chunk, scale, False))
    return out


def best_limit(rows: Rows, rounding: InputRounding) -> float:
    """Judged on the tokens with the largest inputs, and on a sample that stands for the others."""
    peaks = torch.cat([torch.maximum(own.amax(dim=1), -own.amin(dim=1)) for own in chunks(rows)]).float()
    by_size, largest = peaks.argsort(descending=True, stable=True), float(peaks.max()) or 1.0
    stride = max(1, len(rows) // _SAMPLED_ROWS)
    picked = torch.cat([by_size[:_LARGEST_ROWS], by_size[_LARGEST_ROWS::stride]])
    sample = torch.cat([rows[row : row + 1] for row in picked.tolist()]).float()
    weights = weights_by_size(sizes_of(rows))[picked]
    weights[_LARGEST_ROWS:] *= stride
    errors = []
    for share in _CANDIDATES:
        errors.append(float(((rounded(sample, rounding, share * largest) - sample).square() * weights).sum()))
        if errors[-1] > 2 * min(errors):  # it clips, and narrower ones clip more
            break
    return largest * next(
        share for share, error in zip(_CANDIDATES, errors, strict=False) if error <= _AS_GOOD * min(errors)
    )
