"""Quantize with AutoRound's default 200 steps a block: SOURCE OUT TEXT PRESET, with a preset of llmcompressor."""

import os
import shutil
import sys
from pathlib import Path

os.environ["HF_HUB_OFFLINE"] = "1"  # it is given all that it needs

import torch
from auto_round import AutoRound
from auto_round.data_type import nvfp
from transformers import AutoModelForCausalLM, AutoTokenizer

WINDOWS, LENGTH = 32, 512
# Its settings, and what it writes. "fake" is the decoded weights, which it can write for every scheme.
PRESETS = {
    "NVFP4A16": ({"scheme": {"bits": 4, "group_size": 16, "data_type": "nv_fp", "act_bits": 16}}, "fake"),
    "NVFP4": ({"scheme": "NVFP4"}, "llm_compressor"),
    "MXFP4A16": ({"scheme": {"bits": 4, "group_size": 32, "data_type": "mx_fp", "act_bits": 16}}, "fake"),
    "W4A16": ({"scheme": "W4A16", "group_size": 64}, "fake"),
}


def main(source: str, out: str, text: str, preset: str) -> None:
    model, tokenizer = AutoModelForCausalLM.from_pretrained(source, dtype="auto"), AutoTokenizer.from_pretrained(source)
    ids = torch.tensor(tokenizer(Path(text).read_text()).input_ids[: WINDOWS * LENGTH]).view(-1, 1, LENGTH)
    settings, kind = PRESETS[preset]
    if preset == "NVFP4":  # it compiles nothing under static activations, and then spends hours rounding them
        torch._dynamo.config.recompile_limit = 64
        nvfp.ref_nvfp4_quant = torch.compile(nvfp.ref_nvfp4_quant, dynamic=False)
    data = {"dataset": list(ids), "nsamples": len(ids), "seqlen": LENGTH}
    amp = model.dtype == torch.bfloat16  # or it would run a float16 model in bfloat16, which Pythia does not bear
    tuner = AutoRound(model, tokenizer, device_map="cpu", enable_torch_compile=True, amp=amp, **data, **settings)
    tuner.quantize_and_save(scratch := f"{out}-all", format=kind)
    # It may write into a folder of its own naming.
    shutil.move(next(Path(scratch).rglob("config.json")).parent, out)
    shutil.rmtree(scratch, ignore_errors=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
