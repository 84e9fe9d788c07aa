"""One compilation for many sizes: its results, its variants and its errors."""

import random
import re

import flyback
import pytest
import torch
import torch.fx.experimental._config as symbolic_config
import torch.nn.functional as F
from torch.export import Dim

from workloads.local_attention import LocalAttention, frame

from ..harness.support import as_on_a_gpu, command, compiled, on, saved

FRAME_AXES = [dict.fromkeys(axes, Dim.AUTO) for axes in ([3, 4], [3], [3], [2, 3, 4], [3])]


@pytest.mark.parametrize("route", ["torch.compile", "file"])
def test_one_compilation_serves_fifty_frames(route, device, tmp_path):
    with torch.device(device):
        model, example = LocalAttention(16), frame(9, 11, 16)
    if route == "file":
        flyback.export(model, example, tmp_path / "m.fly", dynamic_shapes=FRAME_AXES, tune=False)
        fast = flyback.load(tmp_path / "m.fly")
    else:
        fast = compiled(model, dynamic=True, freeze=True)
        with symbolic_config.patch(use_duck_shape=False):
            fast(*example)
    sizes = random.Random(0).sample([(h, w) for h in range(2, 19) for w in range(3, 23)], 47)
    with torch.compiler.set_stance("fail_on_recompile"):
        for height, width in [(2, 3), (16, 16), *sizes, (60, 107)]:
            with torch.device(device):
                call = frame(height, width, 16)
            torch.testing.assert_close(fast(*call), model(*call), rtol=4e-3, atol=4e-3)


@pytest.mark.parametrize("share", [0.002, 0.5, 1.0])
def test_any_mask_gives_eagers_answer(share, device):
    def put(base, mask, values):
        base = base.clone()
        base[mask] = values
        return base[1:, 2:-1].half()

    fast = compiled(put, dynamic=True)
    for shape in [(301, 333), (67, 1024)]:
        mask = torch.rand(shape) < share
        args = torch.randn(shape), mask, torch.randn(int(mask.sum()))
        assert torch.equal(fast(*on(device, args)).cpu(), put(*args))


@pytest.mark.parametrize("dtype", [torch.bool, torch.float16])
def test_long_rows_with_any_padding(dtype, device):
    fast = compiled(lambda x: (x.flatten() != 0).sum(), dynamic=True)
    for rows, length, pitch in [(33, 1031, 1088), (7, 1500, 1501), (300, 5, 9)]:
        held = torch.ones(rows, pitch, dtype=dtype, device=device)
        held[:, :length] = torch.rand(rows, length, device=device) < 0.5
        assert fast(held[:, :length]) == held[:, :length].count_nonzero()


def test_sizes_that_a_reshape_fixes_are_static_whatever_the_strides():
    stages = {}
    fast = compiled(lambda x: x.reshape(15, -1).softmax(0), dynamic=True, observe=stages.setdefault)
    x = torch.randn(3, 5, 64)[..., :41]
    torch.testing.assert_close(fast(x), x.reshape(15, -1).softmax(0))
    assert re.match(r"rows \w+ x 15\n", stages["schedule"])


def layer(x, weight):
    return F.linear(F.layer_norm(x, x.shape[-1:]), weight).relu()


def ranged(tmp_path, device):
    args = on(device, (torch.randn(40, 1024).half(), torch.randn(1024, 1024).half() / 32))
    sizes = {0: Dim("rows", min=1, max=128)}, None
    return saved(layer, args, tmp_path / "m.pt2", dynamic_shapes=sizes), args[1]


def test_a_declared_range_gets_a_variant_for_each_doubling(tmp_path):
    source, _ = ranged(tmp_path, "cpu")
    target = "--device", "cuda", "--arch", "sm_90", "--no-tune"
    stages = command("compile", source, "-o", tmp_path / "m.fly", *target, "--stages").stdout
    assert stages.count("== program\n") == 4  # Up to 16, 32, 64 and 128 rows.
    assert "SkinnyGemm" in stages
    assert 'Index = long long;\n#include "cuda' not in stages


def test_rows_far_longer_than_the_first_get_a_variant(device):
    stages = []
    fast = compiled(
        lambda x: x.softmax(-1),
        dynamic=True,
        observe=lambda stage, _: stages.append(stage),
        **as_on_a_gpu(device),
    )
    for length in 20, 2048, 2049, 9000:
        x = torch.randn(3, length)
        torch.testing.assert_close(fast(x.to(device)).cpu(), x.softmax(-1))
    assert stages.count("select") == 2


def test_sizes_with_no_range_get_narrow_and_wide_indices(tmp_path):
    source = saved(
        LocalAttention(16), frame(9, 11, 16), tmp_path / "m.pt2", dynamic_shapes=FRAME_AXES
    )
    target = "--device", "cuda", "--arch", "sm_90", "--no-tune"
    stages = command("compile", source, "-o", tmp_path / "m.fly", *target, "--stages").stdout
    for index in ("int", "long long"):
        assert f'Index = {index};\n#include "cuda/common.h"' in stages


def test_each_variant_is_correct_and_the_range_is_checked(device, tmp_path):
    source, weight = ranged(tmp_path, device)
    assert command("compile", source, "-o", tmp_path / "m.fly", "--no-tune").returncode == 0
    program = flyback.load(tmp_path / "m.fly")
    for rows in (2, 16, 17, 32, 33, 64, 65, 128, 3):
        x = torch.randn(rows, 1024, device=device).half()
        torch.testing.assert_close(program(x, weight), layer(x, weight), rtol=4e-3, atol=4e-3)
    message = "dimension 0 of the input 'x' must be from 1 to 128, but is 129"
    with pytest.raises(flyback.Error, match=message):
        program(x.repeat(43, 1), weight)


def test_tensors_past_two_to_the_31_elements(device):
    def edges(x):
        return x[:, -1] + x[:, 0], x[-1].flip(0), x.sum(1, dtype=torch.int32)

    fast = compiled(edges, dynamic=True)
    for shape in [(5, 7), (1025, (1 << 21) + 1)]:
        x = torch.ones(shape, dtype=torch.int8, device=device)
        x[-1, -3:] = torch.tensor([2, 3, 4])
        ends, last, sums = fast(x)
        assert ends.tolist() == [2] * (shape[0] - 1) + [5]
        assert last[:4].tolist() == [4, 3, 2, 1]
        assert sums.tolist() == [shape[1]] * (shape[0] - 1) + [shape[1] + 6]
