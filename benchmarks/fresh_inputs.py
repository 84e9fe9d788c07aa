"""Times 1,000 unsynchronised calls whose inputs all lie at new addresses, beside steady calls."""

import statistics
import sys
import time
from typing import Any

import torch
from torch import Tensor

CALLS, WIDTH = 1000, 1024


def microseconds(model: Any, inputs: list[Tensor]) -> float:
    finish = torch.cuda.synchronize if inputs[0].is_cuda else lambda: None
    finish()
    start = time.perf_counter()
    for x in inputs:
        model(x)
    finish()
    return 1e6 * (time.perf_counter() - start) / len(inputs)


@torch.no_grad()
def main() -> int:
    on_gpu = torch.cuda.is_available()
    torch.set_default_device("cuda" if on_gpu else "cpu")
    torch.set_default_dtype(torch.bfloat16)
    print("| layers | one address, µs | fresh addresses, µs | ratio |\n" + "| --- " * 4 + "|")
    for depth in (2, 32) if on_gpu else (2,):
        layers = [torch.nn.Linear(WIDTH, WIDTH) for _ in range(depth)]
        model = torch.nn.Sequential(*(part for one in layers for part in (one, torch.nn.GELU())))
        fast = torch.compile(model, backend="flyback", dynamic=False, options={"freeze": True})
        rounds = [[torch.randn(16, WIDTH) for _ in range(CALLS)] for _ in range(5)]
        same = [rounds[0][0]] * CALLS
        microseconds(fast, same)
        times = [(microseconds(fast, same), microseconds(fast, inputs)) for inputs in rounds]
        steady, fresh = map(statistics.median, zip(*times, strict=True))
        print(f"| {depth} | {steady:.1f} | {fresh:.1f} | {fresh / steady:.2f} |")
    return 0


if __name__ == "__main__":
    sys.exit(main())
