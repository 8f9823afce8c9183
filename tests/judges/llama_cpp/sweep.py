"""Hold every GGUF architecture against llama.cpp and its converter, and rewrite the table that narrowcast ships.

    PYTHONPATH=tests python -m judges.llama_cpp.sweep [VARIANT...] --build BIN [--build OLDER_BIN] [--models DIR]

The converter is that of the source tree in NARROWCAST_LLAMA_CPP_SOURCE. Without one, its trials are left out.
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path
from unittest import mock

import msgspec
import transformers

from narrowcast.layouts.gguf import writer
from narrowcast.models.gguf import verified

from judges.llama_cpp import models
from judges.llama_cpp.builds import SOURCE_VARIABLE, Build, NotRunError
from judges.llama_cpp.trials import Subject

TABLE = Path(verified.__file__).with_name(verified.TABLE)


def convert(folders):
    if wanted := [folder for folder in folders if not Path(f"{folder}.gguf").exists()]:
        command = [sys.executable, Path(__file__).with_name("converter.py"), os.environ[SOURCE_VARIABLE], *wanted]
        subprocess.run(command, check=True, stderr=subprocess.DEVNULL)


def faults_in_files(subject, pattern):
    trials = {"read": lambda: subject.is_read_back(subject.written("BF16")), "packed": subject.stays_packed}
    if SOURCE_VARIABLE in os.environ:
        trials["equal"] = subject.equals_the_converter
    if SOURCE_VARIABLE in os.environ and subject.variant.is_converted:
        trials["theirs"] = lambda: subject.is_read_back(subject.theirs)
    faults = []
    for name, trial in trials.items():
        try:
            if re.search(pattern, name):
                trial()
        except Exception as error:
            faults.append(f"{name}: {error!r}"[:900])
    return faults


def run_in(builds, subject, pattern):
    """What passed, the errors measured, and what is wrong. An older build may be unable to load a file."""
    record, measured, faults, able = verified.Verified(subject.kind, subject.architecture, {}, [], []), [], [], []

    def attempt(case, build, allowed, measure, *arguments, **options):
        try:
            error = measure(build, *arguments, **options)
        except NotRunError as complaint:
            measured.append(f"{case} {build.version} not loaded ({complaint})")
            faults.extend(measured[-1:] if build is builds[0] else [])
            return False
        measured.append(f"{case} {build.version} {error:.1e}")
        if not error < allowed:
            faults.append(f"{measured[-1]} is too far from transformers")
            return False
        record.passed.setdefault(case, []).append(build.version)
        return True

    for build in builds:
        if attempt("F32", build, subject.variant.error, subject.dense_error):
            able.append(build)
    for case in (verified.BLOCKS, "mxfp4"):
        for build in able if re.search(pattern, case) else ():
            attempt(case, build, subject.allowed_when_quantized, subject.quantized_error, case)
    if able and re.search(pattern, "nvfp4"):
        fates = [subject.fate_of_scales(build, list(subject.scalable)) for build in able]
        for kind in sorted(subject.scalable):
            is_right = fates[0][kind] == "applied" and all(own[kind] != "ignored" for own in fates)
            (record.scaled if is_right else record.unscaled).append(kind)
        skip = [name.removesuffix(".weight") for kind in record.unscaled for name in subject.scalable[kind]]
        with mock.patch.object(writer, "unscaled_in", lambda _: set(record.unscaled)):
            for build in able if set(record.scaled) - {"output"} else ():  # by default the head stays dense
                attempt("nvfp4", build, subject.allowed_when_quantized, subject.quantized_error, "nvfp4", skip=skip)
        measured += [f"{kind} {'/'.join(own[kind] for own in fates)}" for kind in record.unscaled]
    return record, measured, faults


def merged(records):
    """One for each model type and architecture, which promises only what held for all its variants."""
    rows = {}
    for record in records:
        first = rows.setdefault((record.kind, record.architecture), record)
        both = {
            case: [own for own in builds if own in record.passed.get(case, ())] for case, builds in first.passed.items()
        }
        first.passed = {case: builds for case, builds in both.items() if builds}
        first.unscaled = sorted({*first.unscaled, *record.unscaled})
        first.scaled = sorted({*first.scaled, *record.scaled} - set(first.unscaled))
    return rows


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("variants", nargs="*", metavar="VARIANT", help="with any, the table stays as it is")
    parser.add_argument("--build", action="append", required=True, help="a folder of programs; the newest first")
    parser.add_argument("--models", type=Path, help="a folder in which the tiny models are kept between runs")
    parser.add_argument("--trials", default="", help="a pattern of trials; with one, the table stays as it is")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()

    records, wrong = [], 0
    with tempfile.TemporaryDirectory() as scratch:
        kept = options.models or Path(scratch)
        sources = {name: kept / name for name in options.variants or models.VARIANTS}
        for name, folder in sources.items():
            if not folder.exists():
                models.save(name, folder)
        if SOURCE_VARIABLE in os.environ:
            convert(sources.values())
        builds = [Build(programs, scratch) for programs in options.build]
        for name, source in sources.items():
            with tempfile.TemporaryDirectory() as folder:
                subject, measured = Subject(name, source, folder), []
                faults = faults_in_files(subject, options.trials)
                try:
                    record, measured, more = run_in(builds, subject, options.trials)
                    records.append(record)
                    faults += more
                except Exception as error:
                    faults.append(repr(error)[:900])
            print(f"{name}: {', '.join(measured)}", *(f"    WRONG {fault}" for fault in faults), sep="\n", flush=True)
            wrong += bool(faults)
    if not (options.variants or options.trials or wrong):
        TABLE.write_bytes(b"".join(msgspec.json.encode(row) + b"\n" for _, row in sorted(merged(records).items())))
    print(f"{len(sources) - wrong} of {len(sources)} right")
    return int(wrong > 0)


if __name__ == "__main__":
    sys.exit(main())
