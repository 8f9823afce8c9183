"""The quantizers that transformers and diffusers call."""
