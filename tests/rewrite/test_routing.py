"""A layer of experts with its router. Its numbers are small, so each result is exact."""

import re

import pytest
import torch

from benchmarks.experts import SPELLINGS, Experts

from ..harness.support import compiled


class Exact(Experts):
    def __init__(self, spelling, name="int8"):
        super().__init__(name, 8, 2, 64, 32, spelling)

    def route(self, logits):
        return logits.topk(self.chosen)

    def activate(self, both):
        gate, up = both.chunk(2, -1)
        return gate.sign() * (up > 0)


def inputs(tokens):
    logits = torch.stack([torch.randperm(8) for _ in range(tokens)]) - 5.0
    return torch.randint(-2, 3, (tokens, 64)).bfloat16(), logits


def on_a_model_of_the_gpu(function, *args):
    """The result, and the heading of each kernel."""
    stages = {}
    options = {"interpret": "schedule", "arch": "sm_90", "observe": stages.__setitem__}
    result = compiled(function, freeze=True, **options)(*args)
    return result, re.findall(r"(?m)^\w+ \d.*", stages["schedule"])


def test_few_tokens_reach_the_same_kernels_in_both_spellings():
    args, found = inputs(2), []
    for layer in map(Exact, SPELLINGS):
        got, kernels = on_a_model_of_the_gpu(layer, *args)
        assert torch.equal(got, layer(*args))
        found.append(kernels)
    assert found[0] == found[1]


def by_scatter(order):
    inverse = torch.empty_like(order)
    inverse[order] = torch.arange(len(order))
    return inverse


@pytest.mark.parametrize(
    "inverse_of, row_scales, keeps_sort",
    [
        (by_scatter, lambda ids: ids, False),
        (torch.argsort, lambda ids: ids.clamp(max=3), False),
        (torch.argsort, lambda ids: torch.arange(len(ids)), True),
        (lambda order: order, lambda ids: ids, True),
    ],
)
def test_a_sort_is_dropped_only_if_it_changes_nothing(inverse_of, row_scales, keeps_sort):
    weights = torch.randint(-2, 3, (8, 16, 64)).bfloat16()

    def layer(x, logits):
        ids, order = logits.topk(2).indices.flatten().sort(stable=True)
        ends = (ids <= torch.arange(8)[:, None]).sum(1).int()
        rows = torch._grouped_mm(x[order // 2], weights.mT, ends)
        return (rows.float() * row_scales(ids)[:, None])[inverse_of(order)]

    args = inputs(3)
    got, kernels = on_a_model_of_the_gpu(layer, *args)
    assert torch.equal(got, layer(*args))
    assert ("contraction 6 x 1 x 16" not in kernels) == keeps_sort


@pytest.mark.cuda
@pytest.mark.parametrize("name, tokens", [("bf16", 1), ("mxfp4", 3), ("mxfp4", 3000)])
@pytest.mark.parametrize("spelling", SPELLINGS)
def test_routed_experts_on_a_gpu(spelling, name, tokens):
    layer, args = Exact(spelling, name), inputs(tokens)
    want = layer(*args)
    assert torch.equal(compiled(layer.cuda(), freeze=True)(*(a.cuda() for a in args)).cpu(), want)
