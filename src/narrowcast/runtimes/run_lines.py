"""How each runtime is told to load a checkpoint, for model cards."""

import shlex
from collections.abc import Mapping
from pathlib import PurePath
from typing import Any

HUB_LIBRARIES = ("gguf", "mlx")  # layouts that the hub knows as a card's library_name
# `{model}` is a repository or a folder, and `{file}` the weights in it.
_RUN_LINES = {
    "vLLM": "vllm serve {model}",
    "SGLang": "python -m sglang.launch_server --model-path {model}",
    "vllm-ascend": "vllm serve {model} --quantization ascend",
    "vllm-omni": "vllm serve {model} --omni",
    "MLX": "mlx_lm.generate --model {model} --prompt Hello",
    "llama.cpp": "llama-server -m {file}",
    "transformers": 'python -c "import sys, transformers; transformers.{kind}.from_pretrained(sys.argv[1])" {model}',
    "diffusers": 'python -c "import sys, diffusers; diffusers.{kind}.from_pretrained(sys.argv[1])" {model}',
    "ComfyUI": "cp {file} ComfyUI/models/{shelf}/",
    "ComfyUI-GGUF": "cp {file} ComfyUI/models/{shelf}/",
    "LightX2V": "# in its config, give dit_quantized_ckpt as {model}",
}
_FROM_GGUF = {
    "transformers": 'python -c "import sys, transformers; '
    'transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1], gguf_file=sys.argv[2])" {model} {file}',
    "diffusers": 'python -c "import sys, diffusers; '
    'diffusers.{kind}.from_single_file(sys.argv[1], quantization_config=diffusers.GGUFQuantizationConfig())" {file}',
}


def run_line(runtime: str, model: str, document: Mapping[str, Any], kind: str, is_encoder: bool) -> str:
    """`kind` is the class that a library loads it as."""
    weights = [name for name in document["files"] if name.endswith((".safetensors", ".gguf"))]
    weights.sort(key=lambda name: not name.endswith(".gguf"))  # a pipeline's other parts are copied as they are
    file = PurePath(document["model_file"]).name if document["model_file"] else next(iter(weights), "")
    line = _RUN_LINES.get(runtime, "# give it {model}")
    if file.endswith(".gguf"):
        line = _FROM_GGUF.get(runtime, line)
    shelf = "text_encoders" if is_encoder else "diffusion_models"
    line = line.format(model=shlex.quote(model), file=shlex.quote(file), kind=kind, shelf=shelf)
    if runtime == "llama.cpp" and document["projector_file"]:
        line += f" --mmproj {shlex.quote(PurePath(document['projector_file']).name)}"
    return line
