"""A GPU's FFT kernel, and what fuses with it. Without a GPU the interpreter runs its schedule."""

import json

import pytest
import torch
from torch import fft, randn

from ..harness.support import as_on_a_gpu, command, compiled, saved


def assert_accurate(fast, function, args, device):
    """In relative L2 distance from float64."""
    got = fast(*(x.to(device) for x in args))
    exact = function(*(x.to(torch.promote_types(x.dtype, torch.float64)) for x in args))
    for own, wanted in zip(got, exact, strict=True):
        assert own.shape == wanted.shape
        assert (own.cpu() - wanted).norm() <= 1e-6 * wanted.norm()


@pytest.mark.parametrize("length", [2, 14, 19, 34, 92, 131, 135, 400])
def test_lengths(length, device):
    def function(x, z):
        return fft.rfft(x), fft.ifft(x), fft.ifft(z, dim=0), fft.irfft(z.T, length)

    args = randn(3, length), randn(length, 3, dtype=torch.complex64)
    assert_accurate(compiled(function, **as_on_a_gpu(device)), function, args, device)


@pytest.mark.cuda
@pytest.mark.parametrize("length", [2187, 4096, 8192, 10_007, 1 << 17])
def test_long_rows(length):
    test_lengths(length, "cuda")


def spectrogram(audio, window):
    return (torch.stft(audio, 40, 16, window=window, return_complex=True).abs() ** 2,)


def long_convolution(x, taps):
    return (fft.irfft(fft.rfft(x, 96) * fft.rfft(taps, 96))[..., :48] + x,)


def global_filter(image, weight):
    spectrum = fft.rfft2(image, dim=(1, 2), norm="ortho") * torch.view_as_complex(weight)
    return (fft.irfft2(spectrum, image.shape[1:3], dim=(1, 2), norm="ortho"),)


def token_mixing(x):
    return ((fft.fftn(x, dim=(1, 2)).real + x).relu(),)


def some_modes(x):
    return (fft.fft2(x)[:, 2:5, 1:4].imag * 2,)


# The shapes of each one's arguments, and its number of kernels.
FUSED = {
    spectrogram: ([(2, 300), (40,)], 1),
    long_convolution: ([(2, 5, 48), (5, 48)], 3),
    global_filter: ([(2, 6, 6, 16), (6, 4, 16, 2)], 4),
    token_mixing: ([(2, 24, 40)], 2),
    some_modes: ([(3, 24, 32)], 3),
}


@pytest.mark.parametrize("function", FUSED)
def test_neighbours_fuse(function, device, tmp_path):
    shapes, kernels = FUSED[function]
    args = tuple(map(randn, shapes))
    assert_accurate(compiled(function, **as_on_a_gpu(device)), function, args, device)
    source, program = saved(function, args, tmp_path / "m.pt2"), tmp_path / "m.fly"
    done = command("compile", source, "-o", program, "--device", "cuda", "--arch", "sm_80")
    assert done.returncode == 0, done.stderr
    assert len(json.loads(command("explain", program, "--json").stdout)["kernels"]) == kernels


def test_other_sizes_may_be_dynamic(device):
    def function(x):
        return fft.rfft(x, 48), fft.fft(x, 30, dim=1)

    fast = compiled(function, dynamic=True, **as_on_a_gpu(device))
    for shape in (2, 7, 9), (5, 33, 50), (3, 30, 11):
        assert_accurate(fast, function, [randn(shape)], device)


@pytest.mark.cuda
def test_real_data_has_real_ends():
    """The phase of a negative number would otherwise jump between pi and -pi."""
    spectrum = compiled(lambda x: fft.rfft(x))(randn(50, 60, device="cuda"))
    assert (spectrum.imag[:, [0, -1]] == 0).all()
