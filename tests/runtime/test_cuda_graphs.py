"""Calls inside a CUDA graph that the caller captures."""

import gc

import flyback
import pytest
import torch
from torch.testing import assert_close

from workloads.linears import Int8ActInt4Weight

from ..harness.support import compiled, exported

pytestmark = pytest.mark.cuda


def overwrite_free_memory():
    torch.cuda.empty_cache()
    return [torch.full((size,), torch.nan, device="cuda") for size in (4096, 2**20) * 8]


class Folded(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.w = torch.nn.Parameter(torch.randn(4096))

    def forward(self, x):
        return x + self.w.sin()


def test_replays_draw_what_plain_calls_draw(route):
    def noisy(x):
        return x + torch.rand_like(x), torch.randn_like(x)

    x = torch.zeros(8, device="cuda")
    fast = route(noisy, x)
    fast(x)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        drawn = fast(x), fast(x)
    torch.cuda.manual_seed(5)
    plain = [torch.cat([*fast(x), *fast(x)]) for _ in range(3)]
    torch.cuda.manual_seed(5)
    replayed = [graph.replay() or torch.cat([*drawn[0], *drawn[1]]) for _ in range(3)]
    assert_close(replayed, plain, rtol=0, atol=0)
    assert torch.cat(replayed).unique().numel() == 3 * 32


def test_a_graph_outlives_its_program(tmp_path):
    model, x = Folded().cuda(), torch.randn(4096, device="cuda")
    programs = [exported(model, (x,), tmp_path)]
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = programs[0](x)
        programs.clear()
        gc.collect()
    flyback.synchronize()
    _ = overwrite_free_memory()
    graph.replay()
    assert_close(y, model(x))


def test_a_graph_keeps_the_weights_that_it_captured():
    model, x = Folded().cuda(), torch.randn(4096, device="cuda")
    fast, before = compiled(model, freeze=True), model(x)
    fast(x)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = fast(x)
    model.w.mul_(2)
    assert_close(fast(x), model(x))
    _ = overwrite_free_memory()
    graph.replay()
    assert_close(y, before)


def test_quantized_weights_that_change_just_before_a_capture():
    model = Int8ActInt4Weight(512, 256, 128).cuda()
    args = (torch.randn(4, 512, dtype=torch.bfloat16, device="cuda"),)
    fast = compiled(model, freeze=True)
    before = fast(*args)
    for tensor in model.state_dict().values():
        tensor.copy_(tensor.flip(0))
    graph = torch.cuda.CUDAGraph()
    with pytest.warns(UserWarning, match="each replay packs"), torch.cuda.graph(graph):
        y = fast(*args)
    plain = fast(*args)
    graph.replay()
    assert_close(y, plain, rtol=0, atol=0)
    with pytest.raises(AssertionError):
        assert_close(y, before)


def test_a_read_on_the_host_is_refused_and_spares_the_capture():
    fast, x = compiled(lambda x: x[x > 0].sum()), torch.ones(8, device="cuda")
    fast(x)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        with pytest.raises(flyback.Error, match="cannot capture this call"):
            fast(x)
        y = x * 2
    graph.replay()
    assert y.sum().item() == 16
