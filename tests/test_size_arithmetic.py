"""Numbers that a model works out from its sizes, and results whose accuracy depends on a size."""

import math

import pytest
import torch
from torch.testing import assert_close

from . import comparison
from .support import compiled
from .sweep import PASSED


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
