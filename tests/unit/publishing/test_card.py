"""The model card of each folder."""

import re
import shlex
import subprocess
import sys

import pytest
from huggingface_hub import ModelCard
from markdown_it import MarkdownIt

import narrowcast as nc
from narrowcast import cli

from support import file_bytes, save_llama
from tiny_language import save_model, save_with_tokenizer

CARD = """---
license: other
license_name: tiny-licence
base_model: example/pretrained
tags: [chat]
model-index: [{name: Tiny, results: []}]
extra_gated_prompt: Agree first
---
# Tiny
It is <b>small</b>.
"""


def card_of(folder):
    return ModelCard.load(folder / "README.md")


def with_card(folder, data):
    (save_llama(folder) / "README.md").write_bytes(data if isinstance(data, bytes) else data.encode())
    return folder


def test_what_it_says(tmp_path):
    source = with_card(tmp_path / "Tiny", CARD)
    report = nc.quantize_checkpoint(source, tmp_path / "out", "nvfp4", base_model="example/Tiny")
    card = card_of(tmp_path / "out")
    assert card.data.to_dict() == {
        "base_model": "example/Tiny",
        "base_model_relation": "quantized",
        "license": "other",
        "license_name": "tiny-licence",
        "extra_gated_prompt": "Agree first",
        "tags": ["chat", "narrowcast", "compressed-tensors", "nvfp4"],
    }
    assert card.text.startswith("\n# Tiny-NVFP4\n") and "# Tiny\nIt is <b>small</b>.\n" in card.text
    assert all(f"\n{runtime} " in card.text for runtime in report["components"][0]["runtimes"])
    assert report["output_bytes"] == sum(path.stat().st_size for path in (tmp_path / "out").iterdir())


def test_a_runtime_that_would_compute_noise_is_warned_of(tmp_path):
    source = save_model(tmp_path / "Mix", "mixtral", num_local_experts=2)
    (source / "README.md").write_text("---\nlibrary_name: transformers\n---\n")
    for format, library in (("nvfp4", None), ("fp8", "transformers")):
        nc.quantize_checkpoint(source, tmp_path / format, format)
        card = card_of(tmp_path / format)
        assert card.data.library_name == library and ("computes noise" in card.text) == (library is None)


def test_a_local_models_own_base_is_not_called_ours(tmp_path):
    nc.quantize_checkpoint(with_card(tmp_path / "Tiny", CARD), tmp_path / "out", "fp8")
    assert card_of(tmp_path / "out").data.base_model is None


def test_its_commands_make_and_load_the_checkpoint(tmp_path, monkeypatch):
    source, out = save_with_tokenizer(tmp_path / "MODEL"), tmp_path / "out"
    nc.quantize_checkpoint(source, out, "int4", skip=["*.0.mlp.*", "o_proj"], zero_point=True, block_size=(1, 32))
    lines = re.findall(r"```sh\n(.*)\n```", card_of(out).text)
    monkeypatch.chdir(tmp_path)
    assert cli.run(shlex.split(lines[-1])[1:]) == 0 and file_bytes(tmp_path / "OUT") == file_bytes(out)
    [loading] = (line for line in lines if "transformers" in line)
    subprocess.run([sys.executable, *shlex.split(loading)[1:]], cwd=out, check=True)


def test_a_card_of_ours_is_replaced_and_not_nested(tmp_path):
    source = with_card(tmp_path / "Tiny", CARD)
    nc.quantize_checkpoint(source, tmp_path / "out", "fp8")
    assert not nc.quantize_checkpoint(source, tmp_path / "out", "nvfp4", base_model="a/b", overwrite=True)["warnings"]
    nc.convert_checkpoint(tmp_path / "out", tmp_path / "moved", "modelopt")
    card = card_of(tmp_path / "moved")
    assert card.data.base_model == "a/b" and card.data.tags == ["chat", "narrowcast", "modelopt", "nvfp4"]
    assert card.text.count("How it was made") == card.text.count("<b>small</b>") == 1


def test_a_copy_of_the_sources_card_is_replaced(tmp_path):
    """As the first release left it."""
    source = with_card(tmp_path / "Tiny", CARD)
    nc.quantize_checkpoint(source, tmp_path / "out", "fp8")
    (tmp_path / "out/README.md").write_text(CARD)
    nc.quantize_checkpoint(source, tmp_path / "out", "nvfp4", overwrite=True)
    assert "nvfp4" in card_of(tmp_path / "out").text


def test_users_text_stays_text(tmp_path):
    name, pattern = "<img src=x>|[a](b)*`_", "re:```\n# <script>"
    nc.quantize_checkpoint(save_llama(tmp_path / name), tmp_path / "out", "fp8", skip=pattern)
    page = MarkdownIt("commonmark").enable("table").render(card_of(tmp_path / "out").text)
    assert "<h1>&lt;img src=x&gt;|[a](b)*`_-FP8</h1>" in page
    assert not re.search("<(img|script|a |em)", page) and page.count("<h1>") == 1


@pytest.mark.parametrize(
    "data",
    [
        b"",
        b"No header. The words",
        b"\xef\xbb\xbf---\r\nlicense: mit\r\n---\r\nThe words",
        b"---\n: : [\n---\nThe words",
        b"---\n- a list\n---\nThe words",
        b"---\ntags: 7\n3: 4\nself: 1\nlanguage: {a: b}\n---\nThe words",
        b"---\na: &a [x, x]\nb: [*a, *a]\n---\nThe words",
        b"---\nmodel-index: nonsense\neval_results: 5\nlibrary_name: [a]\n---\nThe words, caf\xe9",
    ],
)
def test_no_card_is_a_reason_to_fail_and_its_words_are_kept(data, tmp_path):
    nc.quantize_checkpoint(with_card(tmp_path / "Tiny", data), tmp_path / "out", "fp8")
    card = card_of(tmp_path / "out")
    assert card.data.base_model_relation == "quantized" and ("The words" in card.text) == bool(data)
    assert (card.data.license == "mit") == (b"mit" in data)
