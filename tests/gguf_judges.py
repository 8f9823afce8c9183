"""llama.cpp's converter and tokenizer as judges. Run as a program, this is the converter's side."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

SOURCE = os.environ.get("NARROWCAST_LLAMA_CPP_SOURCE")
needs_converter = pytest.mark.skipif(not SOURCE, reason="NARROWCAST_LLAMA_CPP_SOURCE names no llama.cpp source tree")
needs_llama_cpp = pytest.mark.skipif(not shutil.which("llama-tokenize"), reason="llama.cpp is not on PATH")

HARD_TEXT = (
    "It's 1234567, WE'LL pay $12.50!\n\n  camelCase\tpath/to/x naïve Việt ЖукЖук 日本語のテキスト 한국어 हिन्दी "
    "🙂🚀 x=[1,22,333];\r\n    if (a!=b) {…} ''' ¿qué?   \n end "
)


def run(*command, **environment):
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1"} | environment
    options = {"capture_output": True, "text": True, "errors": "replace", "stdin": subprocess.DEVNULL}
    result = subprocess.run(list(map(str, command)), env=environment, timeout=600, **options)
    assert result.returncode == 0, result.stderr[-3000:]
    return result


def run_to_its_end(words, *command):
    """On a busy machine llama.cpp may exit before its logger has printed, so it is run again if `words` are missing."""
    for _ in range(3):
        result = run(*command)
        if words in result.stdout + result.stderr:
            break
    return result


def convert(*jobs):
    """Each is a folder, an output and `model`, `projector` or `tokenizer`. One process spares importing torch again."""
    run(sys.executable, __file__, json.dumps([list(map(str, job)) for job in jobs]))


def fields(path):
    """A file's metadata, with arrays as lists."""
    from narrowcast.containers.gguf import read_header
    from narrowcast.io.file import SourceFile

    metadata = read_header(SourceFile.local(path))[1]
    return {key: value.tolist() if isinstance(value, np.ndarray) else value for key, value in metadata.items()}


def typed_fields(path, *starts):
    """Some of a file's metadata as it is stored, so that types are compared too."""
    from narrowcast.containers.gguf import stored_metadata
    from narrowcast.io.file import SourceFile

    return {key: value for key, value in stored_metadata(SourceFile.local(path)).items() if key.startswith(starts)}


def write_tokenizer(folder, path):
    """A GGUF file with a folder's tokenizer and no tensors, whatever its architecture. Returns the warnings."""
    from narrowcast.containers.gguf import build_header
    from narrowcast.containers.model_files import ModelFiles
    from narrowcast.io.listing import list_folder
    from narrowcast.layouts.gguf import tokenizer

    source = ModelFiles(str(folder), list_folder(folder))
    source.config = source.document("config.json") or {}
    metadata = tokenizer.tokenizer_metadata(source, source.config.get("text_config", source.config).get("vocab_size"))
    general = {"general.architecture": "llama", "general.name": tokenizer.fitting_name(folder.name, source)}
    path.write_bytes(build_header([], general | metadata)[0])
    return list(tokenizer.tokenizer_warnings(source, metadata))


def token_ids(path, text):
    path.with_suffix(".txt").write_bytes(text.encode())
    arguments = "-f", path.with_suffix(".txt"), "--ids", "--no-escape", "--log-disable"
    return json.loads(run("llama-tokenize", "-m", path, *arguments).stdout)


def _convert_here(jobs):
    sys.path[:0] = [SOURCE, f"{SOURCE}/gguf-py"]
    import gguf
    from conversion import ModelBase, ModelType, get_model_architecture, get_model_class

    for folder, out, what in jobs:
        is_projector = what == "projector"
        kind = ModelType.MMPROJ if is_projector else ModelType.TEXT
        architecture = get_model_architecture(ModelBase.load_hparams(Path(folder), False), kind)
        model = get_model_class(architecture, is_projector)(Path(folder), gguf.LlamaFileType.MOSTLY_BF16, Path(out))
        model.write_vocab() if what == "tokenizer" else model.write()


if __name__ == "__main__":
    _convert_here(json.loads(sys.argv[1]))
