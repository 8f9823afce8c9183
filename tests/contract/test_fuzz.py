"""Seeded damage to all that we parse. The only outcomes are success and a NarrowcastError.

NARROWCAST_FUZZ multiplies the number of cases, for a long run.
"""

import collections
import copy
import json
import os
import random
import shutil

import numpy as np
import pytest

import narrowcast as nc
from narrowcast import kernels
from narrowcast.codec.fitting import grid_search
from narrowcast.codec.scale_rules import Encoding
from narrowcast.formats.bits import DENSE_TYPES
from narrowcast.formats.format import grid
from narrowcast.formats.registry import FORMATS
from narrowcast.kernels import grids
from narrowcast.kernels.planes import Plane, from_planes, to_planes
from narrowcast.kernels.spec import Coding
from narrowcast.recipes.files import load_recipe

from support import DATA, LAYER, ROOT, save, save_llama, weight

EFFORT = int(os.environ.get("NARROWCAST_FUZZ", "1"))
ODDITIES = [
    None,
    True,
    0,
    -1,
    1,
    3,
    2**31,
    2**70,
    0.5,
    float("nan"),
    "",
    "x",
    "re:(",
    "\ud800",
    "U8",
    "F32",
    "BF16",
    "I32",
]
ODDITIES += ["fp8", "none", "static", "block", [], [0], [1, 1], [[]], ["x"], {}, {"x": None}, {"method": 3}]


def mutated(document, rng):
    """A copy with one value replaced, removed or moved."""
    holder = {"root": copy.deepcopy(document)}
    places, queue = [], [holder]
    for node in queue:
        for key in list(node) if isinstance(node, dict) else range(len(node)):
            places.append((node, key))
            queue += [node[key]] if isinstance(node[key], dict | list) else []
    node, key = rng.choice(places)
    if node is not holder and rng.random() < 0.2:
        del node[key]
    else:
        other, other_key = rng.choice(places)
        node[key] = copy.deepcopy(other[other_key] if rng.random() < 0.25 else rng.choice(ODDITIES))
    return holder["root"]


def damaged(data, name, rng):
    if rng.random() < 0.15 or name.endswith(".md"):
        position = rng.randrange(min(len(data), 600))
        return data[:position] + rng.randbytes(rng.randrange(3)) + data[position + rng.randrange(3) :]
    if name.endswith(".json"):
        return json.dumps(mutated(json.loads(data), rng)).encode()
    length = int.from_bytes(data[:8], "little")
    header = json.loads(data[8 : 8 + length])
    if rng.random() < 0.5:
        header = mutated(header, rng)
    else:  # a header that is still sound gets past the container, to the layout
        fields = header[rng.choice([key for key in header if key != "__metadata__"])]
        count = int(np.prod(fields["shape"]))
        fields["shape"] = rng.choice(
            [[count], [1, count], [count, 1], [1, 1, count], fields["shape"][::-1], [1, *fields["shape"]]]
        )
        fields["dtype"] = (
            {"U8": "F8_E4M3", "F8_E4M3": "I8", "F32": "I32"}.get(fields["dtype"], "U16")
            if rng.random() < 0.2
            else fields["dtype"]
        )
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + data[8 + length :]


def outcome(work, *arguments, **options):
    try:
        work(*arguments, **options)
    except nc.NarrowcastError:
        return "refused"
    return "done"


OWN = {"ascend": "mxfp4-dualscale", "lightx2v": "mxfp6", "vllm-omni": "mxfp4", "compressed-tensors": "fp8-block"}
PRODUCED = [path.name for path in sorted((DATA / "producers").glob("*/")) if "gguf" not in path.name]


@pytest.mark.parametrize("sample", [*OWN, *PRODUCED])
def test_checkpoints(tmp_path, sample):
    folder, rng, seen = tmp_path / "model", random.Random(sample), collections.Counter()
    if sample in OWN:
        nc.quantize_checkpoint(save_llama(tmp_path / "src"), folder, OWN[sample], layout=sample, shard_size="100kB")
    else:
        shutil.copytree(DATA / "producers" / sample, folder)
    for _ in range(50 * EFFORT):
        path = rng.choice(sorted(folder.iterdir()))
        clean = path.read_bytes()
        path.write_bytes(damaged(clean, path.name, rng))
        seen[found := outcome(lambda: dict(nc.open_checkpoint(folder)))] += 1
        outcome(nc.check_checkpoint, folder)
        if found == "done":
            outcome(nc.inspect_checkpoint, folder)
            outcome(nc.quantize_checkpoint, folder, tmp_path / "out", "mxfp8", dry_run=True)
            outcome(
                nc.convert_checkpoint, folder, tmp_path / "out", rng.choice(["modelopt", "gptq", "gguf"]), dry_run=True
            )
        path.write_bytes(clean)
    assert seen["refused"] and seen["done"]


def test_pipelines_and_adapters(tmp_path):
    root, rng, seen = tmp_path / "pipeline", random.Random(0), collections.Counter()
    save_llama(root / "transformer")
    (root / "model_index.json").write_text(json.dumps({"transformer": ["a", "b"], "unet": [None, None]}))
    shapes = {"lora_A.weight": (2, 128), "lora_B.weight": (256, 2), "alpha": (1,), "diff": (256, 128)}
    adapter = save(tmp_path / "adapter", {f"{LAYER}mlp.up_proj.{key}": weight(*s) for key, s in shapes.items()})
    (adapter / "model.safetensors").rename(adapter / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "lora_alpha": 4, "alpha_pattern": {"up_proj": 2}, "fan_in_fan_out": False}
    (adapter / "adapter_config.json").write_text(json.dumps(config))
    for _ in range(150 * EFFORT):
        path = rng.choice([root / "model_index.json", *sorted(adapter.iterdir())])
        clean = path.read_bytes()
        path.write_bytes(damaged(clean, path.name, rng))
        seen[outcome(nc.quantize_checkpoint, root, tmp_path / "out", "fp8", lora=adapter, dry_run=True)] += 1
        path.write_bytes(clean)
    assert seen["refused"] and seen["done"]


def test_recipes(tmp_path):
    files = [*sorted((ROOT / "examples").iterdir()), *sorted(DATA.glob("producers/*/*config.json"))]
    rng, seen = random.Random(0), collections.Counter()
    specs = [load_recipe(path) for path in files]

    def use(spec):
        if config := nc.build_quant_config(spec):
            config.for_layer("transformer.blocks.0.down_proj")
            nc.resolve_quant_config_from_disk(rng.choice(specs), spec)

    for _ in range(600 * EFFORT):
        seen[outcome(use, mutated(rng.choice(specs), rng))] += 1
    for _ in range(100 * EFFORT):
        text = bytearray(rng.choice(files[:4]).read_bytes())
        text[rng.randrange(len(text))] = rng.choice(b"*&!:-[{\t\n\"'%\xff\0")
        (tmp_path / "recipe.yaml").write_bytes(text)
        seen[outcome(lambda: use(load_recipe(tmp_path / "recipe.yaml")))] += 1
    assert seen["refused"] and seen["done"]


@pytest.mark.parametrize("target", [name for name in kernels.AVAILABLE if name != "reference"])
def test_kernel_sizes(target):
    rng, native, seen = random.Random(0), kernels.AVAILABLE[target], collections.Counter()

    def array(shape, dtype):
        shape = [max(0, size + (rng.choice([-1, 1]) if rng.random() < 0.06 else 0)) for size in shape]
        return np.ones(shape, np.float32).astype(dtype)

    for _ in range(400 * EFFORT):
        format = rng.choice([format for format in FORMATS.values() if not format.is_fitted])
        shape = rng.randrange(1, 40), rng.choice([rng.randrange(1, 80), 16, 32, 96, 256])
        block = rng.choice(
            [(1, 16), (1, 32), (1, 128), shape, (rng.randrange(1, 9), rng.randrange(1, 40)), (2**40, 2**40)]
        )
        coding = Coding(format.element, rng.choice([block] * 20 + [(0, 4), (-1, 4)]))
        values = array(shape, rng.choice(list(DENSE_TYPES.values())))
        codes, steps = array((shape[0], format.row_bytes(shape[1])), np.uint8), array(grid(block, *shape), np.float32)
        scales = array(grid(block, *shape), format.scale_type.dtype)
        seen[outcome(native.maxima, values, coding.block)] += 1
        seen[outcome(native.errors, values, coding, steps)] += 1
        seen[outcome(native.encode, values, coding, steps, codes)] += 1
        seen[outcome(native.quantize, values, coding, Encoding.of(format).search, codes, scales)] += 1
        width = rng.choice([512, 64, 7, 0])
        outer, search = array(grid((1, width), *shape), np.float32), Encoding.of(format).search
        seen[outcome(native.quantize_nested, values, coding, search, width, codes, scales, outer)] += 1
        seen[outcome(native.decode, codes, coding, steps, array(steps.shape, np.int8), values)] += 1
    assert seen["refused"] and seen["done"]


@pytest.mark.parametrize("target", [name for name in kernels.AVAILABLE if name != "reference"])
def test_sizes_given_to_the_grid_kernels(target, monkeypatch):
    monkeypatch.setenv("NARROWCAST_KERNELS", target)
    rng, seen = random.Random(0), collections.Counter()

    def array(*shape, dtype=np.uint8):
        return np.ones([size + (rng.choice([-1, 1, 16]) if rng.random() < 0.1 else 0) for size in shape], dtype)

    def attempt(work, *arguments):
        try:
            work(*arguments)
        except ValueError:
            return "refused"
        return "done"

    for _ in range(300 * EFFORT):
        format = rng.choice([format for format in FORMATS.values() if format.is_fitted])
        rows, cols, bits = rng.randrange(1, 5), rng.choice([32, 96, 256, 512]), format.element.bits
        values, importance = array(rows, cols, dtype=np.float32), array(cols, dtype=np.float32)
        seen[attempt(grids.fit, values, grid_search(format, "max"), importance, array(rows, cols * bits // 8))] += 1
        plane = Plane(rng.choice([0, 2, 200]), rng.randrange(4), rng.choice([1, 2, 3, 4]), rng.choice([0, 1, 16, 64]))
        stream, records = array(rows, cols * bits // 8), array(rows, rng.choice([20, 144]))
        seen[attempt(to_planes, stream, bits, [plane], records)] += 1
        seen[attempt(from_planes, records, bits, [plane], stream)] += 1
    assert seen["refused"] and seen["done"]
