"""Flyback as a user gets it: in a new environment outside the checkout.

The git URL installs the last commit, and the wheel the working tree.
"""

import importlib.metadata
import os
import sys

import pytest
import torch

from ..harness import ledger
from ..harness.native import ROOT, build_project, output_of

WITHOUT_TORCH = """
import importlib.util, sys, flyback, numpy
assert importlib.util.find_spec("torch") is None and flyback.__file__.startswith(sys.prefix)
print(flyback.load(sys.argv[1])(numpy.array([1, 2]))[0][0])
"""
BY_BOTH_ROUTES = """
import torch
from safetensors.torch import load_file, save_file
from workloads import build
from workloads.judge import Judge
import subprocess

def from_the_command_line(image):
    save_file({"image": image}, "in")
    subprocess.run(["flyback", "run", "vit.fly", "-i", "in", "-o", "out"], check=True)
    return load_file("out")["output_0"].clone()

with torch.no_grad():
    model, calls = build("vit", "tiny")
    torch.export.save(torch.export.export(model, calls[0]), "vit.pt2")
    subprocess.run(["flyback", "compile", "vit.pt2", "-o", "vit.fly"], check=True)
    fast = torch.compile(model, backend="flyback", options={"fallback": False})
    for engine in (fast, from_the_command_line):
        judge = Judge("vit", model, calls)
        judge.examine(engine)
        assert judge.verdict()["faults"] == []
"""


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_a_new_environment(source, tmp_path, monkeypatch):
    prefix = tmp_path / "an environment"
    python, program = prefix / "bin" / "python", prefix / "bin" / "flyback"
    output_of(sys.executable, "-m", "venv", prefix)
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("PYTHONPATH", raising=False)
    monkeypatch.setenv("PATH", f"{prefix}/bin:{os.defpath}")
    monkeypatch.setenv("FLYBACK_CACHE_DIR", str(tmp_path / "cache"))
    # With these, ccache knows the sources again wherever they are.
    monkeypatch.setenv("CMAKE_CXX_COMPILER_LAUNCHER", "ccache")
    monkeypatch.setenv("CCACHE_BASEDIR", "/")
    monkeypatch.setenv("SKBUILD_BUILD_DIR", "build/wheel")
    if source == "wheel":
        output_of(python, "-m", "pip", "wheel", "--no-deps", ROOT)
        output_of(python, "-m", "pip", "install", *tmp_path.glob("flyback-*.whl"))
    else:
        output_of(python, "-m", "pip", "install", f"git+{ROOT.as_uri()}")

    total = float(output_of(python, "-c", WITHOUT_TORCH, ledger.VERSION_1))
    assert total == pytest.approx(ledger.Ledger()(torch.tensor([1, 2]))[0][0].item(), abs=1e-3)
    typed = "import flyback; reveal_type(flyback.load('m').entries); flyback.synchronize()"
    checked = output_of(sys.executable, "-m", "mypy", "--python-executable", python, "-c", typed)
    assert "list[" in checked
    output_of(build_project("tests/runtime", tmp_path, prefix=prefix) / "api", ledger.VERSION_1, 1)

    wanted = [f"torch=={importlib.metadata.version('torch')}", "safetensors"]
    output_of(sys.executable, "-m", "uv", "pip", "install", "--python", python, *wanted)
    (tmp_path / "workloads").symlink_to(ROOT / "workloads")
    output_of(python, "-c", BY_BOTH_ROUTES)

    log = {"LD_DEBUG": "files", "LD_DEBUG_OUTPUT": str(tmp_path / "loaded")}
    how = ["--device", "cuda", "--arch", "sm_80", "--no-tune"]
    output_of(program, "compile", "vit.pt2", "-o", "cuda.fly", *how, env=os.environ | log)
    lines = [line for file in tmp_path.glob("loaded.*") for line in file.read_text().splitlines()]
    (loaded,) = [line for line in lines if "calling init" in line and "libnvrtc.so" in line]
    assert str(prefix) in loaded
