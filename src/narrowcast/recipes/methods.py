"""The names that a recipe may give as its method."""

import re

from narrowcast.errors import InvalidValueError, canonical, naming_errors, parse_choice
from narrowcast.formats.registry import USUAL_FORMATS
from narrowcast.layouts.gguf.presets import PRESETS
from narrowcast.layouts.registry import LAYOUTS
from narrowcast.recipes.known_names import KNOWN_NAMES
from narrowcast.recipes.layer_specs import layer_methods
from narrowcast.recipes.producers import producer_methods
from narrowcast.recipes.schema import Keys
from narrowcast.runtimes.methods import ONLY_IN_VLLM, VLLM_ALIASES

_ONLY_READ = re.compile(r"iq[123].(xxs|xs|s|m)|tq[12].0")
_OTHER_SCHEMES = re.compile(r"w[2-7]a(4|8|16)|mxfp4xfp8|lutb.*")


def supported_methods() -> list[str]:
    """Every name that `build_quant_config` takes as a method. Letter case and -/_ never matter."""
    presets = [name for name in PRESETS if name.lower() not in layer_methods()]
    own = ["none", *layer_methods(), *presets, *container_methods()]
    return list(dict.fromkeys([*own, *producer_methods(), *VLLM_ALIASES]))


def container_methods() -> list[str]:
    """Layouts whose name is a method, with `format` beside it."""
    return [layout.name for layout in LAYOUTS.values() if layout.default_format]


def method_of(name: str, keys: Keys, in_rule: bool = False) -> str:
    """A method in its one spelling. A rule cannot name a layout."""
    valid = ["none", *layer_methods(), *VLLM_ALIASES] if in_rule else supported_methods()
    with naming_errors(keys.at("method")):
        # As a checkpoint's quant_method, w4afp8 is another thing than llmcompressor's scheme of that name.
        if canonical(name) in ONLY_IN_VLLM and ("quant_method" in keys or name.upper() not in KNOWN_NAMES):
            raise InvalidValueError(
                f"vLLM has the method '{name}', but narrowcast does not support it. {USUAL_FORMATS}"
            )
        if _OTHER_SCHEMES.fullmatch(canonical(name)) and canonical(name) not in map(canonical, valid):
            raise InvalidValueError(
                f"llmcompressor's {name} is not written. The nearest are W4A16, W4A8 and W8A16; for 4-bit activations, "
                "nvfp4 with --activations static; and for other widths, Q2_K to Q6_K in GGUF."
            )
        if _ONLY_READ.fullmatch(canonical(name)):
            raise InvalidValueError(f"llama.cpp's {name} is read, but not written. Choose Q2_K, Q3_K_M or IQ4_XS.")
        known = parse_choice("quantization method" if keys.place else "format", name, valid, USUAL_FORMATS)
    return VLLM_ALIASES.get(known, known)
