"""Run a runtime's real loader over tiny models of every architecture, and rewrite the tables that narrowcast ships.

    python tests/sweep.py transformers|vllm|mlx [ARCHITECTURE...] [--only facts|verdicts] [--models DIR] [--jobs N]
    python tests/sweep.py eval|mlx-settings [ARCHITECTURE...]

An architecture is a `model_type`, with all its variants. Plans use both runtimes' facts, so record those first.
"""

import argparse
import collections
import contextlib
import functools
import gc
import importlib
import io
import itertools
import json
import multiprocessing
import sys
import tempfile
import warnings
from pathlib import Path

import msgspec

SOURCE = Path(__file__).parents[1] / "src/narrowcast"
SECONDS_FOR_ONE = 300


def apart(work, kinds, jobs):
    """Each in a forked process, so that what one loader patches, or a hang, cannot reach the next."""
    with multiprocessing.get_context("fork").Pool(jobs, gc.disable, maxtasksperchild=1) as pool:
        pending = {kind: pool.apply_async(quietly, (work, kind)) for kind in kinds}
        for kind, result in pending.items():
            yield kind, result.get(SECONDS_FOR_ONE)


def quietly(work, kind):
    # This makes torch's thread pool anew after the fork, which a loader's threads would otherwise race to do.
    importlib.import_module("torch").set_num_threads(1)
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        return work(kind)


def reported(architecture, outcomes, counts):
    if isinstance(outcomes, str):
        print(f"{architecture:28} not built: {outcomes}", flush=True)
        return outcomes
    counts.update(outcome.result for outcome in outcomes)
    print(f"{architecture:28} {sum(outcome.result == 'right' for outcome in outcomes)} of {len(outcomes)} right")
    for outcome in outcomes:
        if outcome.result != "right":
            print(f"    {outcome.result:10} {architecture} {outcome.trial}: {outcome.detail}", flush=True)
    return outcomes


def record(judge, kinds, models, options, counts):
    from judges import recording

    kinds = kinds or recording.kinds_for(judge)
    if options.only != "verdicts" and not options.trials and hasattr(judge, "facts"):
        work = functools.partial(recording.facts_of, judge.__name__, models)
        for kind, facts in apart(work, kinds, options.jobs):
            print(f"{kind:28}", facts if isinstance(facts, str) else f"{len(facts.layers)} layers", flush=True)
            if not isinstance(facts, str):  # what an earlier version showed is better than nothing
                recording.rewrite(SOURCE / "models/facts.jsonl", kind, judge.NAME, facts)
    if options.only != "facts":
        work = functools.partial(recording.outcomes_of, judge.__name__, models, options.trials)
        variants = [name for kind in kinds for name in recording.variants(kind, judge)]
        for kind, own in itertools.groupby(apart(work, variants, options.jobs), lambda r: r[0].partition("+")[0]):
            row = recording.verdicts_from(judge, kind, [reported(*result, counts) for result in own], options.add)
            if options.add or not options.trials:
                recording.rewrite(SOURCE / "runtimes/verdicts.jsonl", kind, judge.NAME, row)


def score(judge, kinds, models, options, counts):
    from judges import scoring

    for result in apart(functools.partial(scoring.outcomes_of, models), scoring.causal(kinds), options.jobs):
        reported(*result, counts)


def compare(judge, kinds, models, options, counts):
    from judges import theirs

    work = functools.partial(theirs.outcomes_of, judge.__name__, models, options.theirs)
    for result in apart(work, kinds, options.jobs):
        reported(*result, counts)


def perturb(judge, kinds, models, options, counts):
    from judges import mlx_settings, recording

    (SOURCE / "models/mlx/classes.jsonl").write_bytes(msgspec.json.encode(mlx_settings.model_types()) + b"\n")
    for kind, row in apart(functools.partial(mlx_settings.reading, models), kinds or mlx_settings.KINDS, options.jobs):
        print(f"{kind:28}", row, flush=True)
        counts["UNREAD" if isinstance(row, str) else "read"] += 1
        if not isinstance(row, str):
            recording.rewrite(SOURCE / "models/mlx/readings.jsonl", kind, None, row)


# What each sweep does, and with which judge.
SWEEPS = {"transformers": (record, "transformers"), "vllm": (record, "vllm"), "mlx": (record, "mlx")}
SWEEPS |= {"eval": (score, "transformers"), "mlx-settings": (perturb, "mlx")}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("sweep", choices=SWEEPS)
    parser.add_argument("kinds", nargs="*", metavar="ARCHITECTURE")
    parser.add_argument("--only", choices=["facts", "verdicts"])
    parser.add_argument("--trials", default="", help="a pattern of trials to hold against the tables, which then stay")
    parser.add_argument("--add", action="store_true", help="record those trials, beside the others' verdicts")
    parser.add_argument("--models", type=Path, help="a folder in which the tiny models are kept between runs")
    parser.add_argument("--theirs", type=Path, help="another tool's checkpoints of those models, to judge instead")
    parser.add_argument("--jobs", type=int, default=1)
    options = parser.parse_intermixed_args()

    # vLLM's judge has to be the first to import it.
    sweep, runtime = SWEEPS[options.sweep]
    sweep = compare if options.theirs else sweep
    judge, counts = importlib.import_module(f"judges.{runtime}_judge"), collections.Counter()
    warnings.simplefilter("ignore")
    importlib.import_module("judges.recording").warm_up(judge)
    with tempfile.TemporaryDirectory() as folder:
        sweep(judge, options.kinds, options.models or Path(folder), options, counts)
    print(json.dumps(counts))
    return int(any(result.isupper() for result in counts))


if __name__ == "__main__":
    sys.exit(main())
