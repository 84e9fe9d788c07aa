"""Quantized weights as checkpoints hold them, each with the plain operators that dequantize it.

The codes are random, and the scales are powers of two. So bfloat16 holds each weight exactly, and
float32 each sum of their products with small whole numbers.
"""

import functools
from collections.abc import Callable

import torch
from torch import Tensor, nn

BF16, E4M3 = torch.bfloat16, torch.float8_e4m3fn
E2M1 = [0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6]


class Weight(nn.Module):
    """Calling it gives [N, K], which `dequantize` makes of the tensors."""

    def __init__(self, dequantize: Callable[..., Tensor], **tensors: Tensor) -> None:
        super().__init__()
        self.dequantize, self.names = dequantize, list(tensors)
        for name, tensor in tensors.items():
            self.register_buffer(name, tensor)

    def forward(self) -> Tensor:
        return self.dequantize(*(getattr(self, name) for name in self.names))

    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.buffers())


def powers(*shape: int, dtype: torch.dtype | None = None) -> Tensor:
    return torch.exp2(torch.randint(-4, -1, shape).float()).to(dtype or BF16)


def random_bytes(*shape: int) -> Tensor:
    return torch.randint(256, shape, dtype=torch.uint8)


def random_words(*shape: int) -> Tensor:
    return torch.randint(-(2**31), 2**31, shape, dtype=torch.int32)


def float8_codes(*shape: int) -> Tensor:
    return (torch.randint(-16, 17, shape, dtype=torch.int8) / 2).to(E4M3)


def nibbles(packed: Tensor) -> Tensor:
    return torch.stack([packed & 15, packed >> 4], -1).flatten(-2)


def unpacked(words: Tensor) -> Tensor:
    shifts = torch.arange(0, 32, 4, dtype=torch.int32, device=words.device)
    return (words[..., None] >> shifts).to(torch.int8) & 15


def plain(n: int, k: int) -> Weight:
    return Weight(lambda weight: weight, weight=torch.randint(-8, 8, (n, k), dtype=BF16) / 8)


def with_zero_points(n: int, k: int, group: int) -> Weight:
    return Weight(
        lambda codes, zeros, scales: ((nibbles(codes).to(BF16) - zeros) * scales).flatten(1),
        codes=random_bytes(n, k // group, group // 2),
        zeros=torch.randint(16, (n, k // group, 1), dtype=BF16),
        scales=powers(n, k // group, 1),
    )


def with_minima(n: int, k: int, group: int) -> Weight:
    return Weight(
        lambda codes, scales, minima: (nibbles(codes) * scales + minima).flatten(1),
        codes=random_bytes(n, k // group, group // 2),
        scales=powers(n, k // group, 1),
        minima=-8 * powers(n, k // group, 1),
    )


def symmetric(n: int, k: int, bits: int, group: int | None = None) -> Weight:
    groups, limit = k // (group or k), 2 ** (bits - 1)
    return Weight(
        lambda codes, scales: (codes * scales).flatten(1),
        codes=torch.randint(-limit, limit, (n, groups, k // groups), dtype=torch.int8),
        scales=powers(n, groups, 1),
    )


def unsigned(n: int, k: int) -> Weight:
    return Weight(
        lambda codes, zeros, scales: ((codes.to(BF16) - zeros) * scales).flatten(1),
        codes=random_bytes(n, k // 32, 32),
        zeros=random_bytes(n, k // 32, 1),
        scales=powers(n, k // 32, 1),
    )


def gptq(n: int, k: int, is_shuffled: bool) -> Weight:
    def dequantize(qweight: Tensor, qzeros: Tensor, scales: Tensor, g_idx: Tensor) -> Tensor:
        codes, zeros = unpacked(qweight).mT.flatten(0, 1), unpacked(qzeros).flatten(1) + 1
        return (scales[g_idx.long()] * (codes - zeros[g_idx.long()])).T

    return Weight(
        dequantize,
        qweight=random_words(k // 8, n),
        qzeros=random_words(k // 64, n // 8),
        scales=powers(k // 64, n),
        g_idx=((torch.randperm(k) if is_shuffled else torch.arange(k)) // 64).int(),
    )


def awq(n: int, k: int) -> Weight:
    def dequantize(qweight: Tensor, qzeros: Tensor, scales: Tensor, order: Tensor) -> Tensor:
        codes, zeros = (unpacked(words)[..., order].flatten(1) for words in (qweight, qzeros))
        return ((codes - zeros.repeat_interleave(64, 0)) * scales.repeat_interleave(64, 0)).T

    return Weight(
        dequantize,
        qweight=random_words(k, n // 8),
        qzeros=random_words(k // 64, n // 8),
        scales=powers(k // 64, n),
        order=torch.tensor([0, 4, 1, 5, 2, 6, 3, 7]),
    )


def nf4(n: int, k: int) -> Weight:
    """The layout of NF4, with a table of other numbers that are as irregular."""

    def dequantize(codes: Tensor, table: Tensor, absmax: Tensor) -> Tensor:
        halves = torch.stack([table[(codes >> 4).long()], table[(codes & 15).long()]], -1)
        return (halves.view(-1, 64) * absmax[:, None]).view(n, k).to(BF16)

    return Weight(
        dequantize,
        codes=random_bytes(n * k // 2),
        table=(torch.randperm(64)[:16] - 32) / 4,
        absmax=powers(n * k // 64, dtype=torch.float32),
    )


def mxfp4(n: int, k: int) -> Weight:
    def dequantize(blocks: Tensor, exponents: Tensor, table: Tensor) -> Tensor:
        numbers = table.new_empty(n, k // 32, 32)
        numbers[..., 0::2] = table[(blocks & 15).long()]
        numbers[..., 1::2] = table[(blocks >> 4).long()]
        return torch.ldexp(numbers, exponents.int()[..., None] - 127).flatten(1).to(BF16)

    return Weight(
        dequantize,
        blocks=random_bytes(n, k // 32, 16),
        exponents=torch.randint(123, 126, (n, k // 32), dtype=torch.uint8),
        table=torch.tensor(E2M1, dtype=BF16),
    )


def nvfp4(n: int, k: int) -> Weight:
    """It computes e2m1 from its bits, with no table."""

    def dequantize(packed: Tensor, scales: Tensor, divisor: Tensor) -> Tensor:
        codes = nibbles(packed)
        exponent, half = (codes >> 1 & 3).float(), (codes & 1) / 2
        size = torch.where(exponent == 0, half, (1 + half) * torch.exp2(exponent - 1))
        return (torch.where(codes < 8, size, -size) * scales.float() / divisor).flatten(1).to(BF16)

    return Weight(
        dequantize,
        packed=random_bytes(n, k // 16, 8),
        scales=powers(n, k // 16, 1, dtype=E4M3),
        divisor=torch.tensor(2.0),
    )


def float8(n: int, k: int, block_n: int | None, block_k: int | None) -> Weight:
    rows, columns = block_n or n, block_k or k

    def dequantize(codes: Tensor, scales: Tensor) -> Tensor:
        spread = scales.repeat_interleave(rows, 0).repeat_interleave(columns, 1)
        return (codes.float() * spread[:n, :k]).to(BF16)

    scales = powers(-(-n // rows), -(-k // columns), dtype=torch.float32)
    return Weight(dequantize, codes=float8_codes(n, k), scales=scales)


FORMATS: dict[str, Callable[[int, int], Weight]] = {
    "bf16": plain,
    "int4 g128": functools.partial(with_zero_points, group=128),
    "int4 g32": functools.partial(with_zero_points, group=32),
    "int4 g16 with minima": functools.partial(with_minima, group=16),
    "int3 g64": functools.partial(symmetric, bits=3, group=64),
    "int6 g16": functools.partial(symmetric, bits=6, group=16),
    "int8": functools.partial(symmetric, bits=8),
    "uint8 g32": unsigned,
    "gptq": functools.partial(gptq, is_shuffled=False),
    "gptq shuffled": functools.partial(gptq, is_shuffled=True),
    "awq": awq,
    "nf4": nf4,
    "mxfp4": mxfp4,
    "nvfp4": nvfp4,
    "fp8 by tensor": functools.partial(float8, block_n=None, block_k=None),
    "fp8": functools.partial(float8, block_n=1, block_k=None),
    "fp8 by block": functools.partial(float8, block_n=128, block_k=128),
}
