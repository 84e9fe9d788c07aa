"""Compiles a workload, and prints its time and accuracy beside eager PyTorch's.

python -m examples.demo [vit | pixart | llama | local_attention]
"""

import argparse
import sys
from typing import Any

import torch
import torch.fx.experimental._config as symbolic_config

from workloads import NAMES, build
from workloads.judge import Judge
from workloads.measure import burst_seconds, milliseconds


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", nargs="?", choices=NAMES, default="vit")
    name = parser.parse_args().name
    on_gpu = torch.cuda.is_available()
    print(f"{name} on {torch.cuda.get_device_name() if on_gpu else 'the CPU'}", flush=True)
    model, calls = build(name, *(("full", "cuda") if on_gpu else ("small", "cpu")))
    judge = Judge(name, model, calls)

    symbolic_config.use_duck_shape = False  # A square first frame must not tie height to width.
    options: dict[str, Any] = {"fallback": False, "freeze": True}
    fast = torch.compile(
        model, backend="flyback", dynamic=name == "local_attention", options=options
    )
    print(f"traced and compiled in {burst_seconds(fast, calls, 1):.1f} s\n")
    judge.examine(fast)
    print(f"{'':8}{'ms a call':>10}  distance from float32")
    print(f"{'eager':8}{milliseconds(model, calls):10.3f}  {judge.eager_error:.4f}")
    print(f"{'flyback':8}{milliseconds(fast, calls):10.3f}  {judge.error:.4f}")
    print("\nwrong: " + ", ".join(judge.faults) if judge.faults else "\ncorrect")
    return 1 if judge.faults else 0


if __name__ == "__main__":
    with torch.no_grad():
        sys.exit(main())
