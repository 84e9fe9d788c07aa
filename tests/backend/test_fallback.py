"""What Flyback cannot compile runs in eager PyTorch, between the parts that it can."""

import warnings

import pytest
import torch
import torch.distributed as distributed
import torch.nn.functional as F
from torch import Tensor
from torch.distributed.tensor import parallel

from ..harness.support import compiled


@torch.library.custom_op("tests::turned", mutates_args=())
def turned(x: Tensor) -> Tensor:
    return x.flip(0)


@torch.library.custom_op("tests::doubled", mutates_args=["x"])
def doubled(x: Tensor) -> None:
    x.mul_(2)


@torch.library.custom_op("tests::positives", mutates_args=())
def positives(x: Tensor) -> Tensor:
    return x[x > 0]


turned.register_fake(torch.empty_like)
positives.register_fake(lambda x: x.new_empty(torch.library.get_ctx().new_dynamic_size()))


def run_with_fallback(function, calls):
    """The results, Flyback's warnings, and the programs that it compiled, printed."""
    stages = []
    fast = compiled(
        function, len(calls) > 1, fallback=True, observe=lambda *stage: stages.append(stage)
    )
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        results = [fast(*call) for call in calls]
    said = [str(w.message) for w in caught if str(w.message).startswith("Flyback")]
    return results, said, [text for name, text in stages if name == "import"]


def unsupported(x):
    return torch.linalg.inv(torch.linalg.inv(x * 2 + 9 * torch.ones_like(x[0]).diag())).tanh()


def custom(x):
    return turned(turned(x.flatten() * 2).cumsum(0)).view_as(x).tanh()


def custom_that_writes(x):
    y = x + 1
    doubled(y)
    doubled(x[1])
    return (x * y).tanh()


def data_dependent_size(x):
    kept = x[x > 0]
    return turned(torch.cat([kept, kept])).tanh()


def custom_with_data_dependent_size(x):
    return positives(x * 2).repeat(2).tanh()


def numbers_from_data(x):
    count, mean = (x > 0).sum().item(), x.mean().item()
    return (turned(x) * mean + count).tanh()


def complex_numbers(x):
    turn = torch.polar(x.cos(), x.sin())
    return torch.view_as_real(turn.atan()).tanh()


def write_after_a_view(x):
    view = x.t()
    x.copy_(turned(view) + view)
    return x.tanh()


def inside_cond(x):
    return torch.cond(x.sum() > 0, lambda x: turned(x), lambda x: x + 1, (x * 2,)).tanh()


@pytest.mark.parametrize(
    ("function", "name", "parts"),
    [
        (unsupported, "linalg_inv", 2),
        (custom, "tests.turned", 3),
        (custom_that_writes, "tests.doubled", 2),
        (data_dependent_size, "tests.turned", 2),
        (custom_with_data_dependent_size, "tests.positives", 2),
        (numbers_from_data, "tests.turned", 2),
        (complex_numbers, "atan", 2),
        (write_after_a_view, "tests.turned", 3),
        (inside_cond, "tests.turned", 2),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_the_rest_is_compiled_and_one_warning_names_the_operator(function, name, parts, device):
    calls, copies = ([(torch.randn(n, n, device=device),) for n in (3, 5)] for _ in range(2))
    for (x,), (copy,) in zip(calls, copies, strict=True):
        copy.copy_(x)
    results, said, graphs = run_with_fallback(function, calls)
    torch.testing.assert_close((results, calls), ([function(*call) for call in copies], copies))
    assert len(said) == 1
    assert name in said[0]
    assert len(graphs) >= parts
    assert "tanh(" in graphs[-1]


def test_a_cache_is_written_by_the_part_that_changes_it(device):
    def step(cache, row):
        cache[2] = row
        return turned(cache.sum(0)) + 1

    cache = torch.zeros(4, 3, device=device)
    (result,), _, graphs = run_with_fallback(step, [(cache, torch.arange(3.0, device=device))])
    assert result.tolist() == [3, 2, 1]
    assert cache[2].tolist() == [0, 1, 2]
    assert ["write" in graph for graph in graphs] == [True, False]


def test_without_fallback_the_error_names_operator_module_and_line():
    class Inverse(torch.nn.Module):
        def forward(self, x):
            return torch.linalg.inv(x)

    model = torch.nn.Sequential(torch.nn.Tanh(), torch.nn.Sequential(Inverse()))
    with pytest.raises(
        Exception, match=r"aten\._?linalg_\S* in module \S*1\.0 at test_fallback\.py:\d+"
    ):
        compiled(model)(torch.eye(3))


def test_gradients_run_in_eager_with_one_warning():
    model = torch.nn.Linear(8, 4)
    with torch.enable_grad():
        (result,), said, graphs = run_with_fallback(model, [(torch.ones(2, 8),)])
        result.sum().backward()
    assert model.weight.grad.unique().tolist() == [2]
    assert (len(said), graphs) == (1, [])
    assert "torch.no_grad()" in said[0]


@torch.no_grad()
def run_rank(rank, meeting):
    distributed.init_process_group("gloo", f"file://{meeting}", rank=rank, world_size=2)
    torch.manual_seed(0)
    x, up, down = torch.randn(4, 8), torch.randn(16, 8), torch.randn(8, 16)

    def shard(x, up, down):
        y = F.linear(F.gelu(F.linear(x, up)), down)
        distributed.all_reduce(y)
        return (x + y).relu()

    own = up.chunk(2, 0)[rank], down.chunk(2, 1)[rank]
    (result,), said, graphs = run_with_fallback(shard, [(x, *own)])
    whole = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.GELU(), torch.nn.Linear(16, 8))
    want, plan = whole(x), {"0": parallel.ColwiseParallel(), "2": parallel.RowwiseParallel()}
    sharded = parallel.parallelize_module(whole, distributed.init_device_mesh("cpu", (2,)), plan)
    torch.testing.assert_close(run_with_fallback(sharded, [(x,)])[0][0] + 0, want)
    distributed.destroy_process_group()
    torch.testing.assert_close(result, (x + F.linear(F.gelu(F.linear(x, up)), down)).relu())
    assert (len(said), len(graphs)) == (1, 2)
    assert "all_reduce" in said[0]


def test_a_tensor_parallel_mlp_matches_one_process(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.multiprocessing.spawn(run_rank, (tmp_path / "meeting",), nprocs=2)
