"""torchao's MX and NVFP4 tensors. Their numbers are small, so each result is exact."""

import json
import re

import flyback
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torchao.prototype import mx_formats as mx
from torchao.prototype.mx_formats import inference_workflow
from torchao.quantization import quantize_
from torchao.quantization.quantize_.common import KernelPreference

from benchmarks.formats import BF16, E2M1, E4M3

from ..harness.support import command, compiled, exported

E8M0, FLOAT4 = torch.float8_e8m0fnu, torch.float4_e2m1fn_x2


def mx_config(dtype, kernel=KernelPreference.AUTO):
    return mx.MXDynamicActivationMXWeightConfig(32, dtype, dtype, kernel)


CONFIGS = {
    "mxfp8": mx_config(E4M3),
    "mxfp4": mx_config(FLOAT4),
    "mxfp4 emulated": mx_config(FLOAT4, KernelPreference.EMULATED),
    "nvfp4": mx.NVFP4DynamicActivationNVFP4WeightConfig(False, False),
    "nvfp4 weights": mx.NVFP4WeightOnlyConfig(False),
}


def representable(rows, k):
    """Each 16 are e2m1's numbers, 6 among them, and each 32 share a power of two."""
    numbers = torch.tensor(E2M1)[torch.randint(16, (rows, k))]
    numbers[:, ::16] = 6
    return (
        numbers * torch.exp2(torch.randint(-1, 2, (rows, k // 32))).repeat_interleave(32, 1)
    ).to(BF16)


def quantized_linear(name, device, monkeypatch):
    monkeypatch.setattr(inference_workflow, "is_sm_at_least_100", lambda: True)
    layer, x = nn.Linear(256, 144, bias=False, dtype=BF16), representable(5, 256)
    layer.weight.data = representable(144, 256)
    want = F.linear(x.double(), layer.weight.double()).to(BF16)
    quantize_(layer.requires_grad_(False).to(device), CONFIGS[name])
    return layer, x.to(device), want


@pytest.mark.parametrize("name", CONFIGS)
def test_torchao_configurations_export(name, device, tmp_path, monkeypatch):
    # On a GPU, torch 2.11 miscounts the scales of MXFP4's `scaled_mm`, and cannot trace it.
    layer, x, want = quantized_linear(name, "cpu" if name == "mxfp4" else device, monkeypatch)
    program = exported(layer, (x,), tmp_path, device=device)
    assert torch.equal(program(x.to(device)).cpu(), want)
    listed = json.loads(command("explain", tmp_path / "exported.fly", "--json").stdout)
    assert any(kernel["tile"].startswith(("skinny", "streaming")) for kernel in listed["kernels"])
    assert "not recognised" not in str(listed)


@pytest.mark.parametrize("name", ["mxfp8", "mxfp4 emulated", "nvfp4"])
def test_torchao_configurations_compile(name, device, monkeypatch):
    layer, x, want = quantized_linear(name, device, monkeypatch)
    stages = {}
    assert torch.equal(compiled(layer, freeze=True, observe=stages.__setitem__)(x).cpu(), want)
    assert re.search(r" in 1x(16|32)", stages["select"])


def test_e8m0_is_widened_and_never_taken_for_bytes(device):
    every = torch.arange(256, dtype=torch.uint8, device=device).view(E8M0)
    got = compiled(lambda x: x[1::2].float() + x[::2].float())(every)
    want = every[1::2].float() + every[::2].float()
    torch.testing.assert_close(got, want, rtol=0, atol=0, equal_nan=True)
    for refused in (lambda x: x.float().to(E8M0).float(), lambda x: x.clone()):
        with pytest.raises(Exception, match="e8m0") as raised:
            compiled(refused)(every)
        assert isinstance(getattr(raised.value, "inner_exception", raised.value), flyback.Error)
