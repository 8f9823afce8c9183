"""Quantize each tiny denoiser in every case, have a runtime load it, and record or check the verdicts."""

import argparse
import functools
import importlib
import json
import os
import sys
import tempfile
import traceback
from pathlib import Path
from typing import NamedTuple

import narrowcast as nc
from narrowcast.checkpoint.source import open_source
from narrowcast.formats.registry import FORMATS
from narrowcast.layouts.registry import LAYOUTS, rows_for
from narrowcast.layouts.row import by_activations
from narrowcast.runtimes.diffusion.evidence import layer_kind, module_of
from narrowcast.runtimes.judge import RUNTIMES
from narrowcast.runtimes.verdicts import Verdicts, case_of, with_activations

from judges import family_tables

# Each has VERSION, MODELS, SKIPS, and `judge(tiny, out, dense, source)`, which raises if the runtime gets `out` wrong.
JUDGES = {"diffusers": "diffusers_judge", "vllm-omni": "omni_judge", "LightX2V": "lightx2v_judge"}
EVERY_OPTIONAL_LAYER = r"re:.*(_mod\.|modulation|norm1(_context)?\.linear|norm\.linear)"
# Of each kind, and not all with one number: the name of one kind of block may end with that of another.
SOME_BLOCKS = r"re:(transformer_blocks|blocks|layers|\w+_refiner|double_\w+)\.0\.|(single|vace)_\w+\.1\.|mid_block\."
RULES = ("runtime-caveat", "runtime-config", "skip-matches-quantized", "undeclared-dense")
OPTIONS = {"overwrite": True, "threads": 1}


class Outcome(NamedTuple):
    layers: frozenset = frozenset()  # the kinds that the runtime took quantized
    modules: frozenset = frozenset()
    failure: str = ""
    foreseen: str = ""  # what a rule says against the output


def cases(runtime):
    """Each one's name, its layout and its recipe."""
    for layout in LAYOUTS.values():
        for format in FORMATS.values():
            for number, (mode, row) in enumerate(by_activations(rows_for(layout, format)).items()):
                is_borrowed = layout.name in RUNTIMES[runtime].borrows and "ComfyUI-GGUF" in row.runtimes
                if runtime in row.runtimes or is_borrowed:
                    case = case_of(layout.name, with_activations(format.name, mode) if number else format.name)
                    yield case, layout.name, {"method": format.name, "activations": mode, "preset": False}


def trial(judge, runtime, tiny, folder, layout, recipe, skip):
    source, out, dense = (folder / name for name in ("source", f"out-{layout}", "dense"))
    stats = folder / "maxima.json" if recipe["activations"] == "static" else None
    try:
        nc.quantize_checkpoint(source, out, recipe=recipe, layout=layout, skip=skip, activation_stats=stats, **OPTIONS)
    except nc.NarrowcastError as error:
        return Outcome(failure=str(error), foreseen="narrowcast refuses to write it.")
    nc.dequantize_checkpoint(out, dense, dtype="float32", **OPTIONS)
    findings = nc.check_checkpoint(out, runtime=runtime, threads=1)["findings"]
    foreseen = next((finding["detail"] for finding in findings if finding["code"] in RULES), "")
    try:
        judge.judge(tiny, out, dense, source)
    except Exception as error:
        if "NARROWCAST_TRACEBACK" in os.environ:
            traceback.print_exc()
        said = f"{error}".replace(f"{folder}/", "").partition("\n")[0][:200]
        return Outcome(failure=said or type(error).__name__, foreseen=foreseen)
    if foreseen:
        return Outcome(failure=f"it loads, against the rule: {foreseen}")
    weights = open_source(out).components[0].weights.values()
    return Outcome(
        frozenset(layer_kind(weight.layer) for weight in weights if weight.scheme),
        frozenset(module_of(weight.name) for weight in weights if len(weight.shape) == 2),
    )


def outcomes(judge, runtime, tiny, folder, layout, recipe, has_optional):
    """As it comes; then with dense blocks for the skip list to name; then with the optional layers quantized too."""
    attempt, skip = functools.partial(trial, judge, runtime, tiny, folder, layout), []
    yield (outcome := attempt(recipe, skip))
    advised = getattr(judge, "ADVISED_SKIPS", {}).get(tiny.family)
    if advised and "--skip" in outcome.foreseen:
        yield (outcome := attempt(recipe, skip := [advised]))
    if outcome.failure or not judge.SKIPS or layout in RUNTIMES[runtime].borrows:  # GGUF has no list to get wrong
        return
    yield attempt(recipe, [*skip, SOME_BLOCKS])
    if has_optional:
        scheme = {key: recipe[key] for key in ("method", "activations")}
        yield attempt(recipe | {"rules": [{"match": EVERY_OPTIONAL_LAYER, **scheme}]}, skip)


def sweep(judge, runtime, variants, only):
    row, passed, modules = Verdicts("", runtime, judge.VERSION, [], {}, {}), {}, set()
    for tiny in variants:
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            tiny.save(folder / "source")
            component = open_source(folder / "source").components[0]
            family, weights = component.model.family, component.weights.values()
            assert family.name == tiny.family, f"narrowcast takes {tiny.family} {tiny.variant} for {family.name}"
            row.kind = family.key
            has_optional = any(component.model.role(weight).is_optional for weight in weights)
            (folder / "maxima.json").write_text(json.dumps({weight.layer: 30 for weight in weights}))
            for case, layout, recipe in cases(runtime):
                if only and case not in only:
                    continue
                for number, outcome in enumerate(outcomes(judge, runtime, tiny, folder, layout, recipe, has_optional)):
                    if outcome.layers:
                        passed.setdefault(case, set()).update(outcome.layers)
                        modules |= outcome.modules
                    elif not outcome.foreseen:
                        row.failed.setdefault(case, outcome.failure)
                        print(f"  {tiny.family} {tiny.variant}, {case}, trial {number}: {outcome.failure}")
                    elif not number:  # the later trials fail only for what a user has to ask for
                        row.foreseen.setdefault(case, outcome.foreseen)
    row.passed = [case for case in passed if case not in row.failed]
    row.layers, row.modules = sorted(set().union(*(passed[case] for case in row.passed))), sorted(modules)
    return row


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runtime", choices=JUDGES)
    parser.add_argument("families", nargs="*", help="by default, all")
    parser.add_argument("--cases", nargs="+", help="as 'narrowcast models' names them; by default, all")
    parser.add_argument("--record", action="store_true", help="rewrite the table, in place of checking it")
    options = parser.parse_args()
    if options.record and options.cases:
        parser.error("--record needs all cases")
    judge, broken = importlib.import_module(f"judges.servers.{JUDGES[options.runtime]}"), []
    for family in options.families or dict.fromkeys(tiny.family for tiny in judge.MODELS):
        variants = [tiny for tiny in judge.MODELS if tiny.family == family]
        if not variants:
            parser.error(f"{options.runtime}'s judge has no model of the family {family}")
        row = sweep(judge, options.runtime, variants, options.cases)
        print(f"{family} passes: {', '.join(row.passed) or 'nothing'}", flush=True)
        if options.record:
            family_tables.record(options.runtime, [row])
        elif not row.passed and not row.foreseen:
            broken.append(f"{family}: it loads nothing, and no rule says why")
        broken += family_tables.broken_promises(options.runtime, [row])
    return "\n".join(broken) or 0


if __name__ == "__main__":
    sys.exit(main())
