"""converter.py SOURCE FOLDER...: llama.cpp's converter makes FOLDER.gguf, in BF16 and with no tokenizer.

A process of its own, since the converter needs the gguf package of its source tree.
"""

import json
import os
import sys
import tempfile
from pathlib import Path


def convert(folder, staging):
    import gguf
    from conversion import ModelBase, ModelType, get_model_architecture, get_model_class
    from safetensors import safe_open

    for file in folder.iterdir():
        (staging / file.name).symlink_to(file)
    config = ModelBase.load_hparams(staging, False)
    text = config.get("text_config") or config
    # Gemma's embedding is cut to the size of the vocabulary.
    vocabulary = {"model": {"vocab": list(range(text["vocab_size"]))}, "added_tokens": []}
    (staging / "tokenizer.json").write_text(json.dumps(vocabulary))

    # It knows UMT5 only with its decoder, and converts the encoder as it does T5's.
    architecture = get_model_architecture(config, ModelType.TEXT).replace("UMT5Encoder", "T5Encoder")
    model_class, options = get_model_class(architecture), {}
    names = safe_open(folder / "model.safetensors", "pt").keys()
    model_class.no_mtp = not any("eh_proj" in name or name.startswith("mtp.") for name in names)
    if text["model_type"] == "nemotron_h":  # with transformers' defaults added, each would be taken to have experts
        options["hparams"] = json.loads((folder / "config.json").read_text())
    model = model_class(staging, gguf.LlamaFileType.MOSTLY_BF16, Path(f"{folder}.gguf"), eager=True, **options)
    model.write()


def main(source, *folders):
    os.environ["HF_HUB_OFFLINE"] = "1"
    sys.path[:1] = [source, f"{source}/gguf-py"]
    from conversion.base import ModelBase, TextModel

    TextModel.prepare_metadata = ModelBase.prepare_metadata  # all but the tokenizer
    for folder in map(Path, folders):
        with tempfile.TemporaryDirectory() as staging:
            try:
                convert(folder.resolve(), Path(staging))
            except Exception as error:
                print(f"{folder.name}: the converter fails: {error!r}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
