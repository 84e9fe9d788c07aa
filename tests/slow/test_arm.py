"""Files for each Arm level, compiled here and run by the aarch64 runtime under qemu-user."""

import inspect
import subprocess

import flyback
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file

from benchmarks.formats import FORMATS
from workloads import NAMES, build
from workloads.judge import Judge

from ..harness.native import ROOT
from ..harness.support import Function
from ..rewrite.test_formats import Layers, exact_linear, whole

# The oldest processor that has each level, so that an instruction from above it traps.
PROCESSORS = {"neon": "cortex-a72", "neon_dot": "neoverse-n1", "neon_i8mm": "max,sve=off"}


def server(fly, processor):
    words = ["qemu-aarch64", "-L", "/usr/aarch64-linux-gnu", "-cpu", processor]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    return subprocess.Popen([*words, ROOT / "build/arm/serve", fly], text=True, **pipes)


@pytest.fixture(params=PROCESSORS)
def emulated(request, tmp_path):
    """Exports a model. The result calls it, and gives a list of its outputs."""
    started = []

    def export(model, args, names=None, **how):
        fly, inputs, outputs = (tmp_path / name for name in ("model.fly", "inputs", "outputs"))
        flyback.export(model, args, fly, arch=request.param, **how)
        started.append(process := server(fly, PROCESSORS[request.param]))

        def call(*args):
            keys = names or inspect.signature(model.forward).parameters
            save_file({key: x.contiguous() for key, x in zip(keys, args, strict=True)}, inputs)
            print(inputs, outputs, file=process.stdin, flush=True)
            assert process.stdout.readline(), process.communicate()
            found = load_file(outputs)
            return [found[f"output_{i}"].clone() for i in range(len(found))]

        return call

    yield export
    for process in started:
        process.communicate()


@pytest.mark.parametrize("name", NAMES)
def test_workloads(name, emulated):
    model, calls = build(name, "tiny")
    calls = [call for call in calls if call[0].shape == calls[0][0].shape]
    judge = Judge(name, model, calls)
    judge.examine(emulated(model, calls[0]))
    # A safetensors file holds no strides.
    assert set(judge.verdict()["faults"]) <= {"shape, dtype or strides"}, judge.verdict()


def test_formats_are_exact(emulated):
    layers = Layers([make(72, 384) for make in list(FORMATS.values())[1:]])
    inputs = whole(2, 384), whole(19, 384)
    got = emulated(layers, inputs, ["inputs_0", "inputs_1"])(*inputs)
    layers.linear = exact_linear
    pairs = zip(got, layers(*inputs), strict=True)
    assert [i for i, pair in enumerate(pairs) if not torch.equal(*pair)] == []


def test_int8_gemms_are_exact(emulated):
    def gemms(a, b):
        return torch._int_mm(a, b.T), torch._int_mm(a[:3], b.T), torch._int_mm(a[:, :70], b[:70])

    a, b = (torch.randint(-128, 128, (rows, 1100), dtype=torch.int8) for rows in (21, 70))
    a[0], b[0] = -128, -128
    assert all(map(torch.equal, emulated(Function(gemms), (a, b))(a, b), gemms(a, b)))


def test_convolutions_and_attention(emulated):
    def layers(x, dense, depthwise):
        y = F.conv2d(F.conv2d(x, dense, padding=1).relu(), depthwise, padding=1, groups=64)
        heads = F.max_pool2d(y, 2).flatten(2).mT.unflatten(2, (2, 32)).transpose(1, 2)
        return y, F.scaled_dot_product_attention(heads, heads, heads, is_causal=True)

    args = torch.randn(1, 64, 14, 14), torch.randn(64, 64, 3, 3) / 24, torch.randn(64, 1, 3, 3) / 3
    got = emulated(Function(layers), args)(*args)
    torch.testing.assert_close(got, list(layers(*args)), rtol=1e-4, atol=1e-4)


def test_missing_instructions_are_named(tmp_path):
    flyback.export(torch.nn.ReLU(), (torch.ones(4),), tmp_path / "m.fly", arch="neon_i8mm")
    _, errors = server(tmp_path / "m.fly", PROCESSORS["neon_dot"]).communicate()
    assert "is for neon_i8mm, but this processor lacks I8MM" in errors
