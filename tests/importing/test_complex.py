"""Complex numbers, Fourier transforms and triangular systems."""

import flyback
import pytest
import torch
from torch import fft, randn

from ..harness.support import assert_matches_eager, command, exported, saved

C64 = torch.complex64


class Rotary(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.turns = torch.nn.Buffer(torch.polar(torch.ones(9, 8), randn(9, 8)))

    def forward(self, q):
        pairs = torch.view_as_complex(q.float().unflatten(-1, (-1, 2)))
        return torch.view_as_real(pairs * self.turns[: q.size(1), None]).flatten(3).type_as(q)


def test_rotary_embedding_is_one_kernel(route, device):
    model, q = Rotary().to(device), randn(2, 7, 3, 16, device=device)
    fast = route(model, q)
    torch.testing.assert_close(fast(q), model(q))
    assert len(flyback.explain(fast, q).json()["kernels"]) == 1


def test_arithmetic_and_views(device):
    def function(z, w, x):
        z = z.clone()
        z[1:, ::2] *= 2 - 1j
        z.imag[0] += x[0]
        mixed = torch.cat([z * w.conj(), z / w, x + z.exp(), (z - 3).sqrt().log(), 1 - z**2])
        return mixed.T[1:].sum(0), z.abs() + z.angle(), z @ w.T, z.to(torch.complex128)

    args = randn(3, 4, dtype=C64), randn(3, 4, dtype=C64), randn(3, 4)
    assert_matches_eager(function, *args, device=device)


@pytest.mark.parametrize("length", [12, 400, 131])
def test_fourier_transforms(length, device):
    def function(x):
        return fft.rfft(x, norm="ortho"), fft.irfft(torch.complex(x, x.flip(1)), length + 1)

    assert_matches_eager(function, randn(3, length), device=device)


def test_axes_in_any_order():
    """Dynamic lengths leave it to eager, and the next part relies on its traced strides."""

    def function(x):
        return fft.fftn(x, dim=(1, 0)).real * 2

    with pytest.warns(UserWarning, match="must be static"):
        assert_matches_eager(function, randn(2, 22, 12), dynamic=True, fallback=True)


def test_lazily_conjugated_results(device):
    def function(x, z):
        doubled = z * 2
        return fft.ifft(x), (z + 1).mH, z.conj(), doubled, doubled.conj()[1]

    assert_matches_eager(function, randn(3, 8), randn(3, 4, dtype=C64), device=device)


def test_a_saved_spectrogram_compiles(tmp_path):
    def power(audio, window):
        frames = torch.stft(audio, 40, 16, 30, window, return_complex=True)
        return frames[..., :-1].abs() ** 2, fft.ifft2(frames, (4, 5), norm="forward").imag

    args = randn(2, 300), torch.hann_window(30)
    done = command("compile", saved(power, args, tmp_path / "m.pt2"), "-o", tmp_path / "m.fly")
    assert done.returncode == 0, done.stderr
    got = flyback.load(tmp_path / "m.fly")(*args)
    torch.testing.assert_close(got, power(*args), rtol=1e-4, atol=1e-4)


def test_a_file_has_no_complex_results(tmp_path):
    with pytest.raises(Exception, match="view_as_real"):
        exported(lambda x: fft.fft(x), (randn(4),), tmp_path)


@pytest.mark.parametrize(("n", "upper", "left", "unit"), [(5, 1, 0, 0), (70, 0, 1, 1)])
def test_triangular_systems(n, upper, left, unit, device):
    def solve(a, b):
        how = {"upper": bool(upper), "left": bool(left), "unitriangular": bool(unit)}
        return torch.linalg.solve_triangular(a, b, **how)

    a, b = randn(n, n) / n + 2 * torch.eye(n), randn(2, n, 3)
    assert_matches_eager(solve, a, b if left else b.mT, device=device)
