"""What every benchmark is given."""

import functools
import os
import shutil
from dataclasses import dataclass
from pathlib import Path
from pydoc_data.topics import topics

from synthetic import llama_shaped

DOCS = Path(__file__).parents[1] / "docs"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
GRANITE = "ibm-granite/granite-4.0-350m"
PYTHIA = "EleutherAI/pythia-70m"


@dataclass
class Setting:
    work: Path
    threads: int
    rounds: int
    source: Path | None
    calibration_text: Path | None
    evaluation_text: Path | None
    rows: str = ""

    @functools.cached_property
    def checkpoint(self) -> Path:
        if self.source is None:
            llama_shaped(self.work / "source")
            os.sync()
        return self.source or self.work / "source"

    @functools.cached_property
    def prose(self) -> Path:
        """Text of another kind than the calibration text: Python's language reference."""
        chapters = ("execmodel", "objects", "naming", "import", "try", "calls")
        (self.work / "prose.txt").write_text("\n".join(topics[name] for name in chapters))
        return self.work / "prose.txt"

    @functools.cached_property
    def code(self) -> Path:
        return Path(shutil.__file__)

    @functools.cached_property
    def smollm2(self) -> Path:
        return downloaded(SMOLLM2)


def downloaded(name: str) -> Path:
    from huggingface_hub import snapshot_download

    return Path(snapshot_download(name, allow_patterns=["*.json", "*.txt", "*.jinja", "model.safetensors"]))


class MissingInputError(Exception):
    """A benchmark lacks a program or a file, and is left as it was last measured."""
