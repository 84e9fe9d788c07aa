"""Times single kernels on a GPU beside cuBLAS and cuDNN, in one process and on random data.

python -m benchmarks.kernels [--only TEXT]
"""

import argparse
import dataclasses
import statistics
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel


@dataclasses.dataclass
class Case:
    name: str
    flops: float
    function: Callable[..., Tensor]
    arguments: Sequence[Tensor]
    library: Callable[..., Tensor] | None = None  # Its best way, if `function` is not that.


def randn(*shape: int) -> Tensor:
    return torch.randn(shape, dtype=torch.bfloat16, device="cuda")


def product(m: int, n: int, k: int, kind: str = "bf16") -> Case:
    name, flops = f"{m} x {n} x {k}, {kind}", 2 * m * n * k
    if kind == "int8":
        codes = [(randn(rows, k) * 32).to(torch.int8) for rows in (m, n)]
        return Case(name, flops, lambda a, b: torch._int_mm(a, b.T), codes)
    if kind.startswith("fp8"):
        how: dict[str, Any] = {"out_dtype": torch.bfloat16, "use_fast_accum": kind != "fp8"}
        codes = [randn(rows, k).to(torch.float8_e4m3fn) for rows in (m, n)]
        codes.append(torch.ones((), device="cuda"))
        return Case(name, flops, lambda a, b, s: torch._scaled_mm(a, b.T, s, s, **how), codes)
    if kind == "int8 weights":
        codes = [randn(m, k), (randn(n, k) * 32).to(torch.int8)]
        wide = codes[1].bfloat16()
        return Case(name, flops, lambda a, b: a @ b.to(a.dtype).T, codes, lambda a, _: a @ wide.T)
    if kind == "bf16, N-major B":
        return Case(name, flops, lambda a, b: a @ b, (randn(m, k), randn(k, n)))
    return Case(name, flops, lambda a, b: a @ b.T, (randn(m, k), randn(n, k)))


def attention(batch: int, heads: int, queries: int, keys: int, width: int, mask: str = "") -> Case:
    def attend(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None = None) -> Tensor:
        return F.scaled_dot_product_attention(q, k, v, bias, is_causal=mask == "causal")

    operands = [randn(batch, n, heads, width).transpose(1, 2) for n in (queries, keys, keys)]
    if mask == "bias":
        operands.append(randn(batch, 1, 1, keys))
    name = f"attention {batch} x {heads} x {queries} x {keys} x {width}" + (mask and f", {mask}")
    flops = 4 * batch * heads * queries * keys * width / (2 if mask == "causal" else 1)
    return Case(name, flops, attend, operands)


def all_cases() -> list[Case]:
    pixart = [(8192, 3456, 1152), (8192, 1152, 1152), (8192, 4608, 1152), (8192, 1152, 4608)]
    vit = [(197, 2304, 768), (197, 768, 768), (197, 3072, 768), (197, 768, 3072)]
    others = [(4096, 4096, 4096), (1024, 1024, 1024), (2048, 14336, 4096), (512, 4096, 4096)]
    odd = [(1000, 1000, 1000), (3001, 2504, 776), (1023, 1025, 1027)]
    return [
        *(product(*shape) for shape in [*pixart, (4624, 256, 4624), *vit, *others, *odd]),
        *(product(*shape, "int8") for shape in [*vit, (4096, 4096, 4096)]),
        *(product(*shape, "int8 weights") for shape in pixart),
        *(product(4096, 4096, 4096, kind) for kind in ("fp8", "fp8, fast sums")),
        product(4096, 3072, 768, "bf16, N-major B"),
        attention(2, 16, 4096, 4096, 72),
        attention(2, 16, 4096, 300, 72, "bias"),
        attention(1, 12, 197, 197, 64),
        attention(1, 32, 1, 2048, 128, "bias"),
        attention(4, 16, 2048, 2048, 64, "causal"),
        attention(2, 16, 4096, 4096, 128, "causal"),
        attention(2, 16, 2048, 2048, 128),
        attention(8, 12, 577, 577, 64),
    ]


def microseconds(functions: Sequence[Callable[..., Any]], case: Case) -> list[float]:
    """For each, the median time of a call in a CUDA graph. They take turns, to share the heat."""
    repeats = max(4, min(50, int(1e12 / case.flops)))
    graphs = [torch.cuda.CUDAGraph() for _ in functions]
    for function, graph in zip(functions, graphs, strict=True):
        with torch.cuda.graph(graph):
            for _ in range(repeats):
                function(*case.arguments)
    times: list[list[float]] = [[] for _ in graphs]
    for _ in range(9):
        for graph, own in zip(graphs, times, strict=True):
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            graph.replay()
            start.record()
            graph.replay()
            end.record()
            end.synchronize()
            own.append(1e3 * start.elapsed_time(end) / repeats)
    return [statistics.median(own) for own in times]


def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    torch.compiler.reset()
    return torch.compile(function, backend="flyback", dynamic=False, options={"fallback": False})


def run_tables(description: str | None, *all_tables: Callable[[], None]) -> int:
    """Those that the command line names."""
    tables = {table.__name__: table for table in all_tables}
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("tables", nargs="*", help=f"of {', '.join(tables)}; all by default")
    names = parser.parse_args().tables or list(tables)
    if unknown := set(names) - set(tables):
        parser.error(f"there is no table {unknown.pop()!r}")
    if not torch.cuda.is_available():
        print("This benchmark needs an NVIDIA GPU.")
        return 0
    for name in names:
        torch.manual_seed(0)
        with torch.no_grad():
            tables[name]()
        print(flush=True)
    return 0


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="the cases whose names hold this")
    only = parser.parse_args().only
    if not torch.cuda.is_available():
        print("The kernel benchmark needs an NVIDIA GPU.")
        return 0
    cases = [case for case in all_cases() if only in case.name]
    if not cases:
        parser.error(f"no case's name holds {only!r}")
    # One graph of all cases keeps every core busy, and fills the cache.
    compiled(lambda: [case.function(*case.arguments) for case in cases])()

    print("| kernel | library, µs | Flyback, µs | TFLOP/s | speed |\n" + "| --- " * 5 + "|")
    ratios, correct = [], True
    for case in cases:
        own = compiled(case.function)
        got = own(*case.arguments).float()
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            want = case.function(*case.arguments).float()
            theirs, ours = microseconds([case.library or case.function, own], case)
        agrees = bool((got - want).norm() < 0.01 * want.norm())
        ratios.append(theirs / ours)
        correct &= agrees
        figures = f"{theirs:.1f} | {ours:.1f} | {case.flops / ours / 1e6:.0f} | {ratios[-1]:.0%}"
        print(f"| {case.name} | {figures}{'' if agrees else ', wrong'} |", flush=True)
    print(f"\nGeometric mean {statistics.geometric_mean(ratios):.0%}, lowest {min(ratios):.0%}.")
    return 0 if correct else 1


if __name__ == "__main__":
    with torch.no_grad():
        sys.exit(main())
