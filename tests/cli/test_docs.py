"""The `sh` and `python` examples of each page run, in order, in one folder. Links lead somewhere."""

import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import tokenizers
import torch
import transformers
import yaml

import narrowcast as nc

from support import ROOT, SMOLLM2

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
# Installing is what tests/release and .ci/run do.
INSTALLING = re.compile(r"python3 -m venv.*?pip install .*?&&\s*(\\\n)?\s*(\.venv/bin/(pytest[^\n]*)?)?", re.DOTALL)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("docs") / "model"
    sizes = {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 4, "num_key_value_heads": 2}
    torch.manual_seed(0)
    config = transformers.LlamaConfig(vocab_size=256, num_hidden_layers=2, **sizes)
    transformers.LlamaForCausalLM(config).bfloat16().save_pretrained(folder)
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({byte: number for number, byte in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    return folder


def examples(page):
    return re.findall(r"^```(sh|python|yaml)\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return str(server.getsockname()[1])


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("page", [page for page in PAGES if examples(page)], ids=lambda page: page.name)
def test_the_examples_run(page, model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    Path("MODEL").symlink_to(model)
    names = {}
    for language, text in examples(page):
        text = text.replace(SMOLLM2, "MODEL")
        if language == "python":
            exec(text, names)
        elif language == "yaml":
            assert nc.build_quant_config(yaml.safe_load(text))
        else:
            script = INSTALLING.sub("", text).replace(".venv/bin/", "").replace("8786", free_port())
            done = subprocess.run(["bash", "-ec", script], capture_output=True, text=True, timeout=300)
            assert done.returncode == 0, text + done.stderr[-3000:]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in {re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings}, anchor
