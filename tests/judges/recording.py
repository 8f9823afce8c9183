"""One architecture's rows of the tables of facts and verdicts, from all its variants."""

import importlib
import json
import re
import tempfile
from pathlib import Path

import filelock
import msgspec
import torch
import transformers

from narrowcast.models import facts
from narrowcast.models.model_map import ModelMap
from narrowcast.runtimes.verdicts import Verdicts, verdicts_of

import tiny_models
from judges import trials


def warm_up(judge):
    """Import, once and before forking, all that the trials import on first use."""
    torch.set_num_threads(1)
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    judge.warm_up()
    with tempfile.TemporaryDirectory() as folder:
        trials.warm_up(tiny_models.save("llama", Path(folder, "llama")))


def variants(kind, judge):
    names = [name for name in tiny_models.ARCHITECTURES if name.partition("+")[0] == kind]
    return [name for name in names if judge.knows(tiny_models.class_name(name))]


def kinds_for(judge):
    kinds = dict.fromkeys(name.partition("+")[0] for name in tiny_models.ARCHITECTURES)
    return [kind for kind in kinds if variants(kind, judge)]


def source_of(architecture, judge, models):
    saved, published = models / architecture, models / f"{architecture}-published"
    if not saved.exists():
        tiny_models.save(architecture, saved)
    if judge.NAME == facts.TRANSFORMERS:
        return saved
    return published if published.exists() else tiny_models.as_published(architecture, saved, published)


def facts_of(judge_name, models, kind):
    """Or why there are none."""
    judge, row, why = importlib.import_module(judge_name), None, "the runtime has no such class"
    for architecture in variants(kind, judge):
        try:
            source = source_of(architecture, judge, models)
            found = judge.facts(source)
        except Exception as error:
            why = trials.described(error)
            continue
        inner = ModelMap(json.loads((source / "config.json").read_text()), []).kinds[1:]
        row = row or facts.Facts(kind, judge.NAME, {}, inner)
        for pattern, (module_kind, *modules) in found.pop("layers").items():
            row.layers.setdefault(pattern, [module_kind, *([] if modules == [pattern] else modules)])
        for key, value in found.items():
            setattr(row, key, getattr(row, key) | value if isinstance(value, dict) else getattr(row, key) or value)
    return row or why


def outcomes_of(judge_name, models, picked, architecture):
    """Or why there are none."""
    judge = importlib.import_module(judge_name)
    try:
        source = source_of(architecture, judge, models)
        judge.reference(source)
    except Exception as error:
        return trials.described(error)
    usual = "" if architecture in judge.POPULAR else judge.USUAL
    outcomes = trials.run_all(judge, architecture, source, re.compile(f"(?=.*({usual}))(?=.*({picked}))").match)
    return [_held_against_the_tables(outcome) for outcome in outcomes] if picked else outcomes


def _held_against_the_tables(outcome):
    return outcome._replace(result="PROMISED") if outcome.is_listed and outcome.result == "failed" else outcome


def verdicts_from(judge, kind, results, adding):
    """From what `outcomes_of` gave for each variant. When `adding`, the cases that were not run stay as they are."""
    outcomes = [outcome for result in results if not isinstance(result, str) for outcome in result]
    row = Verdicts(kind, judge.NAME, judge.VERSION, unbuilt="" if outcomes else results[0])
    if adding and (old := verdicts_of(kind, judge.NAME)) and old.version == judge.VERSION and not old.unbuilt:
        run = {outcome.case for outcome in outcomes}
        row.passed, row.unbuilt = [case for case in old.passed if case not in run], ""
        row.failed = {case: cause for case, cause in old.failed.items() if case not in run}
        row.foreseen = {case: cause for case, cause in old.foreseen.items() if case not in run}
    for outcome in outcomes:
        if outcome.result in ("right", "STALE"):
            row.passed.append(outcome.case)
        elif outcome.result in ("failed", "PROMISED", "DEQUANTIZE"):
            row.failed.setdefault(outcome.case, outcome.detail)
        elif outcome.result in ("foreseen", "refused"):
            row.foreseen.setdefault(outcome.case, outcome.detail)
    row.passed = [case for case in dict.fromkeys(row.passed) if case not in row.failed]
    return row


@filelock.FileLock(Path(tempfile.gettempdir(), "narrowcast-sweep.lock"))
def rewrite(table, kind, runtime, row):
    """A `row` that is text removes the old one. The other runtime's sweep may be running too."""
    lines = {}
    for line in table.read_bytes().splitlines():
        other = json.loads(line)
        lines[other["kind"], other.get("runtime")] = line
    lines.pop((kind, runtime), None)
    if not isinstance(row, str):
        lines[kind, runtime] = msgspec.json.encode(row)
    spare = table.with_suffix(f".{runtime}")  # other processes are reading the table
    spare.write_bytes(b"".join(lines[key] + b"\n" for key in sorted(lines)))
    spare.replace(table)
