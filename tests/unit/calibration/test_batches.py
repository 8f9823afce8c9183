"""Windows are taken a few at a time, which bounds memory and changes no more than the order of sums."""

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file

import narrowcast as nc
from narrowcast.calibration.drivers import batches
from narrowcast.calibration.drivers.language import StreamedModel, load_config
from narrowcast.calibration.drivers.spool import Spool
from narrowcast.calibration.passes.survey import Survey
from narrowcast.checkpoint.source import open_source
from narrowcast.execute.work import WorkStore

from support import decoded, relative_error
from tiny_language import IDS, SMALL, load, save_model

SHARED_KEYS = {"layer_types": ["sliding_attention", "full_attention"] * 2, "num_kv_shared_layers": 2}
SHARED_KEYS |= {"num_hidden_layers": 4, "vocab_size_per_layer_input": 64, "hidden_size_per_layer_input": 16}
KINDS = {
    "llama": {},
    "mixtral": {"num_local_experts": 4},
    "llama4_text": {"num_local_experts": 2, "intermediate_size_mlp": 128},
    "gemma4_text": SHARED_KEYS,
    "gptj": {"rotary_dim": 16},  # its blocks return tuples
}


def streamed(folder):
    source = open_source(folder)
    return StreamedModel(source, load_config(source, False), torch.float32)


@pytest.mark.parametrize("kind", KINDS)
def test_batches_give_the_fit_of_one(kind, text, tmp_path, monkeypatch, request):
    """In float32, and without the gradients, whose labels are drawn for each batch."""
    source = tmp_path / "source"
    nc.dequantize_checkpoint(save_model(tmp_path / "saved", kind, **KINDS[kind]), source, dtype="float32")
    monkeypatch.setattr(Survey, "measure", lambda *_: None)
    options = {"format": "nvfp4", "activations": "static", "calibrate": text, **SMALL}
    nc.quantize_checkpoint(source, tmp_path / "plain", "nvfp4")
    nc.quantize_checkpoint(source, tmp_path / "one", save_stats=tmp_path / "one.safetensors", **options)

    request.getfixturevalue("small_batches")
    assert len(batches.Followers(streamed(source), IDS, WorkStore(tmp_path / "work")).batches) == len(IDS) - 1
    nc.quantize_checkpoint(source, tmp_path / "many", save_stats=tmp_path / "many.safetensors", **options)
    expected, actual = (load_file(tmp_path / f"{name}.safetensors") for name in ("one", "many"))
    assert actual.keys() == expected.keys()
    for name, values in expected.items():
        np.testing.assert_allclose(actual[name], values, rtol=1e-4, err_msg=name)

    # One code that falls the other way moves all after it, so only the first block can be held to the same codes.
    plain, one, many = (decoded(tmp_path / name) for name in ("plain", "one", "many"))
    fitted = [name for name in one if ".0." in name and not np.array_equal(one[name], plain[name])]
    errors = [relative_error(many[name], one[name]) / relative_error(plain[name], one[name]) for name in fitted]
    assert len(fitted) >= 6 and np.median(errors) < 0.3


def test_no_layer_sees_more_than_a_batch(llama, text, tmp_path, small_batches):
    rows = []

    def note(module, given):
        if isinstance(module, torch.nn.Linear):
            rows.append(given[0].shape[:-1].numel())

    with torch.nn.modules.module.register_module_forward_pre_hook(note):
        nc.quantize_checkpoint(llama, tmp_path / "out", "int4", calibrate=text, **SMALL)
    assert max(rows) == 2 * SMALL["calibration_length"]


def test_a_head_is_fitted_on_every_batch(llama, text, tmp_path, request):
    options = {"format": "int4", "layout": "mlx", "skip": ["layers", "embed_tokens"], "calibrate": text, **SMALL}
    nc.quantize_checkpoint(llama, tmp_path / "one", **options)
    request.getfixturevalue("small_batches")
    nc.quantize_checkpoint(llama, tmp_path / "many", **options)
    one, many = (decoded(tmp_path / name)["lm_head.weight"] for name in ("one", "many"))
    assert relative_error(many, one) < 0.3 * relative_error(one, decoded(llama)["lm_head.weight"])


def test_a_model_that_works_between_its_blocks_has_one_batch(llama, tmp_path, small_batches):
    model = streamed(llama)
    model.blocks[0].register_forward_hook(lambda _, __, states: states + 1)
    followers = batches.Followers(model, IDS, WorkStore(tmp_path / "work"))
    assert not followers.batches and torch.equal(followers.leader, IDS.repeat(2, 1))


def test_the_embedding_is_read_by_rows_and_still_scaled(tmp_path):
    model = streamed(source := save_model(tmp_path / "source", "gemma2"))
    model.load_ends(head=True)
    table = model.model.get_input_embeddings()
    assert table.weight.untyped_storage().nbytes() == 4
    assert torch.equal(table(IDS), load(source).get_input_embeddings()(IDS))


def test_a_spool_is_sliced_as_a_tensor(tmp_path):
    spool, rows = Spool(tmp_path), torch.randn(10, 3).bfloat16()
    assert spool.append(rows[:4]) == slice(0, 4)
    assert torch.equal(spool[1:2], rows[1:2])
    assert spool.append(rows[4:]) == slice(4, 10)
    assert torch.equal(spool[3:99], rows[3:]) and not list(tmp_path.iterdir())
