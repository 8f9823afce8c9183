import torch
import transformers

from narrowcast.calibration.drivers.language import StreamedModel, load_config
from narrowcast.calibration.passes.gradients import backpropagate
from narrowcast.checkpoint.source import open_source
from narrowcast.execute.work import WorkStore

from support import LAYER, save_llama

LENGTH = 300


def test_gradients_are_those_of_whole_windows_but_logits_are_made_a_few_rows_at_a_time(tmp_path):
    source, layer = open_source(folder := save_llama(tmp_path / "source")), f"{LAYER}mlp.up_proj"
    model, found, rows = StreamedModel(source, load_config(source, False), torch.float32), {}, []
    model.model.lm_head.register_forward_hook(lambda _, __, logits: rows.append(logits.shape[:-1].numel()))
    ids = torch.randint(model.model.config.vocab_size, (2, LENGTH), generator=torch.Generator().manual_seed(0))
    store = WorkStore(tmp_path / "work")
    backpropagate(model, ids, [layer], lambda name, _, __, slope: found.update({name: slope.cpu()}) or {}, store)
    assert max(rows) <= 128 and sum(rows) == 2 * LENGTH

    whole, outputs = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32), []
    whole.get_submodule(layer).register_forward_hook(lambda _, __, output: outputs.append(output))
    logits = whole(ids).logits.flatten(0, 1)
    generator = torch.Generator(model.device).manual_seed(0)
    draws = torch.cat([torch.rand(LENGTH, 1, generator=generator, device=model.device) for _ in ids]).cpu()
    labels = (logits.softmax(-1).cumsum(-1) < draws).sum(-1)
    [expected] = torch.autograd.grad(torch.nn.functional.cross_entropy(logits, labels, reduction="sum"), outputs)
    torch.testing.assert_close(found[layer], expected.flatten(0, 1), rtol=1e-3, atol=1e-5)
