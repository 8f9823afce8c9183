import pytest
import torch

from narrowcast.torch.trial.hollow import Hollow, hollow_like
from narrowcast.torch.trial.tracer import Tracer


def unread(name, *shape):
    return hollow_like(torch.empty(shape, device="meta"), {name})


def tracer():
    return Tracer(lambda *_: None)


def test_origins_follow_values_through_views_and_not_shapes():
    codes, scale, other = unread("codes", 8, 4), unread("scale", 8, 1), unread("other", 8, 4)
    with tracer():
        stack = other.new_empty(2, 8, 4)
        stack[1] = codes * scale
        torch.mul(stack, 2, out=stack)
        parameter = torch.nn.Parameter(stack.transpose(1, 2).contiguous().bfloat16())
    assert parameter.memory.origins == {"codes", "scale"}
    assert (parameter.shape, parameter.dtype, parameter.device.type) == ((2, 4, 8), torch.bfloat16, "cpu")


def test_only_writing_over_all_of_a_tensor_loses_it():
    padded, redrawn = unread("padded", 8, 4), unread("redrawn", 8, 4)
    with tracer() as traced:
        padded[0].zero_()
        redrawn.data.normal_()
    assert padded.memory.origins == {"padded"} and traced.overwritten == {"redrawn"}


def test_known_values_are_computed_and_others_are_not_made_up():
    shape, codes = hollow_like(torch.tensor([3, 5]), {"shape"}), unread("codes", 8, 4)
    with tracer() as traced:
        room = torch.zeros(4, dtype=torch.int64)
        room[::2] = shape * 2
        assert room.tolist() == [6, 0, 10, 0] and traced.consulted == {"shape"} and traced.stuck_at is None
        with pytest.raises(RuntimeError):
            codes.sum().item()
    assert traced.stuck_at


def test_constants_that_a_library_keeps_still_work_afterwards():
    with tracer():
        table, ones = torch.tensor([1.0, 2.0]) * torch.arange(2), torch.ones(2)
    assert not isinstance(table, Hollow) and (table + ones).tolist() == [1.0, 3.0]
