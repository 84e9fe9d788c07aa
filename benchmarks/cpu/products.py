"""The workloads' products, one at a time, beside PyTorch's (oneDNN or MKL)."""

import functools
import statistics
from typing import Any

import flyback
import torch
from torch import Tensor

from .timing import Table, compiled, in_turns

SHAPES = {
    "vit": [(197, 2304, 768), (197, 768, 768), (197, 3072, 768), (197, 768, 3072)],
    "pixart": [(512, 1152, 1152), (512, 4608, 1152), (512, 1152, 4608), (600, 1152, 4096)],
    "llama": [(1, 4096, 4096), (1, 14336, 4096), (1, 4096, 14336)],
    "local_attention": [(1024, 256, 1024), (1024, 256, 256)],
}
DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "int8": torch.int8}


def product(a: Tensor, b: Tensor) -> Tensor:
    return torch._int_mm(a, b.T) if a.dtype == torch.int8 else a @ b.T


def on_one_thread(call: Any) -> None:
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    call()
    torch.set_num_threads(threads)


def report() -> Table:
    """The last two columns are for the shapes with more than one row."""
    table = Table(
        "dtype",
        "speed against PyTorch's: geometric mean",
        "lowest",
        "without `llama`'s single rows",
        "share of the peak",
        "gain over one thread",
    )
    for name, dtype in DTYPES.items():
        speeds, tiled, rates, gains = [], [], [], []
        for m, n, k in (shape for shapes in SHAPES.values() for shape in shapes):
            torch.compiler.reset()
            a, b = ((torch.randn(rows, k) * 24).to(dtype) for rows in (m, n))
            ours, theirs = (functools.partial(f, a, b) for f in (compiled(product), product))
            want = theirs().float()
            table.is_correct &= bool((ours() - want).norm() < 0.01 * want.norm())
            calls = {"theirs": theirs, "ours": ours, "one": functools.partial(on_one_thread, ours)}
            on_one_thread(ours)
            times = in_turns(calls, rounds=5, burst=0.03)
            speeds.append(times["theirs"].median / times["ours"].median)
            if m > 1:
                tiled.append(speeds[-1])
                rates.append(2e3 * m * n * k / times["ours"].median)
                gains.append(times["one"].median / times["ours"].median)
        peak = flyback.bench(ours).json()["roofline"]["flops_per_second"][name]
        mean = statistics.geometric_mean
        table.row(
            name,
            *(f"{share:.0%}" for share in (mean(speeds), min(speeds), mean(tiled))),
            f"{mean(rates) / peak:.0%} of {peak / 1e9:.0f} GFLOP/s",
            f"{mean(gains):.2f}" if torch.get_num_threads() > 1 else "",
        )
    if not table.is_correct:
        table.line("\nSome products are wrong.")
    return table
