"""Every candidate that the tuner can choose, on ragged sizes and awkward operands."""

import itertools
import re

import pytest
import torch
import torch.nn.functional as F

from benchmarks import formats
from benchmarks.spellings import SPELLINGS
from workloads import linears

from ..harness.support import compiled, on
from ..select import test_bands

pytestmark = pytest.mark.cuda
BF16, F16 = torch.bfloat16, torch.float16


def randn(*shape, dtype=BF16):
    return torch.randn(shape, device="cuda").to(dtype)


def codes(*shape):
    return torch.randint(-128, 128, shape, device="cuda", dtype=torch.int8)


def strided(rows, columns, dtype=BF16):
    """Lines that start a vector, with NaN between them."""
    held = torch.full((rows, columns + 24), torch.nan, device="cuda", dtype=dtype)
    held[:, 8 : 8 + columns] = randn(rows, columns, dtype=dtype) / 4
    return held[:, 8 : 8 + columns]


def assert_every_candidate_agrees(function, first, *others, family, reference=None, **options):
    """Compiles a graph with one copy of `function` for each candidate that matches `family`."""
    tiles, turns = [], itertools.count()

    def choose(offered):
        if own := [i for i, tile in enumerate(offered) if re.match(family, tile)]:
            tiles[:] = [offered[i] for i in own]
            return own[next(turns) % len(own)]
        return 0

    def copies(firsts):
        return [function(x, *others) for x in firsts]

    compiled(copies, choose=choose, **options)([first])
    assert tiles, f"no candidate is of the family {family}"
    torch.compiler.reset()
    turns = itertools.count()
    # Operands of their own keep the copies from being merged.
    got = compiled(copies, choose=choose, **options)([first.view(first.shape) for _ in tiles])
    want, *got = (
        torch.cat(y, 1) if isinstance(y, tuple) else y
        for y in [(reference or function)(first, *others), *got]
    )
    want = want.double()
    bound = 0 if not got[0].is_floating_point() else 0.02 * want.abs().max()
    assert [t for t, y in zip(tiles, got, strict=True) if not (y - want).abs().max() <= bound] == []


# The first has more tiles than the GPU has multiprocessors, for the persistent kernels.
@pytest.mark.parametrize("family", ["mma", "wgmma"])
@pytest.mark.parametrize("m, n, k, dtype", [(2300, 2120, 200, BF16), (131, 77, 1096, F16)], ids=str)
def test_products(m, n, k, dtype, family):
    def layer(x, weight, bias, residual):
        return F.linear(x, weight, bias).relu() + residual

    operands = strided(m, k, dtype), strided(n, k, dtype), randn(n, dtype=dtype)
    assert_every_candidate_agrees(layer, *operands, randn(m, n, dtype=dtype), family=family)


@pytest.mark.parametrize("family", ["mma", "wgmma"])
def test_weights_that_lie_by_depth(family):
    assert_every_candidate_agrees(
        torch.matmul, randn(3, 150, 136), randn(3, 136, 72), family=family
    )


@pytest.mark.parametrize("family", ["mma", "wgmma"])
def test_banded_products(family):
    mask, source, right = on("cuda", test_bands.operands(next(test_bands.masks(4500, 30, 42)), 200))
    assert_every_candidate_agrees(
        lambda right, *others: test_bands.cropped(*others, right),
        right,
        mask,
        source,
        family=family,
    )


@pytest.mark.parametrize("family", ["mma", "wgmma"])
def test_operands_with_gaps_between_runs_of_lines(family):
    """As a batch has them, once each sequence's first tokens are dropped."""

    def layer(tokens, weight):
        return F.linear(tokens[:, 256:], weight[:, 64:].flatten(0, 1))

    assert_every_candidate_agrees(layer, randn(40, 512, 128), randn(7, 128, 128), family=family)


def test_misaligned_operands():
    x, weight = randn(70, 132)[:, 1:], randn(45, 263)[:, 1::2]
    assert_every_candidate_agrees(F.linear, x, weight, family="mma")


@pytest.mark.parametrize("family", ["mma", "wgmma"])
def test_int8_products(family):
    assert_every_candidate_agrees(
        lambda a, b: torch._int_mm(a, b.T), codes(333, 400), codes(264, 400), family=family
    )


@pytest.mark.parametrize("family, rows", [("mma", 333), ("wgmma", 2300), ("skinny", 16)])
@pytest.mark.parametrize("fast", [False, True])
def test_float8_products(family, rows, fast):
    def product(a, b, scale):
        return torch._scaled_mm(a, b.T, scale, scale, out_dtype=BF16, use_fast_accum=fast)

    a, b = (randn(n, 416, dtype=torch.float8_e4m3fn) for n in (rows, 2128))
    assert_every_candidate_agrees(product, a, b, torch.tensor(0.5).cuda(), family=family)


@pytest.mark.parametrize("columns", [(2176,), (1088, 1088), (1088, 1088, 192)], ids=str)
def test_float8_products_in_blocks(columns):
    """One GEMM, a gate, and a gate beside a third GEMM."""
    with torch.device("cuda"):
        weights = [
            formats.float8(-(-n // 128) * 128, 384, block_n=128, block_k=128) for n in columns
        ]
        scales = formats.powers(2300, 3, 1, dtype=torch.float32)

    def products(x):
        x = (x.view(-1, 3, 128).float() * scales).to(BF16).flatten(1)
        own = [F.linear(x, weight()[:n]) for weight, n in zip(weights, columns, strict=True)]
        return (own[0].relu() * own[1] / 8, *own[2:]) if own[1:] else own[0]

    x = randn(2300, 384, dtype=torch.float8_e4m3fn)
    assert_every_candidate_agrees(products, x, family="wgmma", freeze=True)


def test_a_gate_with_biases_beside_a_third_product():
    def layers(x, *weights_and_biases):
        gate, up, other = map(F.linear, [x] * 3, weights_and_biases[:3], weights_and_biases[3:])
        return F.silu(gate) * up, other

    sizes = 992, 992, 200
    operands = [randn(n, 136) / 8 for n in sizes] + [randn(n) for n in sizes]
    assert_every_candidate_agrees(layers, randn(2300, 136), *operands, family="wgmma")


def test_narrow_weights_with_a_gate():
    def gated(x, gate, up):
        return F.silu(x @ gate.to(BF16).T / 512) * (x @ up.to(BF16).T)

    operands = randn(2300, 208), codes(1000, 208), codes(1000, 208)
    assert_every_candidate_agrees(gated, *operands, family="wgmma")


@pytest.mark.parametrize("name, k", [("bf16", 608), ("mxfp4", 1440), ("int4 g128", 768)])
def test_skinny_products_of_experts(name, k):
    """Gate and up alternate in the columns."""
    with torch.device("cuda"):
        weights, ids = formats.FORMATS[name](16 * 1120, k), torch.tensor([11, 2, 15])
    biases = randn(16, 1120)

    def gated(x):
        y = torch.bmm(weights().view(16, 1120, k)[ids], x[..., None])[..., 0] + biases[ids]
        return y[:, ::2].sigmoid() * y[:, 1::2]

    assert_every_candidate_agrees(gated, randn(3, k) / 64, family="skinny", freeze=True)


def skinny_columns(rows, arch):
    """On sm_90, large 4-bit weights go to the streaming GEMM from 9 rows on."""
    return 1304 if rows > 8 and arch is None else 4504


@pytest.mark.parametrize("rows", [1, 6, 11, 16])
@pytest.mark.parametrize("scheme", ["int4", "bf16"])
def test_skinny_products(scheme, rows):
    int4 = scheme == "int4"
    layer = linears.Int8ActInt4Weight(2176, 4500, 128) if int4 else linears.plain(2144, 4500)
    x = randn(rows, layer.weight.shape[1])
    assert_every_candidate_agrees(layer.cuda(), x, family="skinny", freeze=True)


@pytest.mark.parametrize(
    "spelling, rows, dtype, arch",
    [
        ("nibbles with zero points", 5, F16, None),
        ("nibbles with zero points", 16, BF16, None),
        ("nibbles with zero points", 13, BF16, "sm_80"),
        ("int8pack", 12, BF16, None),
    ],
    ids=str,
)
def test_skinny_products_of_other_codes(spelling, rows, dtype, arch):
    layer = SPELLINGS[spelling](3200, skinny_columns(rows, arch), 128).to("cuda", dtype)
    x = randn(rows, 3200, dtype=dtype)
    assert_every_candidate_agrees(layer, x, family="skinny", freeze=True, arch=arch)


@pytest.mark.parametrize(
    "rows, depth, group, dtype, arch",
    [
        (2, 2304, 256, BF16, None),
        (3, 2176, 2176, F16, None),
        (8, 9216, 512, BF16, "sm_80"),
        (16, 4608, 384, BF16, None),
        (13, 2304, 64, BF16, None),
    ],
    ids=str,
)
def test_skinny_products_of_quantized_rows(rows, depth, group, dtype, arch):
    layer = linears.Int8ActInt4Weight(depth, skinny_columns(rows, arch), group).to("cuda", dtype)
    x = randn(rows, depth, dtype=dtype)
    x[0], x[1] = x[0].abs(), -x[1].abs()  # Their zeros are at the ends of the range.
    assert_every_candidate_agrees(layer, x, family="skinny", freeze=True, arch=arch)


@pytest.mark.parametrize(
    "spelling, rows, group, arch",
    [
        ("8da4w", 1, 256, None),
        ("8da4w", 1, 128, "sm_80"),
        ("8da4w by channel", 1, 256, None),
        ("nibbles", 2, 128, "sm_80"),
        ("nibbles", 1, 256, "sm_80"),
        ("nibbles with zero points", 2, 128, None),
        ("int4pack", 1, 128, None),
        ("int4pack", 2, 256, None),
    ],
)
def test_skinny_products_in_fixed_point(spelling, rows, group, arch):
    with torch.device("cuda"):
        layer = SPELLINGS[spelling](2304, 4504, group)
    x = randn(rows, 2304) * torch.logspace(-3, 0, 2304, dtype=BF16).cuda() * 1e10
    x[0, 256:512] = 0
    assert_every_candidate_agrees(layer, x, family="skinny.*fixed-point", freeze=True, arch=arch)


@pytest.mark.parametrize("family", ["mma", "wgmma"])
@pytest.mark.parametrize(
    "width, keys, mask",
    [
        (72, 459, "bias"),
        (72, 203, "bias"),
        (64, 459, "steep bias"),
        (64, 459, "causal"),
        (128, 459, "none"),
    ],
)
def test_attention(width, keys, mask, family):
    def attend(q, k, v, bias):
        bias = bias.bfloat16().to(q.dtype) if mask.endswith("bias") else None
        return F.scaled_dot_product_attention(q, k, v, bias, is_causal=mask == "causal")

    heads = 3 if family == "mma" else 47
    operands = [randn(1, n, heads, width).transpose(1, 2) for n in (421, keys, keys)]
    assert_every_candidate_agrees(
        attend,
        *operands,
        randn(1, heads, 1, keys) + (mask == "steep bias") * torch.arange(keys).cuda() % 384 / 2,
        family=family,
        reference=lambda *given: attend(*(t.float() for t in given)),
    )


@pytest.mark.parametrize("queries", [1, 3])
def test_heads_that_share_their_keys(queries):
    def attend(q, k, v, mask):
        return F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True)

    mask = (torch.arange(333) < torch.arange(200, 200 + queries)[:, None]).cuda()
    operands = randn(2, 21, queries, 64), randn(2, 3, 333, 64), randn(2, 3, 333, 64)
    assert_every_candidate_agrees(attend, *operands, mask, family="mma")
