"""What published AWQ and GPTQ checkpoints need beyond their tables."""
