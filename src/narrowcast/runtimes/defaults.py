"""The layouts that each kind of model is usually served from."""

from typing import NamedTuple

from narrowcast.layouts.layout import Layout
from narrowcast.layouts.registry import LAYOUTS
from narrowcast.models.diffusion.renaming import NATIVE
from narrowcast.models.facts import VLLM
from narrowcast.models.model_map import ModelMap
from narrowcast.runtimes.evidence import verdicts_for
from narrowcast.runtimes.verdicts import case_of

GENERAL = "compressed-tensors"  # it takes any model
LAST_RESORT = "gguf"  # chosen unasked only for the formats that nothing else holds
_FOR_SERVING = ("fp8-channel", "fp8-block", "nvfp4")  # in these, gaining vLLM is worth losing transformers


def usual_layouts(model: ModelMap, as_one_file: bool, is_lone_encoder: bool = False) -> list[Layout]:
    """The likeliest first."""
    if is_lone_encoder:
        usual = ["comfyui", LAST_RESORT]  # from any other, ComfyUI would compute noise
    elif not model.is_diffusion:
        usual = [GENERAL, LAST_RESORT, "mlx"]
    elif as_one_file or model.naming == NATIVE:
        usual = ["comfyui", "lightx2v", LAST_RESORT, "vllm-omni", GENERAL]
    else:
        usual = ["vllm-omni", "modelopt", LAST_RESORT, GENERAL, "lightx2v"]
    own = [layout for layout in LAYOUTS.values() if layout.stacks_of == model.family.name]
    return own + [LAYOUTS[name] for name in usual]


class Trade(NamedTuple):
    """The runtimes whose loader took an architecture in only one of two layouts."""

    gained: list[str]
    lost: list[str]

    def is_worth_it(self, format: str) -> bool:
        return bool(self.gained) and (not self.lost or (VLLM in self.gained and format in _FOR_SERVING))


def trade_for(model: ModelMap, format: str, usual: Layout, other: Layout) -> Trade:
    trade = Trade([], [])
    for runtime in model.loaders:
        rows = verdicts_for(model, runtime)
        before, after = (all(case_of(own.name, format) in row.passed for row in rows) for own in (usual, other))
        if before and not after:
            trade.lost.append(runtime)
        if after and not before and any(case_of(usual.name, format) in row.failed | row.foreseen for row in rows):
            trade.gained.append(runtime)
    return trade
