"""Times the `llama` step on a GPU in other spellings, shapes and batches, as bytes per second.

python -m benchmarks.decoding [--only PATTERN] [--depth LAYERS] [--jobs N] [--by-kernel]

A case at full depth needs up to 20 GB of the GPU's memory. Jobs trace side by side, and take
turns at the GPU.
"""

import argparse
import contextlib
import functools
import importlib.util
import itertools
import multiprocessing
import re
import statistics
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import flyback
import torch
from torch import Tensor, nn

from workloads import llama
from workloads.judge import distance, float32_floats, floats, results
from workloads.measure import ENGINES, burst_seconds, milliseconds

from .spellings import SPELLINGS, with_float32_subclasses


class Case(NamedTuple):
    name: str
    shape: llama.Shape
    linear: Callable[[int, int, int], nn.Module] = SPELLINGS["8da4w"]
    batch: int = 1
    grouped_cache: bool = False


class GroupedAttention(llama.Attention):
    """Stores each key and value head once."""

    def forward(self, x: Tensor, position: Tensor, rotations: Tensor, mask: Tensor) -> Tensor:
        q, k, v = (
            t.unflatten(-1, (-1, self.head_width)).transpose(1, 2)
            for t in (self.q(x), self.k(x), self.v(x))
        )
        self.keys[:, :, position] = llama.rotate(k, rotations)
        self.values[:, :, position] = v
        mixed = nn.functional.scaled_dot_product_attention(
            llama.rotate(q, rotations), self.keys, self.values, mask, enable_gqa=True
        )
        result: Tensor = self.out(mixed.transpose(1, 2).flatten(2))
        return result


def all_cases(depth: int) -> Iterator[Case]:
    full = llama.SIZES["full"]._replace(depth=depth)
    has_torchao = importlib.util.find_spec("torchao") is not None
    for name, linear in SPELLINGS.items():
        if "int8" not in name and (has_torchao or not name.startswith("torchao")):
            yield Case(name, full, linear)
    yield Case("bf16", full, llama.VARIANTS["bf16"])
    yield Case("groups of 32", full._replace(group=32))
    yield Case("Qwen2-7B's sizes", full._replace(heads=28, kv_heads=4, hidden=18944))
    yield Case("heads of 64", full._replace(heads=64, kv_heads=16, head_width=64))
    yield Case("grouped cache", full, grouped_cache=True)
    for batch in (2, 4, 8, 16):
        yield Case(f"batch of {batch}", full, batch=batch, grouped_cache=True)


def build(case: Case) -> tuple[nn.Module, list[tuple[Tensor, ...]]]:
    shape = case.shape
    model = llama.Llama(shape, lambda fan_in, fan_out: case.linear(fan_in, fan_out, shape.group))
    for attention in model.modules():
        if isinstance(attention, llama.Attention) and case.grouped_cache:
            attention.__class__ = GroupedAttention
            for name in ("keys", "values"):
                cache = getattr(attention, name)[:, : shape.kv_heads]
                setattr(attention, name, cache.repeat(case.batch, 1, 1, 1))
    tokens = torch.randint(shape.vocabulary, (case.batch, 1), dtype=torch.int32)
    calls = [(tokens, torch.tensor([shape.context // 2 + step])) for step in range(3)]
    return model.eval().requires_grad_(False), list(calls)


def gaps(step: Any, calls: Any) -> dict[str, list[float]]:
    """For each kernel, the microseconds from the end of the one before to its own."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        burst_seconds(step, calls, 5)
    events: Any = profile.events()
    ends = sorted((e.time_range.end, e.name) for e in events if e.device_type.name == "CUDA")
    found: dict[str, list[float]] = {}
    for (before, _), (end, name) in itertools.pairwise(ends):
        found.setdefault(name, []).append(end - before)
    return found


def kernel_rows(kernels: list[Any], times: dict[str, list[float]]) -> Iterator[str]:
    names = [kernel["name"] for kernel in kernels]
    for name, kernel in dict(zip(names, kernels, strict=True)).items():
        read = kernel["bytes"] / (2 if kernel["kind"] == "attention" else 1)
        seconds = statistics.median(times[name]) / 1e6
        if read > 1e6:
            figures = f"{seconds * 1e3:.4f} | {read / 1e9:.4f} | {read / seconds / 1e12:.2f}"
            yield f"| {names.count(name)} x {name} | {figures} |"


@torch.no_grad()
def measure(name: str, depth: int, by_kernel: bool, turn: Any) -> tuple[list[str], bool]:
    """The case's rows, and whether it is correct."""
    case = next(case for case in all_cases(depth) if case.name == name)
    with turn:
        with torch.device("cuda"):
            model, calls = build(case)
        eager = floats(results(model, calls))
        if name.endswith("int4pack"):  # Eager has this kernel only in bfloat16.
            exact, allowed = eager, 0.05
        else:
            exact = float32_floats(with_float32_subclasses(model), calls)
            allowed = 1.5 * distance(eager, exact) + 1e-4
        torch.cuda.empty_cache()
    with contextlib.ExitStack() as after_tracing:

        def observe(stage: str, _: str) -> None:
            if stage == "import":
                after_tracing.enter_context(turn)

        options = ENGINES["flyback"]["options"] | {"observe": observe}
        step = torch.compile(model, backend="flyback", fullgraph=True, options=options)
        correct = distance(floats(results(step, calls)), exact) <= allowed
        ms = milliseconds(step, calls)
        times = gaps(step, calls) if by_kernel else {}
    kernels = flyback.explain(step, *calls[0]).json()["kernels"]
    weights = sum(k["bytes"] for k in kernels if k["tile"].startswith("skinny"))
    caches = [b for name, b in model.named_buffers() if name.endswith(("keys", "values"))]
    read = weights + sum(c.nbytes for c in caches) / 2
    figures = f"{ms:.3f} | {read / 1e9:.2f} | {read / ms / 1e9:.2f}{'' if correct else ', wrong'}"
    return [f"| {name} | {figures} |", *(kernel_rows(kernels, times) if by_kernel else [])], correct


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="the cases whose names match this")
    parser.add_argument("--depth", type=int, default=llama.SIZES["full"].depth)
    parser.add_argument("--jobs", type=int, default=3)
    parser.add_argument("--by-kernel", action="store_true", help="also list each case's kernels")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        print("The decoding benchmark needs an NVIDIA GPU.")
        return 0
    print("| case | ms | GB read | TB/s |\n" + "| --- " * 4 + "|")
    all_correct = True
    names = [case.name for case in all_cases(options.depth) if re.search(options.only, case.name)]
    processes = multiprocessing.get_context("forkserver")
    processes.set_forkserver_preload(["torch._dynamo", "workloads.llama"])
    with processes.Manager() as shared, processes.Pool(options.jobs, maxtasksperchild=1) as pool:
        work = functools.partial(
            measure, depth=options.depth, by_kernel=options.by_kernel, turn=shared.Lock()
        )
        for rows, correct in pool.imap(work, names):
            all_correct &= correct
            print(*rows, sep="\n", flush=True)
    return 0 if all_correct else 1


if __name__ == "__main__":
    sys.exit(main())
