"""Record which tensors each architecture needs, and which settings give their sizes, for `narrowcast check`.

    python tools/record_inventories.py [TYPE...]

Each model is built again and again, with one setting changed each time. What holds in every build is written down.
"""

import itertools
import json
import math
import multiprocessing
import re
import sys
import warnings
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import diffusers
import transformers
from model_builders import Saved, Settings, builders, skip_initialization

from narrowcast.models.inventory import FILE_NAME, split_name

TABLE = Path(__file__).parents[1] / "src/narrowcast/models" / FILE_NAME
SECONDS_FOR_ONE = 120
FEW = 4
LONG = 6  # so many numbered modules are a list, even in a class that takes no other depth
# Made smaller first, to save time. The full depth is still built once.
EXPERTS = re.compile(r"(.*\.)?(num_experts|num_local_experts|n_routed_experts|moe_num_experts)")
DEPTHS = re.compile(r"(.*\.)?(num_\w*layers|n_layers?|(en|de)coder_layers|depth|num_blocks)")
# Texts that choose no tensor.
HARMLESS = re.compile(r".*(act(ivation)?(_fn|_function|_type)?|dtype|_strategy|scoring_func|topk_method)")


class Build(NamedTuple):
    changed: str | None
    settings: Settings
    saved: Saved


def other_values(key: str, value: Any) -> list[Any]:
    if re.search(r"token_(id|index)|_idx$|dropout|dtype", key) and not isinstance(value, bool):
        return []
    if isinstance(value, bool):
        return [not value]
    if isinstance(value, int):
        return [other for other in dict.fromkeys((2 * value, 0, 1, 2, None)) if other != value]
    if isinstance(value, float):
        return [0.0, 2 * value or 0.5]
    if isinstance(value, list):
        uniform = [[item] * len(value) for number, item in enumerate(value[:64]) if item not in value[:number]]
        return [other for other in (*uniform[:3], value[:-1], [], [0], [1, 2]) if other != value]
    return [True, 2, [1]] if value is None else []


def builds_of(model: Any, defaults: Settings) -> Iterator[Build]:
    def capped(pattern: re.Pattern[str]) -> Settings:
        return {
            key: FEW for key, value in defaults.items() if pattern.fullmatch(key) and type(value) is int and value > FEW
        }

    base = capped(EXPERTS)
    yield Build(None, defaults | base, model.build(base))
    with suppress(Exception):
        smaller = base | capped(DEPTHS)
        yield Build(None, defaults | smaller, model.build(smaller))
        base = smaller
    for key, value in (defaults | base).items():
        for other in other_values(key, value):
            with suppress(Exception):  # a value that the class refuses
                yield Build(key, defaults | base | {key: other}, model.build(base | {key: other}))


def find_lists(builds: list[Build]) -> set[str]:
    """The numbered modules whose length changes with a setting. Others, such as `to_out.0`, are plain names."""
    lists: set[str] = set()
    while True:
        lengths: dict[str, set[frozenset[str]]] = defaultdict(set)
        for build in builds:
            numbers: dict[tuple[str, tuple[int, ...]], set[str]] = defaultdict(set)
            for name in build.saved.shapes:
                pattern, place = split_name(name, lists)
                if match := re.match(r"(.*?)\.(\d+)\.", pattern):
                    numbers[match[1], place[: match[1].count("*")]].add(match[2])
            for (module, _), found in numbers.items():
                lengths[module].add(frozenset(found))
        counted = {module: seen for module, seen in lengths.items() if all(map(counts_up, seen))}
        new = {module for module, seen in counted.items() if len(seen) > 1 or len(min(seen)) >= LONG} - lists
        if not new:
            return lists
        lists |= new


def counts_up(numbers: frozenset[str]) -> bool:
    return numbers == set(map(str, range(len(numbers))))


def scope_of(pattern: str) -> str:
    """The innermost list that a tensor lies in, or nothing."""
    return pattern.rpartition(".*.")[0]


class Survey:
    """Where each pattern of names occurs, over all builds."""

    def __init__(self, builds: list[Build], lists: set[str]) -> None:
        self.builds = builds
        self.places: dict[str, set[tuple[int, tuple[int, ...]]]] = defaultdict(set)
        self.shapes: dict[str, set[tuple[int, tuple[int, ...]]]] = defaultdict(set)
        self.members: dict[str, set[tuple[int, tuple[int, ...]]]] = defaultdict(set)  # of each list
        self.optional: set[str] = set()
        for number, build in enumerate(builds):
            self.members[""].add((number, ()))
            for name, shape in build.saved.shapes.items():
                pattern, place = split_name(name, lists)
                self.places[pattern].add((number, place))
                self.shapes[pattern].add((number, shape))
                if name in build.saved.optional:
                    self.optional.add(pattern)
                while pattern := scope_of(pattern):
                    self.members[pattern].add((number, place[: pattern.count("*") + 1]))
                    self.places[pattern].add((number, place[: pattern.count("*")]))  # a list counts as a tensor

    def groups(self) -> list[dict[str, Any]]:
        """Tensors that always come together, and where."""
        alike: dict[object, list[str]] = defaultdict(list)
        for pattern, places in self.places.items():
            alike[scope_of(pattern), frozenset(places), pattern if pattern in self.optional else None].append(pattern)
        groups = []
        for patterns in sorted(map(sorted, alike.values())):
            places, everywhere = self.places[patterns[0]], self.members[scope_of(patterns[0])]
            having = {number for number, _ in places}
            group: dict[str, Any] = {"tensors": patterns}
            possible = {member for member in everywhere if member[0] in having}
            if places == possible:
                group["blocks"] = "all"
            elif places == {member for member in possible if member[1][-1] == 0}:
                group["blocks"] = "first"
            if "blocks" in group and patterns[0] not in self.optional:
                group |= self._condition(having, {number for number, _ in everywhere})
            groups.append(group)
        return groups

    def _condition(self, having: set[int], possible: set[int]) -> dict[str, Any]:
        if having == possible:
            return {"needed": True}
        for key, usual in self.builds[0].settings.items():
            for value in (True, False) if isinstance(usual, bool) else ():
                if having == {number for number in possible if self.builds[number].settings[key] is value}:
                    return {"needed": usual == value, "if_set": [key, value]}
        return {}

    def sizes(self) -> list[dict[str, Any]]:
        by_formula: dict[str, dict[str, Any]] = {}
        for pattern, shapes in sorted(self.shapes.items()):
            for axis in range(min(len(shape) for _, shape in shapes)):
                if formula := self._formula({(number, shape[axis]) for number, shape in shapes}):
                    row = by_formula.setdefault(json.dumps(formula), formula | {"axes": []})
                    if pattern.endswith("bias"):  # its weight tells the same
                        continue
                    row["axes"].append([pattern, axis])
        return [row for row in by_formula.values() if row["axes"]]

    def lengths(self) -> dict[str, dict[str, Any] | None]:
        found = {}
        for module, members in sorted(self.members.items()):
            counts: dict[tuple[int, tuple[int, ...]], int] = defaultdict(int)
            for number, place in members:
                counts[number, place[:-1]] += 1
            if module:
                found[module] = self._formula({(number, count) for (number, _), count in counts.items()})
                lengths, settings = set(counts.values()), self.builds[0].settings
                depths = [
                    key
                    for key in settings
                    if DEPTHS.fullmatch(key) and type(settings[key]) is int and {settings[key]} == lengths
                ]
                if found[module] is None and len(depths) == 1:
                    found[module] = {"times": depths}
        return found

    def _formula(self, measured: set[tuple[int, int]]) -> dict[str, Any] | None:
        """A size as a product of settings, perhaps over one, unless a setting that is usually absent is given."""
        usual = self.builds[0].settings
        plain = {size for number, size in measured if self.builds[number].changed is None}
        causes = {self.builds[number].changed for number, size in measured if size not in plain}
        keys = sorted(key for key in causes if key and type(usual[key]) is int)[:6]
        unless = sorted(key for key in causes if key and usual[key] is None)
        for count in (1, 2):
            for times, over in itertools.product(itertools.combinations(keys, count), (None, *keys)):
                fits = [self._gives(times, over, *sample, unless) for sample in measured]
                if over not in times and False not in fits and 2 * fits.count(True) > len(fits):
                    formula = {"times": times, "over": over, "unless": unless}
                    return {key: value for key, value in formula.items() if value}
        return None

    def _gives(
        self, times: tuple[str, ...], over: str | None, number: int, size: int, unless: list[str]
    ) -> bool | None:
        build = self.builds[number]
        factors, divisor = [build.settings[key] for key in times], build.settings[over] if over else 1
        if build.changed in unless or not all((*factors, divisor, size)):  # `check` passes over these too
            return None
        return math.prod(factors) // divisor == size


def assumptions(builds: list[Build]) -> Settings:
    """Settings whose other values cannot be tried, since they are texts."""
    found = {}
    for key, value in builds[0].settings.items():
        is_texts = isinstance(value, list) and value and all(isinstance(item, str) for item in value)
        if (isinstance(value, str) or is_texts) and not HARMLESS.fullmatch(key) and key != "model_type":
            found[key] = sorted(set(value)) if is_texts else [value]
    return found


def not_in_other_classes(model: Any, base: Build, lists: set[str]) -> list[str]:
    def bare(saved: Saved) -> dict[str, str]:
        names = (name.removeprefix(f"{model.prefix}.") for name in saved.shapes)
        return dict(zip(names, saved.shapes, strict=True))

    own, lacked = bare(base.saved), set()
    changes = {key: value for key, value in base.settings.items() if EXPERTS.fullmatch(key)}
    for other in model.other_classes():
        with suppress(Exception):
            theirs = bare(model.build(changes, other))
            if theirs.keys() & own.keys():
                lacked |= {split_name(own[name], lists)[0] for name in own.keys() - theirs.keys()}
    return sorted(lacked)


def record(kind: str) -> dict[str, Any]:
    model = builders()[kind](kind)
    builds = list(builds_of(model, model.settings()))
    lists = find_lists(builds)
    survey = Survey(builds, lists)
    tied = {name: original for build in builds for name, original in build.saved.tied.items() if "." in name}
    return {
        "kind": kind,
        "model_class": model.model_class.__name__,
        "prefix": model.prefix,
        "aliases": {key: names for key, names in model.aliases().items() if key in builds[0].settings},
        "divides_heads": model.divides_heads(),
        "assumes": assumptions(builds),
        "lists": survey.lengths(),
        "groups": survey.groups(),
        "sizes": survey.sizes(),
        "tied": {split_name(name, lists)[0]: split_name(original, lists)[0] for name, original in sorted(tied.items())},
        "own": not_in_other_classes(model, builds[0], lists),
    }


def record_apart(kind: str, results: Any) -> None:
    try:
        results.send(json.dumps(record(kind), separators=(",", ":")))
    except Exception as error:
        print(f"{kind}: not built ({type(error).__name__}: {str(error).strip()[:100]!r})", flush=True)


def main() -> None:
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(50)
    diffusers.logging.set_verbosity(50)
    skip_initialization()
    record("gpt2")  # imports, once, what every process would
    kept = TABLE.read_text().splitlines() if sys.argv[1:] and TABLE.exists() else []
    lines = {json.loads(line)["kind"]: line for line in kept}
    for kind in sys.argv[1:] or builders():
        # Each in a process of its own, since some settings make a model that never finishes building.
        receiver, sender = multiprocessing.Pipe(duplex=False)
        process = multiprocessing.get_context("fork").Process(target=record_apart, args=(kind, sender))
        process.start()
        sender.close()
        if receiver.poll(SECONDS_FOR_ONE):
            with suppress(EOFError):
                lines[kind] = receiver.recv()
        else:
            print(f"{kind}: not built in {SECONDS_FOR_ONE} s", flush=True)
        process.kill()
        process.join()
        TABLE.write_text("".join(f"{lines[kind]}\n" for kind in sorted(lines)))


if __name__ == "__main__":
    main()
