"""Each way to install, into an empty environment outside the checkout, runs the README's main job."""

import os
import platform
import re
import shutil
import subprocess
import sys

import pytest

from support import ROOT, SMOLLM2, file_bytes, quantized_names, save_llama

release = pytest.mark.skipif(not os.environ.get("NARROWCAST_RELEASE"), reason="NARROWCAST_RELEASE is not set")
CROSS_COMPILER, EMULATOR = "aarch64-linux-gnu-g++", "qemu-x86_64"


def run(*command, cwd=None):
    inherited = {key: value for key, value in os.environ.items() if not key.startswith(("NARROWCAST", "PYTHONPATH"))}
    done = subprocess.run(list(map(str, command)), cwd=cwd, env=inherited, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    return done.stdout


def install(what, folder):
    run(sys.executable, "-m", "venv", folder / "environment")
    run(folder / "environment/bin/pip", "install", what, cwd=folder)
    return folder / "environment/bin"


def assert_runs_the_main_job(programs, folder):
    (job,) = re.findall(rf"narrowcast (quantize {SMOLLM2} out .*)", (ROOT / "README.md").read_text())
    assert "Loads in" in run(programs / "narrowcast", *job.split(), cwd=folder)
    assert len(quantized_names(folder / "out")) == 210
    run(programs / "narrowcast", "diff", SMOLLM2, "out", cwd=folder)
    assert "torch" not in run(programs / "pip", "freeze")


@pytest.fixture(scope="module")
def distributions(tmp_path_factory):
    """The wheel is built from the sdist."""
    folder = tmp_path_factory.mktemp("dist")
    run(sys.executable, "-m", "build", "--outdir", folder, ROOT, cwd=folder)
    return {path.suffix: path for path in folder.iterdir()}


@pytest.fixture(scope="module")
def from_wheel(distributions, tmp_path_factory):
    return install(distributions[".whl"], tmp_path_factory.mktemp("wheel"))


@pytest.mark.usefixtures("smollm2")
def test_the_wheel(from_wheel, tmp_path):
    assert_runs_the_main_job(from_wheel, tmp_path)


@release
@pytest.mark.usefixtures("smollm2")
def test_the_sdist(distributions, tmp_path):
    assert_runs_the_main_job(install(distributions[".gz"], tmp_path), tmp_path)


@release
@pytest.mark.usefixtures("smollm2")
def test_a_git_url(tmp_path):
    assert_runs_the_main_job(install(f"git+{ROOT.as_uri()}", tmp_path), tmp_path)


@pytest.mark.skipif(platform.machine() != "x86_64" or not shutil.which(EMULATOR), reason=f"needs {EMULATOR} on x86-64")
def test_the_wheel_gives_the_same_bytes_without_avx(from_wheel, tmp_path):
    here = [from_wheel / "python", "-m", "narrowcast"]
    # A setting that forces this processor's code on NumPy's BLAS must not reach the older one.
    old = [EMULATOR, "-cpu", "Nehalem", "-U", "OPENBLAS_CORETYPE", *here]
    assert "baseline kernels" in run(*old, "--version")
    source = save_llama(tmp_path / "source")
    for name, program in {"old": old, "here": here}.items():
        run(*program, "quantize", source, tmp_path / name, "--format", "nvfp4")
    assert file_bytes(tmp_path / "old") == file_bytes(tmp_path / "here")
    run(*old, "diff", source, tmp_path / "old")


@release
@pytest.mark.skipif(not shutil.which(CROSS_COMPILER), reason=f"{CROSS_COMPILER} is not installed")
@pytest.mark.parametrize("source", sorted(ROOT.glob("native/*/kernels.cpp")), ids=lambda path: path.parent.name)
def test_the_kernels_compile_for_aarch64(source, tmp_path):
    flags = ["-std=c++17", "-O3", "-ffp-contract=off", "-Wall", "-Wextra", "-Werror", "-DNARROWCAST_TARGET=baseline"]
    run(CROSS_COMPILER, *flags, "-c", source, "-o", tmp_path / "kernels.o")
    assert (tmp_path / "kernels.o").read_bytes()[18] == 183  # the ELF header's number for AArch64
