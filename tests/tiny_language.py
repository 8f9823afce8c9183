"""Tiny language models and token ids, for the tests that calibrate and score."""

import torch
import transformers

SMALL = {"calibration_windows": 8, "calibration_length": 64}
IDS = torch.randint(64, (8, 64), generator=torch.Generator().manual_seed(0))
COMMON = {"vocab_size": 64, "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "pad_token_id": 0}
COMMON |= {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 32, "bos_token_id": 1, "eos_token_id": 2}


def save_model(folder, kind, **settings):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **COMMON | settings)
    transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    return folder


def load(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
