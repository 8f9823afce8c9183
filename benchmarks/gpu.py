"""Quantizing, decoding, comparing, multiplying and calibrating on a CUDA device, beside torchao and transformers."""

import copy
import functools
import importlib.metadata
import json
import statistics
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from typing import Any
from unittest import mock

import numpy as np
from setting import MissingInputError, Setting
from timing import table

import narrowcast as nc
from narrowcast.codec.encode import tensor_scales
from narrowcast.codec.scale_rules import Encoding
from narrowcast.formats.registry import FORMATS

SHAPE = (28672, 8192)  # a projection of Llama-3-70B: 470 MB in BF16, far more than any cache
TOKENS = (1, 4096)
PRODUCTS = [("fp8-channel", "dynamic"), ("fp8-tensor", "static"), ("fp8-block", "dynamic"), ("nvfp4", "none")]
ROUNDED_INPUTS = [("fp8-block", "dynamic"), ("int8-channel", "dynamic"), ("mxfp4", "dynamic"), ("nvfp4", "static")]
# Two layers of Llama-3.2-1B.
CALIBRATED = {"hidden_size": 2048, "intermediate_size": 8192, "num_attention_heads": 32, "num_key_value_heads": 8}
CALIBRATED |= {"num_hidden_layers": 2, "vocab_size": 4096}
WINDOWS, LENGTH = 32, 512

Work = Callable[[], Any]


def on_device(setting: Setting) -> str:
    import torch

    if not torch.cuda.is_available():
        raise MissingInputError("torch finds no CUDA device")
    try:
        versions = [f"{name} {importlib.metadata.version(name)}" for name in ("torchao", "transformers")]
    except importlib.metadata.PackageNotFoundError as error:
        raise MissingInputError(f"{error.name} is not installed") from None
    torch.manual_seed(0)
    weight = torch.randn(SHAPE, dtype=torch.bfloat16, device="cuda") * 0.02
    with torch.no_grad():
        rate = 2 * weight.nbytes / _take_turns({"copy": _copy(weight)}, setting)["copy"]
        machine = f"{torch.cuda.get_device_name()}, with torch {torch.__version__}, {', '.join(versions)}."
        parts = [f"{machine} The copy moves {rate / 1e12:.2f} TB/s."]
        parts += [measure(weight, setting) for measure in (formats, peers, rounded_inputs, products)]
    return "\n\n".join([*parts, calibration(setting)])


def formats(weight: Any, setting: Setting) -> str:
    import torch

    from narrowcast.torch import measure_error

    rows = []
    for name, format in FORMATS.items():
        if format.rotation or (format.is_fitted and name not in ("q4_k", "q6_k", "iq4_xs")):
            continue
        layer = _layer(weight, name)
        work = {"decode": partial(layer.dequantize, torch.bfloat16), "compare": partial(measure_error, weight, layer)}
        if not format.is_fitted:
            for rule in ("max", Encoding.of(format).scale_rule):
                work[rule] = partial(_quantize, weight, name, rule)
        took = _take_turns(work | {"copy": _copy(weight)}, setting)
        moved = weight.nbytes + sum(part.nbytes for part in layer.parameters())
        cells = {job: f"{moved / took[job] / (2 * weight.nbytes / took['copy']):.2f}" for job in work}
        rows.append([f"`{name}`", *(cells.get(job, "") for job in ("max", "search", "decode", "compare"))])
    return table(["Rate / copy's", "Quantizing, `max`", "Quantizing, `search`", "Decoding", "`measure_error`"], rows)


def peers(weight: Any, setting: Setting) -> str:
    import torch

    from narrowcast.torch import measure_error

    def compare(decode: Callable[[Any], Any], theirs: Any) -> tuple[float, float]:
        errors = (weight.float() - decode(theirs)).abs()
        return float(errors.max()), float(errors.mean())

    rows = []
    for name, peer, quantize, decode in _peers():
        layer, theirs = _layer(weight, name), quantize(weight)
        work = {
            "quantize": partial(_quantize, weight, name, "max"),
            "their quantize": partial(quantize, weight),
            "decode": partial(layer.dequantize, torch.bfloat16),
            "their decode": partial(decode, theirs),
            "compare": partial(measure_error, weight, layer),
            "their compare": partial(compare, decode, theirs),
        }
        took = _take_turns(work, setting)
        ratios = [f"{took[f'their {job}'] / took[job]:.1f}" for job in ("quantize", "decode", "compare")]
        rows.append([f"`{name}`", peer, f"{took['quantize'] * 1e3:.2f}", *ratios])
    return table(["Format", "Against", "Our quantizing, ms", "Times as fast", "Decoding", "Comparing"], rows)


def _peers() -> list[tuple[str, str, Callable[[Any], Any], Callable[[Any], Any]]]:
    """A format, a library, how that quantizes a weight, and how it decodes the result to BF16."""
    import torch
    from torchao.prototype.mx_formats.mx_tensor import MXTensor
    from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor, per_tensor_amax_to_scale
    from torchao.quantization import Float8Tensor, PerBlock, PerRow, PerTensor
    from transformers import FineGrainedFP8Config
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

    def to_nvfp4(weight: Any) -> Any:
        return NVFP4Tensor.to_nvfp4(weight, per_tensor_scale=per_tensor_amax_to_scale(weight.abs().max()))

    def decode(tensor: Any) -> Any:
        return tensor.dequantize(torch.bfloat16)

    def from_blocks(parts: dict[str, Any]) -> Any:
        return Fp8Dequantize(quantizer)._dequantize_one(*parts.values(), torch.bfloat16)

    quantizer = SimpleNamespace(quantization_config=FineGrainedFP8Config())
    return [
        ("fp8-channel", "torchao", partial(Float8Tensor.from_hp, granularity=PerRow()), decode),
        ("fp8-tensor", "torchao", partial(Float8Tensor.from_hp, granularity=PerTensor()), decode),
        ("fp8-block", "torchao", partial(Float8Tensor.from_hp, granularity=PerBlock([128, 128])), decode),
        ("fp8-block", "transformers", lambda weight: Fp8Quantize(quantizer).convert({"a.weight": weight}), from_blocks),
        ("mxfp8", "torchao", partial(MXTensor.to_mx, elem_dtype=torch.float8_e4m3fn), decode),
        ("mxfp4", "torchao", partial(MXTensor.to_mx, elem_dtype=torch.float4_e2m1fn_x2), decode),
        ("nvfp4", "torchao", to_nvfp4, decode),
    ]


def rounded_inputs(inputs: Any, setting: Setting) -> str:
    from narrowcast.torch.layers.input_rounding import InputRounding

    def rounded(rounding: InputRounding) -> Any:
        return rounding.simulate(inputs, scale if rounding.static else None, False).to(inputs.dtype)

    rows, scale = [], inputs.abs().max().float().reshape(1, 1) / (448 * 6)
    for name, activations in ROUNDED_INPUTS:
        rounding = InputRounding.of(FORMATS[name], activations, None)
        work = partial(rounded, rounding)
        took = _take_turns({"ours": work, "copy": _copy(inputs)}, setting)
        rows.append([f"`{name}`, {activations}", f"{took['copy'] / took['ours']:.2f}"])
    return table(["Rounding inputs for", "Rate / copy's"], rows)


def products(weight: Any, setting: Setting) -> str:
    import torch
    from torchao import quantization as ao

    dense = torch.nn.Linear(*reversed(SHAPE), bias=False, device="meta")
    dense.weight = torch.nn.Parameter(weight, requires_grad=False)
    layers = {"bfloat16": dense}
    for name, activations in PRODUCTS:
        layers[f"`{name}`, activations {activations}"] = _layer(weight, name, activations)
    blocks = [ao.PerBlock([1, 128]), ao.PerBlock([128, 128])]
    for label, granularity in {"rows": ao.PerRow(), "tensor": ao.PerTensor(), "blocks": blocks}.items():
        model = torch.nn.Sequential(copy.deepcopy(dense))
        ao.quantize_(model, ao.Float8DynamicActivationFloat8WeightConfig(granularity=granularity))
        layers[f"torchao's FP8 by {label}, dynamic"] = model

    rows, header = [[name] for name in layers], ["Layer"]
    for tokens in TOKENS:
        inputs = torch.randn(tokens, SHAPE[1], dtype=weight.dtype, device=weight.device)
        took = _take_turns({name: partial(layer, inputs) for name, layer in layers.items()}, setting)
        header += [f"{tokens} token{'s' * (tokens > 1)}, ms", "Times as fast"]
        for row in rows:
            row += [f"{took[row[0]] * 1e3:.2f}", f"{took['bfloat16'] / took[row[0]]:.2f}"]
    return table(header, rows)


def calibration(setting: Setting) -> str:
    import torch
    import transformers

    def calibrate(name: str, level: str, windows: int) -> float:
        options = {"calibration_level": level, "calibration_windows": windows, "calibration_length": LENGTH}
        start = time.perf_counter()
        nc.quantize_checkpoint(source, setting.work / name, "nvfp4", calibrate=text, threads=setting.threads, **options)
        return time.perf_counter() - start

    source, text = setting.work / "two-layers", setting.work / "ids.jsonl"
    with torch.device("cuda"):
        config = transformers.LlamaConfig(**CALIBRATED)
        transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(source)
    ids = torch.randint(config.vocab_size, (WINDOWS, LENGTH))
    text.write_text("".join(json.dumps({"input_ids": row}) + "\n" for row in ids.tolist()))
    calibrate("warm-up", "feedback", 2)
    rows = []
    for level in ("search", "feedback"):
        on_gpu = calibrate(f"gpu-{level}", level, WINDOWS)
        with mock.patch.object(torch.cuda, "is_available", lambda: False):
            on_cpu = calibrate(f"cpu-{level}", level, WINDOWS)
        rows.append([f"`{level}`", f"{on_gpu:.1f}", f"{on_cpu:.1f}", f"{on_cpu / on_gpu:.1f}"])
    alone = f"{setting.threads} CPU threads alone"
    return table(["Calibration level", "With the GPU, seconds", alone, "Times as fast"], rows)


def _quantize(weight: Any, name: str, rule: str) -> Any:
    """As `quantize_model` does for each matrix: a tensor-wide scale takes a pass of its own."""
    from narrowcast.torch import device_codec

    encoding, scale = _encoding(name, rule), None
    if encoding.format.has_tensor_scale:
        largest = np.full((1, 1), float(weight.abs().amax()), np.float32)
        (scale,) = tensor_scales([0], lambda _: encoding, lambda groups, look: [[look(0, largest)] for _ in groups])
    return device_codec.quantize(weight, encoding, scale)


@functools.cache
def _encoding(name: str, rule: str) -> Encoding:
    return Encoding.of(FORMATS[name], rule)


def _layer(weight: Any, name: str, activations: str = "none") -> Any:
    from narrowcast.torch import QuantLinear

    if FORMATS[name].is_fitted:
        quantized = nc.quantize(weight, name, scale_rule="max")
    else:
        quantized = _quantize(weight, name, "max").numpy()
    if activations == "static":
        quantized = replace(quantized, input_scale=np.full((1, 1), 5 / 448, np.float32))
    return QuantLinear(quantized, activations=activations).to(weight.device)


def _copy(tensor: Any) -> Work:
    return partial(tensor.new_empty(tensor.shape).copy_, tensor)


def _take_turns(contenders: dict[str, Work], setting: Setting) -> dict[str, float]:
    """Median seconds for each call, Python's part included. A turn is several calls, and then a wait for the device."""
    import torch

    calls, seconds = 5, {name: [] for name in contenders}
    for _ in range(5 * setting.rounds + 1):
        for name, work in contenders.items():
            torch.cuda.synchronize()
            start = time.perf_counter()
            for _ in range(calls):
                work()
            torch.cuda.synchronize()
            seconds[name].append((time.perf_counter() - start) / calls)
    return {name: statistics.median(times[1:]) for name, times in seconds.items()}
