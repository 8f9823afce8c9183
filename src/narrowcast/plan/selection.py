"""Which layers the user picks, and which of the user's patterns come to nothing."""

import re
from collections.abc import Sequence
from typing import Protocol

from narrowcast.checkpoint.source import Component
from narrowcast.models.projections import with_runtime_names
from narrowcast.models.roles import Role
from narrowcast.recipes.config import Decision, QuantConfig
from narrowcast.recipes.patterns import Patterns
from narrowcast.weights.weight import Weight

_OF_ANY_LAYER = ("linear", "transformer")


class Decide(Protocol):
    def __call__(
        self, weight: Weight, why_dense: str | None, other_names: Sequence[str] = (), unless_named: bool = False
    ) -> Decision:
        """The user's decision for a weight. No recipe can lift `why_dense`, or only a rule that names the weight."""


class Skips:
    """The user's --skip patterns, and which of them have matched."""

    def __init__(self, patterns: Sequence[str]) -> None:
        self.texts, self._patterns = list(patterns), Patterns(patterns)
        self._used: set[int] = set()

    def cover(self, *names: str) -> bool:
        hits = self._patterns.matching(with_runtime_names(*names)) if self.texts else []
        self._used.update(hits)
        return bool(hits)

    def warnings(self) -> list[str]:
        return [f"--skip '{text}' matches no layer." for i, text in enumerate(self.texts) if i not in self._used]


class Selection:
    """Asks a recipe and --skip about the layers of a source, and remembers what their patterns did."""

    def __init__(self, skips: Skips) -> None:
        self.skips = skips
        self._matched: set[str] = set()
        self._followed: set[str] = set()  # rules that gave some layer its format
        # By rule: the layers that stay dense in spite of it, and why.
        self._overruled: dict[str, list[tuple[str, str]]] = {}
        self._swept: dict[str, tuple[str, Role]] = {}  # likewise a layer that it would have quantized by naming it

    def decide(
        self,
        config: QuantConfig,
        component: Component,
        weight: Weight,
        why_dense: str | None,
        other_names: Sequence[str] = (),
        unless_named: bool = False,
    ) -> Decision:
        layer, decision = weight.layer, Decision(None)
        model, role = component.model, component.model.role(weight) if unless_named else None
        # A diffusion model's layer may be picked under either of its names.
        both = model.spelled(layer) if model.family.names else None
        aliases = (both.native, *(both.diffusers if len(both.diffusers) == 1 else ())) if both else ()
        names = layer, component.prefix + layer, *other_names, *aliases
        is_skipped = self.skips.cover(*names)
        # The recipe is asked about every matrix, so that a pattern for one that is dense anyway counts as used.
        if len(weight.shape) > 1:
            decision = config.decide(*names)
            self._matched.update(decision.patterns)
        if unless_named and decision.rule and any(_is_meant_for(decision.rule, name, role) for name in names):
            why_dense = None
        if role and role.is_optional and why_dense and decision.layer and decision.rule in decision.patterns:
            self._swept.setdefault(str(decision.rule), (component.prefix + layer, role))
        elif decision.rule and decision.layer and why_dense:
            self._overruled.setdefault(decision.rule, []).append((component.prefix + layer, why_dense))
        elif decision.rule:
            self._followed.add(decision.rule)
        if why_dense or is_skipped:
            return Decision(None, why_dense or "skipped on request", by_recipe=False)
        return decision

    def warnings(self, config: QuantConfig) -> list[str]:
        warnings = []
        excused = set(self._matched)
        for own in (config, *config.nested):
            if own.serialized:  # a checkpoint's own list may name layers that it never stored
                excused.update(own.patterns)
        for pattern in config.patterns:
            if pattern not in excused:
                warnings.append(f"The recipe's pattern '{pattern}' matches no layer that can be quantized.")
        for rule, layers in self._overruled.items():
            for layer, why in layers:
                # A wide rule may sweep up a router or a head, and is not meant for them.
                if rule not in self._followed or _spells_out(rule, layer):
                    warnings.append(f"The recipe picks {layer} with '{rule}', but it stays dense: {why}.")
                    break
        for rule, (layer, role) in self._swept.items():
            word = role.telling_part(layer).strip(".")
            warnings.append(
                f"The recipe picks {layer} with '{rule}', but it stays dense: {role.description}. "
                f"To quantize it, name it in a rule, such as '{word}'."
            )
        return warnings + self.skips.warnings()


def _spells_out(pattern: str, layer: str) -> bool:
    return layer.rpartition(".")[2].lower() in re.findall(r"[a-z_]\w*", pattern.lower())


def _is_meant_for(pattern: str, layer: str, role: Role | None) -> bool:
    """Whether it has a word of the layer's own name, as `*embed*` has, and does not merely sweep it up."""
    is_optional = role is not None and role.is_optional
    own = role.telling_part(layer) if role and is_optional else layer.rpartition(".")[2]
    words = re.findall(r"[a-z_]\w{2,}" if is_optional else r"[a-z_]\w{3,}", pattern.lower())
    return any(word in own.lower() for word in words if word not in _OF_ANY_LAYER)
