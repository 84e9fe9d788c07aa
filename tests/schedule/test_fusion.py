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

    schedule = schedule_of(activated, *random((2, 5, 5, 48), (48, 16, 1, 1)))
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


def test_a_sum_of_few_slices_joins_the_norm_after_it(schedule_of):
    def combined(x, experts, weights):
        return F.rms_norm(x + (experts * weights[..., None]).sum(1), (64,))

    schedule = schedule_of(combined, *random((3, 64), (3, 4, 64), (3, 4)))
    assert re.findall(r"(?m)^rows .*", schedule) == ["rows 3 x 64"]


def test_a_norm_that_is_not_fused_with_its_reader_stores_only_its_statistics(schedule_of):
    def shifted(x):
        return F.pad(F.layer_norm(x, (64,)), (0, 0, 1, 2))

    assert not re.search(r"t\d+\[column", schedule_of(shifted, *random((20, 64))))


def test_a_write_to_all_of_a_reshaped_result_is_an_epilogue(schedule_of):
    def biased(x, weights, bias):
        y = torch.bmm(x, weights)
        y.flatten(0, 1).add_(bias)
        return y.relu()

    schedule = schedule_of(biased, *random((2, 5, 16), (2, 16, 8), (10, 8)))
    assert kinds_in(schedule) == ["contraction"]


def test_a_large_transposed_residual_is_added_before_its_norm(schedule_of):
    def normed(x, residual):
        total = x + residual.T
        return total, total.amax(1)

    for rows, kernels in (64, 1), (1024, 2):
        assert len(kinds_in(schedule_of(normed, *random((rows, 512), (512, rows))))) == kernels


def test_long_strided_rows_are_read_again_by_a_kernel_of_its_own(schedule_of):
    def centred(x):
        return x - x.amax(0)

    for pixels, kernels in (256, 1), (1024, 2):
        x = torch.randn(pixels, 2**19 // pixels, dtype=BF16)
        assert len(kinds_in(schedule_of(centred, x))) == kernels


def test_a_gemm_with_a_tiny_matrix_joins_the_softmax_after_it(schedule_of):
    def mixed_heads(scores, weight):
        return F.linear(scores.movedim(0, -1), weight).movedim(-1, 0).softmax(-1)

    assert kinds_in(schedule_of(mixed_heads, *random((4, 5, 32), (4, 4)))) == ["rows"]


def test_many_tiny_gemms_are_elementwise_work(schedule_of):
    for batches, kind in (2, "contraction"), (1100, "rows"):
        schedule = schedule_of(torch.bmm, *random((batches, 3, 9), (batches, 9, 8)))
        assert kinds_in(schedule)[-1] == kind


def test_an_unrolled_sum_is_stored_for_the_gemm_that_reads_it(schedule_of):
    schedule = schedule_of(lambda x, w: x.amax(0) @ w, *random((3, 40, 32), (32, 24)))
    assert re.search(r"gemm\(k < 32: t\d+\[", schedule)


def test_interleaved_heads_are_stored_apart_for_a_large_gemm(schedule_of):
    def scores(q, keys):
        return torch.einsum("hqd,kdh->hqk", q, keys.relu())

    schedule = schedule_of(scores, *random((3, 264, 16), (24, 16, 3)))
    assert re.search(r"gemm\(k < 16: .*, t\d+\[[^]]*\+ k\]\)", schedule)


def test_a_stack_keeps_the_layout_of_its_parts(schedule_of):
    def stacked(x, y):
        both = torch.stack([x.permute(0, 3, 1, 2), y.permute(0, 3, 1, 2)], 1).exp()
        return both.amax(2), both.amax((3, 4))

    schedule = schedule_of(stacked, *random((2, 3, 5, 16), (2, 3, 5, 16)))
    assert re.search(r"t\d+\[column \+ row \* 16\] =", schedule)


def test_a_scatter_along_the_innermost_axis_walks_along_it(schedule_of):
    schedule = schedule_of(
        lambda x, at: x.index_fill(1, at, 2), *random((5, 24)), torch.tensor([7, 3, 20])
    )
    assert "(row // 3) * 24 +" in schedule


MANY = 1 << 16


def test_the_parts_of_a_stack_along_the_last_axis_share_a_kernel(schedule_of):
    def rotations(quaternions):
        w, x, y, z = quaternions.unbind(-1)
        scale = 2 / quaternions.square().sum(-1)
        parts = y * y + z * z, x * y - w * z, x * z + w * y, x * y + w * z, x * x + z * z
        return torch.stack([scale * part for part in parts], -1)

    assert kinds_in(schedule_of(rotations, torch.randn(MANY, 4))) == ["rows"]


@pytest.mark.parametrize("second, kernels", [(0, 3), (1, 3), (2, 2)])
def test_interleaved_writes_share_a_kernel_unless_they_overlap(second, kernels, schedule_of):
    def written(base, x, y):
        out = base.clone()
        out[:, :2] = x.exp()
        out[:, second : second + 2] = y.exp()
        return out

    args = torch.randn(MANY, 5), torch.randn(MANY, 2), torch.randn(MANY, 2)
    assert len(kinds_in(schedule_of(written, *args))) == kernels


def test_two_elementwise_kernels_merge_for_their_reader(schedule_of):
    def both(x, y):
        first, second = x.sin() * x, y.cos() * y
        return (first + second) * first - second

    schedule = schedule_of(both, torch.randn(2 * MANY), torch.randn(2 * MANY))
    assert kinds_in(schedule) == ["rows"] and "arena of 0 bytes" in schedule


def test_distances_of_pairs_of_points_are_not_stored(schedule_of):
    def nearest(a, b):
        return (a[:, None] - b).square().sum(-1).amin(1)

    schedule = schedule_of(nearest, torch.randn(200, 3), torch.randn(300, 3))
    assert kinds_in(schedule) == ["rows"] and "arena of 0 bytes" in schedule


def test_the_hashed_indices_of_short_rows_are_not_stored(schedule_of):
    def looked_up(table, x, y):
        return table[(x * 2654435761 ^ y * 805459861) % len(table)]

    args = torch.randn(1000, 2), *torch.randint(500, (2, 300))
    assert kinds_in(schedule_of(looked_up, *args)) == ["rows"]


def test_a_weighted_sum_of_points_computes_each_weight_once(schedule_of):
    def pulled(a, b):
        gaps = a[:, None] - b
        return (gaps * (-gaps.square().sum(-1, keepdim=True)).exp()).sum(1)

    schedule = schedule_of(pulled, torch.randn(1400, 3), torch.randn(100, 3))
    assert schedule.count("exp(") == 1 and "rows 1400 x 100\n" in schedule
    assert "rows 140000" not in schedule


@pytest.mark.parametrize(
    "channels, layout, runs", [(3, torch.contiguous_format, 3), (8, torch.channels_last, 1)]
)
def test_a_sampler_stores_no_indices_and_its_channels_share_them(channels, layout, runs, device):
    def sampled(image, grid):
        return F.grid_sample(image, grid, align_corners=False)

    seen = []
    image = torch.randn(2, channels, 20, 30).contiguous(memory_format=layout)
    args = image, torch.rand(2, 200, 260, 2) * 2.4 - 1.2
    how = as_on_a_gpu(device) | {"observe": lambda *said: seen.append(said)}
    assert_matches_eager(sampled, *args, device=device, **how)
    assert not re.search(r"\] = i64\(", dict(seen)["schedule"])
    if device == "cuda":
        assert f"iteration < {runs};" in dict(seen)["code"]
