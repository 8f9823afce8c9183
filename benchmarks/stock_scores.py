"""KL divergence in stock transformers, which decodes each checkpoint and rounds its activations as it declares.

As a script: SOURCE CHECKPOINT TEXT... prints a figure for each text.
"""

import sys
from pathlib import Path

WINDOWS, LENGTH = 8, 512


def divergences(source: Path, checkpoint: Path, texts: list[Path]) -> list[float]:
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(source)
    original = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    model = AutoModelForCausalLM.from_pretrained(checkpoint, dtype=torch.bfloat16)
    with torch.no_grad():
        model(torch.tensor([[0]]))  # its first call decodes the weights
    torch.nn.Module.float(model)
    scores = []
    for text in texts:
        ids = tokenizer(text.read_text(), return_tensors="pt", verbose=False).input_ids[0, : WINDOWS * LENGTH]
        total = 0.0
        with torch.no_grad():
            for window in ids.view(WINDOWS, 1, LENGTH):
                expected, actual = (own(window, use_cache=False).logits.log_softmax(-1) for own in (original, model))
                total += float((expected.exp() * (expected - actual)).sum(-1).mean())
        scores.append(total / WINDOWS)
    return scores


if __name__ == "__main__":
    source, checkpoint, *texts = map(Path, sys.argv[1:])
    print(*(f"{score:.4f}" for score in divergences(source, checkpoint, texts)))
