"""Products whose left operand is zeros with a masked write, which skip what the mask leaves out."""

import re

import pytest
import torch
from torch.export import Dim

from ..harness.support import command, compiled, on, saved


def cropped(mask, source, right):
    lines = source.new_zeros(mask.shape)
    lines[mask] = source
    return lines[..., 2:-1, 3:-2].flatten(-2).to(right.dtype) @ right.mT


def scattered(mask, source, right):
    left = source.new_zeros(mask.shape).masked_scatter(mask, source)
    return left.flatten(-2)[..., : right.shape[-1]].to(right.dtype) @ right.mT.contiguous()


def masks(rows, height, width):
    row, line = torch.arange(rows)[:, None, None], torch.arange(height)[:, None]
    noise = torch.rand(2, rows, height, width)
    corners = torch.zeros_like(noise, dtype=torch.bool)
    corners[0, 0, 2, 3] = corners[1, -1, -2, -3] = corners[1, 127, 9, -3] = True
    yield (noise < 0.3) & ((line - row * height // rows).abs() < 3)
    yield (noise < 0.3) & (row % 256 >= 128) & (line > height // 2)
    yield noise < 0.001
    yield corners


def operands(mask, columns=40, dtype=torch.float16):
    depth = (mask.shape[-2] - 3) * (mask.shape[-1] - 5)
    return mask, torch.randn(int(mask.sum())), torch.randn(2, columns, depth, dtype=dtype) / 8


def assert_close(got, want):
    torch.testing.assert_close(got.cpu(), want, rtol=4e-3, atol=4e-3, equal_nan=True)


@pytest.mark.parametrize("function", [cropped, scattered])
@pytest.mark.parametrize("dynamic", [False, True])
def test_both_spellings_get_ranges_of_k(function, dynamic, tmp_path):
    args = operands(next(masks(300, 30, 42)))
    sizes = dict.fromkeys([1, 2, 3], Dim.AUTO), {0: Dim.AUTO}, {2: Dim.AUTO}
    source = saved(function, args, tmp_path / "m.pt2", dynamic_shapes=sizes if dynamic else None)
    target = "--device", "cuda", "--arch", "sm_90", "--no-tune"
    done = command("compile", source, "-o", tmp_path / "m.fly", *target, "--stages")
    assert done.returncode == 0
    assert re.search(r"= contraction<K ranges>", done.stdout)


@pytest.mark.parametrize("function", [cropped, scattered])
@pytest.mark.parametrize("dtype, columns", [(torch.float16, 40), (torch.float32, 1100)], ids=str)
def test_any_mask_gives_eagers_product(function, dtype, columns, device):
    fast = compiled(function, dynamic=True)
    for shape in [(300, 30, 42), (129, 19, 150)][: 1 if device == "cpu" else 2]:
        # This leaves NaN wherever a later call must not read.
        full, source, right = operands(torch.ones(2, *shape, dtype=torch.bool), columns, dtype)
        assert fast(*on(device, (full, source * torch.nan, right))).isnan().all()
        for mask in masks(*shape):
            args = operands(mask, columns, dtype)
            assert_close(fast(*on(device, args)), function(*args))


@pytest.mark.parametrize("columns", [200, 1100])
def test_zero_times_infinity_is_still_nan(columns, device):
    mask, source, right = operands(next(masks(300, 30, 42)), columns)
    right[0, 5, -1], right[1, -1, 0] = torch.inf, torch.nan
    args = mask, source, right
    assert_close(compiled(cropped)(*on(device, args)), cropped(*args))
