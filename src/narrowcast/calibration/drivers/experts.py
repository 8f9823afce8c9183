"""Giving a transformers experts module one linear layer per expert and projection, as checkpoints name them."""

from typing import Any

import torch
from torch import nn

from narrowcast.models.projections import DOWN, GATE_UP


def is_stacked(module: nn.Module) -> bool:
    """Whether it follows transformers' common interface for gated experts."""
    stacks = [getattr(module, name, None) for name in (GATE_UP, DOWN)]
    return (
        all(isinstance(stack, nn.Parameter) and stack.ndim == 3 for stack in stacks)
        and hasattr(module, "_apply_gate")
        and not getattr(module, "has_post_expert_norm", False)
    )


class Unstacked:
    """Takes the place of the module's forward pass.

    Where `paired`, the tokens come twice, and the second copy follows the routing of the first.
    """

    def __init__(self, module: Any, names: tuple[str, str, str]) -> None:
        count, *sides = module.down_proj.shape
        hidden, inner = reversed(sides) if module.is_transposed else sides
        shapes = dict(zip(names, ((hidden, inner), (hidden, inner), (inner, hidden)), strict=True))
        options: dict[str, Any] = {"device": "meta", "dtype": module.down_proj.dtype}
        self._module, self.paired = module, False
        self._experts = [
            nn.ModuleDict({name: nn.Linear(*shape, bias=False, **options) for name, shape in shapes.items()})
            for _ in range(count)
        ]
        del module.gate_up_proj, module.down_proj
        for number, expert in enumerate(self._experts):
            module.add_module(str(number), expert)
        module.forward = self

    def __call__(self, *arguments: torch.Tensor, **named: torch.Tensor) -> torch.Tensor:
        states, chosen, shares = (*arguments, *named.values())
        tokens, module = states.reshape(-1, states.shape[-1]), self._module
        chosen, shares = chosen.reshape(len(tokens), -1), shares.reshape(len(tokens), -1)
        if self.paired:
            chosen, shares = (routing[: len(tokens) // 2].repeat(2, 1) for routing in (chosen, shares))
        total = torch.zeros_like(tokens)
        for number, expert in enumerate(self._experts):
            rows, slots = torch.where(chosen == number)
            if not len(rows):
                continue
            (gate, up, down), inputs = expert.values(), tokens[rows]
            both = torch.stack([gate(inputs), up(inputs)], dim=1 if module.is_concatenated else 2).flatten(1)
            if module.has_bias:
                both = both + module.gate_up_proj_bias[number]
            outputs = down(module._apply_gate(both))
            if module.has_bias:
                outputs = outputs + module.down_proj_bias[number]
            total.index_add_(0, rows, (outputs * shares[rows, slots, None]).to(total.dtype))
        return total.view_as(states)
