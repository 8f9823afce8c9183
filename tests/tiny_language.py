"""Tiny language models and token ids, for the tests that calibrate and score."""

import tokenizers
import torch
import transformers

SMALL = {"calibration_windows": 8, "calibration_length": 64}
IDS = torch.randint(64, (8, 64), generator=torch.Generator().manual_seed(0))
COMMON = {"vocab_size": 64, "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "pad_token_id": 0}
COMMON |= {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 32, "bos_token_id": 1, "eos_token_id": 2}


def save_model(folder, kind, **settings):
    """A setting of `...` is left out."""
    torch.manual_seed(0)
    settings = {key: value for key, value in (COMMON | settings).items() if value is not ...}
    config = transformers.AutoConfig.for_model(kind, **settings)
    transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    return folder


def load(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def save_with_tokenizer(folder, **settings):
    """A Llama that llama.cpp can load too, with one token for each byte."""
    sizes = {"vocab_size": 256, "hidden_size": 256, "intermediate_size": 512, "head_dim": 64, "num_attention_heads": 4}
    save_model(folder, "llama", **sizes | settings)
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({byte: number for number, byte in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    return folder
