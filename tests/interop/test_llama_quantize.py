"""`llama-quantize` is the judge of each preset's types, and of importance matrices. It must be on the PATH."""

import operator
import shutil
import subprocess

import gguf
import numpy as np
import pytest

import narrowcast as nc
from narrowcast.calibration.imatrix import imatrix_bytes
from narrowcast.layouts.gguf.presets import PRESETS

from support import assert_same_tensors, decoded, relative_error, weight

pytestmark = pytest.mark.skipif(not shutil.which("llama-quantize"), reason="llama.cpp is not on the PATH")

# The architecture, its depth, width and key heads, its experts, and whether it has a head of its own.
MODELS = {
    "shared keys": ("llama", 32, 256, 2, 0, True),
    "odd width, tied": ("qwen2", 17, 96, 8, 0, False),
    "eight experts": ("llama", 9, 256, 4, 8, True),
    "shared expert": ("qwen2moe", 16, 256, 8, 4, True),
    "70B": ("llama", 80, 256, 1, 0, True),
    "falcon": ("falcon", 32, 256, 1, 0, True),
}

name_of = operator.attrgetter("name")


def write_model(path, architecture, depth, width, key_heads, experts, has_head):
    """Few rows in each matrix, since the quantizer does not look at heights."""
    writer = gguf.GGUFWriter(path, architecture)
    sizes = {"block_count": depth, "context_length": 64, "embedding_length": width, "feed_forward_length": 256}
    sizes |= {"attention.head_count": 8, "attention.head_count_kv": key_heads}
    sizes |= dict.fromkeys(("attention.key_length", "attention.value_length", "rope.dimension_count"), 2)
    for key, value in (sizes | ({"expert_count": experts, "expert_used_count": 2} if experts else {})).items():
        writer.add_uint32(f"{architecture}.{key}", value)
    for key in ("layer_norm_rms_epsilon", "layer_norm_epsilon"):
        writer.add_float32(f"{architecture}.attention.{key}", 1e-5)
    own = {"attn_q": (16, width), "attn_k": (2 * key_heads, width), "attn_v": (2 * key_heads, width)}
    own = {"attn_qkv": (2, width)} if architecture == "falcon" else own
    own |= {"attn_output": (2, width), "attn_norm": (width,)}
    if experts:
        own |= {
            "ffn_gate_inp": (experts, width),
            "ffn_up_exps": (experts, 2, width),
            "ffn_down_exps": (experts, 2, 256),
        }
        own |= {"ffn_down_shexp": (2, 256), "ffn_gate_inp_shexp": (1, width)} if experts != 8 else {}
    else:
        own |= {"ffn_up": (2, width), "ffn_down": (2, 256)}
    shapes = dict.fromkeys(["token_embd", "output"][: 1 + has_head], (2, width))
    shapes |= {f"blk.{number}.{name}": shape for number in range(depth) for name, shape in own.items()}
    for seed, (name, shape) in enumerate(shapes.items()):
        writer.add_tensor(f"{name}.weight", weight(*shape, seed=seed, dtype=np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return {f"{name}.weight": shape for name, shape in shapes.items()}


def stored(path):
    reader = gguf.GGUFReader(path)
    values = np.concatenate(
        [gguf.dequantize(own.data, own.tensor_type).ravel() for own in sorted(reader.tensors, key=name_of)]
    )
    return reader.fields["general.file_type"].contents(), {own.name: own.tensor_type for own in reader.tensors}, values


def theirs(*arguments):
    subprocess.run(["llama-quantize", *map(str, arguments), "1"], check=True, capture_output=True)


@pytest.mark.parametrize("model", MODELS)
def test_each_preset_has_its_types_and_no_more_error(model, tmp_path):
    source, imatrix = tmp_path / "source.gguf", tmp_path / "imatrix.gguf"
    shapes = write_model(source, *MODELS[model])
    evenly = {
        name: np.ones((*shape[:-2], 1, shape[-1]), np.float32).reshape(-1, shape[-1]) for name, shape in shapes.items()
    }
    imatrix.write_bytes(imatrix_bytes({name: own for name, own in evenly.items() if "blk" in name}, "text", 1, 1))
    original = stored_values(source)
    few = ("Q3_K_M", "Q3_K_L", "Q4_K_S", "Q4_K_M")
    for name in few if model in ("70B", "falcon") else PRESETS:
        # These two go by whether there is a matrix, and Q2_K_S needs one.
        for has_matrix in {"IQ4_XS": (False, True), "Q4_0": (False, True), "Q2_K_S": (True,)}.get(name, (False,)):
            theirs(*["--imatrix", imatrix][: 2 * has_matrix], source, tmp_path / "theirs.gguf", name)
            nc.quantize_checkpoint(
                source, tmp_path / "ours.gguf", name, imatrix=imatrix if has_matrix else None, overwrite=True
            )
            (*expected, their_values), (*found, our_values) = (
                stored(tmp_path / f"{who}.gguf") for who in ("theirs", "ours")
            )
            assert found == expected, name
            assert relative_error(our_values, original) <= relative_error(their_values, original), name


def stored_values(path):
    return np.concatenate([own.data.ravel() for own in sorted(gguf.GGUFReader(path).tensors, key=name_of)])


def test_q1_0_is_read_as_llama_cpp_decodes_it(tmp_path):
    dense, signs, back = (tmp_path / f"{name}.gguf" for name in ("dense", "signs", "back"))
    write_model(dense, "falcon", 1, 256, 1, 0, True)
    subprocess.run(["llama-quantize", dense, signs, "Q1_0", "1"], check=True, capture_output=True)
    subprocess.run(["llama-quantize", "--allow-requantize", signs, back, "F32", "1"], check=True, capture_output=True)
    assert "q1_0" in {tensor["format"] for tensor in nc.inspect_checkpoint(signs)["tensors"]}
    assert_same_tensors(decoded(signs), decoded(back))
