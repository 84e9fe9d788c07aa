"""uint16, uint32 and uint64, whose upper half no signed type of their width holds."""

import flyback
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from ..harness.support import command, compiled, saved

pytestmark = pytest.mark.parametrize("name", ["uint16", "uint32", "uint64"])


def numbers(name):
    most = np.iinfo(name).max
    drawn = np.random.default_rng(0).integers(0, most, 59, name, endpoint=True)
    return np.concatenate([np.array([most, 0, most // 2, most // 2 + 1, 1], name), drawn])


def test_operators_match_numpy(name, device):
    def function(x, y):
        casts = x.double(), x.long(), x.to(torch.uint8), (x.double() / 2).to(x.dtype)
        bits = x ^ y, x.view(torch.uint8), (x ^ y).view(torch.int16)
        return *casts, *bits, x * y, x == y, x < y, x // (y | 1), x.max(), x.sort().values

    x = numbers(name)
    y = np.roll(x, 4)
    casts = x.astype("f8"), x.astype("i8"), x.astype("u1"), (x.astype("f8") / 2).astype(name)
    bits = x ^ y, x.view("u1"), (x ^ y).view("i2")
    wanted = *casts, *bits, x * y, x == y, x < y, x // (y | 1), x.max(), np.sort(x)
    found = compiled(function)(torch.from_numpy(x).to(device), torch.from_numpy(y).to(device))
    for got, want in zip(found, wanted, strict=True):
        np.testing.assert_array_equal(got.cpu().numpy(), want, strict=True)


def test_the_largest_literals(name, route):
    most, x = int(np.iinfo(name).max), torch.from_numpy(numbers(name))

    def function(x):
        return x ^ (most - 2), x == most, torch.full_like(x, most).double()

    torch.testing.assert_close(route(function, x)(x), function(x), rtol=0, atol=0)


def test_files_hold_them_as_inputs_weights_and_outputs(name, tmp_path):
    class Mask(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.key = torch.nn.Buffer(torch.from_numpy(numbers(name)[::-1].copy()))

        def forward(self, x):
            return x ^ self.key

    model, x = Mask(), torch.from_numpy(numbers(name))
    fly, given, result = (tmp_path / file for file in ("m.fly", "in.st", "out.st"))
    if name == "uint16":  # PyTorch 2.11 cannot save the wider two.
        command("compile", saved(model, (x,), tmp_path / "m.pt2"), "-o", fly).check_returncode()
    else:
        flyback.export(model, (x,), fly)
    save_file({"x": x}, given)
    command("run", fly, "-i", given, "-o", result).check_returncode()
    assert torch.equal(load_file(result)["output_0"], model(x))
    np.testing.assert_array_equal(flyback.load(fly)(x.numpy()), model(x).numpy(), strict=True)
