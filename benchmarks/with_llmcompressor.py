"""Quantize with llmcompressor: SOURCE OUT TEXT "PRESET METHOD+METHOD..." REPORT. The report gets the seconds taken."""

import json
import sys
import time
from pathlib import Path

import torch
from compressed_tensors.quantization import preset_name_to_scheme
from datasets import Dataset
from llmcompressor import oneshot
from llmcompressor.modifiers.gptq import GPTQModifier
from llmcompressor.modifiers.quantization import QuantizationModifier
from llmcompressor.modifiers.transform.awq import AWQMapping, AWQModifier
from llmcompressor.modifiers.transform.smoothquant import SmoothQuantModifier
from transformers import AutoModelForCausalLM, AutoTokenizer

WINDOWS, LENGTH = 32, 512
INT4_GROUP = 64  # SmolLM2's width is no multiple of 128
# It has no mappings for these architectures: a norm, and the layers that read it.
MAPPINGS = {
    "granitemoehybrid": {
        "re:.*input_layernorm$": ["re:.*q_proj$", "re:.*k_proj$", "re:.*v_proj$"],
        "re:.*post_attention_layernorm$": ["re:.*input_linear$"],
    },
    "gpt_neox": {
        "re:.*input_layernorm$": ["re:.*query_key_value$"],
        "re:.*post_attention_layernorm$": ["re:.*dense_h_to_4h$"],
    },
}


def modifiers(preset: str, methods: list[str], model_type: str) -> list:
    scheme, steps = preset_name_to_scheme(preset, ["Linear"]), []
    if preset == "W4A16":
        scheme.weights.group_size = INT4_GROUP
    if "search" in methods:
        scheme.weights.observer = "nvfp4_expanded_imatrix" if preset.startswith("NVFP4") else "imatrix_mse"
    pairs = MAPPINGS.get(model_type, {}).items()
    if "awq" in methods:
        steps.append(AWQModifier(mappings=[AWQMapping(*pair) for pair in pairs] or None))
    if "smoothquant" in methods:
        steps.append(SmoothQuantModifier(mappings=[[readers, norm] for norm, readers in pairs] or None))
    last = GPTQModifier if "gptq" in methods else QuantizationModifier
    return [*steps, last(config_groups={"group_0": scheme}, ignore=["lm_head"])]


def main(source: str, out: str, text: str, recipe: str, report: str) -> None:
    preset, _, methods = recipe.partition(" ")
    if not torch.accelerator.is_available():  # its AWQ pins memory, which fails without one
        torch.Tensor.pin_memory = lambda tensor: tensor
    start = time.perf_counter()
    model, tokenizer = AutoModelForCausalLM.from_pretrained(source, dtype="auto"), AutoTokenizer.from_pretrained(source)
    if model.dtype != torch.bfloat16 or not torch.cpu._is_avx512_bf16_supported():
        model.float()  # ten times as fast as a type that the processor lacks
    data = {}
    if methods:
        ids = torch.tensor(tokenizer(Path(text).read_text()).input_ids[: WINDOWS * LENGTH]).view(-1, LENGTH)
        rows = Dataset.from_dict({"input_ids": ids.tolist(), "attention_mask": torch.ones_like(ids).tolist()})
        data = {"dataset": rows, "num_calibration_samples": len(ids), "max_seq_length": LENGTH}
    steps = modifiers(preset, methods.split("+"), model.config.model_type)
    oneshot(model=model, processor=tokenizer, recipe=steps, **data)
    model.save_pretrained(out, save_compressed=True)
    Path(report).write_text(str(time.perf_counter() - start))
    # It lists Pythia's head by its name in the file, and transformers then makes a random quantized one.
    config = json.loads((path := Path(out, "config.json")).read_text())
    config["quantization_config"]["ignore"].append("lm_head")
    path.write_text(json.dumps(config))


if __name__ == "__main__":
    main(*sys.argv[1:])
