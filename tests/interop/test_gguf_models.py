"""Some architectures, which have each kind of edit between them. `judges.llama_cpp.sweep` tries them all."""

import os
import shutil
from pathlib import Path

import pytest

import narrowcast as nc
from narrowcast.checkpoint.source import open_source
from narrowcast.layouts.registry import LAYOUTS
from narrowcast.models.gguf.verified import BLOCKS

from judges.llama_cpp import models, sweep
from judges.llama_cpp.builds import SOURCE_VARIABLE, Build
from judges.llama_cpp.trials import Subject, tensors_of

SOME = ("granitemoehybrid", "qwen3_5_moe", "deepseek_v3", "gemma4+moe", "gpt_oss", "bert")


@pytest.fixture(scope="module")
def subjects(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    yield {name: Subject(name, models.save(name, folder / name), tmp_path_factory.mktemp("out")) for name in SOME}
    shutil.rmtree(folder)


@pytest.fixture(scope="module")
def build(tmp_path_factory):
    if not (program := shutil.which("llama-perplexity")):
        pytest.skip("llama.cpp is not on PATH")
    return Build(Path(program).parent, tmp_path_factory.mktemp("runner"))


@pytest.mark.parametrize("name", SOME)
def test_transformers_gets_the_model_back(name, subjects):
    subjects[name].is_read_back(subjects[name].written("BF16"))
    subjects[name].stays_packed()


@pytest.mark.parametrize("name", SOME)
def test_llama_cpp_gives_the_outputs_of_transformers(name, subjects, build):
    subject = subjects[name]
    assert subject.dense_error(build) < subject.variant.error
    assert subject.quantized_error(build, BLOCKS) < subject.allowed_when_quantized


@pytest.mark.skipif(SOURCE_VARIABLE not in os.environ, reason=f"{SOURCE_VARIABLE} names no source tree of llama.cpp")
@pytest.mark.parametrize("name", SOME)
def test_the_converter_agrees(name, subjects):
    sweep.convert([subject.source for subject in subjects.values()])
    subjects[name].equals_the_converter()
    subjects[name].is_read_back(subjects[name].theirs)


def test_gpt_oss_keeps_the_codes_of_its_experts(subjects, tmp_path):
    nc.quantize_checkpoint(subjects["gpt_oss"].source, tmp_path / "published", "mxfp4", layout="gpt-oss")
    nc.quantize_checkpoint(tmp_path / "published", tmp_path / "a.gguf", "Q4_K_M")
    assert tensors_of(tmp_path / "a.gguf")["blk.0.ffn_up_exps.weight"].tensor_type.name == "MXFP4"
    nc.convert_checkpoint(tmp_path / "published", tmp_path / "b.gguf", "gguf")
    assert nc.diff_checkpoints(tmp_path / "published", tmp_path / "b.gguf", exact=True)["ok"]


@pytest.mark.parametrize("name", SOME[:5])
def test_codes_pass_through_wherever_rows_are_kept(name, subjects, tmp_path):
    """Calibration relies on it: it places the model again, with quantized weights and single experts."""
    nc.quantize_checkpoint(subjects[name].source, tmp_path / "packed", "mxfp4", layout="compressed-tensors")
    dense, packed = (open_source(folder).components[0] for folder in (subjects[name].source, tmp_path / "packed"))
    first, again = (
        {own.name: own for own in LAYOUTS["gguf"].place(given.weights, dense.files, dense.model).weights}
        for given in (dense, packed)
    )
    assert first.keys() == again.keys()
    quantized = [own for own in again.values() if own.sources and all(source.scheme for source in own.sources)]
    assert any("_exps" in own.name for own in quantized)
    assert all((own.scheme is not None) == first[own.name].keeps_rows for own in quantized)
