"""Flyback's own elementary functions, beside PyTorch's in float64."""

import numpy
import pytest
import torch

from ..harness.support import compiled

UNARY = [
    *("exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "sin", "cos", "tan", "asin", "acos"),
    *("atan", "sinh", "cosh", "tanh", "asinh", "acosh", "atanh", "erf", "erfc", "lgamma"),
]
EDGES = torch.tensor([0, 1e-45, 1e-38, 0.5, 1, 2, 3, 2.5, 88.5, 89.3, 3.4e38, torch.inf, torch.nan])
EDGES = torch.cat([EDGES, -EDGES])
MOST_ULPS = 6


def samples(count):
    """Of every size, then of ordinary sizes, then near 1."""
    any_bits = torch.randint(-(2**31), 2**31, (count,), dtype=torch.int32).view(torch.float32)
    ordinary = torch.randn(count) * torch.exp2(torch.rand(count) * 10 - 4)
    return torch.cat([any_bits, ordinary, 1 + ordinary / 1000])


def assert_within_ulps(got, exact, most, name):
    rounded = exact.to(got.dtype)
    assert torch.equal(got.isnan(), rounded.isnan()), name
    assert torch.equal(got.signbit() & ~got.isnan(), rounded.signbit() & ~got.isnan()), name
    ulp = rounded.abs().nextafter(torch.tensor(torch.inf, dtype=got.dtype)) - rounded.abs()
    errors = ((got - exact) / ulp).abs()[(got != rounded) & ~got.isnan()]
    assert (errors <= most).all(), f"{name}: {errors.max()}"


@pytest.mark.parametrize("arch", ["portable", None])
def test_functions_of_one_argument(arch):
    x = torch.cat([EDGES, samples(100_000)])
    results = compiled(lambda x: [getattr(torch, name)(x) for name in UNARY], arch=arch)(x)
    for name, got in zip(UNARY, results, strict=True):
        assert_within_ulps(got, getattr(torch, name)(x.double()), MOST_ULPS, name)


@pytest.mark.parametrize("arch", ["portable", None])
def test_functions_of_two_arguments(arch):
    def each(x, y):
        return x.pow(y), x.pow(y.round()), x.atan2(y), x.hypot(y)

    drawn = torch.stack([samples(100_000), samples(100_000).roll(50_000)], 1)
    x, y = (row.clone() for row in torch.cat([torch.cartesian_prod(EDGES, EDGES), drawn]).T)
    pairs = zip(compiled(each, arch=arch)(x, y), each(x.double(), y.double()), strict=True)
    for i, (got, exact) in enumerate(pairs):
        assert_within_ulps(got, exact, MOST_ULPS, i)


@pytest.mark.parametrize("arch", ["portable", None])
def test_fmod_is_exact(arch):
    drawn = torch.stack([samples(50_000), samples(50_000).roll(25_000)], 1)
    x, y = (row.clone() for row in torch.cat([torch.cartesian_prod(EDGES, EDGES), drawn]).T)
    with numpy.errstate(invalid="ignore"):  # PyTorch's gives NaN for a huge quotient.
        exact = torch.from_numpy(numpy.fmod(x.numpy(), y.numpy())).double()
    assert_within_ulps(compiled(lambda x, y: x.fmod(y), arch=arch)(x, y), exact, 0, "fmod")


@pytest.mark.cuda
def test_one_plus_erf_on_a_gpu():
    x = torch.cat([EDGES, samples(100_000)])
    got = compiled(lambda x: 1 + x.erf())(x.cuda()).cpu()
    torch.testing.assert_close(
        got.double(), 1 + x.double().erf(), rtol=0, atol=3e-7, equal_nan=True
    )
    assert (got[x < -8] == 0).all()


@pytest.mark.cuda
def test_sine_and_cosine_on_a_gpu():
    near_zeros = (torch.arange(100_000).double() * torch.pi / 2).float()
    x = torch.cat([EDGES, samples(100_000), near_zeros])
    results = compiled(lambda x: (x.sin(), x.cos()))(x.cuda())
    for got, exact in zip(results, (x.double().sin(), x.double().cos()), strict=True):
        assert_within_ulps(got.cpu(), exact, 3, "sine or cosine")


def test_mish(device):
    x = torch.cat([EDGES, samples(100_000)])
    got = compiled(lambda x: torch.nn.functional.mish(x))(x.to(device)).cpu()
    want = torch.nn.functional.mish(x.double()).float()
    torch.testing.assert_close(got, want, rtol=1e-6, atol=1e-37, equal_nan=True)


@pytest.mark.parametrize("zero_point", [0, 3, 128])
def test_quantizing_to_bytes_rounds_to_even(zero_point, device):
    def codes(x):
        rounded = (x.round() + zero_point).clamp(0, 255).to(torch.uint8)
        return rounded, rounded.float()

    x = torch.cat([EDGES, samples(1000), torch.arange(-300, 300, 0.25)])
    x = x.to(device) if device == "cuda" else x[~x.isnan()]  # C++ leaves that cast undefined.
    torch.testing.assert_close(compiled(lambda x: codes(x))(x), codes(x), rtol=0, atol=0)


def test_inverse_error_functions():
    x = torch.cat([EDGES, samples(50_000)])
    for function in torch.erfinv, torch.special.ndtri:
        got = compiled(lambda x: function(x))(x)  # noqa: B023
        want = function(x.double()).float()
        torch.testing.assert_close(got, want, rtol=2e-6, atol=1e-44, equal_nan=True)


@pytest.mark.parametrize("arch", ["portable", None])
def test_float64(arch):
    any_bits = torch.randint(-(2**63), 2**63 - 1, (100_000,)).view(torch.float64)
    x = torch.cat([EDGES, any_bits, torch.linspace(-750, 750, 100_000), samples(50_000)])
    for function in torch.exp, torch.log:
        assert_within_ulps(compiled(lambda x: function(x), arch=arch)(x), function(x), 2, function)  # noqa: B023


def test_whole_results_are_exact():
    """Models round these down, to count digits or to pick a bucket."""

    def each(n):
        return (10**n).log10(), (n * 10 - 50).exp2().log2(), (n - 5) ** n

    n = torch.arange(11.0)
    assert all(map(torch.equal, compiled(each)(n), (n, n * 10 - 50, (n - 5) ** n)))
