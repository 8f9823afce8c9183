"""The pages about formats and layouts say what the tables say, and their examples run."""

import re

import numpy as np

import narrowcast as nc
from narrowcast.layouts.registry import LAYOUTS

from support import LAYER, ROOT, assert_same_tensors, decoded, save_llama, stored


def test_the_table_is_what_the_command_prints():
    page = (ROOT / "docs/formats.md").read_text()
    table = page.partition("| Format | Layout | Activations | Loads in | Verified |\n")[2].partition("\n\n")[0]
    assert table.splitlines()[1:] == [
        f"| `{format['name']}` | `{cell['name']}` | {', '.join(cell['activations'])} "
        f"| {', '.join(cell['runtimes']) or 'none known'} | {cell['verified']} |"
        for format in nc.list_formats()
        for cell in format["layouts"]
    ]


def test_the_example_format_and_layout_work(tmp_path, monkeypatch):
    defined = {}
    for example in re.findall(r"```python\n(.*?)```", (ROOT / "docs/extending.md").read_text(), re.DOTALL):
        exec(example, defined)
    assert nc.quantize(np.ones((2, 64), np.float32), "int8-g32").scales.shape == (2, 2)

    monkeypatch.setitem(LAYOUTS, "example", defined["Example"]())
    nc.quantize_checkpoint(save_llama(tmp_path / "src"), tmp_path / "out", "int8", layout="example")
    tensors, up = stored(tmp_path / "out"), LAYER + "mlp.up_proj"
    values = tensors[f"{up}.codes"] * tensors[f"{up}.steps"][:, None]
    np.testing.assert_array_equal(decoded(tmp_path / "out")[f"{up}.weight"], values)
    assert nc.check_checkpoint(tmp_path / "out")["findings"] == []
    nc.convert_checkpoint(tmp_path / "out", tmp_path / "moved", "compressed-tensors")
    assert_same_tensors(decoded(tmp_path / "moved"), decoded(tmp_path / "out"))
