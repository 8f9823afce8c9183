"""A real model, in every format."""

import pytest
from transformers import AutoTokenizer

import narrowcast as nc
from narrowcast.formats.registry import FORMATS
from narrowcast.torch import QuantLinear, load_model

OPTIONS = {
    "int4": {"block_size": 64},  # 128 does not divide its width of 576
    "int8-convrot": {"layout": "comfyui"},
    "mxfp4-dualscale": {"layout": "ascend"},
    "q8_0": {"layout": "gguf"},
    "q4_0": {"layout": "gguf"},
}


@pytest.fixture(scope="module")
def tokenizer(smollm2):
    return AutoTokenizer.from_pretrained(smollm2)


def assert_writes_sense(model, tokenizer):
    prompt = tokenizer("The capital of Italy is Rome. The capital of France is", return_tensors="pt")
    assert "Paris" in tokenizer.decode(model.generate(**prompt, max_new_tokens=2, do_sample=False)[0, -2:])


def held_bytes(layers):
    return sum(part.untyped_storage().nbytes() for layer in layers for part in layer.state_dict().values())


# At this model's widths, the one preset has three fitted formats.
@pytest.mark.parametrize(
    "format", [name for name in FORMATS if name != "mxfp6-e3m2" and not FORMATS[name].is_fitted] + ["q4_k"]
)
@pytest.mark.filterwarnings("ignore:.*cannot stay packed")
def test_it_writes_sense_and_stays_as_small_as_on_disk(format, smollm2, tokenizer, tmp_path):
    recipe = {"method": format, "num_bf16_fallback_layers": 0} | OPTIONS.get(format, {})
    nc.quantize_checkpoint(smollm2, tmp_path / "q", recipe)
    model = load_model(tmp_path / "q", quantize_activations=FORMATS[format].element.bits == 8)
    assert_writes_sense(model, tokenizer)

    layers = {f"{name}.weight": layer for name, layer in model.named_modules() if isinstance(layer, QuantLinear)}
    on_disk = sum(
        tensor["bytes"] for tensor in nc.inspect_checkpoint(tmp_path / "q")["tensors"] if tensor["name"] in layers
    )
    assert len(layers) == (120 if format == "fp8-block" else 210)  # its q, k and v end inside a block
    assert held_bytes(layers.values()) <= 1.05 * on_disk


def test_mxfp6_e3m2_does_so_layer_by_layer(smollm2, tokenizer):
    """Its only layout wants sides that are multiples of 128, so this model cannot be saved in it."""
    model, layers, weights = load_model(smollm2), [], 0
    for name, dense in list(model.model.named_modules()):
        if name.endswith("_proj"):
            layers.append(QuantLinear.from_linear(dense, "mxfp6-e3m2"))
            model.model.set_submodule(name, layers[-1])
            weights += dense.weight.numel()
    assert_writes_sense(model, tokenizer)
    assert len(layers) == 210 and held_bytes(layers) <= 1.05 * weights * 6.25 / 8
