"""A build of llama.cpp, made to give its outputs for token ids."""

import os
import re
import subprocess
from pathlib import Path

import numpy as np

SOURCE_VARIABLE = "NARROWCAST_LLAMA_CPP_SOURCE"


class NotRunError(Exception):
    pass


class Build:
    def __init__(self, programs, folder):
        """`programs` holds llama-perplexity. One that was built and not installed needs its source's headers."""
        programs = Path(programs).resolve()
        libraries = programs if list(programs.glob("libllama.*")) else programs.parent / "lib"
        headers = [programs.parent / "include"]
        if not (headers[0] / "llama.h").exists():
            headers = [Path(os.environ[SOURCE_VARIABLE], part) for part in ("include", "ggml/include")]
        said = subprocess.run([programs / "llama-perplexity", "--version"], capture_output=True, text=True, check=True)
        found = re.search(r"version:.*?\b([0-9a-f]{7})", said.stdout + said.stderr)
        assert found, f"{programs} does not know its commit. Build it with -DLLAMA_BUILD_COMMIT."
        self.version = found[1]
        self.runner = Path(folder, f"runner-{self.version}")
        if not self.runner.exists():
            command = [os.environ.get("CXX", "c++"), "-std=c++17", "-w", Path(__file__).with_name("runner.cpp")]
            command += [f"-I{path}" for path in headers] + [f'-DBACKENDS="{programs}"', "-o", self.runner]
            command += [f"-L{libraries}", f"-Wl,-rpath,{libraries}", "-lllama", "-lggml", "-lggml-base"]
            subprocess.run(command, check=True)

    def run(self, path, ids, states=False):
        out = Path(path).with_suffix(".out")
        command = [self.runner, path, out, "states" if states else "logits", *map(str, ids)]
        result = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=120)
        if result.returncode:
            complaints = re.findall(r".*(?:error|ASSERT|failed).*", result.stderr)
            raise NotRunError(complaints[0][:200] if complaints else f"status {result.returncode}")
        return np.fromfile(out, np.float32).reshape(len(ids), -1)
