"""`check --runtime` on another tool's checkpoints of the tiny models, against that runtime's judge.

right       It loads, and `check` has no error.
foreseen    It does not load, and `check` says so.
unverified  It does not load, and `check` makes no promise.
PASSED      It does not load, and `check` has nothing against it.
STALE       It loads, although `check` has an error.
"""

import importlib
import tempfile
from pathlib import Path

import narrowcast as nc

from judges.recording import source_of
from judges.trials import Outcome, described


def outcomes_of(judge_name, models, theirs, architecture):
    judge = importlib.import_module(judge_name)
    source = source_of(architecture, judge, models)
    folders = sorted(Path(theirs, source.name).glob("*"))
    return [Outcome(architecture, folder.name, "", *_judged(judge, source, folder)) for folder in folders]


def _judged(judge, source, folder):
    findings = nc.check_checkpoint(folder, runtime=judge.NAME, threads=1)["findings"]
    errors = [f"{found['code']} {found['tensor']}" for found in findings if found["severity"] == "error"]
    doubts = [found for found in findings if found["code"].startswith(("runtime", "undeclared"))]
    with tempfile.TemporaryDirectory() as scratch:
        try:
            nc.dequantize_checkpoint(folder, Path(scratch, "dense"), threads=1)
            problems = judge.problems(folder, Path(scratch, "dense"), source)
        except Exception as error:
            problems = [described(error)]
    if errors:
        return "foreseen" if problems else "STALE", errors[0]
    if problems:
        return "unverified" if doubts else "PASSED", problems[0]
    return "right", ""
