"""What torchao saves, against its own decoding."""

import json

import numpy as np
import pytest
import torch
import transformers
from every_command import assert_every_command_works, assert_values
from safetensors.torch import save_file
from torchao import quantization as ao
from torchao.prototype.mx_formats.mx_tensor import MXTensor, QuantizeTensorToMXKwargs
from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor, QuantizeTensorToNVFP4Kwargs
from torchao.prototype.safetensors.safetensors_support import flatten_tensor_state_dict
from torchao.quantization import quant_primitives
from torchao.quantization.quantize_.workflows import QuantizeTensorToInt8Kwargs
from torchao.quantization.utils import pack_tinygemm_scales_and_zeros

import narrowcast as nc

from support import llama_config, save_llama, stored, to_torch, weight

pytestmark = pytest.mark.filterwarnings("ignore")

CT, ASYMMETRIC = "compressed-tensors", ao.MappingType.ASYMMETRIC
FP4, FP8 = torch.float4_e2m1fn_x2, torch.float8_e4m3fn
CONFIGS = {
    "fp8": (ao.Float8WeightOnlyConfig(), CT),
    "int8": (ao.Int8WeightOnlyConfig(), CT),
    "int8 dynamic": (ao.Int8DynamicActivationInt8WeightConfig(), CT),
    "int4": (ao.IntxWeightOnlyConfig(torch.int4, ao.PerGroup(32)), CT),
    "int4 asymmetric": (ao.IntxWeightOnlyConfig(torch.int4, ao.PerGroup(32), ASYMMETRIC), "awq"),
}


def values_of(tensor):
    if isinstance(tensor, ao.IntxUnpackedToInt8Tensor):  # which decodes only to the model's type
        parts = tensor.qdata, tensor.block_size, tensor.scale, tensor.zero_point
        return ao.dequantize_affine(*parts, torch.int8, output_dtype=torch.float32).numpy()
    return tensor.dequantize(torch.float32).numpy()


def save_flat(folder, tensors, config=None):
    folder.mkdir()
    flat, metadata = flatten_tensor_state_dict(tensors)
    save_file({name: part.contiguous() for name, part in flat.items()}, folder / "model.safetensors", metadata)
    if config:
        (folder / "config.json").write_text(json.dumps(config | {"quantization_config": {"quant_method": "torchao"}}))
    return folder


def decoded_by_it(make):
    return lambda dense: (tensor := make(dense), values_of(tensor))


def nvfp4(dense, **options):
    return NVFP4Tensor.to_nvfp4(dense, per_tensor_scale=torch.tensor(2.0**-12), **options)


def static_int8(dense, **options):
    inputs = QuantizeTensorToInt8Kwargs(ao.PerTensor())
    static = {"act_quant_scale": torch.full((1, 1), 0.05), "act_quant_zero_point": torch.zeros(1, 1, dtype=torch.int8)}
    return ao.Int8Tensor.from_hp(dense, ao.PerRow(), act_quant_kwargs=inputs, **static, **options)


def smoothed_int8(dense):
    factors = 2.0 ** (torch.arange(dense.shape[1]) % 3 - 1)
    tensor = ao.Int8Tensor.from_hp(dense / factors, ao.PerRow(), act_pre_scale=factors)
    return tensor, torch.nn.functional.linear(torch.eye(len(factors)), tensor).T.numpy()


# torchao packs INT4 only on a GPU. These take its codes and values, and place the codes as those kernels' source does.


def with_middles(dense, size):
    block = (1, size)
    scales, middles = quant_primitives._choose_qparams_affine_tinygemm(dense, ASYMMETRIC, block, torch.int32, 0, 15)
    codes = quant_primitives._quantize_affine_tinygemm(dense, block, scales, middles, torch.int32, 0, 15)
    values = quant_primitives._dequantize_affine_tinygemm(codes, block, scales, middles, torch.int32, 0, 15)
    return codes, scales.view(len(dense), -1), middles.view(len(dense), -1), values.numpy()


def int4_in_bytes(dense):
    codes, scales, middles, values = with_middles(dense, 32)
    nibbles = (codes - 8) & 15
    pairs = (nibbles[:, ::2] | nibbles[:, 1::2] << 4).to(torch.int8)
    return ao.Int4Tensor(pairs, scales.T, middles.T, [1, 32], dense.shape), values


def int4_in_tiles(dense):
    rows, cols = dense.shape
    codes, scales, middles, values = with_middles(torch.nn.functional.pad(dense, (0, -cols % 1024, 0, -rows % 8)), 64)
    words = torch.zeros(len(codes) // 8, codes.shape[1] // 128, 32, 4, dtype=torch.int32)
    for thread, word, place in np.ndindex(32, 4, 8):
        column = 32 * word + 2 * (thread % 4) + (0, 8, 16, 24, 1, 9, 17, 25)[place]
        words[:, :, thread, word] |= codes[thread // 4 :: 8, column::128] << 4 * place
    pairs = pack_tinygemm_scales_and_zeros(scales, middles)
    return ao.Int4TilePackedTo4dTensor(words, pairs, [1, 64], dense.shape), values[:rows, :cols]


def int4_in_words(dense):
    plain = ao.IntxUnpackedToInt8Tensor.from_hp(dense, (1, 32), torch.int4, mapping_type=ASYMMETRIC)
    codes = plain.qdata.to(torch.uint8) + 8
    words = (codes[:, ::2] | codes[:, 1::2] << 4).view(torch.int32)
    return ao.Int4PlainInt32Tensor(words, plain.scale.T, plain.zero_point.T + 8, [1, 32], dense.shape), values_of(plain)


def intx(bits):
    return lambda dense: ao.IntxUnpackedToInt8Tensor.from_hp(dense, (1, 32), bits, mapping_type=ASYMMETRIC)


SUBCLASSES = {
    "fp8 tensor": (lambda dense: ao.Float8Tensor.from_hp(dense, granularity=ao.PerTensor()), CT),
    "fp8 blocks": (lambda dense: ao.Float8Tensor.from_hp(dense, granularity=ao.PerBlock((128, 128))), CT),
    "e5m2": (lambda dense: ao.Float8Tensor.from_hp(dense, torch.float8_e5m2), None),
    "static int8": (static_int8, CT),
    "int3": (intx(torch.int3), None),
    "mxfp8": (lambda dense: MXTensor.to_mx(dense, FP8, act_quant_kwargs=QuantizeTensorToMXKwargs()), CT),
    "mxfp6": (lambda dense: MXTensor.to_mx(dense, "fp6_e2m3"), CT),
    "mxfp4 swizzled": (lambda dense: MXTensor.to_mx(dense, FP4, is_swizzled_scales=True), CT),
    "nvfp4": (lambda dense: nvfp4(dense, act_quant_kwargs=QuantizeTensorToNVFP4Kwargs()), CT),
    "nvfp4 swizzled": (lambda dense: nvfp4(dense, is_swizzled_scales=True), "modelopt"),
    "nvfp4 with one level": (NVFP4Tensor.to_nvfp4, CT),
}
MAKERS = {name: (decoded_by_it(make), target) for name, (make, target) in SUBCLASSES.items()}
MAKERS |= {"smoothed": (smoothed_int8, None), "int4 in bytes": (int4_in_bytes, None)}
MAKERS |= {"int4 in tiles": (int4_in_tiles, None), "int4 in words": (int4_in_words, "awq")}


@pytest.mark.parametrize("kind", CONFIGS)
def test_every_command_takes_what_transformers_saved(tmp_path, kind):
    (config, target), source = CONFIGS[kind], save_llama(tmp_path / "src")
    settings = transformers.TorchAoConfig(config)
    model = transformers.AutoModelForCausalLM.from_pretrained(source, quantization_config=settings)
    model.save_pretrained(tmp_path / "theirs", max_shard_size="100KB")
    expected = {name: values_of(held) for name, held in model.named_parameters() if "_proj" in name}
    assert_every_command_works(source, tmp_path / "theirs", expected, "torchao", target)


@pytest.mark.parametrize("kind", MAKERS)
def test_every_command_takes_each_subclass(tmp_path, kind):
    (make, target), source = MAKERS[kind], save_llama(tmp_path / "src")
    tensors, expected = {name: to_torch(dense) for name, dense in stored(source).items()}, {}
    for name in [name for name in tensors if "_proj" in name]:
        tensors[name], expected[name] = make(tensors[name])
    theirs = save_flat(tmp_path / "theirs", tensors, llama_config())
    assert_every_command_works(source, theirs, expected, "torchao", target)


def fp8_by(granularity):
    return decoded_by_it(lambda dense: ao.Float8Tensor.from_hp(dense, granularity=granularity))


@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (fp8_by(ao.PerRow()), (3, 96, 64)),
        (fp8_by(ao.PerRow(1)), (3, 96, 64)),
        (fp8_by(ao.PerTensor()), (3, 96, 64)),
        (fp8_by(ao.PerTensor()), (4, 6, 3, 3)),
        (MAKERS["mxfp4 swizzled"][0], (2200, 1056)),
        (MAKERS["nvfp4 swizzled"][0], (2, 128, 64)),
        (MAKERS["nvfp4 swizzled"][0], (200, 80)),
        (int4_in_tiles, (13, 1088)),
        *((decoded_by_it(intx(getattr(torch, f"int{bits}"))), (24, 64)) for bits in (1, 2, 5, 6, 7, 8)),
    ],
)
def test_stacks_padding_and_odd_blocks(tmp_path, make, shape):
    tensor, values = make(to_torch(weight(*shape)))
    theirs = save_flat(tmp_path / "theirs", {"a.b": tensor})
    assert_values(theirs, {"a.b": values})
    nc.dequantize_checkpoint(theirs, tmp_path / "out", dtype="float32", max_memory="1MB")
    assert_values(tmp_path / "out", {"a.b": values})


def without_its_description(tensors, metadata):
    metadata.clear()


def without_its_scale(tensors, metadata):
    del tensors["a._weight_scale"]


def with_too_few_scales(tensors, metadata):
    tensors["a._weight_scale"] = tensors["a._weight_scale"][:5]


def of_a_later_version(tensors, metadata):
    metadata["a.weight"] = metadata["a.weight"].replace("Float8Tensor", "Float3Tensor")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (without_its_description, "no file's header describes them"),
        (without_its_scale, r"a\._weight_scale: This tensor is missing"),
        (with_too_few_scales, r"a\._weight_scale: It is F32 \[5, 1\]"),
        (of_a_later_version, "torchao's Float3Tensor, which narrowcast cannot read"),
    ],
)
def test_what_cannot_be_read_is_named(tmp_path, change, message):
    tensors, metadata = flatten_tensor_state_dict({"a.weight": ao.Float8Tensor.from_hp(to_torch(weight(32, 64)))})
    change(tensors, metadata)
    save_file(tensors, tmp_path / "model.safetensors", metadata)
    with pytest.raises(nc.NarrowcastError, match=message):
        nc.inspect_checkpoint(tmp_path)


def test_the_tiles_of_rocm_are_not_taken_for_cudas(tmp_path):
    config = ao.Int4WeightOnlyConfig(int4_packing_format="tile_packed_to_4d", int4_tile_packed_ntile=16)
    theirs = save_flat(tmp_path / "theirs", {"a.weight": int4_in_tiles(to_torch(weight(16, 128)))[0]})
    (theirs / "config.json").write_text(
        json.dumps({"quantization_config": transformers.TorchAoConfig(config).to_dict()})
    )
    with pytest.raises(nc.NarrowcastError, match="tiles of ROCm"):
        nc.inspect_checkpoint(theirs)
