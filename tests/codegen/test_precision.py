"""The bounds that the manual states for products: TF32, and activations in fixed point."""

import flyback
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file

from ..harness.support import compiled

PRODUCTS = {
    "matmul": (torch.matmul, torch.backends.cuda.matmul, (256, 128), (128, 256)),
    "convolution": (F.conv2d, torch.backends.cudnn, (4, 32, 18, 18), (64, 32, 3, 3)),
}


@pytest.fixture
def allow_tf32():
    def only_for(chosen):
        for _, backend, *_ in PRODUCTS.values():
            backend.allow_tf32 = backend is chosen

    yield only_for
    only_for(None)


@pytest.mark.parametrize("name", PRODUCTS)
def test_a_file_takes_the_setting_of_each_kind_of_product(name, tmp_path, allow_tf32):
    function, own, *shapes = PRODUCTS[name]
    args, path = tuple(map(torch.ones, shapes)), tmp_path / "m.fly"
    for _, backend, *_ in PRODUCTS.values():
        allow_tf32(backend)
        # On this chip float32 is never split, so only the setting brings TF32 instructions.
        flyback.export(
            lambda a, b: function(a, b), args, path, device="cuda", arch="sm_89", tune=False
        )
        ptx = torch.cat([part for key, part in load_file(path).items() if key.endswith("ptx")])
        assert (b".tf32.tf32" in ptx.numpy().tobytes()) == (backend is own)


@pytest.mark.parametrize("name", PRODUCTS)
def test_tf32_follows_the_setting_from_call_to_call(name, device, allow_tf32):
    """Each operand is 1 in TF32, so the result shows whether it was rounded. The CPU never does."""
    function, own, *shapes = PRODUCTS[name]
    ones = [torch.ones(shape, device=device) for shape in shapes]
    a, b = (x + 2**-12 for x in ones)
    fast = compiled(lambda a, b: function(a, b))
    exact, rounded = function(a.double(), b.double()), function(*(x.double() for x in ones))
    for is_on in (False, True, False):
        allow_tf32(own if is_on else None)
        want = rounded if is_on and device == "cuda" else exact
        torch.testing.assert_close(fast(a, b).double(), want, rtol=2e-5, atol=0)


class Int4(torch.nn.Module):
    """Half of its outputs pick one activation each, so that no errors can cancel."""

    SCALE = 2**-4

    def __init__(self, width):
        super().__init__()
        codes = torch.cat([7 * torch.eye(width), torch.randint(-8, 8, (width, width))])
        self.codes = torch.nn.Buffer(codes.to(torch.int8).view(2 * width, -1, 128))
        self.scales = torch.nn.Buffer(
            torch.full((2 * width, width // 128, 1), self.SCALE).bfloat16()
        )

    def forward(self, x):
        return F.linear(x, (self.codes * self.scales).flatten(1))


@pytest.mark.cuda
@pytest.mark.parametrize("rows", [1, 2])
def test_fixed_point_activations_keep_their_bound_beside_outliers(rows):
    def choose(offered):
        own = [i for i, tile in enumerate(offered) if "fixed-point" in tile]
        chosen.extend(own)
        return own[0] if own else 0

    layer, chosen = Int4(2304).cuda(), []
    x = torch.randn(rows, 2304, device="cuda").bfloat16()
    x[0, 300], x[-1, 1026] = 1e4, -1e4
    got = compiled(layer, freeze=True, choose=choose)(x).double()
    assert chosen

    x, weight = x.double(), layer.codes.flatten(1).double() * layer.SCALE
    exact = x @ weight.T
    block_max = x.abs().view(rows, -1, 256).amax(-1).repeat_interleave(256, -1)
    bound = 2**-17 * block_max @ weight.abs().T + 2**-16 * layer.SCALE * x.abs().sum(-1, True)
    assert ((got - exact).abs() <= bound + 2**-8 * got.abs()).all()


def wide_range(*shape):
    return torch.randn(shape) * torch.exp2(torch.randint(-20, 20, shape))


def cancelling(rows, k):
    """Its products with a matrix of nearly equal numbers are far smaller than their terms."""
    half = torch.randn(rows, k // 2)
    return torch.cat([half, -half], 1)


SPLIT_OPERANDS = {
    "short": lambda: (torch.randn(1000, 128), torch.randn(1100, 128)),
    "ragged": lambda: (torch.randn(3001, 388), torch.randn(1532, 388)),
    "deep": lambda: (torch.randn(1024, 65536), torch.randn(2048, 65536)),
    "positive": lambda: (torch.rand(2048, 1024), torch.rand(1024, 1024)),
    "wide range": lambda: (wide_range(2048, 1024), wide_range(1024, 1024)),
    "cancelling": lambda: (cancelling(2048, 1024), 1 + torch.randn(1024, 1024) / 1000),
}


@pytest.fixture(params=["mma", "wgmma"])
def split_product(request):
    if torch.cuda.is_available() and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("only sm_90 has both families")
    return compiled(
        lambda a, b: a @ b.T,
        choose=lambda tiles: next(
            i for i, tile in enumerate(tiles) if tile.startswith(request.param) and "3xTF32" in tile
        ),
    )


@pytest.mark.cuda
@pytest.mark.parametrize("name", SPLIT_OPERANDS)
def test_split_float32_is_as_accurate_as_cublas(name, split_product):
    with torch.device("cuda"):
        a, b = SPLIT_OPERANDS[name]()
    exact = a.double() @ b.double().T
    own, eager = ((y - exact).norm() / exact.norm() for y in (split_product(a, b), a @ b.T))
    print(f"{name}: {own:.3g} against {eager:.3g}")
    assert own <= 1.5 * eager


@pytest.mark.cuda
def test_split_float32_keeps_special_values(split_product):
    """Each row has one value that is not 0, so each result is one product."""
    special = [torch.inf, -torch.inf, torch.nan, 0, 1, -1 - 2**-20, 3e38, 2**-130, 3 * 2**-100]
    a = torch.zeros(len(special), 128, device="cuda").repeat(16, 1)
    a[:, 5] = torch.tensor(special).repeat(16)
    b = a.clone()
    torch.testing.assert_close(split_product(a, b), a @ b.T, rtol=1e-6, atol=0, equal_nan=True)


def test_sums_down_long_columns_are_as_accurate_as_eagers(device):
    x = torch.rand(9001, 64) + 1
    exact = x.double().sum(0)
    got = compiled(lambda x: x.sum(0))(x.to(device)).cpu()
    assert (got - exact).norm() <= 3 * (x.sum(0) - exact).norm()
