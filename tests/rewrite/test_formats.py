"""Quantized formats and experts. Their numbers are small, so each result is exact."""

import json
import random
import re

import flyback
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from benchmarks import formats
from benchmarks.formats import BF16, E4M3, FORMATS, float8_codes, powers

from ..harness.support import command, compiled, exported


def whole(*shape):
    return torch.randint(-2, 3, shape).to(BF16)


def exact_linear(x, weight):
    return F.linear(x.double(), weight.double()).to(BF16)


def explained(model, args, folder, arch="sm_90"):
    flyback.export(model, args, folder / "m.fly", device="cuda", arch=arch, tune=False)
    return json.loads(command("explain", folder / "m.fly", "--json").stdout)


class Layers(nn.Module):
    """Each weight meets each input."""

    def __init__(self, weights, linear=F.linear):
        super().__init__()
        self.weights, self.linear = nn.ModuleList(weights), linear

    def forward(self, *inputs):
        return [self.linear(x, weight()) for weight in self.weights for x in inputs]


@pytest.mark.parametrize("name", list(FORMATS)[1:])
def test_formats_are_exact_and_stay_small(name, device, tmp_path):
    on_cpu = (2, 19) if name in ("gptq shuffled", "mxfp4", "nvfp4", "fp8") else (2,)
    weight, rows = FORMATS[name](264, 384), (2, 13, 45, 300) if device == "cuda" else on_cpu
    inputs = tuple(whole(m, 384).to(device) for m in rows)
    got = exported(Layers([weight]).to(device), inputs, tmp_path)(*inputs)
    for x, y in zip(inputs, got, strict=True):
        assert torch.equal(y, exact_linear(x, weight()))
    listed = json.loads(command("explain", tmp_path / "exported.fly", "--json").stdout)
    assert any(kernel["tile"].startswith(("skinny", "streaming")) for kernel in listed["kernels"])
    assert not any(word in str(listed) for word in ("not recognised", "expanded"))
    header = int.from_bytes((held := (tmp_path / "exported.fly").read_bytes())[:8], "little")
    tensors = json.loads(held[8 : 8 + header]).values()
    spans = [t["data_offsets"] for t in tensors if len(t.get("shape", ())) > 1]
    assert sum(end - begin for begin, end in spans) <= 1.1 * weight.nbytes()


@pytest.mark.parametrize("name", ["bf16", "int4 g32", "gptq shuffled", "mxfp4", "fp8"])
def test_halves_that_are_multiplied_are_two_gemms(name, device):
    weight, bias, stages = FORMATS[name](512, 256).to(device), whole(512).to(device), {}

    def gated(x, linear=F.linear):
        gate, up = (linear(x, weight()) + bias).chunk(2, -1)
        return gate.relu() * up

    for x in whole(3, 256).to(device), whole(2, 35, 256).to(device):
        got = compiled(gated, dynamic=False, freeze=True, observe=stages.__setitem__)(x)
        torch.testing.assert_close(got, gated(x, exact_linear), rtol=2**-6, atol=0.5)
        assert stages["select"].count("contraction") == 2


def test_a_table_is_e2m1_only_while_it_holds_its_numbers(device):
    layers, x = Layers([FORMATS["mxfp4"](64, 256)]).to(device), whole(3, 256).to(device)
    stages = {}
    fast = compiled(layers, freeze=True, observe=stages.__setitem__)
    for codes in "e2m1", "table codes":
        assert torch.equal(fast(x)[0], exact_linear(x, layers.weights[0]()))
        assert f"{codes} in 1x32" in stages["select"]
        layers.weights[0].table[3] = 5


@pytest.mark.cuda
@pytest.mark.parametrize("name", ["int4 g32", "int6 g16", "nf4", "mxfp4", "fp8"])
def test_formats_in_float16(name, monkeypatch):
    monkeypatch.setattr(formats, "BF16", torch.float16)
    layers, stages = Layers([FORMATS[name](136, 512)]).cuda(), {}
    inputs = whole(5, 512).cuda().half(), whole(70, 512).cuda().half()
    got = compiled(layers, freeze=True, observe=stages.__setitem__)(*inputs)
    for x, y in zip(inputs, got, strict=True):
        assert torch.equal(y, F.linear(x.double(), layers.weights[0]().double()).half())
    assert "contraction<streaming" in stages["select"]


def test_groups_of_unequal_size_are_not_taken_for_equal(device):
    layers, x = Layers([FORMATS["gptq shuffled"](64, 256)]).to(device), whole(3, 256).to(device)
    fast = compiled(layers, freeze=True)
    for _ in range(2):
        assert torch.equal(fast(x)[0], exact_linear(x, layers.weights[0]()))
        layers.weights[0].g_idx[:9] = 1


class Experts(nn.Module):
    """Rows by their experts' weights, in either of transformers' spellings."""

    def __init__(self, name, experts, n, k, spelling):
        super().__init__()
        self.weight, self.shape = FORMATS[name](experts * n, k), (experts, n, k)
        self.spelling = spelling

    def forward(self, x, ids):
        weights = self.weight().reshape(self.shape)
        if self.spelling == "indexed":
            return torch.bmm(weights[ids], x[..., None])[..., 0]
        sorted_ids, order = ids.sort()
        ends = (sorted_ids <= torch.arange(len(weights), device=x.device)[:, None]).sum(1).int()
        return torch._grouped_mm(x[order], weights.mT, ends)[order.argsort()]

    def exact(self, x, ids):
        every = exact_linear(x, self.weight()).view(len(x), *self.shape[:2])
        return every[torch.arange(len(x)), ids]


@pytest.mark.parametrize(
    "name, spelling, rows",
    [
        ("bf16", "indexed", 4),
        ("int4 g128", "indexed", 600),
        ("mxfp4", "indexed", 4),
        ("mxfp4", "sorted", 150),
        ("fp8", "sorted", 4),
    ],
)
def test_experts(name, spelling, rows, device):
    layer, x = Experts(name, 6, 136, 256, spelling).to(device), whole(rows, 256).to(device)
    fast = compiled(layer, freeze=True)
    # In the second, most experts get no row. In the third, one gets all.
    for ids in torch.randint(6, (rows,)), torch.randint(2, (rows,)) * 3 + 1, torch.full((rows,), 5):
        assert torch.equal(fast(x, ids.to(device)), layer.exact(x, ids.to(device)))


@pytest.mark.parametrize("spelling, rows", [("indexed", 4), ("indexed", 600), ("sorted", 40)])
def test_experts_are_read_in_place(spelling, rows, tmp_path):
    layer = Experts("mxfp4", 64, 136, 256, spelling)
    ids = torch.zeros(rows, dtype=torch.long)
    kernels = explained(layer, (whole(rows, 256), ids), tmp_path)["kernels"]
    (product,) = [kernel for kernel in kernels if kernel["kind"] == "contraction"]
    assert ("grouped" if rows > 4 else "skinny") in product["tile"]
    assert all(k["bytes"] < 4096 * rows for k in kernels if k is not product)


def test_a_bad_expert_is_an_error(device):
    layer, x = Experts("int4 g128", 6, 136, 256, "indexed").to(device), whole(600, 256).to(device)
    with pytest.raises(flyback.Error):
        compiled(layer, freeze=True)(x, torch.full((600,), 6, device=device)).cpu()
        flyback.synchronize()


@pytest.mark.parametrize("rows", [4, 200])
def test_float8_in_blocks(rows, device):
    def product(a, b, a_scales, b_scales):
        return torch._scaled_mm(a, b.T, a_scales.T, b_scales.T, out_dtype=torch.float32)

    a, b = whole(rows, 512).to(E4M3), float8_codes(256, 512)
    a_scales, b_scales = powers(4, rows, dtype=torch.float32), powers(2, 4, dtype=torch.float32)
    wide_a = a.double() * a_scales.T.repeat_interleave(128, 1)
    wide_b = b.double() * b_scales.repeat_interleave(128, 0).repeat_interleave(128, 1)
    got = compiled(product)(*(t.to(device) for t in (a, b, a_scales, b_scales)))
    assert torch.equal(got.cpu().double(), wide_a @ wide_b.T)


@pytest.mark.parametrize("where", [pytest.param("cuda", marks=pytest.mark.cuda), "schedule"])
@pytest.mark.parametrize(
    "name, dtype, group",
    [("int8", torch.int8, 512), ("fp8", E4M3, 512), ("fp8 by block", E4M3, 128)],
)
def test_quantized_inputs_meet_the_weights_as_codes(name, dtype, group, where):
    class Layer(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = FORMATS[name](256, 512)

        def forward(self, x, scales):
            x = x.view(len(x), -1, group).to(dtype).float()
            return F.linear(
                ((x - 3 if dtype == torch.int8 else x) * scales).to(BF16).flatten(1), self.weight()
            )

    device, stages = "cuda" if where == "cuda" else "cpu", {}
    layer, x = Layer().to(device), whole(150, 512).to(device)
    scales = powers(150, 512 // group, 1, dtype=torch.float32).to(device)
    options = {} if where == "cuda" else {"interpret": where, "arch": "sm_90"}
    got = compiled(layer, freeze=True, observe=stages.__setitem__, **options)(x, scales)
    wide = (x.view(150, -1, group) - 3 * (dtype == torch.int8)) * scales
    assert torch.equal(got, exact_linear(wide.flatten(1), layer.weight()))
    a = re.search(r"contraction.*?\((%\d+)", stages["select"])[1]
    assert f"{a}: {'i8' if dtype == torch.int8 else 'e4m3'}[" in stages["select"]


def test_float8_experts(device):
    def product(a, b, a_scales, b_scales, ends):
        return torch._scaled_grouped_mm(a, b.mT, a_scales, b_scales, ends, out_dtype=BF16)

    a, b = whole(50, 128).to(E4M3), float8_codes(4, 48, 128)
    a_scales, b_scales = powers(50, dtype=torch.float32), powers(4, 48, dtype=torch.float32)
    ends = torch.tensor([7, 7, 40, 50], dtype=torch.int32)
    ids = (ends <= torch.arange(50)[:, None]).sum(1)
    want = (b.double()[ids] @ a.double()[..., None])[..., 0] * a_scales[:, None] * b_scales[ids]
    got = compiled(product)(*(t.to(device) for t in (a, b, a_scales, b_scales, ends)))
    assert torch.equal(got.cpu(), want.to(BF16))


class GatedExperts(Experts):
    def __init__(self, is_interleaved):
        super().__init__("mxfp4", 6, 192, 128, "sorted")
        self.is_interleaved = is_interleaved

    def gate(self, y):
        gate, up = (y[:, ::2], y[:, 1::2]) if self.is_interleaved else y.chunk(2, 1)
        return gate.relu() * up

    def forward(self, x, ends):
        return self.gate(torch._grouped_mm(x, self.weight().view(self.shape).mT, ends))


@pytest.mark.parametrize("is_interleaved", [False, True])
@pytest.mark.parametrize("where", [pytest.param("cuda", marks=pytest.mark.cuda), "schedule", "cpu"])
def test_a_gate_is_the_epilogue_of_its_experts(is_interleaved, where):
    """The rows past the last group give zeros."""
    layer, x = GatedExperts(is_interleaved), whole(45, 128)
    ends = torch.tensor([3, 3, 3, 30, 31, 41], dtype=torch.int32)
    ids = (ends <= torch.arange(41)[:, None]).sum(1)
    want = F.pad(layer.gate(layer.exact(x[:41], ids)), (0, 0, 0, 4))
    stages, device = {}, "cuda" if where == "cuda" else "cpu"
    options = {"interpret": where, "arch": "sm_90"} if where == "schedule" else {}
    fast = compiled(layer.to(device), freeze=True, observe=stages.__setitem__, **options)
    assert torch.equal(fast(x.to(device), ends.to(device)).cpu(), want)
    assert where == "cpu" or re.findall(r"(?m)^(\w+) \d", stages["schedule"]) == ["contraction"]


@pytest.mark.cuda
@pytest.mark.parametrize("arch", [None, "sm_80"])
@pytest.mark.parametrize("name", ["int4 g32", "int4 g16 with minima", "int8", "mxfp4", "fp8"])
def test_merged_weights_and_awkward_inputs(name, arch):
    """TMA can describe neither these inputs, nor weights that start at odd columns of the whole."""
    layers = Layers([FORMATS[name](n, 2048) for n in (200, 72)]).cuda()
    inputs = whole(70, 2050).cuda()[:, 2:], whole(3, 30, 2048).cuda()[:, :11]
    got = compiled(layers, freeze=True, arch=arch)(*inputs)
    layers.linear = exact_linear
    assert all(map(torch.equal, got, layers(*inputs)))


@pytest.mark.cuda
@pytest.mark.parametrize("name, rows", [("int4 g32", 40), ("mxfp4", 300)])
def test_a_sample_of_streaming_candidates(name, rows):
    """Ragged in M, N and K, with two weights that an epilogue combines."""
    gate, up = (FORMATS[name](328, 2080).cuda() for _ in range(2))
    x, draw = whole(rows, 2080).cuda(), random.Random(0)

    def gated(inputs):
        return [F.linear(x, gate()).relu() * F.linear(x, up()) for x in inputs]

    fast = compiled(gated, freeze=True, choose=lambda tiles: draw.randrange(len(tiles)))
    want = exact_linear(x, gate()).relu() * exact_linear(x, up())
    assert all(torch.equal(y, want) for y in fast([x.view(x.shape) for _ in range(16)]))
