"""What is asked of each tiny model. A trial returns what it measured, and raises if narrowcast is at fault."""

import functools
import json
import re
from pathlib import Path

import gguf
import numpy as np
import torch
import transformers

import narrowcast as nc
from narrowcast.checkpoint.source import open_source
from narrowcast.containers.entry import DTYPE_NAMES, TensorSpec
from narrowcast.containers.gguf import build_header, stored_metadata
from narrowcast.models.gguf.naming import Spot
from narrowcast.models.gguf.verified import scale_kind

from judges.llama_cpp.builds import NotRunError
from judges.llama_cpp.models import VARIANTS

IDS = np.random.default_rng(0).integers(10, 200, 48).tolist()
_SCALE = np.float32(2**16)


def errors(actual, expected):
    """Relative, for each position."""
    return np.linalg.norm(actual - expected, axis=1) / np.linalg.norm(expected, axis=1)


def outputs_of(model, states):
    with torch.no_grad():
        result = model.eval()(input_ids=torch.tensor([IDS]), output_hidden_states=states, use_cache=False)
    if states:
        return result.get("last_hidden_state", result.hidden_states[-1])[0].float().numpy()
    return result.logits[0].float().numpy()


def _round_input(_, arguments):
    blocks = arguments[0].reshape(-1, 256 if arguments[0].shape[-1] % 256 == 0 else 32)
    steps = blocks.abs().amax(1, keepdim=True).clamp(min=1e-30) / 127
    return ((blocks / steps).round() * steps).reshape(arguments[0].shape), *arguments[1:]


def tensors_of(path):
    return {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}


def keys_of(path):
    fields = gguf.GGUFReader(path).fields
    name = fields["general.architecture"].contents()
    return {key: field for key, field in fields.items() if key.startswith((f"{name}.", "general.architecture"))}


class Subject:
    def __init__(self, name, source, folder):
        self.name, self.source, self.folder = name, Path(source), Path(folder)
        self.variant, self.theirs = VARIANTS[name], Path(f"{source}.gguf")
        self.kind = json.loads((self.source / "config.json").read_text())["model_type"]
        self.states = "+" in self.variant.architecture  # it has no head that llama.cpp runs
        self._outputs = {}

    def written(self, format, **options):
        path = self.folder / f"{format}.gguf"
        if not path.exists():
            nc.quantize_checkpoint(self.source, path, format, **options)
        return path

    def in_transformers(self, folder, rounds_inputs=False):
        config = json.loads((folder / "config.json").read_text())
        model, report = getattr(transformers, config["architectures"][0]).from_pretrained(
            folder, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
        )
        assert not [name for name in report["missing_keys"] if "pooler" not in name], report
        for name, module in model.named_modules() if rounds_inputs else ():
            if isinstance(module, torch.nn.Linear) or name.endswith(".experts"):
                module.register_forward_pre_hook(_round_input)
        return outputs_of(model, self.states)

    @functools.cached_property
    def expected(self):
        return self.in_transformers(self.source)

    @functools.cached_property
    def allowed_when_quantized(self):
        """llama.cpp rounds a quantized layer's inputs to 8 bits. Three times what that does in transformers."""
        return 3 * float(np.median(errors(self.in_transformers(self.source, rounds_inputs=True), self.expected)))

    def read_back(self, path):
        """What transformers computes with the file's values."""
        if path not in self._outputs:
            nc.dequantize_checkpoint(path, self.folder / "dense", dtype="float32", overwrite=True)
            self._outputs[path] = self.in_transformers(self.folder / "dense")
        return self._outputs[path]

    @functools.cached_property
    def architecture(self):
        return keys_of(self.written("F32"))["general.architecture"].contents()

    def equals_the_converter(self):
        ours, theirs = tensors_of(self.written("BF16")), tensors_of(self.theirs)
        for joined, pieces in {"attn_qkv_gate": "attn_qkv attn_gate", "ssm_beta_alpha": "ssm_beta ssm_alpha"}.items():
            for name in [name for name in theirs if joined in name]:  # only its newest builds load these joined
                both = np.concatenate([ours.pop(name.replace(joined, piece)).data for piece in pieces.split()])
                assert np.array_equal(both, theirs.pop(name).data), name
        assert ours.keys() == theirs.keys(), sorted(ours.keys() ^ theirs.keys())
        for name, tensor in theirs.items():
            own = ours[name]
            if self.variant.drafts == "nemotron" and "ffn_gate_inp" in name:  # it overlooks the draft layer's router
                assert np.array_equal(own.data, gguf.dequantize(tensor.data, tensor.tensor_type)), name
                continue
            assert (own.tensor_type, list(own.shape)) == (tensor.tensor_type, list(tensor.shape)), name
            if re.search("ssm_a$|rope_freqs", name):  # computed, with another exp or pow
                np.testing.assert_allclose(own.data, tensor.data, rtol=1e-5, err_msg=name)
            else:
                assert np.array_equal(own.data, tensor.data), name
        ours, theirs = keys_of(self.written("BF16")), keys_of(self.theirs)
        stated = [{key: (field.types, field.contents()) for key, field in side.items()} for side in (ours, theirs)]
        unequal = {key: (stated[0].get(key), value) for key, value in stated[1].items() if stated[0].get(key) != value}
        assert not unequal, unequal

    def is_read_back(self, path):
        """With the source's values and outputs; and the file is written again as it is."""
        report = nc.diff_checkpoints(self.source, path)
        assert report["ok"], {key: value for key, value in report.items() if key != "tensors"}
        report = nc.check_checkpoint(path)
        assert not report["findings"], report["findings"]
        assert errors(self.read_back(path), self.expected).max() < 1e-4
        again = self.folder / "again.gguf"
        nc.convert_checkpoint(path, again, layout="gguf", overwrite=True)
        before, after = ({name: own.data.tobytes() for name, own in tensors_of(p).items()} for p in (path, again))
        assert before == after
        before, after = ({key: own.contents() for key, own in keys_of(p).items()} for p in (path, again))
        assert before == after

    def stays_packed(self):
        from narrowcast.torch import load_model

        path = self.written("Q4_K_M")
        report = nc.diff_checkpoints(self.source, path)
        assert report["ok"], {key: value for key, value in report.items() if key != "tensors"}
        model = load_model(path, dtype=torch.float32, attn_implementation="eager")
        assert np.median(errors(outputs_of(model, self.states), self.read_back(path))) < 1e-3

    def dense_error(self, build):
        return float(errors(self.dense_outputs(build), self.expected).max())

    def quantized_error(self, build, format, **options):
        """The median, since rounding may send a token to other experts."""
        path = self.written(format, **options)
        return float(np.median(errors(build.run(path, IDS, self.states), self.read_back(path))))

    @functools.cached_property
    def scalable(self):
        """By their kind, the tensors that could be in NVFP4."""
        kinds, tensors = {}, tensors_of(self.written("Q8_0"))
        keys = {key.partition(".")[2]: field.contents() for key, field in keys_of(self.written("Q8_0")).items()}
        depth = keys["block_count"] - keys.get("nextn_predict_layers", 0)  # draft layers are not run
        for name, tensor in tensors.items():
            if tensor.tensor_type.name == "Q8_0" and tensor.shape[0] % 64 == 0 and Spot.in_gguf(name).block < depth:
                kinds.setdefault(scale_kind(name.removesuffix(".weight"), tensors), []).append(name)
        return kinds

    def fate_of_scales(self, build, kinds):
        """For each kind: "applied", "ignored" or "unloaded". The kinds are tried together, and then in halves."""
        path = self.folder / "scaled.gguf"
        try:
            _write_scaled(self.written("F32"), path, {name for kind in kinds for name in self.scalable[kind]})
            error = errors(build.run(path, IDS, self.states), self.dense_outputs(build)).max()
            fate = "applied" if error < 1e-4 else "ignored"
        except NotRunError:
            fate = "unloaded"
        if fate == "applied" or len(kinds) == 1:
            return dict.fromkeys(kinds, fate)
        half = len(kinds) // 2
        return self.fate_of_scales(build, kinds[:half]) | self.fate_of_scales(build, kinds[half:])

    def dense_outputs(self, build):
        if build not in self._outputs:
            self._outputs[build] = build.run(self.written("F32"), IDS, self.states)
        return self._outputs[build]


def _write_scaled(source, path, names):
    """A copy in which those tensors are too small for a norm to make up for, with a scale that undoes that exactly."""
    files, arrays = open_source(source).components[0].files, {}
    for name, entry in files.tensors.items():
        arrays[name] = entry.read() / _SCALE if name in names else entry.read()
    for name in names:
        scale = name.replace(".weight", ".scale")
        if scale in arrays:
            raise NotRunError(f"{scale} has another use")
        arrays[scale] = np.full(arrays[name].shape[:-2] or 1, _SCALE)
    specs = [TensorSpec(name, DTYPE_NAMES[array.dtype], array.shape) for name, array in arrays.items()]
    header, offsets, size = build_header(specs, stored_metadata(files.by_name[files.weight_files[0]]))
    with open(path, "wb") as file:
        file.write(header)
        for name, array in arrays.items():
            file.seek(offsets[name])
            file.write(array.tobytes())
        file.truncate(size)
