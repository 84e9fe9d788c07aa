"""Tensors that share memory: overlapping inputs, views of another dtype, and pools of state."""

import copy

import flyback
import numpy as np
import pytest
import torch
from torch.testing import assert_close

from ..harness.support import command, compiled, exported, saved


def bump_then_read(target, source):
    target.add_(1)
    return source * 2


def random_view(memory, generator):
    strides = generator.choice([1, 2, 3, 8, 12, 24], 2, replace=False) * memory.itemsize
    return np.lib.stride_tricks.as_strided(memory[generator.integers(30) :], (2, 2), strides)


def test_a_file_refuses_exactly_the_inputs_that_overlap(tmp_path):
    program = exported(bump_then_read, (torch.zeros(2, 2), torch.zeros(2, 2)), tmp_path)
    generator, refused = np.random.default_rng(0), 0
    for _ in range(300):
        memory = np.arange(80, dtype=np.float32)
        target, source = random_view(memory, generator), random_view(memory, generator)[::-1]
        if np.shares_memory(target, source):
            with pytest.raises(flyback.Error, match="writes its input 'target', so 'source'"):
                program(target, source)
            assert memory.tolist() == list(range(80))
            refused += 1
        else:
            np.testing.assert_array_equal(source * 2, program(target, source))
    assert 30 < refused < 270


def with_eager_part(target, source):
    target.add_(1)
    return torch.linalg.matrix_exp(target.view(2, 2) / 9).flatten() + source


@pytest.mark.filterwarnings("ignore:Flyback")
@pytest.mark.parametrize("function", [bump_then_read, with_eager_part])
@pytest.mark.parametrize(
    "starts", [(4, 2, 0, 4), (2, 2, 1, 4)], ids=["apart first", "overlap first"]
)
def test_overlap_may_change_from_call_to_call(function, starts, device):
    fast = compiled(function, fallback=True)
    for length, start in enumerate(starts, 8):
        ours, eagers = (torch.arange(float(length), device=device) for _ in range(2))
        got = fast(ours[:4], ours[start : start + 4])
        assert_close((got, ours), (function(eagers[:4], eagers[start : start + 4]), eagers))


def test_lazily_negated_inputs_are_read_and_written(route, device):
    def function(x, y):
        return x.add_(y) * 2

    def inputs():
        pairs = torch.arange(24.0, device=device).view(2, 6, 2)
        return tuple(torch.view_as_complex(pairs).conj().imag)

    ours, eagers = inputs(), inputs()
    fast = route(function, *torch.ones(2, 6, device=device).clone().unbind())
    assert_close((fast(*ours), ours), (function(*eagers), eagers))


def test_lazily_negated_weights(route):
    layer = torch.nn.Linear(4, 3)
    layer.bias = torch.nn.Parameter(torch.randn(3, dtype=torch.complex64).conj().imag)
    x = torch.randn(2, 4)
    assert_close(route(layer, x)(x), layer(x))
    assert_close(compiled(layer, freeze=True)(x), layer(x))


@pytest.mark.parametrize("fault", ["is read-only", "has the other byte order"])
def test_an_array_that_cannot_be_written_is_refused(fault, tmp_path):
    program = exported(bump_then_read, (torch.zeros(4), torch.zeros(4)), tmp_path)
    odd = np.ones(4, "f4" if fault == "is read-only" else np.dtype("f4").newbyteorder())
    odd.flags.writeable = fault != "is read-only"
    with pytest.raises(flyback.Error, match=f"writes its input 'target', but that {fault}"):
        program(odd, np.ones(4, "f4"))
    assert program(np.ones(4, "f4"), odd).tolist() == [2] * 4


def test_a_write_to_an_input_changes_its_version(route):
    target, source = torch.zeros(4), torch.zeros(4)
    route(bump_then_read, target, source)(target, source)
    assert target._version > 0 and source._version == 0


@pytest.mark.parametrize(
    "dtype", [torch.float8_e5m2, torch.float16, torch.int32, torch.float64], ids=str
)
def test_writes_through_a_view_of_another_dtype(dtype, route, device):
    def function(cache, fresh, slot):
        seen = cache.view(dtype)
        seen[slot] = fresh[:, : seen.shape[1]].to(dtype)
        before = seen[1].clone()
        cache[1] = 56
        return before.float(), seen[1].float()

    # Some of these bytes read as NaNs, whose bits must stay.
    cache = torch.randint(120, 256, (9, 16), dtype=torch.uint8, device=device)
    rest = torch.randn(1, 16, device=device) * 9, torch.tensor([1], device=device)
    ours = cache.clone()
    got = route(function, cache, *rest)(ours, *rest)
    assert_close((got, ours), (function(cache, *rest), cache), rtol=0, atol=0)


class Pooled(torch.nn.Module):
    """Its buffers are a pool and views of it: interleaved, or of another dtype."""

    def __init__(self, kind, device="cpu"):
        super().__init__()
        pool = torch.arange(40.0, device=device).view(5, 2, 4)
        self.keys, self.values = torch.nn.Buffer(pool[:, 0]), torch.nn.Buffer(pool[:, 1])
        whole = {"disjoint": pool.clone(), "whole": pool, "bits": pool[1:].view(torch.int16)}
        self.whole = torch.nn.Buffer(whole[kind])

    def forward(self, fresh, slot):
        before = self.whole.clone()
        self.keys[slot], self.values[slot] = fresh, self.keys[:1] - fresh
        return before, self.whole + 0, (self.keys * self.values).sum(0)


@pytest.mark.parametrize("kind", ["disjoint", "whole", "bits"])
def test_state_may_be_views_of_one_pool(kind, device, tmp_path):
    model = Pooled(kind, device)
    calls = [(torch.randn(1, 4).to(device), torch.tensor([n], device=device)) for n in (2, 0, 4)]
    program = exported(copy.deepcopy(model), calls[0], tmp_path)
    for call in calls:
        assert_close(program(*call), model(*call))


def test_a_pt2_file_may_hold_a_pool(tmp_path):
    model, call = Pooled("whole"), (torch.randn(1, 4), torch.tensor([2]))
    archive = saved(copy.deepcopy(model), call, tmp_path / "m.pt2")
    command("compile", archive, "-o", tmp_path / "m.fly").check_returncode()
    program = flyback.load(tmp_path / "m.fly")
    assert_close([program(*call), program(*call)], [model(*call), model(*call)])


def test_a_byte_cache_is_written_in_place(tmp_path):
    def step(cache, fresh, slot):
        cache.view(torch.float8_e4m3fn)[slot] = fresh.to(torch.float8_e4m3fn)
        return fresh + 1

    args = torch.zeros(4096, 64, dtype=torch.uint8), torch.randn(1, 64), torch.tensor([7])
    for fast in (compiled(step), exported(step, args, tmp_path)):
        kernels = flyback.explain(fast, *args).json()["kernels"]
        assert sum(kernel["bytes"] for kernel in kernels) < 4096
