"""Generated from the tables: each format goes from every layout that holds it to every other, and back."""

import functools
import itertools
import re

import numpy as np
import pytest

import narrowcast as nc
from narrowcast.formats.registry import FORMATS
from narrowcast.layouts.registry import LAYOUTS, layouts_for, rows_for
from narrowcast.models.projections import fused_group

from support import LAYER, decoded, input_maxima, llama_config, llama_tensors, relative_error, save, weight

EXPERTS = LAYER + "mlp.experts."
MODELS = {
    "whole": lambda: (llama_tensors(hidden=256, inner=768), llama_config(hidden=256, inner=768)),
    # Neither 192 nor 320 fills the swizzle's tiles.
    "padded": lambda: (llama_tensors(hidden=192, inner=320), llama_config(hidden=192, inner=320)),
    "ragged": lambda: (llama_tensors(hidden=136, inner=200), llama_config(hidden=136, inner=200)),
    "stacked": lambda: (
        {EXPERTS + "gate_up_proj": weight(2, 128, 256), EXPERTS + "down_proj": weight(2, 128, 128, seed=1)},
        {"model_type": "gpt_oss", "architectures": ["GptOssForCausalLM"], "dtype": "bfloat16"},
    ),
}

# Every refusal that may be met: the layouts, the formats, the models, and its words.
REFUSALS = [
    ("gpt-oss", ".*", "whole|padded|ragged", "holds only the experts"),
    ("gguf", ".*", "stacked", "missing required field `hidden_size`"),  # that model is only its experts
    (".*", "mxfp.*|nvfp4.*|int4|i?q._.*", "ragged", r"(height|width) \d+ is not a multiple of"),
    ("compressed-tensors|awq", "int4", "padded", "width (192|320) is not a multiple of 128"),
    ("mlx", "affine.*", "ragged", r"width \d+ is not a multiple of 64"),
    ("lightx2v", "mxfp.*", "padded", r"(height|width) (192|320) is not a multiple of 128"),
    ("modelopt|vllm-omni", "fp8-block", "padded|ragged", r"(height|width) \d+ is not a multiple of 128"),
    ("gptq|auto-round", "int8-channel", "ragged", r"height \d+ is not a multiple of 32"),
    ("gptq|auto-round", "int8-channel", ".*", "float32 scales would be rounded to float16"),
    ("lightx2v", "nvfp4", ".*", "--activation-stats"),
    ("modelopt", "fp8-tensor", ".*", "--activation-stats"),
    ("gguf|comfyui|vllm-omni|hf-fp8|compressed-tensors", "nvfp4|fp8-tensor", ".*", "no place for its static input"),
]
PAIRS = [
    (name, source, target)
    for name, format in FORMATS.items()
    for source, target in itertools.product(layouts_for(format), repeat=2)
]


def is_listed(error, layout, format, model):
    return any(
        all(map(re.fullmatch, patterns, (layout, format, model))) and re.search(words, str(error))
        for *patterns, words in REFUSALS
    )


@pytest.fixture(scope="module")
def quantized(tmp_path_factory):
    """A model quantized straight to a layout, or None after a listed refusal."""
    root = tmp_path_factory.mktemp("contract")

    @functools.cache
    def source(model):
        tensors, config = MODELS[model]()
        return save(root / model, tensors, config=config)

    @functools.cache
    def build(model, format, layout):
        out, options = root / f"{model}-{format}-{layout}", {}
        if LAYOUTS[layout].quantizes_tables and format in ("mxfp4", "mxfp8"):  # other layouts would decode those
            options["skip"] = ["embed_tokens", "lm_head"]
        if all(row.activations == ("static",) for row in rows_for(LAYOUTS[layout], FORMATS[format])):
            names = [f"{EXPERTS}{e}.{p}_proj" for e in range(2) for p in ("gate", "up", "down")]
            stats = save(root / "names", dict.fromkeys([*names, *nc.open_checkpoint(source(model))], np.float32(0)))
            options["activation_stats"] = input_maxima(root / "maxima.json", stats)
        try:
            nc.quantize_checkpoint(source(model), out, {"method": format, "preset": False}, layout=layout, **options)
        except nc.NarrowcastError as error:
            assert is_listed(error, layout, format, model), error
            return None
        return out

    return build


def codes_and_scales(path):
    tensors = {name: value for name, value in nc.open_checkpoint(path).items() if isinstance(value, nc.QuantizedTensor)}
    return {name: (value.codes.tobytes(), value.scales.astype(np.float32).tobytes()) for name, value in tensors.items()}


@pytest.mark.parametrize(("format", "source", "target"), PAIRS)
def test_there_and_back(quantized, tmp_path, format, source, target):
    outcomes = []
    for model in MODELS:
        if (start := quantized(model, format, source)) is None:
            continue
        there, back = tmp_path / f"{model}-there", tmp_path / f"{model}-back"
        for origin, out, layout in ((start, there, target), (there, back, source)):
            try:
                nc.convert_checkpoint(origin, out, layout)
            except nc.NarrowcastError as error:
                assert is_listed(error, layout, format, model), error
                assert not out.exists()
                outcomes.append("refused")
                break
        else:
            expected = codes_and_scales(start)
            assert expected and codes_and_scales(back) == expected
            if "gpt-oss" not in (source, target):  # which joins experts under another name
                assert codes_and_scales(there) == expected
                for name, values in decoded(start).items():
                    # Only a forced reciprocal may cost the last bit.
                    tolerance = 2.0**-22 if FORMATS[format].outer == (None, None) else 0
                    np.testing.assert_allclose(decoded_once(there)[name], values, rtol=tolerance, atol=0)
            outcomes.append("kept")
    assert outcomes and (source != target or "refused" not in outcomes)


decoded_once = functools.lru_cache(maxsize=1)(decoded)


@pytest.mark.parametrize(("format", "layout"), sorted({pair[:2] for pair in PAIRS}))
def test_every_cell_holds_the_source_and_ignores_slab_size(quantized, tmp_path, format, layout):
    model = "stacked" if layout == "gpt-oss" else "whole"
    start = quantized(model, format, layout)
    nc.dequantize_checkpoint(start, tmp_path / "dense", dtype="float32", max_memory="1MB")
    groups, found = {}, decoded(tmp_path / "dense")
    for name, original in MODELS[model]()[0].items():
        groups.setdefault(fused_group(name.removesuffix(".weight")), []).append((found[name], original))
    for name, pairs in groups.items():
        actual, original = (np.concatenate(side) for side in zip(*pairs, strict=True))
        if original.ndim > 1:  # no layout may be further from the source than the codec alone is
            matrices = original.swapaxes(1, 2) if layout == "gpt-oss" else original
            least = relative_error(nc.quantize(matrices, format).dequantize(), matrices)
            assert relative_error(actual, original) <= 1.05 * least, name
    nc.convert_checkpoint(start, tmp_path / "again", layout, max_memory="1MB")
    assert codes_and_scales(tmp_path / "again") == codes_and_scales(start)
    assert nc.inspect_checkpoint(start)["layout"] == layout
