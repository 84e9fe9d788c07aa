"""Each family of kernels against eager, on ragged sizes and awkward layouts."""

import pytest
import torch
import torch.nn.functional as F

from workloads import linears

from ..harness.support import assert_matches_eager, compiled

BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32


def randn(*shape, dtype=F32):
    return torch.randn(shape).to(dtype)


@pytest.mark.parametrize("dtype", [BF16, F16, F32, torch.float64], ids=str)
@pytest.mark.parametrize("m, n, k", [(1, 100, 96), (13, 72, 1056), (67, 45, 83), (300, 264, 520)])
def test_products(m, n, k, dtype, device):
    def layouts(a, b, a_t, b_t, bias):
        return F.gelu(F.linear(a, b, bias)), a_t.T @ b_t, a[:, 1:] @ b[:, 1:].T

    shapes = (m, k), (n, k), (k, m), (k, n), (n,)
    assert_matches_eager(layouts, *(randn(*s, dtype=dtype) / 4 for s in shapes), device=device)


@pytest.mark.parametrize("m, n, k", [(3, 40, 64), (33, 50, 77), (197, 136, 1280)])
def test_int8_products_are_exact_at_the_extremes(m, n, k, device):
    a, b = (
        torch.tensor([-128, 127, 3], dtype=torch.int8)[torch.randint(3, (r, k))] for r in (m, n)
    )
    got = compiled(lambda a, b: torch._int_mm(a, b.T))(a.to(device), b.to(device))
    assert torch.equal(got.cpu(), a.int() @ b.int().T)


@pytest.mark.parametrize("rows", [2, 40])
def test_products_that_share_an_input(rows, device):
    def gated(x, gate, up, other):
        normed = F.rms_norm(x, x.shape[-1:])
        first, second = F.linear(normed, other).unflatten(-1, (-1, 32)).chunk(2, -1)
        return F.silu(F.linear(normed, gate)) * F.linear(normed, up), torch.cat(
            [-second, first], -1
        )

    weights = (randn(n, 128, dtype=BF16) / 11 for n in (72, 72, 96))
    assert_matches_eager(gated, randn(rows, 128, dtype=BF16), *weights, device=device)


@pytest.mark.parametrize("freeze", [True, False], ids=["frozen", "live"])
@pytest.mark.parametrize("rows", [1, 11, 40])
@pytest.mark.parametrize("scheme", ["int8", "int4", "int4 in long groups", "too wide for int4"])
def test_quantized_weights(scheme, rows, freeze, device):
    layer = (
        linears.Int8WeightOnly(384, 72)
        if scheme == "int8"
        else linears.Int8ActInt4Weight(384, 72, 128 if "long" in scheme else 32)
    )
    if scheme == "too wide for int4":
        layer.weight[5, 7] = 100
    x = randn(rows, 384, dtype=BF16)
    want = layer(x).float()
    got = compiled(layer.to(device), freeze=freeze)(x.to(device)).float().cpu()
    assert (got - want).norm() < 6e-3 * want.norm()


@pytest.mark.parametrize("dtype", [BF16, F32], ids=str)
@pytest.mark.parametrize("channels, groups", [(3, 1), (16, 2), (12, 12)])
def test_convolutions(channels, groups, dtype, device):
    def convolve(x, weight, bias):
        y = F.conv2d(x, weight, bias, stride=(2, 1), padding=(1, 2), dilation=(1, 2), groups=groups)
        return F.max_pool2d(y.relu(), 3, 2, 1), F.conv_transpose2d(
            y, weight, stride=2, groups=groups
        )

    shapes = (2, channels, 11, 9), (24, channels // groups, 3, 3), (24,)
    assert_matches_eager(convolve, *(randn(*s, dtype=dtype) / 2 for s in shapes), device=device)


@pytest.mark.parametrize("mask", ["none", "causal", "per key", "bias"])
@pytest.mark.parametrize(
    "queries, keys, width, dtype",
    [(1, 700, 128, BF16), (197, 197, 64, BF16), (70, 45, 72, F16), (9, 5, 20, F32)],
)
def test_attention(queries, keys, width, dtype, mask, device):
    def attend(q, k, v, given=None):
        return F.scaled_dot_product_attention(
            q, k, v, given, is_causal=mask == "causal", enable_gqa=True
        )

    args = [randn(2, h, n, width, dtype=dtype) for h, n in ((4, queries), (2, keys), (2, keys))]
    if mask == "per key":
        args.append((torch.arange(keys) < torch.tensor([[keys // 2], [3]]))[:, None, None])
    if mask == "bias":
        args.append(randn(4, queries, keys, dtype=dtype))
    assert_matches_eager(attend, *args, device=device)


@pytest.mark.parametrize("shape", [(5, 7), (300, 768), (2, 70_001), (9000, 3)], ids=str)
def test_reductions_and_scans(shape, device):
    def reduce(x):
        along_rows = F.layer_norm(x, shape[1:]), x.softmax(1), x.max(1), (x > 0).cumsum(1)
        return (
            along_rows,
            x.softmax(0),
            x.argmin(0),
            x.mean(),
            (x > 0).cumsum(0),
            x.sigmoid().cumprod(1),
        )

    assert_matches_eager(reduce, randn(*shape), device=device)


@pytest.mark.parametrize("length", [9, 3000, 20_000])
def test_sorting(length, device):
    def order(x):
        return (
            x.sort(stable=True),
            x.topk(7).values,
            x.topk(min(length, 20)).values,
            x.topk(5).values[:, -1],
            x.topk(length - 2).values[:, -1],
        )

    x = randn(3, length).mul(100).round()
    x[0, 4] = torch.nan
    assert_matches_eager(order, x, device=device)


def test_elementary_functions(device):
    def functions(x):
        return (
            x.exp(),
            x.log(),
            x.tanh(),
            x.erf(),
            x.sigmoid(),
            x.half().float(),
            x.bfloat16().float(),
        )

    edges = torch.tensor([0.0, 1e-40, 6e-8, 65519.0, 65520.0, 88.5, 3e38, torch.inf, torch.nan])
    x = torch.cat([torch.logspace(-9, 2.1, 3000), edges])
    x = torch.cat([x, -x])
    got = compiled(functions)(x.to(device))
    torch.testing.assert_close(
        [t.cpu() for t in got], functions(x), rtol=1e-5, atol=1e-30, equal_nan=True
    )


def test_sizes_that_depend_on_data(device):
    def select(x, count):
        n = count.item()
        torch._check(n >= 0)
        torch._check(n <= 6)
        return (
            x[x > 0].exp(),
            x.nonzero(),
            x[:n].sum(0),
            torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)),
        )

    for sign in (1, -1):
        assert_matches_eager(
            select, randn(6, 5).round() * sign, torch.tensor(3 + sign), device=device
        )


def test_one_compilation_serves_all_sizes(device):
    def encode(x, weight):
        heads = F.linear(F.layer_norm(x, (64,)), weight).unflatten(-1, (2, 32)).transpose(1, 2)
        return F.scaled_dot_product_attention(heads, heads, heads).mean(2)

    fast, weight = compiled(encode, freeze=True), randn(64, 64, dtype=BF16) / 8
    for number, (batch, length) in enumerate([(2, 5), (3, 70), (7, 2), (2, 301)]):
        x = randn(batch, length, 64, dtype=BF16)
        given = x.to(device)
        torch._dynamo.mark_dynamic(given, (0, 1))
        with torch.compiler.set_stance("fail_on_recompile" if number else "default"):
            got = fast(given, weight.to(device))
        torch.testing.assert_close(got.cpu(), encode(x, weight), atol=2e-2, rtol=2e-2)


@pytest.mark.cuda
@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("side", [64, 67])
def test_large_kernels_without_vectors(side, dynamic):
    def function(x, y, table, picks):
        x[:, ::3] += y[:, 1::3]
        return x, y[:, ::2] * y[:, 1::2], table[picks[:, ::2]]

    shape = side * side, 606
    args = randn(*shape), randn(*shape), randn(99), torch.randint(99, shape)
    got = compiled(function, dynamic=dynamic)(*(arg.cuda() for arg in args))
    torch.testing.assert_close(got, function(*args), rtol=0, atol=0, check_device=False)
