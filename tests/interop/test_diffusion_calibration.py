"""`--calibrate` and `eval` on whole pipelines, judged by what diffusers' own pipeline computes."""

import base64
import inspect
import io
import json
import re
import shlex
import shutil
from html.parser import HTMLParser

import diffusers
import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file
from tiny_pipelines import PIPELINES, SIZES, save_pipeline

import narrowcast as nc
from narrowcast.calibration.diffusion import run as pipeline_run
from narrowcast.calibration.diffusion.sampling import Sampling
from narrowcast.cli import run

from support import ROOT, assert_same_tensors, decoded, save_llama, stored

pytestmark = pytest.mark.filterwarnings("ignore")

PROMPTS, OTHERS = ["a red cat", "two ships at sea"], ['<script>alert("&")</script><img src=x>']
STEPS, SEED = 2, 100


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("pipelines")
    for name in PIPELINES:
        save_pipeline(name, root / name)
    (root / "prompts.txt").write_text("\n\n".join(PROMPTS))
    (root / "others.txt").write_text("\n".join(OTHERS))
    return root


def calibrate(root, name, out, format, **options):
    sampling = {"calibrate": root / "prompts.txt", "calibration_steps": STEPS, "calibration_size": SIZES[name]}
    return nc.quantize_checkpoint(options.pop("source", root / name), out, format, **sampling | options)


def evaluate(root, name, out, **options):
    sampling = {"text": root / "others.txt", "steps": STEPS, "size": SIZES[name], "seed": SEED}
    return nc.evaluate_checkpoint(root / name, out, **sampling | options)


def theirs(folder):
    pipeline = diffusers.DiffusionPipeline.from_pretrained(folder, dtype=torch.float32)
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


def sample(pipeline, name, prompt, seed, output_type="np"):
    size = dict(zip(("width", "height", "num_frames"), map(int, SIZES[name].split("x")), strict=False))
    generator = torch.Generator().manual_seed(seed)
    return pipeline(prompt, num_inference_steps=STEPS, generator=generator, output_type=output_type, **size)[0][0]


@pytest.fixture(scope="module")
def wan(root):
    """Calibrated for LightX2V, in one command."""
    calibrate(root, "wan", root / "wan-nvfp4", "nvfp4", layout="lightx2v", save_stats=root / "wan.safetensors")
    return root / "wan-nvfp4"


@pytest.mark.parametrize(
    ("name", "format", "layout"),
    [("flux", "nvfp4", "comfyui"), ("flux", "Q4_0", "gguf"), ("unet", "Q4_0", "gguf"), ("wan", "nvfp4", "comfyui")],
)
def test_feedback_lowers_the_error_on_other_prompts_and_seeds(root, tmp_path, name, format, layout):
    plain = nc.quantize_checkpoint(root / name, tmp_path / "plain", format, layout=layout)
    report = calibrate(root, name, tmp_path / "fed", format, layout=layout)
    ran = {"samples": 2, "steps": STEPS, "size": SIZES[name], "seed": 0, "guidance": None}
    assert report["calibration"] == {"level": "feedback", "unreached": [], "resumed": False} | ran
    assert report["output_weight_bytes"] == plain["output_weight_bytes"]
    before, after = (evaluate(root, name, tmp_path / out)["output_error"]["value"] for out in ("plain", "fed"))
    assert 0 < after < 0.8 * before


def test_the_statistics_are_those_of_every_step_of_each_denoiser(root, wan, tmp_path):
    pipeline, saved = theirs(root / "wan"), load_file(root / "wan.safetensors")
    with (
        nc.record_activations(pipeline.transformer, tmp_path / "transformer.safetensors"),
        nc.record_activations(pipeline.transformer_2, tmp_path / "transformer_2.safetensors"),
    ):
        for seed, prompt in enumerate(PROMPTS):
            sample(pipeline, "wan", prompt, seed, "latent")
    for path in tmp_path.iterdir():
        for name, expected in load_file(path).items():
            # The source is in bfloat16, which a processor that has it calibrates in.
            torch.testing.assert_close(saved.pop(f"{path.stem}.{name}"), expected, rtol=0.05, atol=1e-3)
    assert not saved


def test_each_denoiser_gets_its_own_static_scales(root, wan):
    saved = load_file(root / "wan.safetensors")
    for folder in ("transformer", "transformer_2"):
        scale = stored(wan / folder)["blocks.0.ffn.2.input_global_scale"]
        assert scale.item() == pytest.approx(448 * 6 / saved[f"{folder}.blocks.0.ffn.net.2.input_absmax"].item())


def test_a_joined_layer_gets_the_scale_of_its_input(root, tmp_path):
    options = {"layout": "comfyui", "activations": "static", "calibration_level": "search"}
    calibrate(root, "flux", tmp_path / "out", "nvfp4", save_stats=tmp_path / "stats.safetensors", **options)
    maximum = load_file(tmp_path / "stats.safetensors")["transformer.single_transformer_blocks.0.proj_mlp.input_absmax"]
    written = stored(tmp_path / "out/transformer")
    assert written["single_blocks.0.linear1.input_scale"].item() == pytest.approx(maximum.item() / (448 * 6))

    saved = {"layout": "comfyui", "activation_stats": tmp_path / "stats.safetensors"}
    nc.quantize_checkpoint(root / "flux", tmp_path / "again", "nvfp4", **saved)
    assert_same_tensors(stored(tmp_path / "again/transformer"), written)
    shutil.copytree(root / "flux/transformer", tmp_path / "model")
    nc.quantize_checkpoint(tmp_path / "model", tmp_path / "alone.safetensors", "nvfp4", **saved)
    assert_same_tensors(stored(tmp_path / "alone.safetensors"), written)


def test_saved_statistics_serve_the_denoiser_that_its_folder_names(root, wan, tmp_path):
    saved = {"layout": "lightx2v", "activation_stats": root / "wan.safetensors"}
    nc.quantize_checkpoint(root / "wan", tmp_path / "both", "nvfp4", **saved)
    nc.quantize_checkpoint(root / "wan/transformer_2", tmp_path / "second", "nvfp4", **saved)
    assert_same_tensors(stored(tmp_path / "second"), stored(tmp_path / "both/transformer_2"))
    shutil.copytree(root / "wan/transformer_2", tmp_path / "model")
    with pytest.raises(nc.NarrowcastError, match=r"wan\.safetensors: .*transformer and transformer_2.*in a folder"):
        nc.quantize_checkpoint(tmp_path / "model", tmp_path / "out", "nvfp4", **saved)
    first = {name: own for name, own in load_file(root / "wan.safetensors").items() if name.startswith("transformer.")}
    save_file(first, tmp_path / "first.safetensors", {"narrowcast.statistics_version": "1"})
    with pytest.raises(nc.NarrowcastError, match=r"first\.safetensors: .*Measure them on this model"):
        nc.quantize_checkpoint(
            root / "wan/transformer_2", tmp_path / "out", "int8", activation_stats=tmp_path / "first.safetensors"
        )


def test_the_codes_do_not_depend_on_how_many_layers_a_pass_holds(root, wan, tmp_path, monkeypatch):
    monkeypatch.setattr(pipeline_run, "GRAM_BYTES", 3 * 4 * 64**2)
    calibrate(root, "wan", tmp_path / "out", "nvfp4", layout="lightx2v")
    assert_same_tensors(decoded(tmp_path / "out"), decoded(wan))


def test_an_adapter_is_merged_before_the_inputs_are_measured(root, wan, tmp_path):
    halves = {"lora_A": torch.ones(1, 64), "lora_B": torch.ones(256, 1)}
    adapter, stats = tmp_path / "lora.safetensors", tmp_path / "stats.safetensors"
    save_file({f"transformer.blocks.0.ffn.net.0.proj.{name}.weight": own for name, own in halves.items()}, adapter)
    calibrate(root, "wan", tmp_path / "out", "int8", lora=adapter, save_stats=stats, calibration_level="search")
    name = "transformer.blocks.0.ffn.net.2.input_absmax"
    assert load_file(stats)[name] != load_file(root / "wan.safetensors")[name]


def test_guidance_reaches_the_scale_that_qwen_image_uses():
    sampling = Sampling("--", None, None, None, None, 3.0)
    qwen, flux = (inspect.signature(kind.__call__) for kind in (diffusers.QwenImagePipeline, diffusers.FluxPipeline))
    assert sampling.keywords(qwen.parameters, "") == {"true_cfg_scale": 3.0, "negative_prompt": " "}
    assert sampling.keywords(flux.parameters, "") == {"guidance_scale": 3.0}


@pytest.mark.parametrize(("out", "format"), [("out.safetensors", "nvfp4"), ("out.gguf", "Q4_0")])
def test_a_pipeline_is_calibrated_into_one_file(root, tmp_path, out, format):
    assert calibrate(root, "flux", tmp_path / out, format)["calibration"]["unreached"] == []
    nc.quantize_checkpoint(root / "flux", tmp_path / f"plain-{out}", format)
    fed, plain = (evaluate(root, "flux", tmp_path / name)["output_error"]["value"] for name in (out, f"plain-{out}"))
    assert fed < plain


def test_a_size_target(root, tmp_path):
    report = calibrate(root, "wan", tmp_path / "out", None, layout="comfyui", target_bits=6, source=one_denoiser(root))
    assert 5 < report["target_bits"]["chosen"] <= 6 and report["calibration"]["unreached"] == []


def one_denoiser(root):
    folder = shutil.copytree(root / "wan", root / "wan-2.1", ignore=shutil.ignore_patterns("transformer_2"))
    edit_index(folder, transformer_2=[None, None], boundary_ratio=None)
    return folder


def edit_index(folder, **changes):
    index = folder / "model_index.json"
    index.write_text(json.dumps(json.loads(index.read_text()) | changes))


def test_a_quantized_text_encoder_is_said_to_be_left_out(root, tmp_path):
    report = calibrate(root, "wan", tmp_path / "out", {"vae": None, "default": "int8"})
    assert "Only denoisers are calibrated, so text_encoder is quantized without data." in " ".join(report["warnings"])
    assert "text_encoder shows in the pictures" in " ".join(evaluate(root, "wan", tmp_path / "out")["warnings"])
    with pytest.raises(nc.NarrowcastError, match=r"wan/text_encoder: Only denoisers .* no static activation scales"):
        calibrate(root, "wan", tmp_path / "static", {"vae": None, "default": "fp8"}, activations="static")


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.texts, self.pictures = set(), [], []
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        if tag == "img":
            data = base64.b64decode(dict(attributes)["src"].removeprefix("data:image/png;base64,"))
            self.pictures.append(np.asarray(Image.open(io.BytesIO(data))) / 255)

    def handle_data(self, data):
        self.texts.append(data)


def test_the_figures_and_the_page_are_what_diffusers_computes(root, tmp_path):
    nc.quantize_checkpoint(root / "unet", tmp_path / "out", "mxfp4", layout="vllm-omni")
    found, page = evaluate(root, "unet", tmp_path / "out", html=tmp_path / "eval.html"), Page(tmp_path / "eval.html")
    source, quantized, errors = theirs(root / "unet"), theirs(root / "unet"), []
    quantized.unet.load_state_dict({name: torch.tensor(own) for name, own in decoded(tmp_path / "out/unet").items()})

    def compare(_, arguments, named, output):
        errors.append(float((quantized.unet(*arguments, **named)[0] - output[0]).norm() / output[0].norm()))

    source.unet.register_forward_hook(compare, with_kwargs=True)
    pictures = [sample(pipeline, "unet", OTHERS[0], SEED) for pipeline in (source, quantized)]
    assert [step["output_error"]["value"] for step in found["by_step"]] == pytest.approx(errors, rel=1e-3)
    assert [step["timestep"] for step in found["by_step"]] == source.scheduler.timesteps.tolist()
    assert found["image_error"]["value"] == pytest.approx(np.sqrt(np.mean((pictures[0] - pictures[1]) ** 2)), rel=1e-3)
    np.testing.assert_allclose(page.pictures, pictures, atol=0.51 / 255)
    assert OTHERS[0] in page.texts and "script" not in page.tags


def test_a_lone_file_is_judged_as_the_denoiser_that_it_came_from(root, tmp_path):
    nc.quantize_checkpoint(root / "wan/transformer_2", tmp_path / "low.gguf", "Q8_0")
    found = evaluate(root, "wan", tmp_path / "low.gguf", html=tmp_path / "eval.html")
    assert [(step["step"], step["denoiser"]) for step in found["by_step"]] == [(2, "transformer_2")]
    assert 0 < found["output_error"]["value"] < 0.01 and "judged as the transformer_2" in found["warnings"][0]
    assert np.shape(Page(tmp_path / "eval.html").pictures) == (8, 32, 32, 3)


def test_a_pipeline_does_not_differ_from_itself(root):
    found = evaluate(root, "wan", root / "wan")
    assert (found["output_error"]["value"], found["image_error"]["value"], found["warnings"]) == (0, 0, [])


def test_the_manuals_examples_run(root, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for name, target in {"PIPELINE": "wan", "prompts.txt": "prompts.txt", "others.txt": "others.txt"}.items():
        (tmp_path / name).symlink_to(root / target)
    [script] = re.findall(r"^```bash\n(.*?)^```", (ROOT / "docs/diffusion-calibration.md").read_text(), re.S | re.M)
    script = re.sub(r"steps \d+", f"steps {STEPS}", re.sub(r"size \w+", f"size {SIZES['wan']}", script))
    for line in script.replace("\\\n", "").splitlines():
        assert run(shlex.split(line)[1:]) == 0, capsys.readouterr().err
    shown = capsys.readouterr().out
    assert "level feedback, on 2 prompts" in shown and re.search(r"\n +2 +\S+ +transformer_2 +[\d.]+%", shown)


@pytest.mark.parametrize(
    ("name", "text", "count"),
    [
        ("a.jsonl", '{"prompt": "a"}\n{"Caption": "b", "id": 1}\n"c"\n', 3),
        ("a.csv", 'id,caption\n1,"a, b"\n2,c\n', 2),
        ("a.txt", "a\r\n\r\n" * 40, 16),
    ],
)
def test_files_of_prompts(root, tmp_path, name, text, count):
    (tmp_path / name).write_text(text)
    report = calibrate(root, "wan", tmp_path / "out", "int8", calibrate=tmp_path / name, dry_run=True)
    assert report["calibration"]["samples"] == count


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("wan", {"calibration_size": "big"}, r"--calibration-size is 'big'\. Give a width"),
        ("wan", {"calibration_steps": 0}, r"--calibration-steps is 0\. Give a whole number"),
        ("wan", {"calibration_guidance": float("nan")}, r"--calibration-guidance is nan\. Give a number"),
        ("wan", {"calibration_size": "33x32x5"}, r"wan: .*divisible by 16.*Check .*--calibration-size"),
        ("wan", {"calibration_steps": 1}, r"wan: None of .* ran its transformer_2\. Give more --calibration-steps"),
        ("wan", {"calibration_windows": 4}, r"wan is a pipeline.*Give --calibration-samples"),
        ("wan", {"kv_cache": "fp8"}, r"wan is a pipeline, and --kv-cache"),
        ("wan", {"calibrate": None}, r"--calibration-steps needs .* Pass --calibrate"),
        ("flux", {"calibration_size": "16x16x5"}, r"FluxPipeline takes no num_frames"),
    ],
)
def test_bad_settings(root, tmp_path, name, options, message):
    with pytest.raises(nc.NarrowcastError, match=message):
        calibrate(root, name, tmp_path / "out", "int8", **options)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [("a.txt", " \n\n", r"a\.txt: It (holds no prompt|is empty)"), ("a.jsonl", '{"id": 1}', r"a\.jsonl: .*'prompt'")],
)
def test_bad_prompts(root, tmp_path, name, text, message):
    (tmp_path / name).write_text(text)
    with pytest.raises(nc.NarrowcastError, match=message):
        calibrate(root, "wan", tmp_path / "out", "int8", calibrate=tmp_path / name)


@pytest.mark.parametrize(
    ("kind", "message"),
    [("WanImageToVideoPipeline", "also needs its 'image'.*--activation-stats"), ("NewPipeline", "Upgrade diffusers")],
)
def test_a_pipeline_that_prompts_cannot_run(root, tmp_path, kind, message):
    edit_index(shutil.copytree(root / "wan", tmp_path / "other"), _class_name=kind)
    with pytest.raises(nc.NarrowcastError, match=f"other: .*{message}"):
        calibrate(root, "wan", tmp_path / "out", "int8", source=tmp_path / "other")


def test_a_text_encoder_that_lacks_a_weight_is_not_run_with_a_random_one(root, tmp_path):
    path = shutil.copytree(root / "wan", tmp_path / "cut") / "text_encoder/model.safetensors"
    save_file({name: own for name, own in load_file(path).items() if ".wo." not in name}, path, {"format": "pt"})
    with pytest.raises(nc.NarrowcastError, match=r"cut/text_encoder: .*wo\.weight"):
        calibrate(root, "wan", tmp_path / "out", "int8", source=tmp_path / "cut")


def test_a_source_that_is_no_pipeline(root, tmp_path):
    with pytest.raises(nc.NarrowcastError, match=r"transformer: .*give the whole pipeline's folder"):
        nc.quantize_checkpoint(root / "wan/transformer", tmp_path / "out", "int8", calibrate=root / "prompts.txt")
    llama = save_llama(tmp_path / "llama")
    with pytest.raises(nc.NarrowcastError, match="llama is no diffusers pipeline, which --steps is for"):
        nc.evaluate_checkpoint(llama, llama, text=root / "others.txt", steps=2)


def test_eval_refuses_another_model_and_a_page_over_its_input(root):
    with pytest.raises(nc.NarrowcastError, match=r"flux/transformer: WanTransformer3DModel needs .*Give a quantized"):
        evaluate(root, "wan", root / "flux/transformer")
    with pytest.raises(nc.NarrowcastError, match="unet: It has no transformer"):
        evaluate(root, "wan", root / "unet")
    with pytest.raises(nc.NarrowcastError, match="would replace the text"):
        evaluate(root, "wan", root / "wan", html=root / "others.txt")


def test_a_language_model_has_a_page_too(tmp_path):
    llama, text = save_llama(tmp_path / "llama"), tmp_path / "ids.json"
    text.write_text(json.dumps({"input_ids": list(range(1, 33))}))
    nc.evaluate_checkpoint(llama, llama, text=text, length=32, html=tmp_path / "eval.html")
    assert {"Top-1 agreement", "100.00%"} <= set(Page(tmp_path / "eval.html").texts)
