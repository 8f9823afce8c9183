"""Finding the place in a model for each quantized weight of a checkpoint."""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

from torch import nn

from narrowcast.models.families import Family
from narrowcast.models.projections import DOWN, EXPERT_PROJECTIONS, GATE_UP, UP, single_expert
from narrowcast.plan.steps import Step
from narrowcast.weights.weight import Weight

# A checkpoint's name to the model's, and whether the loader restacks the tensor on the way.
# None where it does anything else to the values, which packed codes cannot follow.
Rename: TypeAlias = Callable[[str], tuple[str, bool] | None]

WHOLE = "whole"  # the name of an expert's only piece, where its checkpoint holds stacks
_PLAIN_SUBCLASSES = ("FalconLinear",)  # they compute what nn.Linear does, in words of their own


class SlotPiece(NamedTuple):
    step: Step
    matrix: int


@dataclass
class Slot:
    """A parameter of the model, and the matrices that take its place: for each expert, its pieces by name."""

    name: str
    shape: tuple[int, ...]
    experts: dict[int, dict[str, SlotPiece]] = field(default_factory=dict)
    transposed: bool = False
    interleaved: bool = False

    @property
    def is_stack(self) -> bool:
        return len(self.shape) == 3

    @property
    def steps(self) -> list[Step]:
        return list(dict.fromkeys(piece.step for pieces in self.experts.values() for piece in pieces.values()))


def same_name(name: str) -> tuple[str, bool]:
    return name, False


class Places:
    def __init__(self, model: nn.Module, family: Family, rename: Rename = same_name) -> None:
        self._model, self._family, self.rename = model, family, rename
        self.parameters = dict(model.named_parameters(remove_duplicate=False))
        self._stored = set(model.state_dict(keep_vars=True))
        uses, declared = Counter(map(id, self.parameters.values())), getattr(model, "all_tied_weights_keys", None) or {}
        self.tied = {name for name, value in self.parameters.items() if uses[id(value)] > 1}
        self.tied |= {*declared, *declared.values()}

    def has(self, name: str) -> bool:
        """Whether the model takes a checkpoint's tensor at all. Single experts have no name of their own there."""
        renamed = self.rename(name)
        return renamed is None or renamed[0] in self._stored or single_expert(name.rpartition(".")[0]) is not None

    def target(self, weight: Weight) -> str | None:
        """The parameter that a weight is, or is a piece of, if that one can be held packed."""
        if (renamed := self.rename(weight.name)) is None:
            return None
        name, restacked = renamed
        if name not in self.parameters and (expert := single_expert(weight.layer)) and expert[2] in EXPERT_PROJECTIONS:
            stacks = [DOWN] if EXPERT_PROJECTIONS[expert[2]] == DOWN else [GATE_UP, EXPERT_PROJECTIONS[expert[2]]]
            names = (found[0] for stack in stacks if (found := self.rename(f"{expert[0]}.{stack}")))
            name = next((name for name in names if name in self.parameters), name)
        if name not in self.parameters or name in self.tied:
            return None
        path, _, attribute = name.rpartition(".")
        owner = self._model.get_submodule(path)
        if self.parameters[name].ndim == 3:
            # Other code than an experts module's would not index its stack the way that ours answers to.
            return name if attribute.endswith("_proj") and hasattr(owner, "num_experts") else None
        is_plain = type(owner).forward is nn.Linear.forward or type(owner).__name__ in _PLAIN_SUBCLASSES
        return name if path and attribute == "weight" and is_plain and not restacked else None

    def slots(self, steps: Iterable[Step]) -> tuple[list[Slot], list[Step]]:
        """The parameters that the steps fill completely, and the steps that are left without a place."""
        slots: dict[str, Slot] = {}
        homeless = []
        for step in steps:
            weight, name = step.weight, self.target(step.weight)
            if name is None:
                homeless.append(step)
                continue
            slot = slots.setdefault(name, Slot(name, tuple(self.parameters[name].shape)))
            if slot.is_stack and len(weight.shape) == 2 and (expert := single_expert(weight.layer)):
                slot.experts.setdefault(expert[1], {})[expert[2]] = SlotPiece(step, 0)
            else:
                slot.experts |= {index: {WHOLE: SlotPiece(step, index)} for index in range(weight.count)}
        filled = {name: slot for name, slot in slots.items() if self._settle(slot)}
        homeless += [step for name, slot in slots.items() if name not in filled for step in slot.steps]
        return list(filled.values()), homeless

    def _settle(self, slot: Slot) -> bool:
        """Order the pieces and find which way round the model holds them. False if they do not make up the whole."""
        first = slot.steps[0].weight
        if not slot.is_stack:
            return len(slot.steps) == 1 and first.shape == slot.shape and not first.transposed
        if set(slot.experts) != set(range(slot.shape[0])):
            return False
        slot.experts = {
            number: dict(sorted(pieces.items(), key=lambda item: EXPERT_PROJECTIONS.get(item[0]) == UP))
            for number, pieces in sorted(slot.experts.items())
        }
        shapes = {tuple(piece.step.weight.matrix_shape for piece in p.values()) for p in slot.experts.values()}
        if len(shapes) > 1 or len(set(pieces := shapes.pop())) > 1:
            return False
        shape = pieces[0][0] * len(pieces), pieces[0][1]
        owner = self._model.get_submodule(slot.name.rpartition(".")[0])
        if shape[0] != shape[1]:
            slot.transposed = shape != slot.shape[1:]
        elif len(first.shape) == 3 and self.rename(first.name) == (slot.name, False):
            slot.transposed = first.transposed
        else:
            slot.transposed = getattr(owner, "is_transposed", self._family.stacked_experts)
        slot.interleaved = not getattr(owner, "is_concatenated", not self._family.interleaved)
        return slot.shape[1:] == (shape[::-1] if slot.transposed else shape)
