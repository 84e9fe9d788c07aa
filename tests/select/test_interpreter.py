"""The values of sm_90's graphs and schedules, which the interpreter gives without a GPU."""

import pytest
import torch
import torch.fx.experimental._config as symbolic_config

from benchmarks.spellings import SPELLINGS
from workloads import NAMES, build
from workloads.judge import Judge

from .. import random_programs
from ..harness.support import assert_matches_eager, compiled
from . import test_bands, test_select

BF16 = torch.bfloat16


@pytest.fixture(params=random_programs.INTERPRETED)
def interpreted(request):
    return {"interpret": request.param, "arch": "sm_90"}


@pytest.mark.parametrize("name", NAMES)
def test_workloads(name, interpreted):
    model, calls = build(name, "tiny")
    judge = Judge(name, model, calls)
    with symbolic_config.patch(use_duck_shape=False):
        judge.examine(compiled(model, name == "local_attention", freeze=True, **interpreted))
    assert judge.verdict()["faults"] == [], judge.verdict()


@pytest.mark.parametrize("seed", range(100, 112))
def test_random_programs(seed):
    verdict = random_programs.trial(seed, random_programs.INTERPRETED[seed % 2])
    assert verdict.kind == "passed", verdict.detail


@pytest.mark.parametrize(
    "function", [test_select.windowed, test_select.late_and_padded, test_select.with_log_sum_exp]
)
def test_attention(function, interpreted):
    assert_matches_eager(function, *torch.randn(3, 1, 2, 90, 8, dtype=BF16), **interpreted)


def test_ranges_of_k(interpreted):
    mask, source, right = test_bands.operands(next(test_bands.masks(140, 19, 42)), columns=4)
    args = mask[:1], source[: int(mask[0].sum())], right[:1]
    stages = {}
    fast = compiled(test_bands.cropped, observe=stages.__setitem__, **interpreted)
    test_bands.assert_close(fast(*args), test_bands.cropped(*args))
    assert "contraction<K ranges>" in stages["select"]


def test_w4a8_in_each_variant(interpreted):
    layer = SPELLINGS["8da4w"](256, 16, 128)
    fast = compiled(layer, dynamic=True, freeze=True, **interpreted)
    for rows in 3, 16, 17:
        x = torch.randn(rows, 256, dtype=BF16)
        got, want = fast(x).float(), layer(x).float()
        assert (got - want).norm() < 0.01 * want.norm()


def test_an_index_out_of_range_is_reported(interpreted):
    with pytest.raises(RuntimeError, match="out of range"):
        compiled(lambda x, i: x[i], **interpreted)(torch.ones(4), torch.tensor([4]))
