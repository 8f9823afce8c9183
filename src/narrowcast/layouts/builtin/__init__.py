"""The safetensors layouts. Each module here is found and imported by the registry."""
