"""What a decoder needs: packed weights in every spelling, caches, sampling and few waits."""

import copy
import json
import re
from unittest import mock

import flyback
import pytest
import torch
import torch.nn.functional as F

from benchmarks.spellings import SPELLINGS
from workloads import build, llama

from ..harness.support import command, compiled, saved

BF16 = torch.bfloat16


def distance(got, want):
    return ((got.float() - want.float()).norm() / want.float().norm()).item()


def spelled(spelling, group, device):
    if spelling.startswith("torchao"):
        pytest.importorskip("torchao")
    if spelling.endswith("int4pack") and device == "cpu":
        pytest.skip("eager has this layout only on CUDA")
    with torch.device(device):
        return SPELLINGS[spelling](512, 96, group), torch.randn(2, 512, dtype=BF16)


@pytest.mark.parametrize("group", [32, 256])
@pytest.mark.parametrize("spelling", SPELLINGS)
def test_spellings_are_correct(spelling, group, device):
    layer, x = spelled(spelling, group, device)
    assert distance(compiled(layer, freeze=True)(x), layer(x)) < 0.01


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_spellings_reach_one_kernel_that_streams_packed_weights(spelling, tmp_path):
    layer, x = spelled(spelling, 128, "cpu")
    flyback.export(layer, (x,), tmp_path / "m.fly", device="cuda", arch="sm_90", tune=False)
    (kernel,) = json.loads(command("explain", tmp_path / "m.fly", "--json").stdout)["kernels"]
    assert re.fullmatch("skinny.*TMA", kernel["tile"])
    assert kernel["bytes"] < (1.2 if "int8" in spelling else 0.7) * 512 * 96


def cuda_stages(model, args, folder, arch="sm_90"):
    target = "--device", "cuda", "--arch", arch, "--no-tune"
    source = saved(model, args, folder / "m.pt2")
    done = command("compile", source, "-o", folder / "m.fly", *target, "--stages")
    assert done.returncode == 0, done.stderr
    return done.stdout


class QuantizedByHand(torch.nn.Module):
    """8da4w, in which `restore` makes numbers of the activations' codes."""

    def __init__(self, restore):
        super().__init__()
        self.restore = restore
        self.codes = torch.nn.Buffer(torch.randint(16, (96, 4, 128)).to(torch.int8))
        self.scales = torch.nn.Buffer((0.5 + torch.rand(96, 4, 1)) / 100)

    def forward(self, x):
        low, high = x.float().aminmax(dim=-1, keepdim=True)
        scale = (high - low) / 255
        zero = (-128 - low / scale).round()
        codes = (x / scale + zero).round().clamp(-128, 127).to(torch.int8)
        weight = ((self.codes - 3) * self.scales).flatten(1)
        return F.linear(self.restore(codes, zero, scale).to(x.dtype), weight.to(x.dtype))


# Each with whether it is int8 values less a zero, times a scale, for each row.
RESTORINGS = {
    "subtracted": (lambda q, zero, scale: (q - zero) * scale, True),
    "added in int32": (lambda q, zero, scale: scale * (q.int() + -zero.char().int()), True),
    "symmetric": (lambda q, zero, scale: q * scale, True),
    "one scale for all": (lambda q, zero, scale: (q - 5.0) * 0.02, True),
    "wrapping": (lambda q, zero, scale: (q - zero.to(torch.int8)) * scale, True),
    "through float8": (lambda q, zero, scale: q.to(torch.float8_e5m2).float() * scale, False),
    "scaled by column": (lambda q, zero, scale: q * torch.ones_like(q).cumsum(-1) / 512, False),
}


@pytest.mark.parametrize("name", RESTORINGS)
def test_quantized_rows_are_correct(name, device):
    layer = QuantizedByHand(RESTORINGS[name][0]).to(device)
    x = torch.randn(5, 512, dtype=BF16, device=device)
    x[0] = x[0].abs()
    x[0, 7] = 5000  # Nearly all of its codes equal its zero.
    got, want = compiled(layer, freeze=True)(x), layer(x)
    assert max(map(distance, got, want)) < 0.01


@pytest.mark.parametrize("name", RESTORINGS)
def test_quantized_rows_meet_nibbles_as_integers(name, tmp_path):
    restore, as_integers = RESTORINGS[name]
    stages = cuda_stages(QuantizedByHand(restore), (torch.randn(5, 512, dtype=BF16),), tmp_path)
    assert "Format::Int4" in stages
    assert ("using Element = i8" in stages) == as_integers


def test_frozen_rows_are_multiplied_while_compiling(tmp_path):
    class Queries(QuantizedByHand):
        def forward(self, x):
            return x + super().forward(self.queries)

    layer = Queries(RESTORINGS["subtracted"][0])
    layer.queries = torch.nn.Buffer(torch.randn(5, 512, dtype=BF16))
    assert "Format::Int4" not in cuda_stages(layer, (torch.randn(5, 96, dtype=BF16),), tmp_path)


def test_weights_that_pass_through_float8_are_rounded(device):
    codes, x = torch.randint(-99, 99, (96, 512), dtype=torch.int8), torch.randn(2, 512, dtype=BF16)

    def scaled(x, codes):
        return F.linear(x, codes.to(torch.float8_e5m2).to(BF16) * 2)

    args = x.to(device), codes.to(device)
    assert distance(compiled(scaled)(*args), scaled(*args)) < 0.01


def test_a_short_product_fetches_the_weights_of_a_long_one(device, tmp_path):
    sizes = [(512, 512), (512, 4096), (4096, 512)]
    model = torch.nn.Sequential(*(SPELLINGS["nibbles"](*size, 128) for size in sizes)).to(device)
    x = torch.randn(2, 512, dtype=BF16, device=device)
    assert distance(compiled(model, freeze=True)(x), model(x)) < 0.01
    stages = cuda_stages(model.cpu(), (x.cpu(),), tmp_path)
    assert re.findall(r"prefetch_slices<(\d+)>\(.*, (\d+), warp", stages) == [("6", "1048576")]


def test_codes_that_do_not_fit_four_bits_are_stored_wider(device):
    layer, x = spelled("8da4w", 128, device)
    layer.weight[5, 7], layer.weight[90, 500] = 100, -77
    assert distance(compiled(layer, freeze=True)(x), layer(x)) < 0.01


def test_the_cache_is_eagers_after_twenty_steps(device):
    eager, _ = build("llama", "tiny", device, "bf16")
    model = copy.deepcopy(eager)
    step = compiled(model, freeze=True)
    for position in range(20):
        call = torch.randint(500, (1, 1), dtype=torch.int32), torch.tensor([position])
        for decoder in (step, eager):
            decoder(*(t.to(device) for t in call))
    for own, want in zip(model.blocks, eager.blocks, strict=True):
        for name in ("keys", "values"):
            got, expected = getattr(own.attention, name), getattr(want.attention, name)
            assert distance(got[:, :, :20], expected[:, :, :20]) < 0.02
            assert torch.equal(got[:, :, 20:], expected[:, :, 20:])

    with pytest.raises(flyback.Error, match="out of range"):
        step(call[0].to(device), torch.tensor([llama.SIZES["tiny"].context], device=device))
        flyback.synchronize()


def test_sampled_tokens_follow_the_top_k_distribution(device):
    def sample(logits):
        cutoff = logits.topk(8).values[:, -1:]
        chances = torch.where(logits < cutoff, -torch.inf, logits).softmax(-1)
        return (chances / torch.empty_like(chances).exponential_()).argmax(-1)

    logits, draw = torch.randn(200, device=device), compiled(sample)
    tokens = torch.cat([draw(logits.expand(50, -1)) for _ in range(200)])
    top = logits.topk(8)
    seen, expected = tokens.bincount(minlength=200)[top.indices], top.values.softmax(0) * 10000
    assert seen.sum() == 10000
    assert ((seen - expected) ** 2 / expected).sum() < 24.3  # 7 degrees of freedom, p = 0.001


def checked_layers(x, weight, position):
    seen = []
    for layer in range(3):
        seen.append((position + layer).max().item())
        torch._check(seen[-1] < 10)
        x = F.linear(x, weight).relu()
    return x, *seen


def test_checks_in_every_layer_share_one_wait(device, tmp_path):
    args = torch.randn(2, 8), torch.randn(8, 8), torch.tensor([3, 4])
    stages = []
    step = compiled(checked_layers, observe=lambda *stage: stages.append(stage))
    result, *seen = step(*(t.to(device) for t in args))
    torch.testing.assert_close((result.cpu(), *seen), checked_layers(*args))
    with pytest.raises(flyback.Error, match="must be at most 9, but is 10"):
        step(*(t.to(device) for t in (*args[:2], torch.tensor([3, 8]))))

    source = saved(checked_layers, args, tmp_path / "m.pt2")
    done = command("compile", source, "-o", tmp_path / "m.fly", "--device", device, "--stages")
    for printed in (dict(stages)["program"], done.stdout.split("== program\n")[1]):
        steps = "".join(word[0] for word in re.findall("^(launch|read) ", printed, re.MULTILINE))
        assert re.fullmatch("l+rrrl+", steps)


@pytest.mark.parametrize("freeze", [False, True])
def test_new_subclass_weights_are_seen(freeze, device):
    first, x = spelled("torchao 8da4w", 128, device)
    second, _ = spelled("torchao 8da4w", 128, device)
    fast = compiled(lambda layer, x: layer(x), freeze=freeze)
    for layer in (first, second, first):
        assert distance(fast(layer, x), layer(x)) < 0.01
    first.load_state_dict(second.state_dict())
    assert distance(fast(first, x), second(x)) < 0.01


def test_a_change_to_a_subclass_weights_settings_is_seen():
    layer, x = spelled("torchao 8da4w", 128, "cpu")
    x[:, 0] = 100  # It leaves few steps for the others.
    fast = compiled(layer, freeze=True)
    quantizing = fast(x)
    layer.weight.activation_quantization = None
    assert distance(fast(x), layer(x)) < 0.01 < distance(quantizing, layer(x))


def test_a_change_inside_a_subclass_weights_settings_is_seen():
    layer, x = spelled("torchao int8 dynamic", 128, "cpu")
    x[0, 0] = 100  # With one scale for all rows, it leaves few steps for the others.
    fast = compiled(layer, freeze=True)
    by_row = fast(x)
    layer.weight.act_quant_kwargs.granularity = pytest.importorskip(
        "torchao.quantization"
    ).PerTensor()
    assert distance(fast(x)[1:], layer(x)[1:]) < 0.02 < distance(by_row[1:], layer(x)[1:])


def test_new_parts_of_a_subclass_weight_are_seen():
    layer, x = spelled("torchao 8da4w", 128, "cpu")
    fast = compiled(layer, freeze=True)
    fast(x)
    for change in (torch.neg, lambda scale: (2 * scale).T.contiguous().T):
        layer.weight.scale = change(layer.weight.scale)
        assert distance(fast(x), layer(x)) < 0.01


def test_unchanged_subclass_weights_are_not_taken_apart():
    layer, x = spelled("torchao 8da4w", 128, "cpu")
    fast = compiled(layer, freeze=True)
    fast(x)
    with mock.patch.object(type(layer.weight), "__tensor_flatten__") as flatten:
        fast(x)
    flatten.assert_not_called()


def test_a_model_may_read_the_parts_of_its_subclass_weights():
    layer, x = spelled("torchao int8", 128, "cpu")

    def shifted(x):
        return layer(x) + layer.weight.scale.flatten()

    assert distance(compiled(shifted, freeze=True)(x), shifted(x)) < 0.01


def test_heads_that_share_their_keys_read_them_once(tmp_path):
    def attend(q, k, v):
        return F.scaled_dot_product_attention(
            q, k.repeat_interleave(4, 1), v.repeat_interleave(4, 1)
        )

    args = torch.randn(3, 8, 1, 64, dtype=BF16), *torch.randn(2, 3, 2, 50, 64, dtype=BF16)
    stages = cuda_stages(attend, tuple(t.clone() for t in args), tmp_path)
    assert re.findall("^attention .*", stages, re.MULTILINE) == ["attention 6 x 4 x 64"]


@pytest.mark.parametrize(
    "rows, group, family", [(16, 32, "Streaming"), (1, 32, "Skinny"), (16, 256, "Skinny")]
)
def test_scales_that_shared_memory_cannot_hold_are_streamed(rows, group, family, tmp_path):
    layer, x = SPELLINGS["nibbles"](28672, 16, group), torch.randn(rows, 28672, dtype=BF16)
    assert f"{family}Gemm<" in cuda_stages(layer, (x,), tmp_path, "sm_89")
