"""The two 8-bit floats: their conversions bit for bit, their copies, and their scaled products."""

import flyback
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file

from ..harness import comparison, routes
from ..harness.support import command, compiled, on, saved

E4M3, E5M2, BF16 = torch.float8_e4m3fn, torch.float8_e5m2, torch.bfloat16
each_dtype = pytest.mark.parametrize("dtype", [E4M3, E5M2], ids=str)
each_route = pytest.mark.parametrize("route", comparison.ROUTES)


def every(dtype):
    return torch.arange(256).to(torch.uint8).view(dtype)


def run(route, device, function, *args):
    args = on(device, args)
    return on("cpu", routes.BUILDERS[route](function, [args], device, routes.Setup()).run(*args))


def assert_same(found, wanted):
    """Bit for bit in float8. A NaN in a wider type may be any."""
    for got, want in zip(found, wanted, strict=True):
        assert got.dtype == want.dtype
        if want.dtype in (E4M3, E5M2):
            got, want = got.view(torch.uint8), want.view(torch.uint8)
        torch.testing.assert_close(got, want, rtol=0, atol=0, equal_nan=True)


@each_route
@each_dtype
def test_casts(dtype, route, device):
    def casts(codes, reals, halves, integers):
        narrowed = [x.to(dtype) for x in (reals, reals.double(), halves, integers, integers > 0)]
        constants = [torch.full_like(reals[:1], x).to(dtype) for x in (0.3, 460, -470, 1e6, 1e-3)]
        widened = [codes.to(to) for to in (torch.float32, BF16, torch.float16, torch.bool)]
        other = codes[:124].to(E5M2 if dtype == E4M3 else E4M3)
        return *narrowed, *constants, *widened, other, reals.to(dtype).float(), codes[:96].int()

    # Every tie and every edge of the range is a bfloat16.
    halves = torch.arange(-(2**15), 2**15).to(torch.int16).view(BF16)
    halves = halves[~halves.isnan()]
    beside = [halves.float().nextafter(torch.tensor(to)) for to in (-torch.inf, torch.inf)]
    reals = torch.cat([halves.float(), *beside, torch.tensor([torch.nan])])
    args = every(dtype), reals, halves, torch.arange(-70_000, 70_000, 7)
    assert_same(run(route, device, casts, *args), casts(*args))


@each_route
@each_dtype
def test_copies_keep_every_code(dtype, route, device):
    def copies(x, cache, rows):
        cache[3:5, 1:] = x[-2:, :-1]
        chosen = torch.where(rows[:, None] > 7, x, x.flip(0))
        as_codes = (x.view(torch.uint8) ^ 128).view(dtype)
        return x.T.contiguous(), torch.cat([x, x[1:]]), x[rows], chosen, as_codes, cache.clone()

    args = every(dtype).view(16, 16), torch.zeros(8, 16, dtype=dtype), torch.randperm(16)
    assert_same(run(route, device, copies, *args), copies(*args))


@each_dtype
def test_arithmetic_rounds_at_each_step(dtype):
    def steps(x, y):
        return (
            (x * y * y).float(),
            x.abs().float(),
            x == y,
            x.isnan(),
            (x[:4, :8] @ y[:8, :4]).float(),
        )

    args = every(dtype).view(16, 16), torch.randint(-9, 9, (16, 16)).to(dtype)
    assert_same(compiled(steps)(*args), steps(*args))


def quantized(x, dtype, by_row):
    """Scales that are powers of two keep rounding out of the codes."""
    largest = torch.finfo(dtype).max
    peak = x.abs().amax(-1, keepdim=True) if by_row else x.abs().amax()
    scale = (peak.float() / largest).log2().floor().exp2()
    return (x / scale).clamp(-largest, largest).to(dtype), scale


class Linear(torch.nn.Module):
    def __init__(self, depth, width, by_row=True, left=E4M3):
        super().__init__()
        codes, scale = quantized(torch.randn(width, depth) / depth**0.5, E4M3, by_row)
        self.codes, self.scale = torch.nn.Buffer(codes), torch.nn.Buffer(scale.t())
        self.bias = torch.nn.Buffer(torch.randn(width, dtype=BF16))
        self.by_row, self.left = by_row, left

    def forward(self, x):
        codes, scale = quantized(x, self.left, self.by_row)
        return torch._scaled_mm(codes, self.codes.T, scale, self.scale, self.bias, None, BF16)

    def check(self, x, got):
        codes, scale = quantized(x, self.left, self.by_row)
        exact = codes.double() @ self.codes.double().T * scale * self.scale + self.bias
        assert got.dtype == BF16
        torch.testing.assert_close(got.double().cpu(), exact, rtol=2**-8, atol=2**-8)


@pytest.mark.parametrize(
    "rows, by_row, left, freeze",
    [
        (1, True, E4M3, True),
        (5, False, E5M2, False),
        (67, False, E4M3, True),
        (300, True, E4M3, False),
    ],
)
def test_scaled_products(rows, by_row, left, freeze, device):
    layer, x = Linear(272, 144, by_row, left), torch.randn(rows, 272, dtype=BF16)
    got = compiled(layer.to(device), freeze=freeze)(x.to(device))
    layer.cpu().check(x, got)


def test_scaled_products_match_eager_in_each_dtype(device):
    def products(a, b, scale):
        results = [torch._scaled_mm(a, b.T, scale, scale, out_dtype=torch.float32)]
        return *results, torch._scaled_mm(a, b.T, scale, scale * 64).float()

    a, b = (torch.randint(-3, 4, (rows, 32)).to(E4M3) for rows in (16, 48))
    args = on(device, (a, b, torch.tensor(0.5)))
    assert_same(compiled(products)(*args), products(*args))


@each_route
def test_scaled_products_by_recipe(route, device):
    def product(a, b, a_scale, b_scale):
        rows = F.ScalingType.RowWise
        return torch.ops.aten._scaled_mm_v2(
            a, b.T, [a_scale], [rows.value], [], [b_scale], [rows.value], [], None, BF16
        )

    a, b = (torch.randint(-3, 4, (rows, 32)).to(E4M3) for rows in (16, 48))
    scales = torch.arange(16.0)[:, None], torch.arange(48.0)[None]
    want = a.float() @ b.float().T * scales[0] * scales[1]
    assert_same([run(route, device, product, a, b, *scales)], [want.to(BF16)])


def test_scales_for_blocks_of_e5m2_are_refused(tmp_path):
    def product(a, scale):
        return torch._scaled_mm(a, a.T.to(torch.float8_e5m2), scale, scale.T, out_dtype=BF16)

    source = saved(product, (torch.ones(16, 256).to(E4M3), torch.ones(16, 2)), tmp_path / "m.pt2")
    done = command("compile", source, "-o", tmp_path / "m.fly")
    assert "aten._scaled_mm" in done.stderr and "e4m3 in blocks of 128" in done.stderr


def test_a_file_keeps_its_weights_in_float8(tmp_path, device):
    layer, path = Linear(512, 512), tmp_path / "linear.fly"
    shapes = ({0: torch.export.Dim("rows", max=64)},)
    flyback.export(layer, (torch.randn(4, 512),), path, shapes, device=device, tune=False)
    assert sum(t.nbytes for t in load_file(path).values() if t.nbytes >= 512 * 512) < 2 * 512 * 512
    for x in torch.randn(2, 512), torch.randn(50, 512):
        layer.check(x, flyback.load(path)(x.to(device)))


def test_safetensors_files(tmp_path):
    source = saved(lambda x: x.to(E5M2), (every(E4M3),), tmp_path / "cast.pt2")
    program, given, found = (tmp_path / name for name in ("cast.fly", "in", "out"))
    save_file({"x": every(E4M3)}, given)
    assert command("compile", source, "-o", program).returncode == 0
    assert command("run", program, "--input", given, "--output", found).returncode == 0
    assert_same(load_file(found).values(), [every(E4M3).to(E5M2)])


@pytest.mark.parametrize("arch", ["sm_80", "sm_89", "sm_90"])
def test_compiling_for_gpus_with_and_without_conversions(arch, tmp_path):
    class Both(Linear):
        def forward(self, x, codes):
            return super().forward(x), (codes.float() * 2).to(E4M3), x.to(E5M2)

    args = torch.randn(40, 64, dtype=BF16), every(E5M2)
    source, program = saved(Both(64, 32), args, tmp_path / "m.pt2"), tmp_path / "m.fly"
    done = command("compile", source, "-o", program, "--device=cuda", f"--arch={arch}", "--no-tune")
    assert done.returncode == 0, done.stderr
    if arch != "sm_90":  # Its files hold no PTX.
        assert (b"e4m3x2" in program.read_bytes()) == (arch == "sm_89")
