import pytest
import torch

from narrowcast.calibration.passes import metric
from narrowcast.calibration.passes.metric import Metric, gram


@pytest.mark.parametrize("tile", [16, 1024])
@pytest.mark.parametrize("shift", [0, 0.3], ids=["sound", "indefinite"])
def test_tiles_give_the_damped_inverse(tile, shift, monkeypatch):
    monkeypatch.setattr(metric, "_TILE", tile)
    generator = torch.Generator().manual_seed(0)
    rows, weights = torch.randn(30, 56, generator=generator), torch.rand(30, 1, generator=generator)
    matrix, identity = gram(rows, weights), torch.eye(56)
    torch.testing.assert_close(matrix, (rows * weights).T @ (rows * weights))
    matrix -= shift * matrix.diagonal().mean() * identity
    damping = 0.03 + 0.12 + 0.48 if shift else 0.03  # it is raised until the matrix has a factor
    expected = torch.linalg.inv(matrix + damping * matrix.diagonal().mean() * identity)
    torch.testing.assert_close(
        Metric(matrix, 8).divide_agreed(identity / 2, identity / 2), expected, rtol=1e-3, atol=1e-4
    )


def test_only_what_both_halves_show_is_kept():
    torch.manual_seed(0)
    signal, noises = torch.randn(2000, 8) * (torch.arange(8) < 4), torch.randn(2, 2000, 8) / 4
    found = Metric(torch.eye(8), damping=0).divide_agreed(*(signal / 2 + noise for noise in noises))
    assert found[:, 4:].norm() < 0.1 * noises.sum(0)[:, 4:].norm()
    assert (found - signal)[:, :4].norm() < noises.sum(0)[:, :4].norm()
