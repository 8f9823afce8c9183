"""Giving a transformers experts module one linear layer per expert and projection, as checkpoints name them."""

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
        self._module, self.paired = module, False
        self._experts = [
            nn.ModuleDict({name: nn.Linear(*shape, bias=False, **options) for name, shape in shapes.items()})
            for _ in range(count)
        ]
        delattr(module, GATE_UP if has_gate else UP)
        delattr(module, DOWN)
        for number, expert in enumerate(self._experts):
            module.add_module(str(number), expert)
        module.forward = self._on_sorted_tokens if _takes_sorted_tokens(module) else self._on_routed_tokens

    def _on_routed_tokens(self, *arguments: torch.Tensor, **named: torch.Tensor) -> torch.Tensor:
        states, chosen, shares = (*arguments, *named.values())
        tokens = states.reshape(-1, states.shape[-1])
        chosen, shares = chosen.reshape(len(tokens), -1), shares.reshape(len(tokens), -1)
        if self.paired:
            chosen, shares = (routing[: len(tokens) // 2].repeat(2, 1) for routing in (chosen, shares))
        total = torch.zeros_like(tokens)
        for number in range(len(self._experts)):
            rows, slots = torch.where(chosen == number)
            if len(rows):
                outputs = self._expert(number, tokens[rows])
                total.index_add_(0, rows, (outputs * shares[rows, slots, None]).to(total.dtype))
        return total.view_as(states)

    def _expert(self, number: int, inputs: torch.Tensor) -> torch.Tensor:
        module, expert = self._module, self._experts[number]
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

    def _on_sorted_tokens(self, states: torch.Tensor) -> torch.Tensor:
        shares = states.view(len(self._experts), -1, states.shape[-1])
        outputs = []
        for expert, tokens in zip(self._experts, shares, strict=True):
            output, is_routed = torch.zeros_like(tokens), tokens.any(dim=1)
            if self.paired:
                is_routed = is_routed.view(2, -1).any(dim=0).repeat(2)
            if len(inputs := tokens[is_routed]):
                output[is_routed] = expert[DOWN](self._module.act_fn(expert[GATE](inputs)) * expert[UP](inputs))
            outputs.append(output)
        return torch.cat(outputs)
