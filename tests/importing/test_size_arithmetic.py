"""Numbers that a model works out from its sizes, and results whose accuracy depends on a size."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from ..harness import comparison
from ..harness.support import compiled
from ..harness.sweep import PASSED


@pytest.mark.parametrize("route", ["compile", "export"])
def test_pythons_arithmetic_on_a_size(route, device):
    def numbers(x):
        n = x.shape[0]
        values = [24 // (n - 1), (3 - n) // 2, (n + 7) & ~7, n | 5, math.trunc((5 - n) * 0.3)]
        values += [math.trunc(n * 0.1 * 3), round(n * 0.35), math.trunc(n**0.5), math.ceil(n / 3)]
        return torch.stack([x + value for value in values])

    calls = [(torch.zeros(n, dtype=torch.int64),) for n in (7, 3, 10, 30, 90, 700)]
    assert comparison.judge(numbers, calls, route, device, "cpu") == PASSED


def test_a_size_from_floats_is_not_read_from_the_device():
    stages = {}
    fast = compiled(lambda x: x[: math.trunc(len(x) * 0.3)] * 2, True, observe=stages.setdefault)
    assert fast(torch.ones(10)).tolist() == [2] * 3
    assert "read " not in stages["program"]


def test_an_index_divided_by_a_size_that_may_be_zero(device):
    calls = [(torch.arange(3.0 * n).view(3, n) ** 2,) for n in (5, 3, 9)]
    verdict = comparison.judge(lambda x: x.diff().flatten()[:5], calls, "compile", device, "cpu")
    assert verdict == PASSED


def test_long_sums_after_a_short_example(device):
    fast = compiled(lambda x: (x.cumsum(0), x.sum()), dynamic=True)
    fast(torch.rand(100, device=device))
    x = torch.full((2_000_000,), 0.0275)
    running, total = fast(x.to(device))
    assert_close(running.cpu(), x.cumsum(0), rtol=1e-5, atol=0)
    assert_close(total.cpu(), x.double().sum().float(), rtol=1e-5, atol=0)


@pytest.mark.parametrize("mode", ["nearest", "nearest-exact"])
@pytest.mark.parametrize("route", comparison.ROUTES)
def test_nearest_samples_follow_the_given_factor(route, mode, device):
    def resized(*images):
        return [F.interpolate(x, scale_factor=f, mode=mode) for x in images for f in (2.2, 1.2)]

    shapes = [(1, 2, 4), (1, 1, 4, 3), (1, 1, 4, 130), (1, 1, 4, 3, 2)]
    images = tuple(torch.arange(float(math.prod(shape))).view(shape) for shape in shapes)
    # Each device's kernels have their own rule.
    images = tuple(image.to(device) for image in images)
    assert comparison.judge(resized, [images], route, device) == PASSED


@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
def test_a_byte_image_is_resized_to_the_same_bytes(mode, device):
    def resized(x):
        smooth = F.interpolate(x, (5, 7), mode=mode, antialias=True)
        return F.interpolate(x, (6, 31), mode=mode), smooth

    image = torch.randint(0, 256, (1, 3, 13, 17), dtype=torch.uint8)
    assert_close(compiled(resized)(image.to(device)), resized(image), check_device=False)
