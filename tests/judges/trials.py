"""Quantizing a tiny model in each way that a runtime is said to load, and comparing that with its judge.

right       It loads, and no rule says otherwise.
foreseen    It does not, and a rule says so.
failed      It does not, and only the table of verdicts will say so.
refused     narrowcast refuses, with a message of its own.
STALE       It loads, although a rule says that it would not.
PROMISED    It does not, and yet the summary lists the runtime.
DEQUANTIZE  The dequantized model is wrong.
BUG         narrowcast raises another error.
"""

import json
import re
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import narrowcast as nc
from narrowcast.checkpoint.source import open_source
from narrowcast.findings import ERROR
from narrowcast.formats.registry import FORMATS
from narrowcast.layouts.registry import LAYOUTS, rows_for
from narrowcast.layouts.row import by_activations
from narrowcast.models.projections import stacked_experts
from narrowcast.runtimes.verdicts import (
    MIXED,
    SKIPPED,
    TABLES,
    WITHOUT_EXPERTS,
    ZERO_POINTS,
    case_of,
    with_activations,
)

from judges import WrongDequantizeError

FIRST_BLOCK = r"re:(.*\.)?(layers?|h|blocks?)\.0\."
SKIPS = {"": [], SKIPPED: [FIRST_BLOCK], WITHOUT_EXPERTS: ["experts"], ZERO_POINTS: []}
SOME_LAYERS = r"re:.*\.(o_proj|out_proj|o_b_proj|dense|o)$"
# The formats in which each layout is tried with a dense block, where that is not INT4.
SKIPPING = {"compressed-tensors": ("fp8-channel", "int4"), "hf-fp8": ("fp8-block",), "modelopt": ("nvfp4",)}
SKIPPING["mlx"] = ("affine4",)
# What some layers get in a mix: the first of these that the layout holds, beside the first of those.
MIXED_IN, MIXED_WITH = ("fp8-channel", "affine6"), ("int4", "nvfp4", "mxfp4")
# And those in which a rule quantizes the head or the embedding too, where the layout has them.
WITH_TABLES = ("fp8-channel", "int8-channel", "int4", "nvfp4")
TABLE_LAYERS = {"head": "lm_head", "embedding": "embed_tokens"}
FROM_THE_TABLE = ("runtime-unverified", "runtime-failed", "runtime-setting")


class Trial(NamedTuple):
    layout: str
    format: str
    twist: str = ""  # MIXED, one of SKIPS or one of TABLES
    activations: str = ""  # where they are not the default

    @property
    def name(self):
        format = with_activations(self.format, self.activations) if self.activations else self.format
        return f"{self.layout} {format} {self.twist}".strip()

    @property
    def case(self):
        return case_of(self.layout, self.twist) if self.twist in (MIXED, SKIPPED) else self.name

    @property
    def recipe(self):
        if self.twist == MIXED:
            other = next(name for name in MIXED_IN if rows_for(LAYOUTS[self.layout], FORMATS[name]))
            return {"method": self.format, "rules": {SOME_LAYERS: other}}
        if self.twist in TABLE_LAYERS:
            return {"method": self.format, "rules": {TABLE_LAYERS[self.twist]: self.format}}
        options = {"activations": self.activations or None, "zero_point": self.twist == ZERO_POINTS}
        return {"method": self.format, "skip": SKIPS[self.twist], **options}


class Outcome(NamedTuple):
    architecture: str
    trial: str
    case: str
    result: str
    detail: str = ""
    is_listed: bool = False  # under "Loads in", by the tables as they are


def trials_for(runtime):
    """In each layout, the plain ones first."""
    plain, twisted = [], []
    for layout in LAYOUTS.values():
        formats = []
        for format in FORMATS.values():
            rows = rows_for(layout, format)
            if rows and runtime in rows[0].runtimes and layout.name != "gguf":  # which has tests of its own
                formats.append(format.name)
                _, *others = by_activations(rows).items()
                modes = [mode for mode, row in others if runtime in row.runtimes]
                twisted += [Trial(layout.name, format.name, activations=mode) for mode in modes]
        plain += [Trial(layout.name, format) for format in formats]
        for format in [name for name in SKIPPING.get(layout.name, ("int4",)) if name in formats]:
            twisted.append(Trial(layout.name, format, SKIPPED))
        for role, own in layout.tables.items():
            held = [name for name in WITH_TABLES if name in formats and name in (own or formats)]
            twisted += [Trial(layout.name, name, TABLES[role]) for name in held]
        if layout.mixes and not set(MIXED_IN).isdisjoint(formats):
            twisted.append(Trial(layout.name, next(name for name in MIXED_WITH if name in formats), MIXED))
        for name in ("int4", "int8-channel"):
            if name in formats and rows_for(layout, replace(FORMATS[name], zero_point=True)):
                twisted.append(Trial(layout.name, name, ZERO_POINTS))
    # Loading auto-round may spoil the process for other trials, so it comes last, with its usual format first.
    return sorted(plain + twisted, key=lambda trial: (trial.layout == "auto-round") * (1 + (trial.format != "int4")))


def described(error):
    words = re.sub(r"/\S*/", "", " ".join(str(error).split()))  # without this machine's paths
    return f"{type(error).__name__}: {words[:160]}"


def warm_up(source):
    nc.quantize_checkpoint(source, source.with_name("out"), "nvfp4", threads=1)
    nc.dequantize_checkpoint(source.with_name("out"), source.with_name("dense"), threads=1)
    nc.check_checkpoint(source.with_name("out"), runtime="vLLM", threads=1)


def quantize(source, out, recipe, **options):
    """With made-up maxima where the layout needs static input scales."""
    try:
        return nc.quantize_checkpoint(source, out, recipe, threads=1, **options)
    except nc.NarrowcastError as error:
        if "--activation-stats" not in str(error):
            raise
    plan = nc.quantize_checkpoint(source, out, "fp8", layout="compressed-tensors", dry_run=True)
    maxima = out.with_name("maxima.json")
    maxima.write_text(json.dumps({tensor["name"]: 8.0 for tensor in plan["tensors"]}))
    return nc.quantize_checkpoint(source, out, recipe, threads=1, activation_stats=maxima, **options)


def run(judge, source, recipe, judged_with=None, **options):
    """The result, its detail, and whether the summary lists the runtime. `options` are those of `quantize`."""
    with tempfile.TemporaryDirectory() as folder:
        out, dense = Path(folder, "out"), Path(folder, "dense")
        try:
            (report,) = quantize(source, out, recipe, **options)["components"]
            nc.dequantize_checkpoint(out, dense, threads=1)
            findings = nc.check_checkpoint(out, runtime=judge.NAME, threads=1)["findings"]
        except nc.NarrowcastError as error:
            return "refused", described(error).partition(": ")[2].removeprefix(f"{source.name}: "), False
        except Exception as error:
            return "BUG", described(error), False
        against = [f for f in findings if f["code"] not in FROM_THE_TABLE]
        against = [f for f in against if f["severity"] == ERROR or f["code"].startswith(("runtime", "skip", "undecl"))]
        is_listed = judge.NAME in report["runtimes"]
        try:
            problems = judge.problems(out, dense, source, **(judged_with or {}))
        except WrongDequantizeError as error:
            return "DEQUANTIZE", str(error), is_listed
        except Exception as error:
            problems = [described(error)]
    if against:
        return "foreseen" if problems else "STALE", re.sub(r"/\S*/", "", against[0]["detail"]), is_listed
    return ("failed", problems[0], is_listed) if problems else ("right", "", is_listed)


def has_stacks(source):
    return any(map(stacked_experts, open_source(source).components[0].weights.values()))


def has_own_table(source, twist):
    """One that is tied stays dense, and a trial of it would show nothing."""
    component = open_source(source).components[0]
    found = [component.model.table_role(weight.layer) for weight in component.weights.values()]
    return not component.model.ties_head and twist in [TABLES[role] for role in found if role]


def run_all(judge, architecture, source, is_picked):
    outcomes, hopeless = [], set()
    for trial in trials_for(judge.NAME):
        holds_it = not LAYOUTS[trial.layout].stacks_of or "gpt_oss" in architecture
        if trial.twist in TABLE_LAYERS:
            holds_it = is_picked(trial.name) and has_own_table(source, trial.twist)
        if holds_it and is_picked(trial.name) and not (trial.twist and trial[:2] in hopeless):
            found = run(judge, source, trial.recipe, layout=trial.layout)
            outcomes.append(Outcome(architecture, trial.name, trial.case, *found))
            if found[0] not in ("right", "STALE") and not (trial.twist or trial.activations):
                hopeless.add(trial[:2])
                if trial.layout == "compressed-tensors" and has_stacks(source):
                    trial = trial._replace(twist=WITHOUT_EXPERTS)
                    found = run(judge, source, trial.recipe, layout=trial.layout)
                    outcomes.append(Outcome(architecture, trial.name, trial.case, *found))
            if trial.layout == "auto-round" and judge.is_spoilt_by_auto_round(source):
                break
    return outcomes
