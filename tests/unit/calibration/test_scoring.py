import html.parser

import pytest
import torch

import narrowcast as nc
from narrowcast.calibration.drivers.language import StreamedModel
from narrowcast.torch import load_model

from support import narrowcast
from tiny_language import IDS, SMALL, load


@pytest.fixture(scope="module")
def outs(llama, tmp_path_factory):
    folder = tmp_path_factory.mktemp("outs")
    for name, format in (("<b>four", "mxfp4"), ("eight", "fp8")):
        nc.quantize_checkpoint(llama, folder / name, format)
    return [folder / "<b>four", folder / "eight"]


def test_several_score_as_each_alone_and_the_source_runs_once(llama, outs, text, monkeypatch):
    alone = [nc.evaluate_checkpoint(llama, out, text=text, length=64)["kl"] for out in outs]
    runs, run = [], StreamedModel.run_blocks

    def counting(model, ids, **more):
        runs.extend([model.label] * (ids.shape == IDS.shape))
        return run(model, ids, **more)

    monkeypatch.setattr(StreamedModel, "run_blocks", counting)
    both = nc.evaluate_checkpoint(llama, outs, text=text, length=64)
    assert [own["kl"] for own in both["checkpoints"]] == alone and both["kl"] == alone[0]
    assert runs == [str(path) for path in (llama, *outs)]
    assert both["warnings"] == [f"{outs[1]}: {both['checkpoints'][1]['warnings'][0]}"]


@pytest.mark.parametrize("options", [{"format": "nvfp4", "layout": "modelopt"}, {"format": "int8"}])
def test_activations_are_rounded_as_our_runtime_rounds_them(options, llama, text, tmp_path):
    nc.quantize_checkpoint(llama, tmp_path / "q", activations="static", calibrate=text, **options, **SMALL)
    with torch.no_grad():
        expected, actual = (
            m(IDS).logits.log_softmax(-1) for m in (load(llama), load_model(tmp_path / "q", dtype="float32"))
        )
    scores = nc.evaluate_checkpoint(llama, tmp_path / "q", text=text, length=64, with_activations=True)
    assert scores["kl"]["value"] == pytest.approx(
        float((expected.exp() * (expected - actual)).sum(-1).mean()), rel=0.02
    )
    assert (scores["rounded_inputs"], scores["rounded_cache"], scores["warnings"]) == (14, False, [])


def test_the_cache_is_rounded_too(llama, text, tmp_path):
    nc.quantize_checkpoint(llama, tmp_path / "q", "int8", activations="none", kv_cache="fp8", calibrate=text, **SMALL)
    alone, served = (
        nc.evaluate_checkpoint(llama, tmp_path / "q", text=text, length=64, with_activations=asked)
        for asked in (False, True)
    )
    assert served["rounded_cache"] and served["kl"]["value"] > 2 * alone["kl"]["value"]


@pytest.mark.parametrize("is_smoothed", [False, True])
def test_a_layers_cost_is_the_divergence_that_it_alone_causes(is_smoothed, llama, text, tmp_path):
    rules = [
        {"match": "model.layers.1.mlp.down_proj", "method": "nvfp4", "activations": "static" if is_smoothed else "none"}
    ]
    options = {"calibrate": text, **SMALL} if is_smoothed else {}
    report = nc.quantize_checkpoint(llama, tmp_path / "q", {"rules": rules}, **options)
    assert ("narrowcast-transforms.json" in report["files"]) == is_smoothed
    scores = nc.evaluate_checkpoint(llama, tmp_path / "q", text=text, length=64, layers=True, with_activations=True)
    assert scores["layers"] == [{"layer": rules[0]["match"], "kl": pytest.approx(scores["kl"]["value"], rel=0.25)}]


def test_the_page_and_the_terminal(llama, outs, text, tmp_path):
    done = narrowcast("eval", llama, *outs, "--text", text, "--length", 64, "--html", tmp_path / "page.html")
    assert "2 checkpoints against" in done.stdout and f"The layers that cost most in {outs[0]}" in done.stdout
    tags, parser = [], html.parser.HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.append((tag, dict(attributes)))
    parser.feed((tmp_path / "page.html").read_text())
    small, large = (attributes for tag, attributes in tags if tag == "circle")
    assert float(small["cx"]) < float(large["cx"]) and float(small["cy"]) < float(large["cy"])
    names = [tag for tag, _ in tags]
    assert names.count("progress") == 28 and "b" not in names
