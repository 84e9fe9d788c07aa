"""Sorts, searches, segments and scatters whose updates meet, at sizes far from the example's."""

import flyback
import pytest
import torch
import torch.nn.functional as F
from torch import arange, randint, randn
from torch.export import Dim
from torch.utils._pytree import tree_leaves

from ..harness.support import as_on_a_gpu, assert_matches_eager, compiled, exported, on


def whole(*shape):
    """Sums of these are exact in any order."""
    return randint(-9, 10, shape).float()


def assert_equal(got, want):
    torch.testing.assert_close(on("cpu", got), want, rtol=0, atol=0, equal_nan=True)


def on_one_thread(function, *args):
    """Eager's threads race for a place that is overwritten twice."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        return function(*args)
    finally:
        torch.set_num_threads(threads)


def check_sizes(function, cases, device, folder):
    """Exports for the first case, with every size dynamic, and runs all."""
    sizes = [[Dim.AUTO] * x.ndim for x in cases[0]]
    program = exported(function, on(device, cases[0]), folder, dynamic_shapes=sizes)
    for case in cases:
        assert_equal(program(*on(device, case)), on_one_thread(function, *case))


def test_one_program_sorts_any_shape(device, tmp_path):
    def sort(x, y):
        return (*x.sort(stable=True), *y.sort(stable=True, descending=True))

    def case(*shape):
        x = (randn(shape) * 300).round() / 8
        x.view(-1)[::7], x.view(-1)[1::9] = torch.nan, torch.inf
        return x, randint(-99, 99, shape) << randint(57, shape)

    shapes = (3, 5), (1, 1), (700, 9), (5, 700), (2, 2048), (3, 2049), (1, 70_001), (2, 16384)
    check_sizes(sort, [case(*shape) for shape in shapes], device, tmp_path)


@pytest.mark.parametrize("length", [128, 5000])
def test_top_k(length, device):
    def top(x):
        return (*x.topk(3), *x.topk(40, largest=False))

    x = torch.rand(37, length).argsort().float() - 50
    assert_equal(compiled(top)(x.to(device)), top(x))


def test_top_k_of_a_long_row_by_blocks(device, tmp_path):
    """The first of equal keys wins, as in a stable sort, also in rows far from the example."""

    def top(x):
        return x.topk(5), x.topk(30, largest=False)

    def by_sorting(x):
        high, low = x.sort(stable=True, descending=True), x.sort(stable=True)
        return [part[:, :5] for part in high], [part[:, :30] for part in low]

    rows = whole(3, 9001), whole(2, 31), torch.full((2, 70), torch.inf), randn(2, 40_000)
    rows[0][1, 8990:], rows[3][0, -20:] = torch.nan, -9
    sizes = [{0: Dim.AUTO, 1: Dim("length", min=31)}]
    program = exported(top, (rows[0].to(device),), tmp_path, dynamic_shapes=sizes)
    for x in rows:
        assert_equal(tree_leaves(program(x.to(device))), tree_leaves(by_sorting(x)))
    got = compiled(top, **as_on_a_gpu(device))(rows[0].to(device))
    assert_equal(tree_leaves(got), tree_leaves(by_sorting(rows[0])))


def test_searches(device, tmp_path):
    def search(listed, x):
        ordered = listed.nan_to_num(500).sort().values
        places = [torch.searchsorted(ordered, x, right=right) for right in (False, True)]
        return *places, torch.isin(x, listed)

    def case(n, m):
        listed, x = randint(400, (n,)).float(), randint(-5, 405, (m,)).float()
        listed[::3] = torch.nan
        return listed, x

    check_sizes(search, [case(5, 7), case(1, 1), case(300, 9000), case(9000, 3)], device, tmp_path)


def test_draws_with_replacement_follow_their_rates(device):
    rates = torch.tensor([[0.0, 1, 0, 3, 0], [2, 0, 0, 0, 2]], device=device)
    drawn = compiled(lambda p: p.multinomial(20_000, True))(rates)
    shares = F.one_hot(drawn, 5).float().mean(1)
    assert torch.equal(shares == 0, rates == 0)
    assert (shares - rates / 4).abs().max() < 0.02


def test_running_log_sum_exp(device):
    x = randn(3, 9000) * 30
    x[0, :5], x[1, 8000:8002] = -torch.inf, torch.inf
    assert_matches_eager(lambda x: x.logcumsumexp(1), x, device=device)


def test_bags(device):
    def bags(table, items, starts, weights):
        return (
            F.embedding_bag(items, table, starts, mode="sum", per_sample_weights=weights),
            F.embedding_bag(items, table, starts, mode="mean", padding_idx=2),
            F.embedding_bag(items, table, starts, mode="max"),
        )

    starts = torch.tensor([0, 0, 1, 5, 5, 290, 300])
    args = whole(9, 72), randint(9, (300,)), starts, whole(300)
    assert_matches_eager(bags, *args, device=device)


def skewed(count, places):
    """Half go to one place."""
    return torch.where(arange(count) % 2 == 0, places // 2, randint(places, (count,)))


def test_scatters_of_rows_at_any_size(device, tmp_path):
    def scatter(x, at, rows):
        return x.index_add(0, at, rows), x.index_copy(0, at, rows)

    def case(places, count):
        return whole(places, 24), skewed(count, places), whole(count, 24)

    cases = [case(*sizes) for sizes in [(5, 7), (1, 1), (3, 4000), (5000, 600), (300, 1280)]]
    check_sizes(scatter, cases, device, tmp_path)


def test_scatters_along_a_middle_axis(device, tmp_path):
    def scatter(x, at, rows):
        return x.index_add(1, at, rows), x.index_reduce(1, at, rows, "amin")

    def case(outer, places, count, inner):
        return whole(outer, places, inner), skewed(count, places), whole(outer, count, inner)

    cases = [case(*sizes) for sizes in [(5, 9, 300, 70), (2, 2, 3, 2), (3, 40, 700, 129)]]
    check_sizes(scatter, cases, device, tmp_path)


@pytest.mark.parametrize(("places", "count"), [(6, 40), (70, 3000), (80_000, 1100)])
def test_scatters_in_place(places, count, device):
    def scatter(x, y, at, rows):
        x.index_reduce_(1, at, rows, "amax")
        y[at] = rows.flatten(1, 1).transpose(0, 1)

    args = whole(2, places, 8), whole(places, 2, 8), skewed(count, places), whole(2, count, 8)
    got = on(device, [x.clone() for x in args])
    compiled(scatter)(*got)
    args[0].index_reduce_(1, args[2], args[3], "amax")
    for place, row in zip(args[2], args[3].transpose(0, 1), strict=True):
        args[1][place] = row
    assert_equal(got, list(args))


def test_scatters_of_single_elements(device, tmp_path):
    def scatter(x, at, values):
        large = values.long() << 31
        return (
            x.scatter_add(1, at, values),
            x.long().scatter_add(1, at, large - 1),
            x.int().scatter_reduce(1, at, values.int(), "amin"),
            values.histc(19, -9, 10),
        )

    def case(rows, places, count):
        return whole(rows, places), randint(places, (rows, count)), whole(rows, count)

    cases = [case(2, 5, 7), case(3, 2, 9000), case(4, 3000, 50)]
    check_sizes(scatter, cases, device, tmp_path)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_gpu_scatters_float_extremes_as_integers(dtype, device):
    def scatter(x, at, values):
        return [x.scatter_reduce(0, at, values, kind) for kind in ("amin", "amax")]

    args = torch.randn(900, dtype=dtype), randint(900, (1500,)), torch.randn(1500, dtype=dtype)
    args[0][:2] = args[2][:2] = torch.tensor([torch.nan, -torch.nan])
    args[0][2:4] = args[2][2:4] = torch.tensor([torch.inf, -torch.inf])
    stages, how = {}, as_on_a_gpu(device)
    got = compiled(scatter, observe=stages.__setitem__, **how)(*on(device, args))
    torch.testing.assert_close(on("cpu", got), scatter(*args), rtol=0, atol=0, equal_nan=True)
    assert "sort" not in stages["schedule"]


def test_a_tiny_first_call_gets_the_sparse_scatter_of_a_large_one(device):
    def kernels_for(places):
        torch.compiler.reset()
        stages, how = {}, as_on_a_gpu(device) | {"dynamic": True}
        args = whole(places), skewed(9, places), whole(9)
        add = lambda x, at, values: x.index_add(0, at, values)  # noqa: E731
        assert_matches_eager(add, *args, device=device, observe=stages.__setitem__, **how)
        return stages["select"]

    assert kernels_for(200) == kernels_for(2_000_000)


def test_a_grouped_scatter_checks_its_indices(device):
    add = compiled(lambda x, at, rows: x.index_add(0, at, rows))
    at = randint(50, (2000,))
    at[1234] = 50
    with pytest.raises(Exception, match="out of range"):
        add(*on(device, (whole(50, 32), at, whole(2000, 32))))
        flyback.synchronize()


def test_a_broadcast_product_and_sum_is_a_gemm(device):
    def mix(a, b):
        return (a[:, :, None] * b[:, None, :, :, :1]).sum(3)

    a, b = whole(3, 40, 64, 20), whole(3, 48, 64, 2)
    fast = compiled(mix)
    assert_equal(fast(*on(device, (a, b))), mix(a, b))
    kernels = flyback.explain(fast, *on(device, (a, b))).json()["kernels"]
    assert "contraction" in [kernel["kind"] for kernel in kernels]
