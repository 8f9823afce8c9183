"""A diffusion model's tensors have two sets of names: its authors' ("native") and diffusers'."""

import functools
import re
from collections.abc import Collection

from narrowcast.models.families import FAMILIES, Family

_NATIVE_PREFIX = re.compile(r"^(model\.)?diffusion_model\.")


def _family(family: Family | str) -> Family | None:
    return family if isinstance(family, Family) else next((known for known in FAMILIES if known.name == family), None)


def naming_of(names: Collection[str], family: Family | str) -> str | None:
    """Which names a checkpoint uses; None where the family has only one set."""
    known = _family(family)
    if known is None or known.native_signature is None:
        return None
    return "native" if any(map(re.compile(known.native_signature).search, names)) else "diffusers"


def rename(name: str, family: Family | str, naming: str) -> str | None:
    """A tensor's name under `naming`, given its name under the other one; None if we have no map for the family."""
    known = _family(family)
    if known is None or not known.names:
        return None
    dotted = _NATIVE_PREFIX.sub("", name) + "."
    for pattern, replacement in _substitutions(known, naming):
        dotted, count = pattern.subn(replacement, dotted)
        if count:
            break
    return dotted[:-1]


@functools.cache
def _substitutions(family: Family, naming: str) -> list[tuple[re.Pattern[str], str]]:
    pairs = family.names if naming == "diffusers" else [pair[::-1] for pair in family.names]
    return [
        (
            re.compile("^" + re.escape(old + ".").replace(r"\*", r"((?:vace_)?blocks\.\d+)")),
            new.replace("*", r"\1") + ".",
        )
        for old, new in pairs
    ]
