"""The judges of diffusers, vllm-omni and LightX2V. `python -m judges.servers.sweep --help` says how to run them."""
