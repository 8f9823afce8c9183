import pytest
import torch

from narrowcast.calibration.passes.input_scales import best_limit, rounded
from narrowcast.formats.registry import FORMATS
from narrowcast.torch.layers.input_rounding import InputRounding


def rounding_of(name):
    return InputRounding.of(FORMATS[name], "static", "compressed-tensors")


def heavy_tailed(seed):
    torch.manual_seed(seed)
    return torch.randn(4096, 256) * (torch.randn(4096, 256) * 0.6).exp()


def test_integers_clip_their_rare_large_inputs():
    seen, unseen, rounding = heavy_tailed(0), heavy_tailed(1), rounding_of("int8-tensor")
    limits = best_limit(seen, rounding), float(seen.abs().max())
    fitted, covering = ((rounded(unseen, rounding, limit) - unseen).square().sum() for limit in limits)
    assert limits[0] < limits[1] and fitted < 0.9 * covering


@pytest.mark.parametrize("name", ["nvfp4", "fp8-tensor"])
def test_floats_leave_room_for_other_text(name):
    seen = heavy_tailed(0)
    assert best_limit(seen, rounding_of(name)) == 2 * float(seen.abs().max())


def test_faint_blocks_get_the_nearest_scale_as_in_runtimes():
    rows = heavy_tailed(0)[:64].view(-1, 16) * torch.logspace(-4, 0, 1024)[:, None]
    steps = (rows.abs().amax(1, keepdim=True) / 6).to(torch.float8_e4m3fn).float()
    grid = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    units = (rows / steps).nan_to_num().clamp(-6, 6)
    expected = grid[(units.abs()[..., None] - grid).abs().argmin(-1)] * units.sign() * steps
    assert (steps == 0).any()
    torch.testing.assert_close(rounded(rows, rounding_of("nvfp4"), 6 * 448), expected)
