"""The operators that stand for whole layers."""

import flyback
import pytest
import torch

from ..harness import comparison
from ..harness.support import assert_matches_eager, command, compiled, on, saved
from ..harness.sweep import PASSED

# The second sequence's first key is padding, so a causal mask leaves its first query no key.
PADDING = torch.tensor([[0, 0, 0, 1, 1], [1, 0, 0, 0, 0]]).bool()
FUTURE = torch.ones(5, 5).triu(1).bool()


@pytest.mark.parametrize(
    "norm_first, activation, masks",
    [(False, "relu", ()), (True, "gelu", (None, PADDING)), (False, "gelu", (FUTURE, PADDING))],
)
def test_encoder_layers(norm_first, activation, masks, device):
    layer = torch.nn.TransformerEncoderLayer(
        16, 2, 24, activation=activation, batch_first=True, norm_first=norm_first
    )
    for parameter in layer.eval().parameters():
        parameter.normal_(0, 0.3)
    args = torch.randn(2, 5, 16), *masks
    want = layer(*args)
    got = compiled(layer.to(device))(*on(device, args)).cpu()
    torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-4, equal_nan=True)


def test_an_encoder_of_any_length():
    layer = torch.nn.TransformerEncoderLayer(16, 2, 24, batch_first=True)
    encoder = torch.nn.TransformerEncoder(layer, 2).eval()
    fast = compiled(encoder, dynamic=True)
    for x in torch.randn(3, 5, 16), torch.randn(9, 4, 16).transpose(0, 1):
        torch.testing.assert_close(fast(x), encoder(x), rtol=1e-4, atol=1e-4, check_stride=True)


@pytest.mark.parametrize("how", [{}, {"need_weights": False}, {"average_attn_weights": False}])
def test_multi_head_attention(how):
    layer = torch.nn.MultiheadAttention(16, 2, batch_first=True).eval()
    layer.in_proj_bias.normal_()

    def attend(x, padding):
        return [y for y in layer(x, x, x, key_padding_mask=padding, **how) if y is not None]

    assert_matches_eager(attend, torch.randn(2, 5, 16), PADDING)


def experts(x, weights, ends):
    return torch._grouped_mm(x, weights.mT, ends)


def routed(*lengths):
    x, weights = (torch.randint(-3, 4, (*s, 64)).bfloat16() for s in ([sum(lengths)], [4, 24]))
    return x, weights, torch.tensor(lengths).cumsum(0).int()


@pytest.mark.parametrize("route", comparison.ROUTES)
@pytest.mark.parametrize(
    "runs",
    [
        [(0, 2, 0, 1)],
        [(0, 29, 1, 3)],
        [(0, 331, 16, 1)],
        [(17, 17, 17, 17), (3, 0, 0, 0), (0, 0, 0, 90)],
    ],
    ids=["few rows", "one crowded", "uneven", "dynamic"],
)
def test_grouped_products(runs, route, device):
    calls = [routed(*lengths) for lengths in runs]
    assert comparison.judge(experts, calls, route, device, "cpu") == PASSED


@pytest.mark.parametrize("target", [["--device=cpu"], ["--device=cuda", "--arch=sm_90"]])
@pytest.mark.parametrize("rows", [1, 16])
def test_experts_weights_are_not_copied(rows, target, tmp_path):
    weights = torch.ones(4, 512, 512, dtype=torch.bfloat16)
    args = weights[0, : 4 * rows].clone(), weights, torch.arange(1, 5).int() * rows
    source = saved(experts, args, tmp_path / "m.pt2")
    done = command("compile", source, "-o", tmp_path / "m.fly", "--no-tune", "--stages", *target)
    arena = int((done.stdout + done.stderr).partition("arena of ")[2].split()[0])
    assert arena < weights[0].nbytes


@pytest.mark.parametrize(
    ("points", "mode", "has_gemm"),
    [
        (26, "use_mm_for_euclid_dist_if_necessary", True),
        (25, "use_mm_for_euclid_dist_if_necessary", False),
        (3, "use_mm_for_euclid_dist", True),
        (26, "donot_use_mm_for_euclid_dist", False),
    ],
)
def test_distances_use_a_gemm_where_eager_does(points, mode, has_gemm, tmp_path):
    def distances(a, b):
        return torch.cdist(a, b, compute_mode=mode)

    args, stages = (torch.randn(2, points, 32), torch.randn(20, 32)), {}
    assert_matches_eager(distances, *args, observe=stages.__setitem__)
    assert ("contraction" in stages["import"]) == has_gemm
    source, path = saved(distances, args, tmp_path / "m.pt2"), tmp_path / "m.fly"
    command("compile", source, "-o", path)
    torch.testing.assert_close(flyback.load(path)(*args), distances(*args))
    assert ("contraction" in command("explain", path, "--json").stdout) == has_gemm
