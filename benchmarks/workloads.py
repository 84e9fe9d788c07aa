"""Measures the four workloads, each in a process of its own, and prints a table.

python -m benchmarks.workloads [--engines flyback inductor-graphs] [--names vit llama]
"""

import argparse
import json
import subprocess
import sys
from typing import Any

import torch

from workloads import NAMES

COLUMNS = (
    "name",
    "engine",
    "ms",
    "kernels",
    "first_call_s",
    "held_gib",
    "error",
    "eager_error",
    "correct",
)


def measure(name: str, engine: str, size: str, device: str) -> dict[str, Any]:
    options = ["--engine", engine, "--size", size, "--device", device]
    done = subprocess.run(
        [sys.executable, "-m", "workloads.measure", name, *options],
        stdout=subprocess.PIPE,
        check=False,
    )
    row: dict[str, Any] = (
        json.loads(done.stdout)
        if done.stdout
        else {"name": name, "engine": engine, "correct": False}
    )
    return row


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--names", nargs="+", default=NAMES, choices=NAMES)
    parser.add_argument("--engines", nargs="+", default=["flyback"])
    args = parser.parse_args()
    size, device = ("full", "cuda") if torch.cuda.is_available() else ("small", "cpu")
    print(f"Size {size} on {device}, torch {torch.__version__}\n")
    print("|", " | ".join(COLUMNS), "|\n" + "| --- " * len(COLUMNS) + "|")
    correct = True
    for name in args.names:
        for engine in args.engines:
            row = measure(name, engine, size, device)
            print("|", " | ".join(str(row.get(column, "")) for column in COLUMNS), "|", flush=True)
            correct &= row["correct"]
    return 0 if correct else 1


if __name__ == "__main__":
    sys.exit(main())
