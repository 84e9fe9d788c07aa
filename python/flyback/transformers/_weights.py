"""Quantized weights and activations in plain operators, whose algebra the compiler finds."""

import dataclasses
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from .._native import Unsupported

PARTS = "codes", "scales", "zeros", "minima", "table", "groups"


def nibbles(codes: Tensor) -> Tensor:
    """Two codes of 0 to 15 in each byte, the first in the low bits."""
    codes = codes.to(torch.uint8)
    return codes[..., 0::2] | codes[..., 1::2] << 4


class Weight(nn.Module):
    """[..., N, K], as `(table[codes] - zeros) * scales + minima`, each of which may be missing.

    The last three have a number for each `block` of rows and columns, or for each row and group if
    `groups` names each column's. Scales in uint8 are e8m0. Codes that are `packed` are `nibbles`.
    """

    codes: Tensor
    scales: Tensor
    zeros: Tensor | None
    minima: Tensor | None
    table: Tensor | None
    groups: Tensor | None

    def __init__(self, block: tuple[int, int], packed: bool = False, **parts: Tensor | None):
        super().__init__()
        self.block, self.packed, self.is_transposed = block, packed, False
        for name in PARTS:
            part = parts.get(name)
            self.register_buffer(name, None if part is None else part.contiguous())

    @property
    def shape(self) -> tuple[int, ...]:
        *leading, n, k = self.codes.shape
        k *= 2 if self.packed else 1
        return (*leading, k, n) if self.is_transposed else (*leading, n, k)

    def is_whole(self) -> bool:
        """Whether each block has one scale."""
        n, k = self.shape[-2:][:: -1 if self.is_transposed else 1]
        blocks = -(-n // self.block[0]), -(-k // self.block[1])
        return self.groups is not None or self.scales.shape[-2:] == blocks

    def forward(self, like: Tensor) -> Tensor:
        numbers = self.codes
        if self.packed:
            numbers = torch.stack([numbers & 15, numbers >> 4], -1).flatten(-2)
        numbers = (numbers if self.table is None else self.table[numbers.int()]).float()
        n, k = numbers.shape[-2:]

        def spread(each: Tensor) -> Tensor:
            if self.groups is not None:
                return each[..., self.groups]
            rows, columns = self.block
            return each.repeat_interleave(rows, -2).repeat_interleave(columns, -1)[..., :n, :k]

        if self.zeros is not None:
            numbers = numbers - spread(self.zeros)
        if self.scales.dtype == torch.uint8:
            numbers = torch.ldexp(numbers, spread(self.scales).int() - 127)
        else:
            numbers = numbers * spread(self.scales)
        if self.minima is not None:
            numbers = numbers + spread(self.minima)
        numbers = numbers.to(like.dtype)
        return numbers.mT if self.is_transposed else numbers

    def attach(self, module: nn.Module, name: str, dtype: torch.dtype) -> None:
        """From now on, reading the module's parameter of that name dequantizes this."""
        if self.minima is not None:  # The kernels hold these two in the activations' dtype.
            self.scales, self.minima = self.scales.to(dtype), self.minima.to(dtype)
        like = torch.empty(0, dtype=dtype, device=self.codes.device)
        setattr(module, name, nn.Parameter(like, requires_grad=False))
        parametrize.register_parametrization(module, name, self, unsafe=True)


def of_experts(experts: Sequence[Sequence[Weight]]) -> Weight:
    """Each expert's weights follow each other along N, as gate and up do."""
    first = experts[0][0]
    if any(w.groups is not None or w.shape[0] % w.block[0] for own in experts for w in own):
        raise Unsupported("experts with an activation order, or with rows that end inside a block")
    parts = {
        name: torch.stack([torch.cat([getattr(weight, name) for weight in own]) for own in experts])
        for name in ("codes", "scales", "zeros", "minima")
        if getattr(first, name) is not None
    }
    return Weight(first.block, first.packed, table=first.table, **parts)


@dataclasses.dataclass(frozen=True)
class InputQuantizer:
    """A forward pre-hook that rounds a layer's input to `dtype`, symmetrically.

    The scale is the layer's `input_scale` if it has one. Otherwise each `group` of a token's
    numbers has its own, which takes their largest magnitude to `reach`.
    """

    dtype: torch.dtype
    reach: float
    group: int | None = None

    def __call__(self, layer: nn.Module, args: tuple[Tensor, ...]) -> Tensor:
        x = args[0].unflatten(-1, (-1, self.group or args[0].shape[-1]))
        scale = getattr(layer, "input_scale", None)
        if scale is None:
            scale = (x.abs().amax(-1, keepdim=True).float() / self.reach).clamp(min=1e-12)
        scaled, limits = (
            x.float() / scale,
            (torch.finfo if self.dtype.is_floating_point else torch.iinfo)(self.dtype),
        )
        if not self.dtype.is_floating_point:
            scaled = scaled.round()
        codes = scaled.clamp(limits.min, limits.max).to(self.dtype)
        rounded: Tensor = codes.float() * scale
        return rounded.to(x.dtype).flatten(-2)
