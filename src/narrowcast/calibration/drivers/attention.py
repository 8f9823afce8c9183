"""Causal attention as plain products, for processors that multiply bfloat16 but have no matrix tiles.

There torch's fused kernel widens everything for a float32 library, and takes three to four times as long.
"""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from narrowcast.calibration.drivers.language import StreamedModel
from narrowcast.codec.threads import row_ranges

_QUERIES = 128  # at a time, which skips most of what the mask hides
_LONGEST = 1024  # a backward pass keeps every score


def quick_attention(model: StreamedModel) -> AbstractContextManager[object]:
    has_tiles = getattr(torch.cpu, "_is_amx_tile_supported", bool)()
    pays = model.device.type == "cpu" and model.dtype == torch.bfloat16 and not has_tiles
    return _ByProducts() if pays else nullcontext()


class _ByProducts(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        named = kwargs or {}
        if func is functional.scaled_dot_product_attention and len(args) == 3 and _is_plain(*args, **named):
            scale = args[0].shape[-1] ** -0.5 if named.get("scale") is None else named["scale"]
            return torch.stack([causal_attention(*window, scale) for window in zip(*args, strict=True)])
        return func(*args, **named)


def _is_plain(queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, **named: Any) -> bool:
    if not named.get("is_causal") or named.get("attn_mask") is not None or named.get("dropout_p"):
        return False
    if queries.ndim != 4 or keys.shape[:-1] != values.shape[:-1] or queries.shape[::2] != keys.shape[::2]:
        return False
    return _QUERIES <= queries.shape[2] <= _LONGEST and queries.dtype == torch.bfloat16


def causal_attention(queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, scale: float) -> torch.Tensor:
    """Of one window, as [heads, tokens, width]. Neighbouring heads may share their keys and values."""
    (heads, tokens, width), groups = queries.shape, len(keys)
    keys, values, outputs = keys.contiguous(), values.contiguous(), []
    for start, stop in row_ranges(tokens, _QUERIES):
        mask = queries.new_full((stop - start, stop), -torch.inf).triu(start + 1).repeat(heads // groups, 1)
        own = queries[:, start:stop].reshape(groups, -1, width)
        shares = torch.baddbmm(mask, own, keys[:, :stop].mT, alpha=scale).softmax(-1)
        outputs.append((shares @ values[:, :stop]).view(heads, stop - start, -1))
    return torch.cat(outputs, dim=1)
