"""`check` finds in a skip list what trying every entry on every layer finds."""

import fnmatch
import random
import re
from dataclasses import replace

import pytest

import narrowcast as nc
from narrowcast.checkpoint.source import open_source
from narrowcast.runtimes.skip_lists import check_skips

from support import save_llama

FORMS = ["{}", "{}", "{}*", "*{}", "*.{}.*", "{}$", "re:{}", "re:.*{}$", "re:(?!.*{})", r"(.*\.)?{}$", "({}"]


def starts(expression, layer):
    try:
        return re.match(expression, layer)
    except re.error:
        return None


def exact(entry, layer):
    return entry == layer


def exact_or_regex(entry, layer):
    return starts(entry[3:], layer) if entry.startswith("re:") else entry == layer


def segments(entry, layer):
    return f".{entry}." in f".{layer}."


def loosely(entry, layer):
    return segments(entry, layer) or starts(rf"(?:{entry})(\.|$)", layer)


def as_transformers(entry, layer):
    return layer.endswith(entry) or starts(rf"(?:{entry})(\.|$)", layer)


def glob(entry, layer):
    return any(fnmatch.fnmatchcase(name, entry) for name in (layer, *layer.split(".")))


def substring(entry, layer):
    return entry in layer or fnmatch.fnmatchcase(layer, entry)


RULES = {
    "compressed-tensors": {None: exact_or_regex},
    "hf-fp8": {None: loosely, "transformers": as_transformers, "vLLM": exact, "SGLang": segments},
    "modelopt": {None: glob, "vLLM": substring},
}


def random_entry(rng, layers):
    parts = rng.choice(layers).split(".")
    start = rng.choice([0, rng.randrange(len(parts))])
    text = ".".join(parts[start : rng.choice([None, rng.randint(start + 1, len(parts))])])
    text = rng.choice([text, text, re.escape(text), text[1:], text[:-1], text + "s"])
    return rng.choice(FORMS).format(text)


def merged(layer):
    return re.sub("(gate|up)_proj$", "gate_up_proj", re.sub(r"\b[qkv]_proj$", "qkv_proj", layer))


def names_of(layer, weight, runtime):
    """vLLM also looks up the fused module, and any server may do so for a dense one."""
    asks_for_both = runtime == "vLLM" or (runtime != "transformers" and not weight.scheme)
    return [layer, merged(layer)] if asks_for_both else [layer]


def naive_findings(entries, weights, rules, runtime):
    skipped, names = set(), {layer: names_of(layer, weight, runtime) for layer, weight in weights.items()}
    every_name = [*weights, *map(merged, weights), "language_model.lm_head"]
    for entry in entries:
        plain = re.fullmatch(r"[\w.]*", entry)
        near = [layer for layer in weights if not plain or entry in layer]
        matched = [layer for layer in weights if any(rules[runtime](entry, name) for name in names[layer])]
        skipped.update(matched)
        if hits := [layer for layer in matched if weights[layer].scheme]:
            yield "skip-matches-quantized", f"{hits[0]}.weight"
        elif plain and not runtime and (hits := [layer for layer in near if weights[layer].scheme]):
            yield "skip-matches-by-substring", f"{hits[0]}.weight"
        if not any(rule(entry, layer) for rule in rules.values() for layer in every_name):
            yield "skip-matches-nothing", entry
    for layer, weight in weights.items():
        if layer.endswith("_proj") and not weight.scheme and layer not in skipped:
            yield "undeclared-dense", weight.name


@pytest.mark.parametrize("layout", RULES)
def test_the_findings_are_those_of_the_plain_loop(tmp_path, layout):
    source = save_llama(tmp_path / "source", layers=2)
    nc.quantize_checkpoint(source, tmp_path / "out", "fp8-block", layout=layout, skip=["1.mlp", "o_proj"])
    (component,) = open_source(tmp_path / "out").components
    weights = {weight.layer: weight for weight in component.weights.values()}
    rng, codes = random.Random(0), set()
    for _ in range(60):
        entries = list(dict.fromkeys(["lm_head", *(random_entry(rng, list(weights)) for _ in range(8))]))
        component.stored_config = replace(component.stored_config, ignored=entries)
        for runtime in RULES[layout]:
            found = [(finding.code, finding.tensor) for finding in check_skips(component.as_loadable(), runtime)]
            assert found == list(naive_findings(entries, weights, RULES[layout], runtime)), (entries, runtime)
            codes.update(code for code, _ in found)
    assert len(codes) == 4
