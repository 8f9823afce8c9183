"""What diffusers, vllm-omni and LightX2V are promised, and that their loaders bear it out.

vllm-omni needs NARROWCAST_VLLM_PYTHON, and LightX2V needs NARROWCAST_LIGHTX2V. `judges.servers.sweep` runs every case.
"""

import functools
import json
import os
import subprocess
import sys

import diffusers
import pytest
import torch

import narrowcast as nc

from judges.servers.denoisers import DENOISERS
from support import ROOT, quantization_config, quantized_names, save, stored, weight

pytestmark = pytest.mark.filterwarnings("ignore")

VLLM_PYTHON = os.environ.get("NARROWCAST_VLLM_PYTHON")


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    """The folder of a family's first tiny model. Beside it is a file of activation maxima."""

    @functools.cache
    def folder(family):
        path = tmp_path_factory.mktemp("tiny") / "transformer"
        next(own for own in DENOISERS if own.family == family).save(path)
        maxima = {name.removesuffix(".weight"): 30 for name in stored(path) if name.endswith(".weight")}
        path.with_name("maxima.json").write_text(json.dumps(maxima))
        return path

    return folder


def loads_in(report):
    return {name for component in report["components"] for name in component["runtimes"]}


def findings(path, runtime=None):
    return nc.check_checkpoint(path, runtime=runtime)["findings"]


def assert_promised(report, runtime):
    assert runtime in loads_in(report) and findings(report["output"], runtime) == []


def assert_warned(report, runtime, words):
    assert runtime not in loads_in(report)
    assert any(runtime in warning and words in warning for warning in report["warnings"]), report["warnings"]
    assert any(own["severity"] == "error" and words in own["detail"] for own in findings(report["output"], runtime))


def in_a_process(python, *arguments):
    path = os.pathsep.join(filter(None, (str(ROOT / "tests"), os.environ.get("PYTHONPATH"))))
    environment = os.environ | {"PYTHONPATH": path, "HF_HUB_OFFLINE": "1", "VLLM_NO_USAGE_STATS": "1"}
    done = subprocess.run([python, *arguments], capture_output=True, text=True, env=environment)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    return done.stdout


def cases_that_pass(python, *arguments):
    lines = in_a_process(python, "-m", "judges.servers.sweep", *arguments).splitlines()
    rows = (line.split(" passes: ") for line in lines if " passes: " in line)
    return {family: set(cases.split(", ")) for family, cases in rows}


def test_diffusers_runs_what_it_is_promised():
    cases = {"auto-round int4", "gguf q4_k"}
    passed = cases_that_pass(sys.executable, "diffusers", "Flux", "Z-Image", "--cases", *cases)
    assert passed == {"Flux": cases, "Z-Image": cases}


@pytest.mark.skipif(not VLLM_PYTHON, reason="NARROWCAST_VLLM_PYTHON is not set")
def test_vllm_omni_loads_what_it_is_promised():
    cases = {"vllm-omni int8-channel", "modelopt fp8-channel"}
    passed = cases_that_pass(VLLM_PYTHON, "vllm-omni", "Flux", "Qwen-Image", "SD3", "--cases", *cases)
    assert passed == {"Flux": cases, "Qwen-Image": cases, "SD3": {"modelopt fp8-channel"}}


@pytest.mark.skipif("NARROWCAST_LIGHTX2V" not in os.environ, reason="NARROWCAST_LIGHTX2V is not set")
def test_lightx2v_loads_what_it_is_promised():
    passed = cases_that_pass(sys.executable, "LightX2V", "Wan", "Qwen-Image", "HunyuanVideo 1.5")
    assert [len(cases) for cases in passed.values()] == [6, 6, 6]


SAMPLE = """
import sys, torch, diffusers

def image(folder):
    absent = dict.fromkeys(("text_encoder", "tokenizer", "text_encoder_2", "tokenizer_2"))
    pipeline = diffusers.DiffusionPipeline.from_pretrained(folder, dtype=torch.bfloat16, **absent)
    torch.manual_seed(0)
    text = {"prompt_embeds": torch.randn(1, 5, 128).bfloat16(), "pooled_prompt_embeds": torch.randn(1, 128).bfloat16()}
    return pipeline(**text, height=8, width=8, num_inference_steps=2, output_type="latent").images.float()

found, dequantized, source = map(image, sys.argv[1:])
assert "narrowcast" not in sys.modules
print(float((found - dequantized).norm() / (source - dequantized).norm()))
"""


@pytest.fixture(scope="module")
def pipeline(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("pipeline")
    absent = dict.fromkeys(("text_encoder", "tokenizer", "text_encoder_2", "tokenizer_2"))
    diffusers.FluxPipeline(
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(),
        vae=diffusers.AutoencoderKL(block_out_channels=(32,), latent_channels=16),
        transformer=diffusers.FluxTransformer2DModel.from_pretrained(tiny("Flux"), dtype=torch.bfloat16),
        **absent,
    ).save_pretrained(folder)
    return folder


def test_the_offered_output_is_a_pipeline_for_stock_diffusers(pipeline, tmp_path):
    usual = nc.quantize_checkpoint(pipeline, tmp_path / "usual", "nvfp4", dry_run=True)
    (offer,) = (offer for component in usual["components"] for offer in component["offers"])
    assert "diffusers" not in loads_in(usual)
    assert offer == {"runtime": "diffusers", "layout": "auto-round", "format": "mxfp4"}

    report = nc.quantize_checkpoint(pipeline, tmp_path / "out", "int4", layout=offer["layout"])
    assert_promised(report, "diffusers")
    assert not any(component["offers"] for component in report["components"])
    nc.dequantize_checkpoint(tmp_path / "out", tmp_path / "dense")
    # It is far nearer to the dequantized model than that is to the source.
    assert float(in_a_process(sys.executable, "-c", SAMPLE, tmp_path / "out", tmp_path / "dense", pipeline)) < 0.3


@pytest.mark.parametrize("format", ["nvfp4", "fp8-channel"])
def test_the_last_layer_of_flux_does_not_skip_its_namesakes_in_the_blocks(pipeline, tmp_path, format):
    nc.quantize_checkpoint(pipeline, tmp_path / "out", format, layout="modelopt")
    assert "single_transformer_blocks.0.proj_out.weight" in quantized_names(tmp_path / "out/transformer")
    assert findings(tmp_path / "out") == []


def test_a_dense_block_does_not_skip_another_whose_name_ends_alike(tiny, tmp_path):
    skip = [r"re:transformer_blocks\.0\."]
    report = nc.quantize_checkpoint(tiny("Flux"), tmp_path / "out", "fp8-channel", layout="modelopt", skip=skip)
    assert_promised(report, "vllm-omni")
    assert "[t]ransformer_blocks.0.attn.to_qkv" in quantization_config(tmp_path / "out")["ignore"]


def test_the_two_stream_blocks_of_flux_stay_dense_for_vllm_omni(tiny, tmp_path):
    assert_promised(nc.quantize_checkpoint(tiny("Flux"), tmp_path / "out", "fp8"), "vllm-omni")
    assert {name.partition(".")[0] for name in quantized_names(tmp_path / "out")} == {"single_transformer_blocks"}


@pytest.mark.parametrize(
    ("family", "format", "layout", "words"),
    [
        ("SD3", "fp8", "vllm-omni", "--layout modelopt"),
        ("Wan", "fp8-channel", "modelopt", "--layout vllm-omni"),
        ("HiDream", "fp8-channel", "modelopt", "computes noise"),
        ("Qwen-Image", "mxfp8", "auto-round", "txt_mod.1 is dense"),
    ],
)
def test_what_vllm_omni_fails_on_is_a_warning_and_a_finding(tiny, tmp_path, family, format, layout, words):
    assert_warned(nc.quantize_checkpoint(tiny(family), tmp_path / "out", format, layout=layout), "vllm-omni", words)


@pytest.mark.parametrize(("family", "skip"), [("Flux", "re:transformer_blocks"), ("Wan", "ffn")])
def test_the_advised_skip_mends_nvfp4_for_vllm_omni(tiny, tmp_path, family, skip):
    options = {"layout": "modelopt", "activation_stats": tiny(family).with_name("maxima.json")}
    assert_warned(nc.quantize_checkpoint(tiny(family), tmp_path / "all", "nvfp4", **options), "vllm-omni", skip)
    assert_promised(
        nc.quantize_checkpoint(tiny(family), tmp_path / "some", "nvfp4", skip=[skip], **options), "vllm-omni"
    )


def test_a_rule_for_modulation_is_followed_though_vllm_omni_is_lost(tiny, tmp_path):
    recipe = {"method": "int8", "rules": [{"match": "img_mod", "method": "int8"}]}
    report = nc.quantize_checkpoint(tiny("Qwen-Image"), tmp_path / "out", recipe=recipe)
    assert "transformer_blocks.0.img_mod.1.weight" in quantized_names(tmp_path / "out")
    assert_warned(report, "vllm-omni", "img_mod.1 dense")


@pytest.mark.parametrize("runtime", ["diffusers", "vllm-omni"])
def test_a_model_without_its_diffusers_config_is_not_promised(tiny, tmp_path, runtime):
    source = next(tiny("Qwen-Image").glob("*.safetensors"))
    (tmp_path / "lone.safetensors").write_bytes(source.read_bytes())
    report = nc.quantize_checkpoint(tmp_path / "lone.safetensors", tmp_path / "out", "int4", layout="auto-round")
    assert_warned(report, runtime, "diffusers folder")


@pytest.mark.parametrize("runtime", ["diffusers", "vllm-omni"])
def test_nor_is_a_lone_file(tiny, tmp_path, runtime):
    report = nc.quantize_checkpoint(tiny("Qwen-Image"), tmp_path / "out.safetensors", "int4", layout="auto-round")
    assert_warned(report, runtime, "name a folder")


def test_a_short_last_group_is_not_promised_to_diffusers(tiny, tmp_path):
    options = {"layout": "auto-round", "overwrite": True}
    report = nc.quantize_checkpoint(tiny("Z-Image"), tmp_path / "out", "int4", block_size=256, **options)
    assert_warned(report, "diffusers", "--block-size 32")
    assert_promised(
        nc.quantize_checkpoint(tiny("Z-Image"), tmp_path / "out", "int4", block_size=32, **options), "diffusers"
    )


@pytest.mark.parametrize(("family", "is_taken"), [("Wan", True), ("SDXL", False)])
def test_gguf_names_diffusers_only_where_it_loads(tiny, tmp_path, family, is_taken):
    report = nc.quantize_checkpoint(tiny(family), tmp_path / "out.gguf", "q8_0")
    assert ("diffusers" in loads_in(report)) == is_taken
    assert not [warning for warning in report["warnings"] if "diffusers" in warning]
    codes = [finding["code"] for finding in findings(tmp_path / "out.gguf", "diffusers")]
    assert codes == ([] if is_taken else ["runtime-failed"])


@pytest.mark.parametrize(
    ("family", "layer"),
    [
        ("Qwen-Image", "transformer_blocks.0.txt_mod.1"),
        ("Z-Image", "layers.0.adaLN_modulation.0"),
        ("Flux 2", "single_stream_modulation.linear"),
    ],
)
def test_modulation_has_scales_for_lightx2v(tiny, tmp_path, family, layer):
    nc.quantize_checkpoint(tiny(family), tmp_path / "out", "int8", layout="lightx2v")
    assert f"{layer}.weight" in quantized_names(tmp_path / "out")


@pytest.mark.parametrize(
    ("family", "skip", "words"),
    [
        ("Wan", ["ffn"], "does not notice that it has no scale"),
        ("Qwen-Image", ["img_mod"], "img_mod.1 is dense"),
        ("Flux 2", [], "cannot build Flux 2"),
    ],
)
def test_what_lightx2v_fails_on_is_a_warning_and_a_finding(tiny, tmp_path, family, skip, words):
    report = nc.quantize_checkpoint(tiny(family), tmp_path / "out", "int8", layout="lightx2v", skip=skip)
    assert_warned(report, "LightX2V", words)


@pytest.mark.parametrize(
    ("layer", "given", "needed"),
    [
        ("blocks.0.self_attn.q", "model.diffusion_model.", ""),
        ("transformer_blocks.0.audio_attn1.to_q", "", "model.diffusion_model."),
    ],
    ids=["Wan", "LTX-2"],
)
def test_lightx2v_gets_the_prefix_that_it_reads(tmp_path, layer, given, needed):
    norm = f"{given}{layer.rpartition('.')[0]}.q_norm.weight"  # by which LTX-2's native names are known
    source = save(tmp_path / "src", {f"{given}{layer}.weight": weight(32, 32), norm: weight(32)})
    report = nc.quantize_checkpoint(source, tmp_path / "out", "int8", layout="lightx2v")
    assert quantized_names(tmp_path / "out") == {f"{needed}{layer}.weight"}
    assert "LightX2V" in loads_in(report)
