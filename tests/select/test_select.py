"""Which kernels a model gets for each size, and what `explain` says of the slow paths."""

import json
import re

import flyback
import pytest
import torch
import torch.nn.functional as F
from flyback._export import write_package
from flyback._options import Options
from torch.export import Dim

from benchmarks.formats import FORMATS
from benchmarks.spellings import SPELLINGS

from ..harness.support import assert_matches_eager, command, compiled, on, saved

BF16 = torch.bfloat16


def explained(model, args, folder, arch="sm_90", **how):
    source = saved(model, args, folder / "m.pt2", **how)
    target = "--device", "cuda", "--arch", arch, "--no-tune"
    done = command("compile", source, "-o", folder / "m.fly", *target, "--stages")
    assert done.returncode == 0, done.stderr
    return json.loads(command("explain", folder / "m.fly", "--json").stdout), done.stdout


@pytest.mark.parametrize("most", [32, None])
def test_few_rows_of_a_wider_range_get_the_decoding_kernel(most, tmp_path):
    layer, x = SPELLINGS["nibbles"](512, 96, 128), torch.randn(4, 512, dtype=BF16)
    report, _ = explained(layer, (x,), tmp_path, dynamic_shapes=({0: Dim("batch", max=most)},))
    (kernel,) = report["kernels"]
    assert kernel["tile"].startswith("skinny")
    assert kernel["bytes"] < 0.7 * 512 * 96


def test_each_variant_of_a_quantized_layer_is_right(device, tmp_path):
    layer = SPELLINGS["nibbles"](512, 96, 128).to(device)
    sizes = ({0: Dim("batch"), 1: Dim("length")},)
    x = torch.randn(5, 7, 512, dtype=BF16, device=device)
    flyback.export(layer, (x,), tmp_path / "m.fly", dynamic_shapes=sizes, tune=False)
    program = flyback.load(tmp_path / "m.fly")
    for shape in (1, 1), (0, 3), (2, 2), (4, 4), (1, 17), (3, 6), (16, 16):
        x = torch.randn(*shape, 512, dtype=BF16, device=device)
        got, want = program(x).float(), layer(x).float()
        assert got.shape == want.shape and (got - want).norm() <= 0.01 * want.norm()


@pytest.mark.parametrize("name", ["int4 g128", "int8", "gptq", "mxfp4"])
def test_a_long_k_is_split_over_blocks(name, device):
    weight, stages = FORMATS[name](16, 8192).to(device), {}
    x = torch.randint(-2, 3, (20, 8192), device=device).to(BF16)
    how = {"interpret": "schedule"} if device == "cpu" else {}
    fast = compiled(
        lambda x: F.linear(x, weight()),
        arch="sm_80",
        freeze=True,
        observe=stages.__setitem__,
        **how,
    )
    assert torch.equal(fast(x), F.linear(x.double(), weight().double()).to(BF16))
    assert re.search(r"contraction \d x 20 x 16", stages["schedule"])


def test_a_length_that_may_be_zero_still_reaches_wgmma(tmp_path):
    sizes, args = [{2: Dim("length")}] * 3, tuple(torch.zeros(3, 2, 8, 1024, 64, dtype=BF16))
    attend = lambda q, k, v: F.scaled_dot_product_attention(q, k, v)  # noqa: E731
    flyback.export(attend, args, tmp_path / "m.fly", sizes, "cuda", arch="sm_90", tune=False)
    (kernel,) = json.loads(command("explain", tmp_path / "m.fly", "--json").stdout)["kernels"]
    assert kernel["tile"].startswith("wgmma")


def windowed(q, k, v):
    query, key = (torch.arange(x.size(2), device=q.device) for x in (q, k))
    distance = query[:, None] - key
    return F.scaled_dot_product_attention(q, k, v, (distance >= 0) & (distance < 70))


def late_and_padded(q, k, v):
    """Early queries see no key."""
    sees = torch.ones(q.size(2), k.size(2), dtype=torch.bool, device=q.device).tril(-9)
    return F.scaled_dot_product_attention(q, k, v, sees & (k[:, :1, None, :, 0] > -1))


def scaled_by_a_tensor(q, k, v):
    return F.scaled_dot_product_attention(q, k, v, scale=q.size(2) ** -0.5)


def with_log_sum_exp(q, k, v):
    flash = torch.ops.aten._scaled_dot_product_flash_attention
    flash = flash if q.is_cuda else torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
    output, log_sum_exp = flash(q, k, v, is_causal=True)[:2]
    return output * torch.sigmoid(log_sum_exp - 3)[..., None].to(q.dtype), log_sum_exp.to(q.dtype)


def heads(length, dtype=BF16):
    return [torch.randn(2, 3, length, 64, dtype=dtype) for _ in range(3)]


@pytest.mark.parametrize("length", [3, 333])
@pytest.mark.parametrize("function", [windowed, late_and_padded, with_log_sum_exp])
def test_attention_with_ranges_and_log_sum_exp(function, length, device):
    assert_matches_eager(function, *heads(length), device=device)


def test_a_scale_that_depends_on_a_size_is_a_score_mod(device):
    assert_matches_eager(scaled_by_a_tensor, *heads(150), device=device, dynamic=True)


@pytest.mark.cuda
@pytest.mark.parametrize("tile", ["wgmma 64", "wgmma 128", "wgmma 192", "mma.*split-KV", "mma 128"])
@pytest.mark.parametrize("function", [windowed, late_and_padded, with_log_sum_exp])
def test_each_attention_kernel_takes_ranges(function, tile):
    def choose(tiles):
        return next((i for i, own in enumerate(tiles) if re.match(tile, own)), 0)

    assert_matches_eager(function, *heads(333), device="cuda", choose=choose)


def test_a_mask_of_positions_becomes_key_ranges(tmp_path):
    _, stages = explained(windowed, tuple(heads(333)), tmp_path)
    assert "attention<key_begin, key_end>" in stages


def triangular(a, b):
    return a.tril() @ b


def test_a_triangular_operand_gets_ranges_of_k(device, tmp_path):
    args = torch.randint(-3, 4, (640, 640)).to(BF16), torch.randint(-1, 2, (640, 72)).to(BF16)
    assert "contraction<K ranges>" in explained(triangular, args, tmp_path)[1]
    assert torch.equal(compiled(triangular)(*on(device, args)).cpu(), triangular(*args))


def by_expert(x, weights, experts):
    return x @ weights[experts].mT


def test_a_weight_that_is_looked_up_for_each_batch_is_read_in_place(device, tmp_path):
    x, weights = (torch.randint(-2, 3, s).to(BF16) for s in [(3, 300, 256), (8, 384, 256)])
    args = x, weights, torch.tensor([5, 0, -1])
    report, _ = explained(by_expert, args, tmp_path)
    kernel = report["kernels"][-1]
    assert report["bytes"] < kernel["bytes"] + 100
    assert kernel["bytes"] == 2 * (x.numel() + 3 * 384 * 256 + 3 * 300 * 384) + 3 * 8
    for tile in ["wgmma", "mma"][: 1 if device == "cpu" else 2]:
        torch.compiler.reset()

        def choose(tiles, tile=tile):
            return next((i for i, own in enumerate(tiles) if own.startswith(tile)), 0)

        got = compiled(by_expert, choose=choose)(*on(device, args))
        assert torch.equal(got.cpu(), by_expert(*args))


def test_a_paged_cache_is_read_in_place(device, tmp_path):
    def paged(q, keys, values, table):
        k, v = (pool[table].flatten(1, 2).transpose(1, 2) for pool in (keys, values))
        return F.scaled_dot_product_attention(q, k, v, enable_gqa=True)

    pools = [torch.randn(40, 16, 2, 64, dtype=BF16) for _ in range(2)]
    args = torch.randn(3, 8, 1, 64, dtype=BF16), *pools, torch.randperm(40)[:30].view(3, 10)
    *before, attention = explained(paged, args, tmp_path)[0]["kernels"]
    assert sum(kernel["bytes"] for kernel in before) < 1000 < attention["bytes"]
    assert_matches_eager(paged, *args, device=device)


def float8_product(a, b):
    one = torch.ones((), device=a.device)
    return torch._scaled_mm(a, b.T, one, one, out_dtype=BF16)


def test_no_wgmma_tile_spans_a_gap_between_rows(tmp_path):
    """TMA would load the tokens that lie in the gaps."""
    heights = []

    def choose(tiles):
        heights.extend(int(m[1]) for tile in tiles if (m := re.match(r"wgmma (\d+)x", tile)))
        return 0

    class Head(torch.nn.Linear):
        def forward(self, tokens):
            return super().forward(tokens[:, 256:])

    options = Options(arch="sm_90", tune=False, choose=choose)
    examples = {"forward": flyback.Example((empty(40, 512, 128),))}
    write_package(Head(128, 448, dtype=BF16), examples, "cuda", options, str(tmp_path / "m.fly"))
    assert heights and all(256 % height == 0 for height in heights)


def empty(*shape, dtype=BF16):
    return torch.zeros(shape, dtype=dtype)


SLOW_PATHS = {
    "sort may be slower than in eager": (lambda x: x.sort().values, [torch.empty(1 << 20)]),
    "fft may be slower": (
        lambda x: torch.fft.rfft(x).abs(),
        [torch.empty(64, 1 << 14)],
    ),
    "erfinv may be slower": (torch.erfinv, [torch.empty(1 << 20)]),
    "special_i1 may be slower": (torch.special.i1, [torch.empty(1 << 20)]),
    "special_log_ndtr may be slower": (torch.special.log_ndtr, [torch.empty(1 << 20)]),
    "mode may be slower": (lambda x: x.mode().values, [torch.empty(1 << 20)]),
    "a scatter orders its updates, so": (
        lambda x, at: x.index_add(1, at, x),
        [torch.empty(256, 256), torch.zeros(256, dtype=torch.long)],
    ),
    "nonzero may be slower": (torch.nonzero, [torch.empty(1 << 20)]),
    "a scatter orders its updates": (
        lambda x, at: x.index_add(0, at, x),
        [torch.empty(1 << 16), torch.zeros(1 << 16, dtype=torch.long)],
    ),
    "attention writes its scores to memory, since it is in float64": (
        F.scaled_dot_product_attention,
        heads(64, torch.float64),
    ),
    "a GEMM runs without tensor cores, since it is in float64": (
        torch.mm,
        [empty(256, 256, dtype=torch.float64) for _ in range(2)],
    ),
    "a float8 GEMM runs in bfloat16, since the target has no float8 tensor cores": (
        float8_product,
        [empty(32, 64, dtype=torch.float8_e4m3fn) for _ in range(2)],
    ),
    "an operand is copied on every call, since its rows are not contiguous and aligned": (
        F.linear,
        [empty(512, 131) for _ in range(2)],
    ),
    "a GEMM of few rows misses the decoding kernel, since its weights are not K-major": (
        torch.mm,
        [empty(16, 1024), empty(1024, 1024)],
    ),
}


def remarks_on_a_cpu(function, args):
    fast = torch.compile(lambda *args: function(*args), backend="flyback")
    fast(*args)
    return [cost["message"] for cost in flyback.explain(fast, *args).json()["costs"]]


def test_explain_remarks_on_the_slow_paths_of_a_cpu():
    def function(table, ids, image, weight):
        return table.index_add(0, ids, ids.float()), F.conv1d(image, weight)

    args = torch.ones(9), torch.randint(9, (70_000,)), torch.ones(1, 2, 50), torch.ones(3, 2, 7)
    torch._dynamo.mark_dynamic(args[3], 2)
    costs = " ".join(remarks_on_a_cpu(function, args))
    assert "updates one by one" in costs and "gathers its patches" in costs


CPU_SLOW_PATHS = {
    "a loop may stay scalar": (torch.diagflat, [torch.ones(1024)]),
    "a power may be slower": (lambda x: x.pow(2.7), [torch.ones(1 << 19)]),
    "a GEMM leaves its tiles mostly empty": (
        F.linear,
        [torch.ones(8192, 1024), torch.ones(8, 1024)],
    ),
}


@pytest.mark.parametrize("remark", CPU_SLOW_PATHS)
def test_explain_remarks_on_the_slow_loops_of_a_cpu(remark):
    costs = remarks_on_a_cpu(*CPU_SLOW_PATHS[remark])
    assert any(cost.startswith(remark) for cost in costs), costs


@pytest.mark.parametrize("remark", SLOW_PATHS)
def test_explain_remarks_on_slow_paths(remark, tmp_path):
    function, args = SLOW_PATHS[remark]
    report, _ = explained(lambda *args: function(*args), tuple(args), tmp_path, "sm_80")
    assert any(cost["message"].startswith(remark) for cost in report["costs"]), report["costs"]
