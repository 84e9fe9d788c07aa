"""Faults that the sweeps found, each shrunk to its cause."""

import flyback
import pytest
import torch
import torch._higher_order_ops.out_dtype
import torch.nn.functional as F

from ..cases.check import check as check_case
from ..harness import comparison
from ..harness.support import compiled
from ..harness.sweep import PASSED


def numbers(*shape, dtype=torch.float32):
    return torch.randint(-9, 10, shape, generator=torch.Generator().manual_seed(0)).to(dtype)


FAULTS = {
    "a bool as an index": (
        lambda table, mask: table[mask.long()],
        (numbers(2, dtype=torch.int16), numbers(7) > 0),
    ),
    "a scatter into a broadcast tensor": (
        lambda row, rest: row.expand(4, 3).slice_scatter(rest, 0, 1)[1:],
        (numbers(1, 3), numbers(3, 3)),
    ),
    "circular padding that also crops": (
        lambda x: F.pad(x, (-1, 2, 2, -1), "circular"),
        (numbers(1, 4, 4),),
    ),
    "a distance between integers": (
        lambda x, y: F.pairwise_distance(x, y),
        (numbers(2, 3).long(), numbers(3).long()),
    ),
    "an axis of a 0-d tensor": (lambda x: F.cosine_similarity(x, x + 1, 0), (numbers(),)),
    "sums that change no size": (lambda x: (x.sum_to_size(3), x[0].sum_to_size(())), (numbers(3),)),
    "a size that is 0 or 1": (
        lambda x: (x[x > 0].sum(), x[x > 0].prod(), x[x > 0].cumsum(0), x[x > 0].softmax(0)),
        (torch.tensor([-5.0]),),
        (torch.tensor([5.0]),),
    ),
    "a selection from no elements": (
        lambda x: (x[x > 0], x[x > 0].sum(0), x.index_put(x.nonzero().unbind(1), x.sum())),
        (torch.zeros(2, 0),),
    ),
    "a 0-d mask": (
        lambda x, y: (x.index_put((y > 0,), y), x.index_put((y < 0,), y)),
        (numbers(3, 2), torch.tensor(20.0)),
    ),
    "half precision times a larger 0-d factor": (
        lambda x, factor: x * factor,
        (numbers(20).half() / 64, torch.tensor(1e5)),
    ),
    "resizing by factors that change no size": (
        lambda x: [F.interpolate(x, scale_factor=1.1, mode=m) for m in ("nearest", "bilinear")],
        (numbers(1, 1, 6, 4),),
        (numbers(1, 1, 9, 20),),
    ),
    "fake quantization": (
        lambda x: torch.fake_quantize_per_tensor_affine(x, 0.1, 3, -8, 7),
        (torch.arange(-40, 41) * 0.05,),
    ),
    "views at positions from the data": (
        lambda x: ((x * 2)[x.argmin().item() :], x[: x.argmax().item()] + 1),
        (numbers(7),),
    ),
    "coordinates that share memory": (lambda x: list(torch.where(x > 0)), (numbers(3, 4, 2),)),
    "counts of floats": (lambda x: x.unique_consecutive(True, True), (numbers(40).bfloat16(),)),
    "a padding index from the end": (
        lambda table, rows: F.embedding_bag(rows, table, padding_idx=-1),
        (numbers(5, 3), torch.tensor([[4, 2, 1], [4, 4, 4]])),
    ),
    "several results with out=": (
        lambda x, y, at: (
            torch.max(x, 0, out=(y[0], at[0]))[0],
            torch.sort(x[0], stable=True, out=(y[1], at[1]))[0],
            torch.aminmax(x, dim=1, out=(y[2], y[3]))[0],
            torch.ops.aten.t_copy(x[:1].T, out=y[4:]),
        ),
        (torch.arange(16.0).sin().view(4, 4), torch.zeros(5, 4), torch.zeros(2, 4).long()),
    ),
    "writes through an einsum that is a view": (
        lambda x: (torch.einsum("ij->ji", x)[0].add_(1), torch.einsum("ii->i", x).mul_(2)),
        (numbers(3, 3),),
    ),
    "a write to what dropout passes on": (
        lambda x: F.dropout(x, training=False).add_(1) * x,
        (numbers(3),),
    ),
    "filled diagonals": (
        lambda x, y: (x.fill_diagonal_(20, wrap=True), y.fill_diagonal_(1)),
        (numbers(8, 3), numbers(2, 2, 2) > 0),
    ),
    "embeddings with a largest norm": (
        lambda table, rows: F.embedding(rows, table, max_norm=9.0),
        (numbers(6, 3), torch.tensor([[0, 2], [2, 5]])),
    ),
    "fractions and exponents": (
        lambda x: (*x.frexp(), *x.float().frexp()),
        (torch.tensor([0, -1, 3.7, 1e-40, -5e-320, 1e300, torch.inf], dtype=torch.float64),),
    ),
    "an empty selection written back": (
        lambda x: (x.index_put((x > 0,), x[x > 0] + 1), x.masked_scatter(x > 0, x[x > 0] * 2)),
        (numbers(40),),
        (numbers(40) - 20,),
    ),
    "a reshape that splits no axis evenly": (lambda x: x.reshape(5, -1), (numbers(9, 5, 5),)),
    "a few totals on the stack": (lambda x: x.any(0), (numbers(6, 18).double(),)),
    "branches of different sizes": (
        lambda x: torch.cond(x.sum() > 0, lambda: x[:2] * 2, lambda: x + 1),
        (torch.ones(5),),
        (-torch.ones(5),),
    ),
}


@pytest.mark.parametrize("route", comparison.ROUTES)
@pytest.mark.parametrize("name", FAULTS)
def test_fault(name, route):
    function, *calls = FAULTS[name]
    assert comparison.judge(function, calls, route, "cpu") == PASSED


def test_an_integer_from_a_float_item():
    def shift(x):
        return x + int(x.max().item() * 1.5)

    check_case(lambda: (shift, [(numbers(7),), (numbers(7) - 20,)]), "flyback", "cpu", export=False)


def test_an_index_into_an_empty_selection_is_an_error(device):
    pick = compiled(lambda x, at: x[x > 0].cumsum(0).index_put((at,), x[:1])[at])
    at = torch.tensor([0], device=device)
    with pytest.raises(flyback.Error, match="out of range"):
        pick(-torch.ones(4, device=device), at)
        flyback.synchronize()
    assert pick(torch.ones(4, device=device), at).item() == 1


def test_a_file_cannot_reshape_its_input():
    verdict = comparison.judge(lambda x: x.t_() + 1, [(numbers(2, 3),)], "pt2", "cpu")
    assert verdict.kind == "refused" and "changes the shape of an input" in verdict.detail


def test_a_nested_compile_region():
    layer = torch.compiler.nested_compile_region(lambda x, n: x.sin() * n)
    calls = [(numbers(n),) for n in (3, 5)]
    assert comparison.judge(lambda x: layer(layer(x, 2), len(x)), calls, "compile", "cpu") == PASSED


def test_unsigned_times_signed_bytes():
    a, b = torch.arange(256).view(8, 32).byte(), numbers(32, 24, dtype=torch.int8) * 14

    def product(a, b):
        return torch.ops.higher_order.out_dtype(torch.ops.aten.mm.default, torch.int32, a, b)

    assert torch.equal(compiled(product)(a, b), a.int() @ b.int())


def test_a_rounded_size():
    calls = [(numbers(n),) for n in (9, 10, 11, 14)]
    assert comparison.judge(lambda x: x + round(len(x) / 4), calls, "compile", "cpu") == PASSED


def test_views_of_an_input_at_an_odd_offset(device):
    def halves(x, y):
        return x.chunk(2)[1].mul_(2), x.add_(1)[1:], y.chunk(2)[1]

    calls = [(numbers(2, n)[1], numbers(2, n)[1]) for n in (5, 9)]
    assert comparison.judge(halves, calls, "compile", device, "cpu") == PASSED


def test_overlapping_inputs_that_span_part_of_their_storage():
    def update(a, b):
        return a.mul_(2) + b.add_(1)

    wholes = [numbers(rows, 6) for rows in (4, 5, 7)]
    check_case(
        lambda: (update, [(x[:4, :3], x[:4, 2:5]) for x in wholes]), "flyback", "cpu", export=False
    )


@pytest.mark.parametrize("size, step", [(2, 3), (4, 4)], ids=["between", "at the end"])
def test_a_write_through_windows_with_gaps(size, step):
    def update(x):
        x.unfold(-1, size, step).add_(1)
        return x * 2

    assert comparison.judge(update, [(numbers(2, 9),)], "pt2", "cpu") == PASSED
    verdict = comparison.judge(update, [(numbers(2, 9),)], "compile", "cpu")
    assert verdict.kind == "mistraced" and "cannot compile a write through" in verdict.detail
    torch.compiler.reset()
    with pytest.warns(UserWarning, match="aten.unfold.*The whole graph runs in eager"):
        got = torch.compile(update, backend="flyback")(numbers(2, 9))
    assert torch.equal(got, update(numbers(2, 9)))


def test_a_write_through_windows_without_gaps():
    calls = [(numbers(2, n),) for n in (9, 6)]
    assert comparison.judge(lambda x: x.unfold(1, 3, 3).neg_(), calls, "compile", "cpu") == PASSED


def test_a_write_to_a_0d_double():
    def update(total):
        total.mul_(3)
        return total + 1

    def read(total, x):
        x.mul_(total)
        return x + 1

    total = torch.tensor(1.0, dtype=torch.float64).add_(1)
    assert comparison.judge(update, [(total,)], "pt2", "cpu") == PASSED
    torch.compiler.reset()
    with pytest.warns(UserWarning, match="0-d float64.*The whole graph runs in eager"):
        assert torch.compile(update, backend="flyback")(total).item() == 7
    assert total.item() == 6
    assert compiled(read)(total, torch.ones(2)).tolist() == [7, 7]


def test_a_padded_bool_is_negated_as_a_bool():
    calls = [(torch.rand(n, 4) < 0.5,) for n in (5, 9)]
    assert comparison.judge(lambda x: torch.stack([x, ~x], 1), calls, "compile", "cpu") == PASSED
