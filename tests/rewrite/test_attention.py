"""Attention in any spelling, under any mask: it gives eager's result, and stores no scores."""

import math
import re

import flyback
import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention.flex_attention import AuxRequest, create_block_mask, flex_attention
from torch.nn.attention.varlen import varlen_attn
from torch.utils._pytree import tree_leaves, tree_map_only

from ..harness.support import Function, as_on_a_gpu, command, compiled, exported, on, saved

BF16 = torch.bfloat16
LOWEST = torch.finfo(BF16).min
LENGTH = 272  # Masks over more than 256 keys are scanned.

pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without")


def heads(count=2, length=LENGTH, width=32, dtype=BF16):
    return torch.randn(2, count, length, width, dtype=dtype)


def operands(**how):
    return heads(**how), heads(**how), heads(**how)


def assert_as_near_as_eager(got, function, args):
    """NaN where eager has it, and elsewhere at most twice as far from a float32 run."""
    wide = tree_map_only(torch.Tensor, lambda t: t.float() if t.is_floating_point() else t, args)
    results = (tree_leaves(x) for x in (on("cpu", got), function(*args), function(*wide)))
    for own, eager, exact in zip(*results, strict=True):
        assert (own.dtype, own.shape) == (eager.dtype, eager.shape)
        assert torch.equal(own.isnan(), eager.isnan())
        own_error, eager_error = ((x - exact).nan_to_num().abs().max() for x in (own, eager))
        assert own_error <= 2 * eager_error + 1e-4


def check(function, *args, device, **options):
    fast = compiled(function, **options)
    assert_as_near_as_eager(fast(*on(device, args)), function, args)


def stage(name, function, args, folder):
    source = saved(function, args, folder / "m.pt2")
    target = "--device", "cuda", "--arch", "sm_90", "--no-tune"
    done = command("compile", source, "-o", folder / "m.fly", *target, "--stages")
    assert done.returncode == 0, done.stderr
    return re.search(rf"(?s)== {name}\n(.*?)\n== ", done.stdout)[1]


def positions(x):
    index = torch.arange(x.size(-2), device=x.device)
    return index[:, None], index


# Spellings


def plain(q, k, v):
    return (q @ k.mT / math.sqrt(q.size(-1))).softmax(-1) @ v


def by_einsum(q, k, v):
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    weights = torch.einsum("bqhd,bkhd->bhqk", q * 0.2, k).softmax(-1)
    return torch.einsum("bhqk,bkhd->bqhd", weights, v)


def transposed(q, k, v):
    q, k, v = (x.flatten(0, 1) for x in (q, k, v))
    return torch.bmm(v.mT, (0.2 * torch.bmm(k, q.mT)).softmax(1))


def spelled_out(q, k, v):
    scores = q @ k.mT * 0.2
    weights = (scores - scores.max(-1, keepdim=True).values).exp()
    return (weights / weights.sum(-1, keepdim=True)) @ v


def normalised_last(q, k, v):
    scores = q @ k.mT * 0.2
    weights = (scores - scores.amax(-1, keepdim=True)).exp()
    return weights @ v / weights.sum(-1, keepdim=True)


def capped_with_shared_keys(q, k, v):
    query, key = positions(q)
    k, v = (x[:, :1].repeat_interleave(q.size(1), 1) for x in (k, v))
    scores = torch.tanh(q @ k.mT * 0.5 / 5) * 5 + torch.where(key <= query, 0, LOWEST).to(q.dtype)
    return scores.softmax(-1, dtype=torch.float32).to(q.dtype) @ v


def with_sinks(q, k, v):
    query, key = positions(q)
    scores = (q @ k.mT * 0.2).masked_fill(key >= query, -math.inf)
    sinks = v[:1, :, :1, :1].expand(*q.shape[:3], 1)
    logits = torch.cat([scores, sinks], -1)
    return (logits - logits.amax(-1, keepdim=True)).softmax(-1)[..., :-1] @ v


def relative(q, k, v):
    query, key = positions(q)
    bias = v[0, :, :9, 0][:, (query - key).clamp(-4, 4) + 4]
    return (q.float() @ k.float().mT * 0.2 + bias).softmax(-1).to(v.dtype) @ v


def hiding_nan(q, k, v):
    """The first query sees no key, and no query sees the keys that are NaN."""
    query, key = positions(q)
    k = k.masked_fill(query % 7 == 3, math.nan)
    return (q @ k.mT * 0.2).masked_fill((key % 7 == 3) | (query == 0), -math.inf).softmax(-1) @ v


SPELLINGS = [
    *(plain, by_einsum, transposed, spelled_out, normalised_last),
    *(capped_with_shared_keys, with_sinks, relative, hiding_nan),
]


def all_of(functions):
    return lambda *args: [function(*args) for function in functions]


def test_each_spelling_matches_eager(device):
    check(all_of(SPELLINGS), *operands(length=70), device=device)


def test_each_spelling_is_one_attention(tmp_path):
    rewritten = stage("rewrite", all_of(SPELLINGS), operands(length=70), tmp_path)
    assert "contraction" not in rewritten
    assert "attention<score_mod, key_end>" in rewritten


def test_heads_of_any_width_are_fused_on_a_gpu(device):
    def attend(q, k, v):
        return F.scaled_dot_product_attention(q, k, v[..., :20], is_causal=True)

    stages, how = {}, as_on_a_gpu(device)
    check(attend, *operands(length=70, width=36), device=device, observe=stages.__setitem__, **how)
    assert "contraction" not in stages["select"]


def over_queries(q, k, v):
    return (q @ k.mT).softmax(-2) @ v


def by_another_sum(q, k, v):
    weights = (q @ k.mT * 0.1).exp()
    return (weights / weights.mT.sum(-1, keepdim=True)) @ v


def half_of_the_keys(q, k, v):
    return (q @ k.mT * 0.1).softmax(-1)[..., ::2] @ v[:, :, ::2]


def shifted_scores(q, k, v):
    return (q @ k.mT * 0.1).flatten(2).roll(5, -1).view(*q.shape[:3], -1).softmax(-1) @ v


def returning_weights(q, k, v):
    weights = (q @ k.mT * 0.3).softmax(-1)
    return weights @ v, weights


def test_what_only_looks_like_attention_matches_eager(device):
    alike = over_queries, by_another_sum, half_of_the_keys, shifted_scores, returning_weights
    check(all_of(alike), *operands(length=24, dtype=torch.float32), device=device)


def test_a_spelling_with_dynamic_sizes(device):
    fast = compiled(capped_with_shared_keys, dynamic=True)
    for length in 40, 300:
        args = operands(length=length)
        assert_as_near_as_eager(fast(*on(device, args)), capped_with_shared_keys, args)


@pytest.mark.parametrize("attend", [F.scaled_dot_product_attention, flex_attention])
def test_keys_and_values_with_a_dynamic_length_each(attend):
    q, k, v = (torch.randn(2, 3, n, 16) for n in (7, 24, 24))
    for each in k, v:
        torch._dynamo.mark_dynamic(each, 2)
    stages = {}
    fast = compiled(lambda *operands: attend(*operands), observe=stages.__setitem__)
    torch.testing.assert_close(fast(q, k, v), F.scaled_dot_product_attention(q, k, v))
    assert "Min(" not in stages["schedule"]  # TMA could not follow a clamped key.
    with pytest.raises(flyback.Error, match="keys and values differ in length"):
        fast(q, k, torch.randn(2, 3, 20, 16))


# Masks that are data


def masks():
    query, key = positions(torch.empty(LENGTH, 1))
    document = torch.bucketize(key, torch.tensor([1, 90, 91, 250]))
    yield key <= query
    yield (key - query).abs() < 20
    yield document[:, None] == document
    yield (key > 200 - query) & (query % 50 != 0)  # Some queries see nothing.
    yield (key < 4) | (key == query)
    yield torch.rand(LENGTH, LENGTH) < 0.3
    yield torch.zeros(LENGTH, LENGTH, dtype=torch.bool)


def under_a_mask(q, k, v, mask):
    return F.scaled_dot_product_attention(q, k, v, mask)


def filled(q, k, v, mask):
    return (q @ k.mT * 0.2).masked_fill(~mask, LOWEST).softmax(-1) @ v


def with_a_dense_bias(q, k, v, mask):
    bias = (q[:1, :, :, :1] * k[:1, :, None, :, 0]).exp().log1p().sin()
    return under_a_mask(q, k, v, bias.masked_fill(~mask, -math.inf))


MASKINGS = {
    "boolean": (under_a_mask, lambda mask: mask),
    "-inf": (under_a_mask, lambda mask: torch.where(mask, 0, -math.inf).to(BF16)),
    "finfo.min": (under_a_mask, lambda mask: torch.where(mask, 0, LOWEST).to(BF16)),
    "bias": (under_a_mask, lambda mask: torch.randn(mask.shape).where(mask, LOWEST).to(BF16)),
    "masked_fill": (filled, lambda mask: mask),
    "bias and mask": (with_a_dense_bias, lambda mask: mask),
}


def check_masks(name, device, **options):
    function, spelled = MASKINGS[name]
    fast, args = compiled(function, **options), operands()
    for mask in masks():
        given = *args, spelled(torch.stack([mask, mask.flip(0)])[:, None])
        assert_as_near_as_eager(fast(*on(device, given)), function, given)


@pytest.mark.parametrize("name", MASKINGS)
def test_any_mask_matches_eager(name, device):
    check_masks(name, device)


KERNELS = [
    r"wgmma 64.*stages(, running max)?$",
    r"wgmma 128 .*x 80.*TMA",
    r"wgmma 128.*a block",
    r"wgmma 192.*TMA.*a block",
    r"mma.*split-KV",
    r"mma 128",
]


@pytest.mark.cuda
@pytest.mark.parametrize("tile", KERNELS)
@pytest.mark.parametrize("name", ["boolean", "bias", "bias and mask"])
def test_each_kernel_takes_any_mask(name, tile):
    def choose(tiles):
        return next((i for i, own in enumerate(tiles) if re.match(tile, own)), 0)

    check_masks(name, "cuda", choose=choose)


def test_layers_share_the_scan_of_their_mask(tmp_path):
    def two_layers(q, k, v, mask):
        return under_a_mask(under_a_mask(q, k, v, mask), k, v, mask)

    rewritten = stage("rewrite", two_layers, (*operands(), next(masks())), tmp_path)
    assert rewritten.count("attention<bias, key_begin, key_end, needs_bias>") == 2
    assert rewritten.count("reduce<") == 3


BOUNDS = {
    "from and before": lambda key, low, high: (key >= low) & (key < high),
    "after and up to": lambda key, low, high: (low < key) & (key <= high),
    "neither": lambda key, low, high: ~((key < low) | (key > high)),
}


@pytest.mark.parametrize("name", BOUNDS)
def test_bounds_in_tensors_are_key_ranges(name, device, tmp_path):
    def bounded(q, k, v, low, high):
        return under_a_mask(q, k, v, BOUNDS[name](positions(k)[1], low, high))

    low = torch.randint(-20, LENGTH - 2, (2, 1, LENGTH, 1))
    high = low.clamp(min=0) + torch.randint(2, 200, low.shape)
    low[0, 0, 0], high[0, 0, 0] = torch.iinfo(low.dtype).min, torch.iinfo(low.dtype).max
    args = *operands(), low, high
    check(bounded, *args, device=device)
    assert "attention<key_begin, key_end>" in stage("rewrite", bounded, args, tmp_path)


def test_a_moderate_bias_hides_no_large_score(device):
    q, k, v = operands(dtype=torch.float32)
    k[:, :, -1], q = 1000, q.abs()
    bias = torch.zeros(LENGTH, LENGTH).index_fill(1, torch.arange(100, LENGTH), -1000)
    check(under_a_mask, q, k, v, bias, device=device)


# flex_attention


def test_flex_attention_with_captured_tensors(device):
    def flex(q, k, v, slopes, document, places):
        def score_mod(score, batch, head, query, key):
            distance = (places[query] - places[key]).abs().sum()
            return 9 * torch.tanh(score / 9) + slopes[head] * (key - query) - distance

        def mask_mod(batch, head, query, key):
            return (document[batch][query] == document[batch, key]) & (key <= query)

        blocks = create_block_mask(mask_mod, 2, None, LENGTH, LENGTH, q.device)
        wanted = AuxRequest(lse=True)
        output, more = flex_attention(
            q, k, v, score_mod, blocks, enable_gqa=True, return_aux=wanted
        )
        return output, more.lse.to(q.dtype)

    document = torch.randint(5, (2, LENGTH)).sort().values
    captured = torch.rand(4) / 16, document, torch.rand(LENGTH, 2)
    check(flex, heads(4), heads(), heads(), *captured, device=device)


class Windowed(torch.nn.Module):
    def __init__(self, device):
        super().__init__()
        self.blocks = create_block_mask(self.sees, None, None, LENGTH, LENGTH, device)

    @staticmethod
    def sees(batch, head, query, key):
        return (key < query) & (query - key < 40)

    def forward(self, q, k, v):
        return flex_attention(q, k, v, lambda score, *_: score.relu(), self.blocks, scale=0.3)


def test_flex_attention_keeps_its_scores_in_float32(device):
    """In bfloat16, the first step would round the scores to multiples of 4."""
    check(
        lambda *qkv: flex_attention(*qkv, lambda s, *_: (s + 512).abs() - 512),
        *operands(),
        device=device,
    )


def test_flex_attention_is_exported(device, tmp_path):
    args = operands()
    program = exported(Windowed(device), on(device, args), tmp_path)
    assert_as_near_as_eager(program(*on(device, args)), Windowed("cpu"), args)


# Packed sequences


@pytest.mark.parametrize("window", [(-1, -1), (-1, 0), (20, 5)])
def test_packed_sequences(window, device):
    query_bounds, key_bounds = [0, 70, 70, 71, 200, 203], [0, 70, 80, 130, 260, 260]

    def one_by_one(q, k, v):
        results = []
        for i in range(5):
            own = q[slice(*query_bounds[i : i + 2])]
            keys, values = (x[slice(*key_bounds[i : i + 2])] for x in (k, v))
            distance = torch.arange(-len(keys), 0) - torch.arange(-len(own), 0)[:, None]
            left, right = (side if side >= 0 else 999 for side in window)
            by_head = (x.transpose(0, 1)[None] for x in (own, keys, values))
            results.append(under_a_mask(*by_head, (distance >= -left) & (distance <= right))[0])
        return torch.cat(results, 1).transpose(0, 1)

    args = [torch.randn(tokens, 2, 32, dtype=BF16) for tokens in (203, 260, 260)]
    bounds = [torch.tensor(own, dtype=torch.int32) for own in (query_bounds, key_bounds)]
    fast = compiled(lambda *given: varlen_attn(*given, 129, 130, window_size=window))
    assert_as_near_as_eager(fast(*on(device, args + bounds)), one_by_one, args)


def paged(q, keys, values, table, lengths):
    k, v = (pool[table].flatten(1, 2).transpose(1, 2).to(q.dtype) for pool in (keys, values))
    sees = torch.arange(k.size(2), device=q.device) < lengths[:, None, None, None]
    return F.scaled_dot_product_attention(q, k * 0.5, v * 0.25, sees, enable_gqa=True)


def paged_arguments(dtype):
    pools = [(torch.randn(40, 16, 2, 64) * 3).to(dtype) for _ in range(2)]
    table = torch.randperm(40)[:30].view(3, 10)
    return torch.randn(3, 8, 1, 64, dtype=BF16), *pools, table, torch.tensor([160, 0, 37])


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.int8])
def test_a_quantized_paged_cache(dtype, device):
    check(paged, *paged_arguments(dtype), device=device)


def test_a_quantized_cache_is_read_in_place(tmp_path):
    selected = stage("select", paged, paged_arguments(torch.float8_e4m3fn), tmp_path)
    assert "stage(" not in selected


def test_a_few_queries_of_grouped_heads(device):
    def causal(q, k, v, bias):
        query, key = torch.arange(5, device=q.device)[:, None], torch.arange(300, device=q.device)
        bias = bias.masked_fill(key > query + 290, -math.inf)
        return F.scaled_dot_product_attention(q, k, v, bias, enable_gqa=True)

    bias = torch.where(torch.arange(300) < torch.tensor([70, 0]).view(2, 1, 1, 1), 0, LOWEST)
    check(causal, heads(8, 5), heads(2, 300), heads(2, 300), bias.to(BF16), device=device)


def test_a_bias_by_rows_and_by_columns_of_an_image(device):
    def decomposed(q, k, v, by_row, by_column):
        bias = by_row[..., None] + by_column[..., None, :]
        return F.scaled_dot_product_attention(q, k, v, bias.flatten(-2))

    biases = heads(length=2048, width=32), heads(length=2048, width=64)
    check(decomposed, *operands(length=2048), *biases, device=device)


def test_biases_that_are_gathered_along_both_axes(device):
    def disentangled(q, k, v, places, distance):
        by_query = (q @ places.mT).gather(-1, distance.expand(2, 2, -1, -1))
        by_key = (k @ places.mT).gather(-1, distance.expand(2, 2, -1, -1)).mT
        return ((q @ k.mT + (by_query + by_key)) * 0.1).softmax(-1) @ v

    more = torch.randn(2, 24, 32, dtype=BF16), torch.randint(24, (LENGTH, LENGTH))
    check(disentangled, *operands(), *more, device=device)


@pytest.mark.cuda
@pytest.mark.parametrize("arch", ["sm_80", None])
def test_a_long_cache_is_split(arch):
    fast = compiled(under_a_mask, arch=arch)
    for length in 0, 700, 20000:
        mask = torch.arange(20000).expand(1, -1) < length
        args = heads(length=1), heads(length=20000), heads(length=20000), mask
        assert_as_near_as_eager(fast(*on("cuda", args)), under_a_mask, args)


@pytest.mark.parametrize("width", [8, 40, 128])
def test_float32_keeps_its_precision(width, device):
    args = operands(length=1500, width=width, dtype=torch.float32)
    got, exact = compiled(plain)(*on(device, args)).cpu(), plain(*(x.double() for x in args))
    assert (got - exact).norm() < 2e-6 * exact.norm()


def latent(q, pool, table, lengths):
    """MLA's decoding: the values are the keys' first columns."""
    cache = pool[table].flatten(1, 2)[:, None].to(q.dtype)
    sees = torch.arange(cache.size(2), device=q.device) < lengths[:, None, None, None]
    return F.scaled_dot_product_attention(q, cache, cache[..., :512], sees, enable_gqa=True)


def latent_arguments(dtype=BF16):
    pool, table = torch.randn(20, 64, 576).to(dtype), torch.randperm(20).view(2, 10)
    return heads(24, 1, 576), pool, table, torch.tensor([640, 77])


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("dtype", "arch"), [(BF16, None), (BF16, "sm_89"), (torch.float8_e4m3fn, None)]
)
def test_latent_attention(dtype, arch):
    check(latent, *latent_arguments(dtype), device="cuda", arch=arch)


def test_latent_attention_is_fused(tmp_path):
    selected = stage("select", latent, latent_arguments(), tmp_path)
    assert "attention<" in selected
    assert "stage(" not in selected


@pytest.mark.cuda
@pytest.mark.parametrize(("width", "dtype"), [(512, BF16), (256, torch.float32)])
def test_wide_heads(width, dtype):
    check(plain, *operands(length=100, width=width, dtype=dtype), device="cuda")


def packed_requests(q, new, keys, values, write, read, mask):
    """As transformers' continuous batching spells it: all requests' keys, under one mask."""
    cached = (pool.index_copy_(0, write, new).index_select(0, read) for pool in (keys, values))
    k, v = (x.transpose(0, 1)[None].repeat_interleave(4, 1) for x in cached)
    return under_a_mask(q, k, v, mask)


def packed_arguments():
    owner = torch.randint(21, (2048,)).sort().values  # The last request is padding.
    mask = torch.where(owner == torch.arange(20)[:, None], 0, LOWEST).to(BF16)
    q, new = torch.randn(1, 8, 20, 32, dtype=BF16), torch.randn(20, 2, 32, dtype=BF16)
    pools, read = [torch.randn(3000, 2, 32, dtype=BF16) for _ in range(2)], torch.randperm(3000)
    return q, new, *pools, read[:2000:100].clone(), read[:2048], mask[None, None]


@pytest.mark.cuda
def test_packed_requests():
    check(packed_requests, *packed_arguments(), device="cuda")


def test_a_write_to_a_view_of_a_pool_copies_nothing(tmp_path):
    def step(pool, slots, new):
        for layer in (0, 1):
            pool[layer].flatten(0, 1).index_copy_(0, slots, new + layer)
        return pool[1, :2].sum()

    args = torch.zeros(2, 512, 16, 64), torch.tensor([70, 3, 8191]), torch.randn(3, 64)
    program, want = exported(Function(step), args, tmp_path), args[0].clone()
    torch.testing.assert_close(program(*args), step(want, *args[1:]))
    assert torch.equal(args[0], want)
    kernels = flyback.explain(program, *args).json()["kernels"]
    assert sum(kernel["bytes"] for kernel in kernels) < want.nbytes / 100


def test_packed_requests_read_their_cache_in_place_and_once(tmp_path):
    selected = stage("select", packed_requests, packed_arguments(), tmp_path)
    assert re.search(r"bf16\[2, 1, 80, 32\].* = attention<bias, key_begin, key_end", selected)
    assert "stage(" not in selected


def test_a_page_out_of_range_is_an_error(device):
    args = paged_arguments(torch.float8_e4m3fn)
    args[3][0, 1] = 40
    with pytest.raises(Exception, match="out of (range|bounds)"):
        compiled(paged)(*on(device, args))
        flyback.synchronize()
