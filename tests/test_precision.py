"""The bounds that the manual states for products: TF32, and activations in fixed point."""

import flyback
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file

from .support import compiled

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
        flyback.export(
            lambda a, b: function(a, b), args, path, device="cuda", arch="sm_80", tune=False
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
