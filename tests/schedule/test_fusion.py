"""What shares a kernel on a GPU. The interpreter checks the values where there is none."""

import re

import pytest
import torch
import torch.nn.functional as F

from ..harness.support import as_on_a_gpu, assert_matches_eager

BF16 = torch.bfloat16


@pytest.fixture
def schedule_of(device):
    def checked(function, *args):
        stages = {}
        how = as_on_a_gpu(device)
        assert_matches_eager(function, *args, device=device, observe=stages.__setitem__, **how)
        return stages["schedule"]

    return checked


def kinds_in(schedule):
    return re.findall(r"(?m)^(rows|contraction) ", schedule)


def by_halves(x):
    first, second = x.chunk(2, -1)
    return torch.cat([-second, first], -1)


def by_neighbours(x):
    return torch.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(-2)


def random(*shapes):
    return [torch.randn(shape, dtype=BF16) for shape in shapes]


@pytest.mark.parametrize("rows", [1, 3])
@pytest.mark.parametrize("rotated", [by_halves, by_neighbours])
def test_rope_is_an_epilogue(rotated, rows, schedule_of):
    def projected(x, weight, cos, sin):
        q = F.linear(x, weight).unflatten(1, (4, 64))
        return q * cos + rotated(q) * sin

    args = random((rows, 128), (256, 128), (rows, 1, 64), (rows, 1, 64))
    assert kinds_in(schedule_of(projected, *args)) == ["contraction"]


@pytest.mark.parametrize("rotated", [by_halves, by_neighbours])
def test_rope_joins_the_norm_before_it(rotated, schedule_of):
    def normed(x, weight, cos, sin):
        q = F.rms_norm(x, (64,), weight)
        return q * cos + rotated(q) * sin

    args = random((5, 4, 64), (64,), (5, 1, 64), (5, 1, 64))
    assert kinds_in(schedule_of(normed, *args)) == ["rows"]


def test_a_value_of_another_row_is_read_from_memory(schedule_of):
    def shifted(x):
        y = x.softmax(-1)
        return y + F.pad(y.flatten(), (3, -3)).view_as(y)

    assert kinds_in(schedule_of(shifted, torch.randn(6, 32))) == ["rows", "rows"]


def test_a_grouped_convolution_takes_its_activation(schedule_of):
    def activated(x, weight):
        return F.conv2d(x.permute(0, 3, 1, 2), weight, groups=3).relu()

    schedule = schedule_of(activated, *random((2, 5, 5, 24), (24, 8, 1, 1)))
    assert kinds_in(schedule) == ["contraction"]


def test_a_concatenation_of_many_parts_keeps_their_layout(schedule_of):
    def joined(x):
        parts = [x.permute(0, 3, 1, 2) + i for i in range(8)]
        return torch.cat(parts, 1).amax(1)

    assert re.search(
        r"Max\(column < 64: t\d+\[column \+", schedule_of(joined, *random((2, 3, 5, 8)))
    )


def test_a_large_result_is_transposed_by_a_kernel_of_its_own(schedule_of):
    def transposed(x, weight):
        return F.linear(x, weight).T.contiguous()

    for rows, kinds in (64, ["contraction"]), (1024, ["contraction", "rows"]):
        assert kinds_in(schedule_of(transposed, *random((rows, 8), (512, 8)))) == kinds


@pytest.mark.parametrize("rows", [(8, 2), (3, 7)], ids=str)
def test_small_kernels_of_unequal_rows_share_a_launch(rows, schedule_of):
    def normed(q, k):
        return F.rms_norm(q, (64,)), k.softmax(-1), k.amax(-1)

    assert kinds_in(schedule_of(normed, *random((rows[0], 64), (rows[1], 64)))) == ["rows"]


def test_a_few_largest_are_picked_in_one_kernel(schedule_of):
    def routed(logits, table):
        return table[logits.softmax(-1).topk(4).indices]

    assert kinds_in(schedule_of(routed, torch.randn(3, 32), torch.randn(32, 5))) == ["rows"] * 2


def test_a_transposed_convolution_interleaves_its_phases_in_the_epilogue(schedule_of):
    def doubled(x, weight):
        return F.conv_transpose2d(x.permute(0, 3, 1, 2), weight, stride=2).relu()

    schedule = schedule_of(doubled, *random((2, 5, 3, 16), (16, 8, 2, 2)))
    assert kinds_in(schedule)[-1] == "contraction"


def test_attention_stores_its_result_sequence_first(schedule_of):
    def projected(q, k, weight):
        heads = F.scaled_dot_product_attention(q, k, k)
        return F.linear(heads.permute(2, 0, 1, 3).reshape(-1, 256), weight)

    schedule = schedule_of(projected, *random((3, 16, 90, 16), (3, 16, 9, 16), (520, 256)))
    assert kinds_in(schedule) == ["contraction"]
