"""The CPU's kernels, at every level of instructions."""

import json
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import flyback
import pytest
import torch
import torch.nn.functional as F

from benchmarks.formats import FORMATS
from workloads import linears

from ..harness.support import Function, assert_matches_eager, command, compiled, exported, saved

BF16, F16 = torch.bfloat16, torch.float16
LEVELS = "portable", "avx2", "avx512", "avx512_bf16", "amx", "amx_emulated"
at_each_level = pytest.mark.parametrize("arch", LEVELS)


def randn(*shape, dtype=torch.float32):
    return torch.randn(shape).to(dtype)


@pytest.mark.parametrize(("length", "dynamic"), [(7, False), (21, False), (79, False), (21, True)])
def test_rows_that_are_no_whole_vectors(length, dynamic):
    """Their last vector overlaps its neighbour. No element may count or be updated twice."""

    def rows(x, counts, scales):
        counts.mul_(scales[:, None].int())
        return (
            x.softmax(1),
            x.sum(1),
            x.sign().prod(1),
            x.argmax(1),
            (x > 0).sum(1),
            x * scales[:, None],
        )

    fast = compiled(rows, dynamic=dynamic)
    for n in (length, 2, 15, 16, 17, 64, 131) if dynamic else (length,):
        x, scales = torch.randint(1, 4, (6, n)).float() * randn(6, n).sign(), torch.arange(2.0, 8)
        x[0, -2:], x[1] = torch.nan, -torch.inf
        counts, eager_counts = (torch.ones(6, n, dtype=torch.int32) for _ in range(2))
        got, want = fast(x, counts, scales), rows(x, eager_counts, scales)
        torch.testing.assert_close((got, counts), (want, eager_counts), equal_nan=True)


def test_arithmetic_after_gathers_has_a_loop_of_its_own():
    def look_up(table, at):
        first = table[at.clamp(0, 299)]
        return F.gelu(first + table[(first * 40).abs().long() + at]).softmax(1)

    table, at, code = randn(900).clamp(-3, 3), torch.randint(700, (5, 150)), []
    observe = lambda stage, text: code.append(text) if stage == "code" else None  # noqa: E731
    assert_matches_eager(look_up, table, at, observe=observe)
    assert any("piece0[slot]" in text for text in code)
    at[4, 149] = 900
    with pytest.raises(flyback.Error, match="out of range"):
        compiled(look_up)(table, at)


def test_rows_are_cut_where_their_indices_bend(tmp_path):
    def copies(x, y):
        padded = [F.pad(x, (2, 1, 1, 0), mode) for mode in ("reflect", "replicate", "constant")]
        return (
            *padded,
            torch.cat([x, y.exp(), x.flip(2)], 2),
            x.roll(-2, 2),
            F.pad(x, (-1, 3), "replicate"),
        )

    def case(width, other):
        return randn(3, 5, width), randn(3, 5, other)

    code = []
    observe = lambda stage, text: code.append(text) if stage == "code" else None  # noqa: E731
    assert_matches_eager(copies, *case(40, 9), observe=observe)
    reads = [line for text in code for line in text.splitlines() if "read(" in line]
    assert reads and not any(
        re.search(r"(imum|remainder)[^(]*\([^()]*lane", line) for line in reads
    )

    sizes = [{2: torch.export.Dim.AUTO}] * 2
    program = exported(copies, case(40, 9), tmp_path, dynamic_shapes=sizes)
    for args in (case(3, 2), case(17, 70), case(130, 16)):
        torch.testing.assert_close(program(*args), copies(*args))


def test_a_dynamic_row_is_cut_at_its_middle(tmp_path):
    def shifts(x):
        return torch.fft.fftshift(x), torch.fft.ifftshift(x)

    program = exported(
        shifts, (randn(6, 40),), tmp_path, dynamic_shapes=[[torch.export.Dim.AUTO] * 2]
    )
    for x in (randn(2, 2), randn(3, 3), randn(5, 131), randn(4, 64)):
        torch.testing.assert_close(program(x), shifts(x))


@pytest.mark.parametrize("place", [0, 63, 8191, 8192, 9000])
def test_one_bad_element_of_a_vectorized_loop_is_reported(place):
    fast, odds = compiled(lambda p: (p.bernoulli(), F.binary_cross_entropy(p, p))), torch.ones(9001)
    assert fast(odds)[0].all()
    odds[place] = 1.5
    with pytest.raises(flyback.Error):
        fast(odds)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64, torch.bool])
def test_broadcasts_under_a_guard(dtype):
    def function(x, one, each):
        return (x * one).sum(), torch.cat([x * each, x], 1).amax(1), (x * each).tril().any(1)

    args = [torch.randint(2, shape).to(dtype) for shape in [(301, 333), (), (301, 1)]]
    args[1].fill_(1)
    torch.testing.assert_close(compiled(function)(*args), function(*args))


@at_each_level
def test_int8_products_never_saturate(arch):
    """Two products of extreme bytes overflow the 16 bits in which `vpmaddubsw` adds them."""

    def products(a, b):
        return torch._int_mm(a, b.T), torch._int_mm(a[:3], b.T), torch._int_mm(a[:, :70], b[:70])

    extremes = torch.tensor([-128, 127], dtype=torch.int8)
    a, b = (extremes[torch.randint(2, (rows, 1100))] for rows in (20, 70))
    a[:2], b[:2] = extremes[:, None], extremes[:, None]
    wide_a, wide_b = a.int(), b.int()
    want = wide_a @ wide_b.T, wide_a[:3] @ wide_b.T, wide_a[:, :70] @ wide_b[:70]
    torch.testing.assert_close(compiled(products, arch=arch)(a, b), want, rtol=0, atol=0)


@at_each_level
def test_float_products(arch):
    def products(a, b, c, d):
        return a @ b.T, a[:5, :583] @ b[:, :583].T, c @ d.T

    halves = (randn(rows, 640, dtype=BF16) / 5 for rows in (23, 70))
    assert_matches_eager(products, *halves, randn(13, 300), randn(70, 300), arch=arch)


@pytest.mark.parametrize("arch", ["amx", "amx_emulated"])
def test_few_rows_meet_weights_in_place(arch, tmp_path):
    """Ragged panels and tasks, two GEMMs with one epilogue, int8, and an empty and a long group."""

    def products(x, gate, up, experts, ends, codes):
        return (
            F.linear(x[:7], gate).relu() * F.linear(x[:7], up),
            F.linear(x[:53] + 1, gate),
            torch._grouped_mm(x, experts.mT, ends),
            torch._int_mm(codes[:20], codes.T),
        )

    shapes = (70, 64), (96, 64), (96, 64), (6, 32, 64), (96, 128)
    *halves, codes = (torch.randint(-2, 3, shape).to(BF16) for shape in shapes)
    args = *halves, torch.tensor([0, 45, 46, 50, 69, 70]).int(), codes.to(torch.int8)
    got = exported(Function(products), args, tmp_path, arch=arch)(*args)
    torch.testing.assert_close(got, products(*args), rtol=0, atol=0)
    listed = json.loads(command("explain", tmp_path / "exported.fly", "--json").stdout)
    assert sum("swapped" in kernel["tile"] for kernel in listed["kernels"]) == 4


def test_a_packed_left_operand_may_outgrow_its_place():
    """A thread keeps it from tile to tile only while its depth fits."""
    fast = compiled(lambda a, b: a @ b.T, dynamic=True)
    for depth in (1100, 4300):
        a, b = (torch.randint(-2, 3, (rows, depth)).float() for rows in (290, 600))
        assert torch.equal(fast(a.half(), b.half()), (a @ b.T).half())


@at_each_level
def test_quantized_weights_stream(arch):
    """Groups shorter and longer than a vector, a depth that ends inside one, and float32."""
    layers = (
        linears.Int8ActInt4Weight(416, 70, 32),
        linears.Int8ActInt4Weight(512, 70, 256),
        linears.Int8WeightOnly(416, 70),
        linears.Int8ActInt4Weight(416, 70, 32).float(),
    )

    def products(*inputs):
        return [layer(x).float() for layer, x in zip(layers, inputs, strict=True)]

    inputs = [randn(*shape, dtype=BF16) for shape in ((5, 416), (1, 512), (2, 416))]
    inputs.append(randn(1, 416))
    got = compiled(products, arch=arch, freeze=True)(*inputs)
    for own, want, bound in zip(got, products(*inputs), (6e-3, 6e-3, 6e-3, 1e-5), strict=True):
        assert (own - want).norm() < bound * want.norm()


@at_each_level
def test_quantized_weights_are_decoded_into_panels(arch):
    """Beyond 16 rows. A ragged tile in each of M, N and K."""
    weights = [FORMATS[name](40, 416) for name in ("int4 g32", "nf4", "mxfp4", "fp8")]
    x = torch.randint(-2, 3, (37, 416)).to(BF16)
    got = compiled(lambda x: [F.linear(x, w()) for w in weights], arch=arch, freeze=True)(x)
    for own, weight in zip(got, weights, strict=True):
        assert torch.equal(own, F.linear(x.double(), weight().double()).to(BF16))


@pytest.mark.parametrize("dtype, tile", [(torch.float32, "2x2"), (BF16, "4x4")])
def test_winograd_stays_as_accurate_as_eager(dtype, tile, tmp_path):
    """An image that ends inside a tile, and channels that end inside a vector."""
    layer, x = torch.nn.Conv2d(72, 68, 3, padding=1).to(dtype), randn(2, 72, 29, 31, dtype=dtype)
    got, want = exported(layer, (x,), tmp_path, arch="avx2")(x), layer(x)
    assert f"Winograd F({tile}" in command("explain", tmp_path / "exported.fly").stdout
    exact = layer.double()(x.double())
    assert (got - exact).norm() <= 1.5 * (want - exact).norm()


@at_each_level
def test_attention(arch):
    """Several blocks of keys, an odd width, and a query that sees no key."""

    def attend(q, k, v, mask, wide):
        return (
            F.scaled_dot_product_attention(q, k, v, mask),
            F.scaled_dot_product_attention(q[:, :, 1:3], k, v, mask[1:3]),
            F.scaled_dot_product_attention(wide, wide, wide, is_causal=True),
        )

    q, k, v = (randn(1, 2, n, width, dtype=BF16) for n, width in ((9, 21), (531, 21), (531, 72)))
    mask = torch.rand(9, 531) < 0.7
    mask[1], mask[2, :520] = False, False
    assert_matches_eager(attend, q, k, v, mask, randn(1, 1, 530, 8), arch=arch)


@at_each_level
def test_reductions_along_and_across_rows(arch):
    def reduce(x):
        return x.softmax(2), x.max(2), x.softmax(1), x.min(1)

    x = randn(2, 70, 131).round()
    x[0, 3, 100], x[0, 4], x[1, :, 7] = torch.nan, -torch.inf, torch.inf
    assert_matches_eager(reduce, x, arch=arch)


def test_portable_kernels_link_what_they_lack_instructions_for():
    """A masked write counts bits."""
    x = randn(100)
    assert_matches_eager(lambda x: x.masked_scatter(x > 0, -x), x, arch="portable")


def test_rounding_to_float16_is_exact():
    halves = torch.arange(1 << 16, dtype=torch.int32).short().view(F16).float()
    middles = (halves + halves.roll(1)) / 2
    x = torch.cat([halves, middles, middles.nextafter(halves), torch.tensor([65520.0, -3e38])])
    got = compiled(lambda x: x.half().float())(x)
    torch.testing.assert_close(got, x.half().float(), rtol=0, atol=0, equal_nan=True)
    assert torch.equal(got.signbit() | x.isnan(), x.signbit() | x.isnan())


def test_the_number_of_threads_changes_no_bit():

    def layers(x, w):
        y = F.layer_norm(F.gelu(x @ w.T), (640,))
        return y.sum(0) + F.scaled_dot_product_attention(*[y.view(1, 1, -1, 128)] * 3).sum()

    fast = compiled(layers)
    x, w = randn(300, 96), randn(640, 96)
    want = fast(x, w)
    try:
        for threads in (1, 3, 7):
            torch.set_num_threads(threads)
            assert torch.equal(fast(x, w), want)
    finally:
        torch.set_num_threads(2)


@pytest.mark.parametrize("array", [torch.Tensor.detach, torch.Tensor.numpy], ids=["torch", "numpy"])
def test_other_threads_follow_torchs_setting(array, tmp_path):
    program, x = exported(torch.nn.ReLU(), (torch.ones(1 << 20),), tmp_path), torch.ones(1 << 20)

    def threads_of_a_call(argument):
        before = set(os.listdir("/proc/self/task"))
        program(argument)
        return len(set(os.listdir("/proc/self/task")) - before) + 1

    try:
        torch.set_num_threads(5)
        with ThreadPoolExecutor(1) as other:
            assert other.submit(threads_of_a_call, array(x)).result() == 5
    finally:
        torch.set_num_threads(2)


def test_threads_follow_the_environment(tmp_path):
    flyback.export(torch.nn.ReLU(), (torch.ones(1 << 20),), tmp_path / "model.fly")
    script = (
        "import os, sys, numpy, flyback\n"
        "program, before = flyback.load(sys.argv[1]), len(os.listdir('/proc/self/task'))\n"
        "program(numpy.ones(1 << 20, 'float32'))\n"
        "print(len(os.listdir('/proc/self/task')) - before + 1)"
    )
    for threads in "15":
        words = [sys.executable, "-c", script, tmp_path / "model.fly"]
        printed = subprocess.check_output(words, env=os.environ | {"OMP_NUM_THREADS": threads})
        assert printed.decode().strip() == threads


def test_compile_takes_a_level(tmp_path):
    source = saved(torch.nn.ReLU(), (torch.ones(4),), tmp_path / "model.pt2")
    assert command("compile", source, "-o", tmp_path / "m.fly", "--arch", "avx2").returncode == 0
    assert "for cpu avx2" in command("explain", tmp_path / "m.fly").stdout
