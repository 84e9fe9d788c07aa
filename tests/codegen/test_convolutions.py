"""Convolutions, pooling, image statistics and transpositions, in each of their layouts and kernels.

Operands are small whole numbers, so sums are exact in any order.
"""

import itertools
import re
from functools import partial

import flyback
import pytest
import torch
import torch.nn.functional as F

from ..harness.support import Function, as_on_a_gpu, compiled, exported, on

BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32


def whole(*shape, dtype=BF16, device="cpu"):
    return torch.randint(-3, 4, shape, device=device).to(dtype)


def channels_last(x):
    return x.movedim(1, -1).contiguous().movedim(-1, 1)


def convolution(image, weight, dtype=BF16, transposed=False, **how):
    """A function, and what makes its arguments."""
    function = getattr(F, f"conv{'_transpose' * transposed}{len(image) - 2}d")
    outputs = weight[1] * how.get("groups", 1) if transposed else weight[0]
    return partial(function, **how), (image, weight, (outputs,)), dtype


def assert_all_exact(cases, device, family="", turns=1, layout=channels_last):
    """Compiles all cases as one graph, `turns` times, each with other candidates of `family`."""
    arguments = [[whole(*s, dtype=dtype) for s in shapes] for _, shapes, dtype in cases]
    arguments = on(device, [[layout(x), *others] for x, *others in arguments])
    functions = [function for function, *_ in cases]
    wants = [f(*(x.double() for x in own)) for f, own in zip(functions, arguments, strict=True)]
    wrong, chosen = [], []
    for turn in range(turns):
        kernels = itertools.count()

        def choose(offered, turn=turn, kernels=kernels):
            own = [i for i, tile in enumerate(offered) if re.search(family, tile)]
            chosen.extend(own)
            return own[turn * (next(kernels) * 4 + 1) % len(own)] if own else 0

        torch.compiler.reset()
        gots = compiled(
            lambda each: [f(*own) for f, own in zip(functions, each, strict=True)], choose=choose
        )(arguments)
        for i, (got, want) in enumerate(zip(gots, wants, strict=True)):
            if not torch.equal(got, want.to(got.dtype)):
                wrong.append((turn, i, float((got != want.to(got.dtype)).float().mean())))
    assert wrong == []
    assert chosen or not family, f"no candidate is of the family {family}"


def test_small_convolutions(device):
    cases = [
        convolution((2, 8, 9, 7), (5, 8, 3, 2), F32, stride=(2, 1), padding=(1, 2)),
        convolution((2, 6, 11), (4, 3, 4), F32, padding="same", dilation=3, groups=2),
        convolution((1, 8, 5, 6), (8, 1, 3, 3), F32, padding=1, groups=8),
        convolution((2, 8, 5, 4), (8, 3, 4, 6), F32, True, stride=(2, 3), padding=(1, 4)),
        convolution((1, 4, 7), (4, 3, 2), F32, True, stride=2, output_padding=1, groups=2),
        convolution((1, 8, 4, 4), (8, 4, 3, 3), F32, True, stride=2, padding=1),
    ]
    assert_all_exact(cases, device)


def test_groups_of_few_channels(device):
    cases = [
        convolution((2, 32, 12, 13), (32, 4, 3, 3), padding=1, groups=8),
        convolution((2, 12, 9, 16), (12, 4, 3, 3), F32, stride=2, padding=1, groups=3),
        convolution((1, 24, 40), (24, 2, 5), F16, dilation=2, groups=12),
        convolution((2, 16, 6, 7), (16, 4, 4, 4), F32, True, stride=2, padding=1, groups=4),
        convolution((2, 4, 9, 8), (4, 1, 3, 3), padding=1, groups=4),
        convolution((2, 6, 9, 8), (12, 1, 3, 5), stride=2, padding=1, groups=6),
        convolution((2, 8, 9, 8), (16, 2, 3, 3), F32, padding=1, groups=4),
    ]
    assert_all_exact(cases, device)
    x, weight = channels_last(whole(1, 32, 8, 8)), whole(32, 4, 3, 3)
    x[:, 5] = torch.nan
    got = compiled(partial(F.conv2d, groups=8))(*on(device, (x, weight)))
    assert got.isnan().any(3).any(2)[0].tolist() == [4 <= c < 8 for c in range(32)]


def test_channels_that_fill_no_vector(device):
    cases = [
        convolution((1, 30, 20, 21), (72, 30, 3, 3), F32, padding=1),
        convolution((2, 5, 9, 8, 7), (18, 5, 3, 2, 3), F32, padding=(1, 0, 2), stride=(1, 2, 1)),
        convolution((2, 18, 300), (40, 18, 5), padding=2, dilation=2),
    ]
    assert_all_exact(cases, device, layout=torch.clone)


def test_filters_stay_static_when_all_sizes_are_dynamic(device):
    fast = torch.compile(lambda x, w: F.conv2d(x, w), backend="flyback", dynamic=True)
    for side, channels, taps in (20, 16, 3), (31, 16, 3), (31, 24, 2):
        x = whole(2, channels, side, side + 1, dtype=F32, device=device)
        weight = whole(8, channels, taps, taps, dtype=F32, device=device)
        assert torch.equal(fast(x, weight), F.conv2d(x, weight))
        assert f"x8x{channels * taps**2}" in str(flyback.explain(fast, x, weight))


def padded(case, pad, value=0):
    function, *rest = case
    return lambda x, *others: function(F.pad(x, pad, value=value), *others), *rest


def test_convolutions_of_padded_images(device):
    cases = [
        padded(convolution((2, 16, 9, 8), (8, 16, 3, 3), F32, stride=2), (0, 1, 0, 1)),
        padded(convolution((2, 16, 9, 8), (8, 16, 1, 1), F32), (0, 2, 0, 0)),
        padded(convolution((2, 16, 9, 8), (8, 16, 1, 1), F32), (1, 0, 3, 0)),
        padded(convolution((1, 64, 28, 30), (64, 64, 3, 3), F32, padding=1), (2, 0, 0, 1)),
        padded(convolution((2, 8, 19), (8, 1, 4), F32, groups=8), (3, 0)),
        padded(convolution((2, 3, 33, 32), (8, 3, 5, 5), F32, stride=2), (1, 2, 1, 2)),
        padded(convolution((2, 16, 9, 8), (8, 16, 3, 3), F32), (-1, 2, 1, -2)),
        padded(convolution((2, 5, 9, 8), (8, 8, 3, 3), F32), (1, 1, 0, 0, 1, 2)),
        padded(convolution((2, 8, 9, 8), (8, 8, 3, 3), F32), (1, 1, 1, 1), value=2),
        padded(convolution((2, 8, 5), (8, 8, 4), F32, True, stride=2), (1, 2)),
        padded(convolution((4, 64, 40, 41), (64, 64, 3, 3), stride=2), (0, 1, 0, 1)),
    ]
    assert_all_exact(cases, device)


def test_a_causal_convolution_stores_no_padded_copy_at_any_length(device):
    weight, stages = whole(16, 16, 4, dtype=F32, device=device), {}
    causal = lambda x: F.conv1d(F.pad(x, (3, 0)), weight)  # noqa: E731
    fast = compiled(causal, observe=stages.__setitem__, freeze=True)
    for length in 40, 7, 2, 300:
        x = channels_last(whole(2, 16, length, dtype=F32, device=device))
        assert torch.equal(fast(x), causal(x))
        assert stages["schedule"].count("kernel ") <= 2


def test_transposed_convolutions_with_unequal_phases(device):
    transposed = partial(convolution, dtype=F32, transposed=True)
    cases = [
        transposed((2, 8, 9), (8, 3, 7), stride=3, padding=4, output_padding=2, groups=2),
        transposed((1, 8, 5, 6), (8, 5, 3, 5), stride=(2, 3), padding=(1, 2), output_padding=1),
        transposed((1, 4, 3, 4, 3), (4, 2, 3, 3, 2), stride=2, padding=(0, 1, 0)),
        transposed((1, 8, 6), (8, 4, 2), stride=3),
        transposed((2, 8, 5, 6), (8, 1, 4, 3), stride=2, padding=1, output_padding=1, groups=8),
        transposed((1, 16, 11), (16, 1, 2), stride=3, padding=1, groups=16),
        transposed((1, 8, 7, 5), (8, 1, 3, 3), stride=2, dilation=(1, 2), groups=8),
    ]
    assert_all_exact(cases, device)


@pytest.mark.parametrize("groups", [1, 8])
def test_a_transposed_convolution_spreads_a_nan_no_further_than_eager(groups, device):
    x, weight = torch.ones(1, 8, 6, 6), torch.ones(8, 8 // groups, 3, 3)
    x[0, 1, 2, 3] = torch.nan
    function = partial(F.conv_transpose2d, stride=2, padding=1, groups=groups)
    got = compiled(lambda x, w: function(x, w))(*on(device, [channels_last(x), weight]))
    torch.testing.assert_close(got.cpu(), function(x, weight), equal_nan=True)


WINDOWS = {
    "1-d": [
        convolution((3, 128, 701), (136, 128, 3), stride=2),
        convolution((2, 72, 500), (40, 72, 4), F16, padding="same", dilation=5),
        convolution((2, 64, 300), (64, 24, 16), transposed=True, stride=8, padding=4),
    ],
    "2-d": [
        convolution((5, 64, 61, 83), (200, 64, 3, 3), padding=1),
        convolution((3, 40, 30, 23), (3, 40, 5, 2), stride=(1, 3), padding=(3, 1), dilation=(2, 3)),
        convolution((7, 128, 15, 15), (96, 128, 1, 1), F16, stride=2),
        convolution((2, 128, 20, 9), (48, 64, 3, 3), padding=(0, 1), groups=2),
        convolution((2, 96, 17, 19), (96, 40, 4, 4), transposed=True, stride=2, padding=1),
        convolution((2, 36, 21, 22), (70, 36, 3, 3), F32, padding=1),
    ],
    "3-d": [
        convolution((2, 64, 7, 12, 10), (72, 64, 3, 2, 4), stride=(1, 2, 1), padding=(1, 0, 2)),
    ],
    "few channels": [
        convolution((4, 3, 130, 122), (64, 3, 7, 7), stride=2, padding=3),
        convolution((2, 3, 6, 70, 66), (24, 3, 3, 5, 5), stride=(1, 2, 2), padding=(1, 2, 2)),
        convolution((4, 45, 40, 40), (32, 45, 3, 3), padding=1),
        convolution((8, 3, 224, 224), (32, 3, 3, 3), stride=2, padding=1),
        convolution((6, 4, 150, 131), (48, 4, 11, 5), F32, stride=(4, 1), dilation=(2, 1)),
    ],
}


@pytest.mark.cuda
@pytest.mark.parametrize("family, turns", [("^mma", 1), ("im2col", 3)])
@pytest.mark.parametrize("name", WINDOWS)
def test_windows_on_tensor_cores(name, family, turns):
    if family == "im2col" and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs wgmma")
    assert_all_exact(WINDOWS[name], "cuda", family, turns)


@pytest.mark.cuda
@pytest.mark.parametrize("family", ["wgmma.*x64", "wgmma.*shared epilogue"])
def test_narrow_and_shallow_products(family):
    """Those of pointwise convolutions, with each kind of B that Hopper's GEMM takes."""
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs wgmma")
    m = 40001
    cases = [
        (lambda a, b, c: (a @ b.T + c).relu(), [(m, 72), (40, 72), (m, 40)], BF16),
        (lambda a, b: a @ b, [(m, 136), (136, 184)], F16),
        (lambda a, b, c: (a @ b.T).relu() * (a @ c.T), [(m, 8), (96, 8), (96, 8)], BF16),
        (lambda a, b: a @ b.T, [(m, 132), (52, 132)], F32),
    ]
    assert_all_exact(cases, "cuda", family, 2)


@pytest.mark.cuda
@pytest.mark.parametrize("layout", [channels_last, torch.clone], ids=["NHWC", "NCHW"])
def test_stencils(layout):
    def summed_beside(x):
        doubled = (x + 1) * 2
        return doubled + doubled.amax((2, 3), keepdim=True)

    def branches(x, *weights):
        return sum(F.conv2d(x, weight, groups=48).relu() for weight in weights)

    cases = [
        (branches, [(8, 48, 30, 31), *[(48, 1, 3, 3)] * 3], F32),
        convolution((8, 96, 56, 56), (96, 1, 7, 7), padding=3, groups=96),
        convolution((9, 144, 57, 53), (144, 1, 3, 3), F16, stride=2, padding=1, groups=144),
        convolution((6, 20, 67, 67), (20, 1, 5, 3), F32, dilation=2, groups=20),
        convolution((8, 256, 1001), (256, 1, 31), padding=15, groups=256),
        convolution((2, 32, 8, 28, 28), (32, 1, 3, 3, 3), padding=1, groups=32),
        convolution((8, 48, 40, 42), (96, 1, 7, 7), stride=2, padding=3, groups=48),
        convolution((8, 24, 30, 30), (96, 1, 3, 3), F32, padding=1, groups=24),
        convolution((16, 58, 28, 28), (58, 1, 3, 3), padding=1, groups=58),
        convolution((1, 1024, 700), (1024, 1, 9), padding=8, groups=1024),
        (partial(F.max_pool2d, kernel_size=3, stride=2, padding=1), [(8, 64, 57, 59)], BF16),
        (partial(F.avg_pool2d, kernel_size=2), [(8, 72, 56, 56)], F32),
        (lambda x: x.sum((2, 3)), [(6, 40, 45, 45)], BF16),
        (lambda x: x.sum((2, 3)), [(32, 1152, 7, 7)], F32),
        (summed_beside, [(4, 64, 33, 31)], BF16),
    ]
    assert_all_exact(cases, "cuda", "stencil", 3 if layout is channels_last else 1, layout)


@pytest.mark.cuda
def test_transpositions():
    cases = [
        (lambda x: x.contiguous(), [(3, 72, 36, 50)], BF16),
        (lambda x: (x.contiguous() + 1).float(), [(2, 20, 100, 101)], F16),
        (lambda x, y: (y + x).contiguous(), [(5, 36, 44, 45), (5, 36, 44, 45)], F32),
        (lambda x: x.contiguous(), [(3, 67, 37, 41)], BF16),
        (lambda x, y: x.contiguous() * y.contiguous(), [(1, 130, 45, 47), (1, 130, 45, 47)], F32),
    ]
    assert_all_exact(cases, "cuda")


@pytest.mark.cuda
def test_threads_that_take_whole_lines():
    doubled = partial(F.interpolate, scale_factor=2, mode="bilinear")
    assert_all_exact([(doubled, [(3, 160, 61, 62)], BF16)], "cuda")
    stem = convolution((16, 3, 200, 201), (8, 3, 7, 7), stride=2, padding=3, dilation=(1, 2))
    assert_all_exact([stem], "cuda", layout=torch.clone)


@pytest.mark.cuda
def test_one_kernel_stores_in_two_layouts():
    def both(x, y):
        total = x + y.mT
        return total, total.mT.contiguous(), (total * 2).float()

    x, y = whole(9, 196, 170, device="cuda"), whole(9, 170, 196, device="cuda")
    torch.testing.assert_close(compiled(both)(x, y), both(x, y), rtol=0, atol=0)


@pytest.mark.parametrize(
    "shape, groups", [((2, 40, 37, 41), 4), ((1, 64, 48, 48), 64), ((3, 24, 5, 6), 2)], ids=str
)
def test_group_norm_of_channels_last_images(shape, groups, device):
    """The mean is large, and the first pixel far from it."""
    x = channels_last(torch.randn(shape) + 100)
    x[:, :, 0, 0] += 50
    args = x, groups, torch.randn(shape[1]), torch.randn(shape[1])
    got = compiled(lambda *args: F.group_norm(*args))(*on(device, args)).cpu()
    want = F.group_norm(x.double(), groups, args[2].double(), args[3].double())
    # Ten roundings of the mean. Summing plain squares would be a hundred times further off.
    assert (got - want).abs().max() <= 10 * 2**-17 * args[2].abs().max()


def decoder_block(x, first, second, depthwise):
    x = F.conv2d(x, first, padding=1)
    x = F.interpolate(F.silu(F.group_norm(x, 8)), scale_factor=2)
    return F.conv2d(F.conv2d(x, depthwise, padding=1, groups=64), second, padding=1)


def decoder_arguments(height, width):
    weights = [(64, 64, 3, 3), (32, 64, 3, 3), (64, 1, 3, 3)]
    return torch.randn(2, 64, height, width), *(torch.randn(shape) / 16 for shape in weights)


def test_images_of_dynamic_size(device, tmp_path):
    sides = {axis: torch.export.Dim(f"side{axis}", min=24, max=40) for axis in (2, 3)}
    model, args = Function(decoder_block), on(device, decoder_arguments(32, 28))
    program = exported(model, args, tmp_path, dynamic_shapes=(sides, None, None, None))
    for size in [(24, 24), (37, 25), (40, 39)]:
        args = decoder_arguments(*size)
        got = torch.from_dlpack(program(*on(device, args))).cpu()
        torch.testing.assert_close(got, decoder_block(*args), rtol=1e-4, atol=1e-4)


class Int8Convolution(torch.nn.Module):
    """As PT2E leaves it. Its scales are powers of two, so float32 holds each step exactly."""

    def __init__(self, weight, **how):
        super().__init__()
        self.how = how
        self.codes = torch.nn.Buffer(torch.randint(-9, 10, weight, dtype=torch.int8))
        self.scales = torch.nn.Buffer(2.0 ** torch.randint(-9, -5, weight[:1]))
        self.zeros = torch.nn.Buffer(torch.zeros(weight[0], dtype=torch.int64))

    def forward(self, x):
        ops, limits = torch.ops.quantized_decomposed, (-128, 127, torch.int8)
        weight = ops.dequantize_per_channel(self.codes, self.scales, self.zeros, 0, *limits)
        low = torch.iinfo(x.dtype).min
        limits = low, low + 255, x.dtype
        y = F.conv2d(ops.dequantize_per_tensor(x, 0.25, low + 28, *limits), weight, **self.how)
        return ops.quantize_per_tensor(y.relu(), 0.25, low, *limits)


@pytest.mark.parametrize("dtype", [torch.int8, torch.uint8])
def test_int8_convolutions_multiply_their_codes(dtype, device):
    import torch.ao.quantization.fx._decomposed  # noqa: F401

    model = torch.nn.Sequential(
        Int8Convolution((32, 3, 7, 5), stride=2, padding=(3, 4)),
        Int8Convolution((48, 32, 3, 3), padding=2, dilation=(2, 1)),
        Int8Convolution((16, 48, 1, 1)),
    )
    x = torch.randint(-128, 128, (2, 3, 23, 18)).to(dtype)
    want, stages = model(x), {}
    got = compiled(model.to(device), freeze=True, observe=stages.setdefault)(x.to(device))
    assert torch.equal(got.cpu(), want)
    assert len(re.findall(r"i32\[.*\] = contraction", stages["rewrite"])) == 3


def test_the_layouts_that_a_gpu_chooses():
    """Statistics by channel, with a ragged last piece, and a stencil, in the interpreter."""

    def block(x, depthwise):
        return F.conv2d(F.group_norm(x, 2), depthwise, stride=3, padding=1, groups=8)

    args, stages = (channels_last(torch.randn(2, 8, 63, 67) + 3), torch.randn(8, 1, 2, 3)), {}
    fast = compiled(block, interpret="schedule", arch="sm_90", observe=stages.setdefault)
    torch.testing.assert_close(fast(*args), block(*args), rtol=1e-4, atol=1e-4)
    assert re.findall(r"(?m)^rows \d+ x (\d+)", stages["schedule"])[:2] == ["64", "264"]


@pytest.mark.parametrize(
    "image, weight, how",
    [
        ((1, 3, 170, 171), (2, 3, 7, 7), dict(stride=(2, 1), padding=(3, 2))),
        ((1, 2, 3, 150, 160), (1, 2, 2, 9, 3), dict(stride=(1, 1, 2), padding=(1, 4, 0))),
    ],
    ids=["2-d", "3-d"],
)
def test_a_stem_on_a_gpu_reads_overlapping_pixels(image, weight, how, device):
    """A NaN must not meet the zeros that fill its filters up."""
    (function, *_), stages = convolution(image, weight, **how), {}
    x, filters = whole(*image, dtype=F32), whole(*weight, dtype=F32)
    x[..., 1, 77, 80] = torch.nan
    fast = compiled(function, observe=stages.setdefault, **as_on_a_gpu(device))
    got, want = fast(*on(device, (x, filters))).cpu(), function(x.double(), filters.double())
    torch.testing.assert_close(got.double(), want, rtol=0, atol=0, equal_nan=True)
    assert re.search(r"gemm\(k < (168|192):", stages["schedule"])
