"""Programs written against a release keep working: names, signatures, flags, exit statuses and JSON keys.

Run this file to add what is new to data/interface.json. Nothing is ever taken out of it.
"""

import contextlib
import importlib
import inspect
import io
import json
import tempfile
import typing
from pathlib import Path

import numpy as np
import pytest
import typer

import narrowcast as nc
from narrowcast import cli

from support import DATA, LAYER, save, save_llama, stored, weight

PINNED = DATA / "interface.json"
MODULES = ("narrowcast", "narrowcast.torch", "narrowcast.transformers", "narrowcast.diffusers")
# The members that the docs name.
MEMBERS = {
    "QuantizedTensor": "dequantize nbytes",
    "QuantConfig": "for_layer ignored_layers to_dict",
    "QuantLinear": "from_linear",
    "WeightChecker": "snapshot scramble compare checksum",
}
# Classes that only narrowcast makes.
NOT_CALLED = ("NarrowcastError", "QuantizedTensor", "QuantConfig", "QuantLinear", "QuantExperts")
# Their keys are data: file names, tensor names, or a recipe, which has a version of its own.
FREE_KEYS = ("left_behind", "recipe", "classes")


def parameters(name, call):
    for position, parameter in enumerate(inspect.signature(call).parameters.values()):
        if typing.get_origin(parameter.annotation) is typing.Unpack:
            yield from (f"{name}(*, {key})" for key in typing.get_args(parameter.annotation)[0].__annotations__)
        elif parameter.name != "self":
            place = position if parameter.kind == parameter.POSITIONAL_OR_KEYWORD else "*"
            yield f"{name}({place}, {parameter.replace(annotation=parameter.empty)})"


def python_interface():
    for module in map(importlib.import_module, MODULES):
        for name in module.__all__:
            value, path = getattr(module, name), f"{module.__name__}.{name}"
            yield path
            if name not in NOT_CALLED:
                yield from parameters(path, value)
            for member in MEMBERS.get(name, "").split():
                yield f"{path}.{member}"
                if callable(getattr(value, member)):
                    yield from parameters(f"{path}.{member}", getattr(value, member))
    tensor = nc.quantize(weight(16, 16), "nvfp4")
    yield from (f"compare_weights().{name}" for name in vars(nc.compare_weights(tensor, tensor)))
    kept = ("format", "shape", "codes", "scales", "zero_points", "outer_scale", "input_scale", "divisors")
    yield from (f"quantize().{name}" for name in kept if hasattr(tensor, name))
    yield from (f"format {row['name']} in {cell['name']}" for row in nc.list_formats() for cell in row["layouts"])
    yield from (f"method {name}" for name in nc.supported_methods())


def flags():
    for name, command in typer.main.get_command(cli.app).commands.items():
        for position, parameter in enumerate(command.params):
            for flag in parameter.opts:
                yield f"{name} {flag}" if flag.startswith("-") else f"{name} argument {position}: {flag}"


def keys(value, path):
    if isinstance(value, list):
        for item in value:
            yield from keys(item, f"{path}[]")
    elif isinstance(value, dict):
        for key, item in value.items():
            yield f"{path}.{key}"
            if key not in FREE_KEYS:
                yield from keys(item, f"{path}.{key}")


def documents():
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        save_llama(Path("src"))
        Path("ids.jsonl").write_text(json.dumps({"input_ids": list(range(64))}))
        up = LAYER + "mlp.up_proj"
        save(Path("lora"), {f"{up}.lora_A.weight": weight(2, 128), f"{up}.lora_B.weight": weight(256, 2)})
        spoilt = stored(Path("src")) | {f"{up}.weight": weight(256, 128) * np.nan}
        save(Path("spoilt"), spoilt)
        calibrating = "--calibrate ids.jsonl --calibration-windows 2 --calibration-length 32"
        for line, status in (
            ("quantize src q --format nvfp4 --dry-run", 0),
            ("quantize src q --format nvfp4", 0),
            (f"quantize src mixed --target-bits 6 {calibrating}", 0),
            ("quantize src unread --format int4 --layout awq", 0),
            ("convert q moved --layout modelopt", 0),
            ("dequantize q dense --lora lora/model.safetensors", 0),
            ("quantize src sized --target-size 200kB", 0),
            ("release src all --formats fp8,nvfp4 --eval-text ids.jsonl --eval-windows 2 --eval-length 32", 0),
            ("quantize src advice", 2),
            ("inspect q", 0),
            ("check q", 0),
            ("check src --load", 0),
            ("check spoilt", 1),
            ("diff src q", 0),
            ("diff src spoilt", 1),
            ("eval src q --text ids.jsonl --windows 2 --length 32", 0),
            ("eval src q mixed --text self --windows 2 --length 32 --layers --with-activations", 0),
            ("formats", 0),
            ("models qwen3_moe", 0),
            ("inspect absent", 2),
            ("inspect --no-such-flag", 2),
        ):
            with contextlib.redirect_stdout(io.StringIO()) as printed:
                assert cli.run([*line.split(), "--json"]) == status, line
            yield from keys(json.loads(printed.getvalue()), "failure" if status == 2 else line.split()[0])


PARTS = {"python": python_interface, "flags": flags, "json": documents}


@pytest.mark.parametrize("part", PARTS)
def test_the_interface_is_kept(part):
    pinned, found = set(json.loads(PINNED.read_text())[part]), set(PARTS[part]())
    assert not pinned - found, "a released part of the interface is gone"
    assert not found - pinned, "pin what is new by running this file"


if __name__ == "__main__":
    known = json.loads(PINNED.read_text())
    PINNED.write_text(json.dumps({k: sorted({*known[k], *find()}) for k, find in PARTS.items()}, indent=1) + "\n")
