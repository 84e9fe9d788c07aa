"""The zoo at its small size, beside eager and frozen Inductor. Each entry has a process of its own.

python -m benchmarks.cpu.architectures NAME
"""

import copy
import functools
import json
import re
import statistics
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import flyback
import torch
from torch import nn

import zoo.measure

from .timing import Table, compiled, in_turns


def needs_a_gpu(name: str) -> bool:
    """Whether torchao makes the entry's weights only there."""
    return bool(re.search("-(int4|fp8)-", name))


def widened(model: nn.Module) -> nn.Module:
    """In float32, with torchao's weights dequantized."""
    wide = copy.deepcopy(model)
    for layer in wide.modules():
        if isinstance(layer, nn.Linear) and type(layer.weight) is not nn.Parameter:
            layer.weight = nn.Parameter(layer.weight.dequantize(), requires_grad=False)
    return wide.float()


@torch.no_grad()
def measure(name: str) -> dict[str, Any]:
    """With AVX2 alone PyTorch is very slow on reduced types, so there it gets the float32 model."""
    torch.manual_seed(0)
    model, args = zoo.ENTRIES[name][1](False)
    model.eval().requires_grad_(False)
    zoo.measure.without_tf32()
    exact, fast = zoo.measure.in_float32(model, args), compiled(model)
    own_error, eager_error = (
        (f(*args).float() - exact).norm() / exact.norm() for f in (fast, model)
    )
    if torch.backends.cpu.get_cpu_capability() == "AVX2":
        rival, given = widened(model), [a.float() if a.is_floating_point() else a for a in args]
    else:
        rival, given = copy.deepcopy(model), list(args)
    routes = {"ours": functools.partial(fast, *args), "eager": functools.partial(rival, *given)}
    inductor = torch.compile(copy.deepcopy(rival), dynamic=False, options={"freezing": True})
    try:
        inductor(*given)
        routes["inductor"] = functools.partial(inductor, *given)
    except RuntimeError as error:
        print(f"Inductor fails on {name}: {error}", file=sys.stderr)
    times = {route: time.median for route, time in in_turns(routes, rounds=3).items()}
    kernels = flyback.bench(fast, *args).json()["kernels"]
    least = sum(kernel["roofline_share"] * kernel["seconds"] for kernel in kernels)
    is_correct = bool(own_error <= 1.5 * eager_error + 1e-5)
    return times | {"roofline": 1e3 * least / times["ours"], "correct": is_correct}


def summary(ratios: list[float]) -> str:
    return f"{statistics.geometric_mean(ratios):.2f} (lowest {min(ratios):.2f})"


def report(only: str, jobs: int) -> Table:
    def in_a_process(name: str) -> dict[str, Any] | None:
        words = [sys.executable, "-m", __spec__.name, name]
        done = subprocess.run(words, stdout=subprocess.PIPE, text=True, check=False)
        return json.loads(done.stdout.splitlines()[-1]) if done.returncode == 0 else None

    heading = "eager, ms", "frozen Inductor", "Flyback", "times eager", "times Inductor"
    table = Table("entry", *heading, "of its roofline", "correct")
    names = [name for name in zoo.ENTRIES if re.search(only, name) and not needs_a_gpu(name)]
    ratios: dict[str, list[float]] = {"eager": [], "inductor": []}
    with ThreadPoolExecutor(jobs) as pool:
        for name, row in zip(names, pool.map(in_a_process, names), strict=True):
            table.is_correct &= bool(row and row["correct"])
            if row is None:
                table.row(f"`{name}`", *[""] * 6, "failed")
                continue
            for rival in ratios.keys() & row:
                ratios[rival].append(row[rival] / row["ours"])
            times = (f"{row[key]:.4g}" if key in row else "fails" for key in (*ratios, "ours"))
            gains = (f"{row[key] / row['ours']:.2f}" if key in row else "" for key in ratios)
            verdict = "yes" if row["correct"] else "no"
            table.row(f"`{name}`", *times, *gains, f"{row['roofline']:.0%}", verdict)
    table.row("geometric mean", "", "", "", *map(summary, ratios.values()), "", "")
    return table


if __name__ == "__main__":
    print(json.dumps(measure(sys.argv[1])))
