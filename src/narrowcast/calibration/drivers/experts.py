"""Giving a transformers experts module one linear layer per expert and projection, as checkpoints name them."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from narrowcast.models.projections import DOWN, GATE, GATE_UP, UP


def _takes_sorted_tokens(module: nn.Module) -> bool:
    """Llama 4 gives every expert every token, times its share."""
    return type(module).__name__ == "Llama4TextExperts"


def is_stacked(module: nn.Module) -> bool:
    """Whether it holds stacks of experts behind an interface that `Unstacked` can stand in for."""
    stacks = [getattr(module, name, None) for name in (GATE_UP if getattr(module, "has_gate", True) else UP, DOWN)]
    has_stacks = all(isinstance(stack, nn.Parameter) and stack.ndim == 3 for stack in stacks)
    return has_stacks and (hasattr(module, "_apply_gate") or _takes_sorted_tokens(module))


class Unstacked:
    """Takes the place of the module's forward pass.

    Where `paired`, the tokens come twice, and the second copy follows the routing of the first.
    """

    def __init__(self, module: Any) -> None:
        count, *sides = module.down_proj.shape
        hidden, inner = reversed(sides) if getattr(module, "is_transposed", True) else sides
        has_gate = getattr(module, "has_gate", True)
        shapes = dict.fromkeys((GATE, UP) if has_gate else (UP,), (hidden, inner)) | {DOWN: (inner, hidden)}
        options: dict[str, Any] = {"device": "meta", "dtype": module.down_proj.dtype}
        self.module, self.paired = module, False
        self._experts = [
            nn.ModuleDict({name: nn.Linear(*shape, bias=False, **options) for name, shape in shapes.items()})
            for _ in range(count)
        ]
        delattr(module, GATE_UP if has_gate else UP)
        delattr(module, DOWN)
        for number, expert in enumerate(self._experts):
            module.add_module(str(number), expert)
        module.forward = self._on_sorted_tokens if _takes_sorted_tokens(module) else self._on_routed_tokens

    def routed(self, *arguments: torch.Tensor, **named: torch.Tensor) -> Iterator[tuple[int, torch.Tensor]]:
        """Given the module's arguments, each expert that gets tokens, with those."""
        given = (*arguments, *named.values())
        if _takes_sorted_tokens(self.module):
            return ((number, tokens[picked]) for number, tokens, picked in self._sorted(*given))
        tokens = given[0].reshape(-1, given[0].shape[-1])
        return ((number, tokens[rows]) for number, rows, _ in self._routes(tokens, *given[1:]))

    def expert(self, number: int, inputs: torch.Tensor) -> torch.Tensor:
        module, expert = self.module, self._experts[number]
        if _takes_sorted_tokens(module):
            return torch.as_tensor(expert[DOWN](module.act_fn(expert[GATE](inputs)) * expert[UP](inputs)))
        if GATE in expert:
            inner = torch.stack([expert[GATE](inputs), expert[UP](inputs)], 1 if module.is_concatenated else 2)
            inner, first, activate = inner.flatten(1), GATE_UP, module._apply_gate
        else:
            inner, first, activate = expert[UP](inputs), UP, module.act_fn
        if module.has_bias:
            inner = inner + getattr(module, f"{first}_bias")[number]
        outputs: torch.Tensor = expert[DOWN](activate(inner))
        if module.has_bias:
            outputs = outputs + module.down_proj_bias[number]
        if getattr(module, "has_post_expert_norm", False):
            outputs = module._apply_post_expert_norm(outputs, torch.tensor(number, device=inputs.device))
        return outputs

    def _routes(
        self, tokens: torch.Tensor, chosen: torch.Tensor, shares: torch.Tensor
    ) -> Iterator[tuple[int, torch.Tensor, torch.Tensor]]:
        chosen, shares = chosen.reshape(len(tokens), -1), shares.reshape(len(tokens), -1)
        if self.paired:
            chosen, shares = (routing[: len(tokens) // 2].repeat(2, 1) for routing in (chosen, shares))
        for number in range(len(self._experts)):
            rows, slots = torch.where(chosen == number)
            if len(rows):
                yield number, rows, shares[rows, slots, None]

    def _on_routed_tokens(self, *arguments: torch.Tensor, **named: torch.Tensor) -> torch.Tensor:
        states, chosen, shares = (*arguments, *named.values())
        tokens = states.reshape(-1, states.shape[-1])
        total = torch.zeros_like(tokens)
        for number, rows, own in self._routes(tokens, chosen, shares):
            total.index_add_(0, rows, (self.expert(number, tokens[rows]) * own).to(total.dtype))
        return total.view_as(states)

    def _sorted(self, states: torch.Tensor) -> Iterator[tuple[int, torch.Tensor, torch.Tensor]]:
        for number, tokens in enumerate(states.view(len(self._experts), -1, states.shape[-1])):
            is_routed = tokens.any(dim=1)
            if self.paired:
                is_routed = is_routed.view(2, -1).any(dim=0).repeat(2)
            if is_routed.any():
                yield number, tokens, is_routed

    def _on_sorted_tokens(self, states: torch.Tensor) -> torch.Tensor:
        outputs = torch.zeros_like(states).view(len(self._experts), -1, states.shape[-1])
        for number, tokens, is_routed in self._sorted(states):
            outputs[number, is_routed] = self.expert(number, tokens[is_routed])
        return outputs.flatten(0, 1)
