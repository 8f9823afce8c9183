"""A summary lists a runtime exactly where `check --runtime` finds nothing, on every row of every layout."""

import pytest

import narrowcast as nc
from narrowcast.formats.registry import FORMATS
from narrowcast.layouts.registry import LAYOUTS, rows_for
from narrowcast.runtimes.judge import RUNTIMES, runtime_names

from support import LAYER, input_maxima, llama_config, llama_tensors, save, weight

EXPERTS = LAYER + "mlp.experts."
PROJECTIONS = ("gate_proj", "up_proj", "down_proj")
SINGLE_EXPERTS = [f"{EXPERTS}{number}.{name}" for number in range(2) for name in PROJECTIONS]


def square(*layers):
    return {f"{layer}.weight": weight(128, 128, seed=seed) for seed, layer in enumerate(layers)}


MODELS = {
    "dense": lambda: (llama_tensors(), llama_config()),
    "ragged": lambda: (llama_tensors(hidden=192, inner=320), llama_config(hidden=192, inner=320)),
    "experts": lambda: (square(LAYER + "mlp.gate", *SINGLE_EXPERTS), {"model_type": "mixture"}),
    "stacks": lambda: (
        {EXPERTS + "gate_up_proj": weight(2, 128, 256), EXPERTS + "down_proj": weight(2, 128, 128, seed=1)},
        {"model_type": "gpt_oss"},
    ),
    "t5": lambda: (
        square("shared", *(f"encoder.block.0.layer.0.SelfAttention.{name}" for name in "qkvo")),
        {"architectures": ["T5EncoderModel"], "model_type": "t5"},
    ),
    "denoiser": lambda: (
        square("head.head", *(f"blocks.0.self_attn.{name}" for name in "qkvo")),
        {"_class_name": "WanModel"},
    ),
}
# Each row that is written, with each format and kind of activations that leads to it.
CELLS = {
    (layout.name, format.name, activations): row
    for layout in LAYOUTS.values()
    for format in FORMATS.values()
    for row in reversed(rows_for(layout, format))
    for activations in row.activations
}


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    root, sources = tmp_path_factory.mktemp("models"), {}
    for name, build in MODELS.items():
        tensors, config = build()
        source = save(root / name, tensors, config=config)
        measured = save(root / f"{name}-layers", square(*SINGLE_EXPERTS) | tensors)
        sources[name] = source, input_maxima(root / f"{name}.json", measured)
    return sources


def is_warned_of(finding, report):
    """A file that declares no tokenizer loads, and the summary has a warning for it too."""
    is_of_tokenizer = (finding["code"], finding["severity"]) == ("missing-tokenizer", "warning")
    return is_of_tokenizer and any("has no tokenizer" in warning for warning in report["warnings"])


def assert_agreement(report, out, runtimes):
    # These models are fragments, which `check` says whatever the runtime.
    anyway = [finding for finding in nc.check_checkpoint(out)["findings"] if finding["code"] == "missing-weight"]
    for runtime in runtimes:
        findings = nc.check_checkpoint(out, runtime=runtime, threads=1)["findings"]
        against = [finding for finding in findings if finding not in anyway and not is_warned_of(finding, report)]
        assert (runtime in report["components"][0]["runtimes"]) == (not against), (out.name, runtime, against)


@pytest.mark.parametrize(("layout", "format", "activations"), CELLS)
def test_the_summary_and_check_agree(sources, tmp_path, layout, format, activations):
    listed, own = set(), {runtime for row in LAYOUTS[layout].rows for runtime in row.runtimes}
    for name, (source, maxima) in sources.items():
        options = {"activation_stats": maxima} if activations == "static" else {}
        try:
            report = nc.quantize_checkpoint(
                source, tmp_path / name, format, layout=layout, activations=activations, **options
            )
        except nc.NarrowcastError:
            continue
        assert_agreement(report, tmp_path / name, runtime_names() if name == "dense" else own)
        listed.update(report["components"][0]["runtimes"])
    assert any(tmp_path.iterdir())
    borrowers = {name for name, runtime in RUNTIMES.items() if layout in runtime.borrows}
    assert listed <= {*CELLS[layout, format, activations].runtimes, *borrowers}


@pytest.mark.parametrize("layout", ["compressed-tensors", "gptq", "awq", "auto-round"])
def test_so_do_they_after_converting(sources, tmp_path, layout):
    nc.quantize_checkpoint(sources["experts"][0], tmp_path / "first", "int4", layout="awq", block_size=16)
    report = nc.convert_checkpoint(tmp_path / "first", tmp_path / "out", layout)
    assert_agreement(report, tmp_path / "out", runtime_names())


def test_so_do_they_on_a_registered_format(sources, tmp_path):
    nc.register_format("int4-g64", element="int4", block=(1, 64))
    report = nc.quantize_checkpoint(sources["dense"][0], tmp_path / "out", "int4-g64")
    assert "vLLM" in report["components"][0]["runtimes"]
    assert_agreement(report, tmp_path / "out", runtime_names())
