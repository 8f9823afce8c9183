#!/usr/bin/env bash
# Makes an environment for the judges of vLLM and vllm-omni in the given folder.
# It borrows torch and narrowcast from the active one.
set -euo pipefail

folder=$1
python -m venv "$folder"
own=$("$folder/bin/python" -c 'import site; print(site.getsitepackages()[0])')
python -c "import site; print('import site; site.addsitedir(%r)' % site.getsitepackages()[0])" > "$own/project.pth"
"$folder/bin/pip" install --quiet cachetools cbor2 pyzmq blake3 aiohttp openai-harmony openai prometheus_client \
    py-cpuinfo pybase64 fastapi uvloop einops
# With their dependencies, these would bring CUDA's gigabytes.
"$folder/bin/pip" install --quiet --no-deps 'vllm==0.35.*' torchvision==0.28.0 llguidance xgrammar apache-tvm-ffi \
    partial-json-parser mistral_common pydantic-extra-types jsonschema jsonschema-specifications referencing rpds-py \
    tiktoken pycountry
# Apart from the rest, so that vLLM's own judge does not find it as a plugin.
"$folder/bin/pip" install --quiet --no-deps --target "$folder/omni" 'vllm-omni==0.30.*' aenum cache-dit==1.5.0 \
    prettytable wcwidth janus
