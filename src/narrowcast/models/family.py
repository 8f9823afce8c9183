"""How a family of models departs from the tables in `roles` and `projections`."""

from dataclasses import dataclass
from typing import NamedTuple

from narrowcast.models.projections import DOWN, GATE, UP
from narrowcast.models.roles import Role


class Renaming(NamedTuple):
    """One module or tensor, in a diffusion model's two sets of names. `*` stands for a number."""

    native: str
    diffusers: tuple[str, ...]  # several are the native one's rows, one after the other
    swaps_halves: bool = False  # where it holds just a shift and a scale, they come in the other order
    needs: str = ""  # the row is only for a model that has a module of this diffusers name


def renamings(names: dict[str, str], native: str = "", diffusers: str = "") -> list[Renaming]:
    """From native names to diffusers', each after its prefix. Spaces part the pieces of a fused layer."""
    rows = []
    for own, pieces in names.items():
        rows.append(Renaming(native + own, tuple(diffusers + piece for piece in pieces.split())))
    return rows


@dataclass(frozen=True, eq=False)
class Family:
    name: str
    kinds: tuple[str, ...] = ()  # values of `model_type` or `_class_name` in its config
    signature: str | None = None  # a tensor name that gives it away where there is no config
    roles: tuple[Role, ...] = ()  # more kinds of layer that stay dense
    head: str | None = None  # the name of its output head, if that is not the usual one
    linear: str | None = None  # linear layers whose names suggest another role
    expert_names: tuple[str, str, str] = (GATE, UP, DOWN)
    stacked_experts: bool = False  # its checkpoints hold experts as stacks of [in, out] matrices
    never_single: bool = False  # and no runtime is known to load them one by one
    turned_by_shape: bool = False  # transformers turns a stack only where the shape shows the need: never a square one
    interleaved: bool = False  # gate and up alternate, row by row
    usual_names: tuple[tuple[str, str], ...] = ()  # patterns and replacements that give loaders' names for its layers
    in_some_blocks: str = "(?!)"  # tensors that its config gives only to some blocks, unlike its class's defaults
    qkv_ranks: str | None = None  # the setting that says for how many ranks its fused projection was quantized apart
    blocks: str | None = None  # a diffusion model's lists of blocks; nothing outside them is quantized
    diffusers_classes: tuple[str, ...] = ()
    native_signature: str | None = None  # a tensor that only its authors' naming has, where there are two
    names: tuple[Renaming, ...] = ()  # the first that fits decides, and a name that none fits stays
    comfy_gguf: str | None = None  # ComfyUI-GGUF's name for it; tensors keep their native names there

    @property
    def key(self) -> str:
        """What the tables of verdicts, and `narrowcast models`, call a family that has no `model_type`."""
        return self.name.lower().replace(" ", "-")
