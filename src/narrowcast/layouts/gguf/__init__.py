"""GGUF, as llama.cpp loads language models and ComfyUI-GGUF loads diffusion models."""
