import os
from pathlib import Path

import pytest
import torch
from huggingface_hub import snapshot_download
from hypothesis import HealthCheck, settings

from narrowcast import kernels
from narrowcast.formats.registry import FORMATS
from narrowcast.layouts.registry import LAYOUTS
from narrowcast.models.families import FAMILIES
from narrowcast.models.gguf.table import ARCHITECTURES
from narrowcast.runtimes.judge import RUNTIMES

from support import SMOLLM2

if "PYTEST_XDIST_WORKER" in os.environ:  # torch's idle threads spin, on cores that the other worker needs
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(params=list(kernels.AVAILABLE))
def each_kernels(request, monkeypatch):
    """Runs the test once for each instruction set this processor has, and for the NumPy definition."""
    monkeypatch.setenv("NARROWCAST_KERNELS", request.param)
    return kernels.active()


@pytest.fixture(autouse=True)
def _forget_additions_to_the_tables():
    tables = [FORMATS, LAYOUTS, FAMILIES, ARCHITECTURES, RUNTIMES, *(runtime.rules for runtime in RUNTIMES.values())]
    lengths = [len(table) for table in tables]
    yield
    for table, length in zip(tables, lengths, strict=True):
        while len(table) > length:
            table.popitem() if isinstance(table, dict) else table.pop()


@pytest.fixture(scope="session")
def smollm2():
    try:
        return Path(snapshot_download(SMOLLM2, allow_patterns=["*.json", "*.txt", "model.safetensors"]))
    except OSError as error:
        pytest.skip(f"{SMOLLM2} cannot be downloaded: {error}")
