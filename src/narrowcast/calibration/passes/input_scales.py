"""Rounding a layer's inputs as its checkpoint declares, under the static scale that loses least."""

import torch

from narrowcast.torch.layers.input_rounding import InputRounding

_CHUNK_ROWS, _SAMPLED_ROWS, _LARGEST_ROWS = 2048, 512, 32
_CANDIDATES = [2 ** (1 - step / 2) for step in range(15)]  # times the largest input, the widest first
_AS_GOOD = 1.02  # of scales that lose alike the widest is taken, since other text may have larger inputs


def token_weights(rows: torch.Tensor) -> torch.Tensor:
    """What a token's squared error counts for. A few are thousands of times the rest, and norms scale them back."""
    sizes = torch.linalg.vector_norm(rows, dim=1, keepdim=True, dtype=torch.float32)
    return torch.as_tensor((sizes.median() / sizes).nan_to_num(1).clamp(max=1))


def rounded(rows: torch.Tensor, rounding: InputRounding, limit: float | None) -> torch.Tensor:
    """`limit` is the largest magnitude that a static scale holds."""
    scale = None
    if limit is not None:
        scale = torch.full((1, 1), limit / rounding.format.reach, device=rows.device)
    out = torch.empty_like(rows)
    for chunk, result in zip(torch.split(rows, _CHUNK_ROWS), torch.split(out, _CHUNK_ROWS), strict=True):
        result.copy_(rounding.simulate(chunk, scale, False))
    return out


def best_limit(rows: torch.Tensor, rounding: InputRounding) -> float:
    """Judged on the tokens with the largest inputs, and on a sample that stands for the others."""
    peaks = torch.maximum(rows.amax(dim=1), -rows.amin(dim=1)).float()
    by_size, largest = peaks.argsort(descending=True, stable=True), float(peaks.max()) or 1.0
    stride = max(1, len(rows) // _SAMPLED_ROWS)
    picked = torch.cat([by_size[:_LARGEST_ROWS], by_size[_LARGEST_ROWS::stride]])
    sample, weights = rows[picked].float(), token_weights(rows)[picked]
    weights[_LARGEST_ROWS:] *= stride
    errors = []
    for share in _CANDIDATES:
        errors.append(float(((rounded(sample, rounding, share * largest) - sample).square() * weights).sum()))
        if errors[-1] > 2 * min(errors):  # it clips, and narrower ones clip more
            break
    return largest * next(
        share for share, error in zip(_CANDIDATES, errors, strict=False) if error <= _AS_GOOD * min(errors)
    )
