"""Sweeps Llama-3-8B's weight shapes over rows and formats on a GPU, beside cuBLAS on bfloat16.

python -m benchmarks.low_bit [--formats NAME...] [--rows M...]

Each call goes through copies of a weight that together overflow L2. A cell is the time for one of
them in microseconds, and its share of the roofline: the slower of its bytes at 3.0 TB/s and its
arithmetic at cuBLAS's best rate, plus 3 microseconds.
"""

import argparse
import copy
import statistics
import sys
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .formats import BF16, E4M3, FORMATS, Weight, powers
from .kernels import Case, microseconds

SHAPES = [(6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336)]
ROWS = [1, 8, 16, 17, 32, 64, 128, 256, 512, 2048, 8192]
BLOCK_FP8 = "block fp8"  # The input is float8 too, with a scale for each 128.
BYTES_PER_MICROSECOND, LAUNCH_MICROSECONDS, CYCLED_BYTES = 3e6, 3, 100e6

Product = Callable[[Tensor, Any], Tensor]


class Copies(nn.Module):
    def __init__(self, weight: Weight, product: Product) -> None:
        super().__init__()
        count = int(CYCLED_BYTES // weight.nbytes()) + 2
        self.weights = nn.ModuleList(copy.deepcopy(weight) for _ in range(count))
        self.product = product

    def forward(self, inputs: list[Tensor]) -> list[Tensor]:
        return [self.product(x, w) for x, w in zip(inputs, self.weights, strict=True)]


def time_of(name: str, m: int, n: int, k: int, is_compiled: bool) -> tuple[float, int]:
    """Microseconds, and the weight's bytes."""
    weight, x = FORMATS["fp8 by block" if name == BLOCK_FP8 else name](n, k), torch.randn(m, k)
    x_scales = powers(k // 128, m, dtype=torch.float32).T

    def product(x: Tensor, weight: Weight) -> Tensor:
        if name != BLOCK_FP8:
            return F.linear(x, weight())
        codes, scales = weight.buffers()
        return torch._scaled_mm(x, codes.T, x_scales, scales.T, out_dtype=BF16)

    copies = Copies(weight, product)
    x = x.to(E4M3 if name == BLOCK_FP8 else BF16)
    inputs = [x.view(x.shape) for _ in copies.weights]  # Or the products would be merged.
    torch.compiler.reset()
    options: dict[str, Any] = {"freeze": True, "fallback": False}
    run = torch.compile(copies, backend="flyback", options=options) if is_compiled else copies
    run(inputs)
    (total,) = microseconds([lambda: run(inputs)], Case(name, 2e2 * m * n * k, product, []))
    return total / len(inputs), weight.nbytes()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    usual = ["int4 g128", "int4 g32", "int8", "fp8", BLOCK_FP8, "mxfp4"]
    parser.add_argument("--formats", nargs="+", default=usual, choices=[*FORMATS, BLOCK_FP8])
    parser.add_argument("--rows", nargs="+", type=int, default=ROWS)
    given = parser.parse_args()
    if not torch.cuda.is_available():
        print("The low-bit benchmark needs an NVIDIA GPU.")
        return 0
    torch.set_default_device("cuda")
    best_rate = 2 * 4096**3 / time_of("bf16", 4096, 4096, 4096, is_compiled=False)[0]
    shares: dict[str, list[float]] = {name: [] for name in given.formats}
    print(f"| N x K | rows | cuBLAS | {' | '.join(shares)} |\n{'| --- ' * (3 + len(shares))}|")
    for n, k in SHAPES:
        for m in given.rows:
            cells = [f"{n} x {k}", str(m), f"{time_of('bf16', m, n, k, is_compiled=False)[0]:.1f}"]
            for name, own in shares.items():
                taken, size = time_of(name, m, n, k, is_compiled=True)
                rate = best_rate * (2 if name == BLOCK_FP8 else 1)
                bound = max(size / BYTES_PER_MICROSECOND, 2 * m * n * k / rate)
                own.append((bound + LAUNCH_MICROSECONDS) / taken)
                cells.append(f"{taken:.1f}, {own[-1]:.0%}")
            print(f"| {' | '.join(cells)} |", flush=True)
    for name, own in shares.items():
        print(f"{name}: geometric mean {statistics.geometric_mean(own):.0%}, lowest {min(own):.0%}")
    return 0


if __name__ == "__main__":
    with torch.no_grad():
        sys.exit(main())
