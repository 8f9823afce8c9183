"""A checkpoint's tensors and settings, counted against the inventory of its architecture."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import Any, TypeAlias

from narrowcast.formats.bits import Shape
from narrowcast.models.inventory import Formula, Inventory, inventory_of, split_name

Place: TypeAlias = tuple[int, ...]  # the numbers that a pattern's stars stand for

_STAND_IN = "llama"  # most architectures that transformers does not know keep its names
_HEADS = "num_attention_heads"
_LATER_BLOCK = re.compile(r"\.[1-9]\d*\.")
# Older spellings, which the loader renames.
_OLD_SPELLINGS = (
    ("LayerNorm.gamma", "LayerNorm.weight"),
    ("LayerNorm.beta", "LayerNorm.bias"),
    (".weight_g", ".parametrizations.weight.original0"),
    (".weight_v", ".parametrizations.weight.original1"),
)
_DROPPED_SEGMENTS = ("vision_model.", "text_model.")


def scope_of(pattern: str) -> str:
    """The innermost list that a tensor or a list lies in, or nothing."""
    return pattern.rpartition(".*.")[0]


class Census:
    def __init__(self, inventory: Inventory, config: Mapping[str, Any], shapes: Mapping[str, Shape]) -> None:
        self.inventory, self.config = inventory, config
        self.is_stand_in, self.knows_blocks = False, True
        self.is_own_class = inventory.model_class in (config.get("_class_name"), *_listed(config.get("architectures")))
        known = {pattern for group in inventory.groups for pattern in group.tensors} | inventory.tied.keys()
        self._theirs, self._ours = _prefixes(inventory, known, shapes)
        respellings = [*_OLD_SPELLINGS]
        respellings += [(segment, "") for segment in _DROPPED_SEGMENTS if not any(segment in name for name in known)]

        self.found: dict[str, dict[Place, str]] = defaultdict(dict)  # by pattern: the stored names
        self.members: dict[str, set[Place]] = defaultdict(set, {"": {()}})  # of each list
        self.unknown: dict[str, tuple[str, Place]] = {}  # by stored name
        for name in (name for name in shapes if name.startswith(self._theirs)):
            spelled = self._ours + name.removeprefix(self._theirs)
            for old, new in respellings:
                if old in spelled and spelled not in known:
                    spelled = spelled.replace(old, new)
            pattern, place = split_name(spelled, inventory.lists)
            if pattern in known:
                self.found[pattern][place] = name
            else:
                self.unknown[name] = pattern, place
            while (pattern := scope_of(pattern)) and place not in self.members[pattern]:
                self.members[pattern].add(place)
                place = place[:-1]
                self.found[pattern][place] = self.name_of(pattern, place)
        self.is_fitting = 2 * len({pattern for pattern, _ in self.unknown.values()}) <= 3 * len(self.found) > 0

    @property
    def has_own_names(self) -> bool:
        """Whether it is the whole model, head and all, and not a part of another."""
        return self._theirs == self._ours == ""

    def name_of(self, pattern: str, place: Place) -> str:
        """As the checkpoint would spell it."""
        for number in place:
            pattern = pattern.replace("*", str(number), 1)
        return self._theirs + pattern.removeprefix(self._ours)

    def setting(self, path: str) -> Any:
        """None where the config leaves it to a default."""
        for alias in (path, *self.inventory.aliases.get(path, ())):
            value: Any = self.config
            # Older configs of multimodal models keep the language model's settings at the top.
            for key in (alias if "text_config" in self.config else alias.removeprefix("text_config.")).split("."):
                value = value.get(key) if isinstance(value, Mapping) else None
            if value is not None:
                return value
        return None

    def unmet_assumptions(self) -> list[str]:
        unmet = []
        for path, values in self.inventory.assumes.items():
            given = self.setting(path)
            is_flat = path == "text_config.model_type" and "text_config" not in self.config
            if given is not None and not is_flat and any(item not in values for item in _listed(given)):
                unmet.append(path)
        return unmet

    def evaluate(self, formula: Formula) -> tuple[int, dict[str, int]] | None:
        """Its value, and the settings that it comes from; None where the config does not say."""
        times, over = list(formula.times), formula.over
        given = [key for key in formula.unless if self.setting(key) is not None]
        if given == ["head_dim"] and "hidden_size" in times:  # it stood for the width over the heads
            times = [*(key for key in times if key != "hidden_size"), "head_dim", *([] if over else [_HEADS])]
            over = None
        elif given:
            return None
        elif "head_dim" in times and self.setting("head_dim") is None and self.inventory.divides_heads and not over:
            times, over = [*(key for key in times if key != "head_dim"), "hidden_size"], _HEADS
        settings = {key: self.setting(key) for key in (*times, *([over] if over else []))}
        if not all(type(value) is int and value > 0 for value in settings.values()):
            return None
        divisor = settings[over] if over else 1
        if over and not any(settings[key] % divisor == 0 for key in times if key != over):
            return None
        return math.prod(settings[key] for key in times) // divisor, settings


def take_census(config: Mapping[str, Any], shapes: Mapping[str, Shape]) -> Census | None:
    """Against the model's own inventory, or else its language model's, or else the commonest one."""
    inner = config.get("text_config") or config.get("llm_config")
    configs = [config, *([inner] if isinstance(inner, Mapping) else [])]
    for own in configs:
        kind = own.get("model_type") or own.get("_class_name")
        if inventory := inventory_of(kind) if isinstance(kind, str) else None:
            census = Census(inventory, own, shapes)
            unmet = census.unmet_assumptions()
            # A list gives each block its kind, and says nothing of what lies outside the blocks.
            if census.is_fitting and all(isinstance(census.setting(path), list) for path in unmet):
                census.knows_blocks = not unmet
                return census
    if (inventory := inventory_of(_STAND_IN)) and any(name.endswith("embed_tokens.weight") for name in shapes):
        census = Census(inventory, configs[-1], shapes)
        census.is_stand_in, census.knows_blocks = True, False
        return census if "model.layers" in census.found else None
    return None


def _listed(value: object) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _prefixes(inventory: Inventory, known: set[str], shapes: Mapping[str, Shape]) -> tuple[str, str]:
    """What the checkpoint's names start with, and what the inventory's have in that place."""
    first_block = {pattern.replace("*", "0") for pattern in known}
    votes: Counter[tuple[str, str]] = Counter({("", ""): 0})
    for name in (name for name in shapes if not _LATER_BLOCK.search(name) or name in first_block):
        for start in (0, *(dot.end() for dot in re.finditer(r"\.", name))):
            for ours in ("", f"{inventory.prefix}."):
                votes[name[:start], ours] += ours + name[start:] in first_block
    return votes.most_common(1)[0][0]
