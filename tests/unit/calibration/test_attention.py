"""Attention as plain products, against torch's own."""

from types import SimpleNamespace

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from narrowcast.calibration.drivers import attention


@pytest.mark.parametrize(
    ("heads", "groups", "tokens", "value_width"), [(6, 2, 300, 16), (2, 2, 128, 8), (4, 1, 129, 16)]
)
def test_values_and_gradients(heads, groups, tokens, value_width):
    torch.manual_seed(0)
    shapes = (heads, tokens, 16), (groups, tokens, 16), (groups, tokens, value_width)
    given = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]
    expected = scaled_dot_product_attention(*given, is_causal=True, scale=0.3, enable_gqa=True)
    actual, slope = attention.causal_attention(*given, 0.3), torch.randn_like(expected)
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(*(torch.autograd.grad(own, given, slope) for own in (actual, expected)))


def test_only_plain_causal_calls_are_taken(monkeypatch):
    taken, real = [], attention.causal_attention
    monkeypatch.setattr(attention, "causal_attention", lambda *given: taken.append(1) or real(*given))
    monkeypatch.setattr(torch.cpu, "_is_amx_tile_supported", bool)
    model = SimpleNamespace(device=torch.device("cpu"), dtype=torch.bfloat16)
    states = torch.randn(1, 2, 160, 8, generator=torch.Generator().manual_seed(0)).bfloat16()
    window = torch.ones(160, 160, dtype=torch.bool).tril().triu(-20)
    for options, count in (({}, 0), ({"attn_mask": window}, 0), ({"is_causal": True}, 1)):
        expected = scaled_dot_product_attention(states, states, states, **options)
        with attention.quick_attention(model):
            actual = scaled_dot_product_attention(states, states, states, **options)
        assert len(taken) == count
        torch.testing.assert_close(actual, expected, atol=0.03, rtol=0.02)
