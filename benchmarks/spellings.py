"""The ways in which models spell a quantized linear layer. Each takes its sizes and a group's."""

import copy
import functools
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from workloads.linears import BF16, Int8ActInt4Weight, Int8WeightOnly, PackedInt4, plain


class Nibbles(nn.Module):
    """Two codes in a byte, which the model itself takes apart."""

    def __init__(self, fan_in: int, fan_out: int, group: int, zero_points: bool) -> None:
        super().__init__()
        groups = (fan_out, fan_in // group, 1)
        self.weight = nn.Buffer(torch.randint(256, (fan_out, fan_in // 2), dtype=torch.uint8))
        self.scales = nn.Buffer(((0.5 + torch.rand(groups)) / (4.6 * fan_in**0.5)).to(BF16))
        self.zeros = nn.Buffer(torch.randint(6, 10, groups).to(BF16)) if zero_points else 7.5

    def forward(self, x: Tensor) -> Tensor:
        codes = torch.stack([self.weight & 15, self.weight >> 4], -1)
        steps = codes.reshape(*self.scales.shape[:2], -1).to(x.dtype) - self.zeros
        return F.linear(x, (steps * self.scales).flatten(1).to(x.dtype))


class Int8Pack(Int8WeightOnly):
    def __init__(self, fan_in: int, fan_out: int, group: int) -> None:
        super().__init__(fan_in, fan_out)

    def forward(self, x: Tensor) -> Tensor:
        product = torch._weight_int8pack_mm(x.flatten(0, -2), self.weight, self.scale)
        return product.reshape(*x.shape[:-1], -1)


def by_torchao(scheme: str, fan_in: int, fan_out: int, group: int) -> nn.Module:
    from torchao import quantization as ao

    int4 = torch.int4  # type: ignore[attr-defined]
    four_bits = {"weight_dtype": int4, "weight_granularity": ao.PerGroup(group)}
    layer = plain(fan_in, fan_out, bias=False).requires_grad_(False)
    config = {
        "int8": lambda: ao.Int8WeightOnlyConfig(version=2),
        "int8 dynamic": lambda: ao.Int8DynamicActivationInt8WeightConfig(version=2),
        "8da4w": lambda: ao.Int8DynamicActivationIntxWeightConfig(**four_bits),
        "int4pack": lambda: ao.Int4WeightOnlyConfig(group, int4_packing_format="tile_packed_to_4d"),
    }[scheme]
    ao.quantize_(layer, config())
    return layer


def with_float32_subclasses(model: nn.Module) -> nn.Module:
    """A copy if it has torchao's weights, which `Module.float` does not convert."""
    if all(type(weight) is nn.Parameter for weight in model.parameters()):
        return model
    wide = {
        id(weight): nn.Parameter(weight.to(torch.float32), requires_grad=False)
        for weight in model.parameters()
    }
    return copy.deepcopy(model, wide)


SPELLINGS: dict[str, Callable[[int, int, int], nn.Module]] = {
    "8da4w": Int8ActInt4Weight,
    "8da4w by channel": lambda fan_in, fan_out, _: Int8ActInt4Weight(fan_in, fan_out, fan_in),
    "int4pack": PackedInt4,
    "nibbles": functools.partial(Nibbles, zero_points=False),
    "nibbles with zero points": functools.partial(Nibbles, zero_points=True),
    "int8pack": Int8Pack,
    **{
        f"torchao {scheme}": functools.partial(by_torchao, scheme)
        for scheme in ("int8", "int8 dynamic", "8da4w", "int4pack")
    },
}
