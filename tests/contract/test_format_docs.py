"""The pages about formats and layouts say what the tables say, and their examples run."""

import json
import re

import numpy as np
import pytest

import narrowcast as nc

from support import LAYER, ROOT, assert_same_tensors, decoded, quantized_names, save, save_llama, stored, weight


def test_the_table_is_what_the_command_prints():
    page = (ROOT / "docs/formats.md").read_text()
    table = page.partition("| Format | Layout | Activations | Loads in | Verified |\n")[2].partition("\n\n")[0]
    assert table.splitlines()[1:] == [
        f"| `{format['name']}` | `{cell['name']}` | {', '.join(cell['activations'])} "
        f"| {', '.join(cell['runtimes']) or 'none known'} | {cell['verified']} |"
        for format in nc.list_formats()
        for cell in format["layouts"]
    ]


@pytest.fixture
def examples():
    for example in re.findall(r"```python\n(.*?)```", (ROOT / "docs/extending.md").read_text(), re.DOTALL):
        exec(example, {})


def test_the_example_format_works(examples):
    assert nc.quantize(np.ones((2, 64), np.float32), "int8-g32").scales.shape == (2, 2)


def test_the_example_layout_works(examples, tmp_path):
    source, out, up = save_llama(tmp_path / "src"), tmp_path / "out", LAYER + "mlp.up_proj"
    report = nc.quantize_checkpoint(source, out, "int8", layout="example", skip=["o_proj"])
    values = stored(out)[f"{up}.codes"] * stored(out)[f"{up}.steps"][:, None]
    np.testing.assert_array_equal(decoded(out)[f"{up}.weight"], values)
    assert report["components"][0]["runtimes"] == ["Example Server"]
    assert nc.check_checkpoint(out, runtime="Example Server")["findings"] == []

    nc.convert_checkpoint(out, tmp_path / "moved", "compressed-tensors")
    assert_same_tensors(decoded(tmp_path / "moved"), decoded(out))
    nc.quantize_checkpoint(source, tmp_path / "again", recipe=out / "config.json")
    assert_same_tensors(stored(tmp_path / "again"), stored(out))

    config = json.loads((out / "config.json").read_text())
    config["quantization_config"]["dense"].remove(LAYER + "self_attn.o_proj")
    (out / "config.json").write_text(json.dumps(config))
    assert [finding["code"] for finding in nc.check_checkpoint(out)["findings"]] == ["undeclared-dense"]


def test_the_example_family_works(examples, tmp_path):
    tensors = {f"{LAYER}{name}.weight": weight(32, 32) for name in ("memory", "reader")}
    nc.quantize_checkpoint(save(tmp_path / "src", tensors, config={"model_type": "example"}), tmp_path / "out", "fp8")
    assert quantized_names(tmp_path / "out") == {f"{LAYER}reader.weight"}


def test_the_example_rule_works(examples, tmp_path):
    report = nc.quantize_checkpoint(save_llama(tmp_path / "src"), tmp_path / "out", "int8")
    assert report["components"][0]["runtimes"] == ["transformers", "vLLM"]
    (finding,) = nc.check_checkpoint(tmp_path / "out", runtime="sglang")["findings"]
    assert report["warnings"] == [finding["detail"]] and "SGLang fails on narrow layers" in finding["detail"]
