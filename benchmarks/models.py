"""Times BERT, GPT-2 and ResNet-50 from transformers, with random weights, and prints a table.

Each engine compiles in a process of its own, all at once. Then they are timed one at a time.
"""

import argparse
import collections
import itertools
import math
import multiprocessing
import os
import statistics
import sys
import traceback
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import torch

from workloads import TIMED_CALLS, Calls
from workloads.measure import ENGINES, burst_seconds

MODELS = {
    "BERT": "BertModel",
    "GPT-2": "GPT2LMHeadModel",
    "ResNet-50": "ResNetForImageClassification",
}
TOKENS = 128
BURST_SECONDS = 0.04


def milliseconds(model: Any, calls: Calls) -> float:
    count = max(TIMED_CALLS, int(BURST_SECONDS / burst_seconds(model, calls, TIMED_CALLS)))
    return 1e3 * statistics.median(burst_seconds(model, calls, count) for _ in range(5))


@torch.no_grad()
def measure(name: str, batch: int, engine: str, ready: Any, turn: Any) -> dict[str, float]:
    """Milliseconds, and the relative distance from float32, of the engine and of eager."""
    try:
        import transformers

        device = "cuda" if torch.cuda.is_available() else "cpu"
        torch.manual_seed(0)
        kind = getattr(transformers, MODELS[name])
        with torch.device(device):
            model = kind(kind.config_class(use_cache=False)).eval().bfloat16()
            is_text = model.main_input_name == "input_ids"
            calls: Calls = [
                (torch.randint(1000, (batch, TOKENS)),)
                if is_text
                else (torch.randn(batch, 3, 224, 224).bfloat16(),)
                for _ in range(TIMED_CALLS)
            ]
        (first,) = calls[0]
        exact = model.float()(first if is_text else first.float())[0]
        model.bfloat16()

        def error(run: Any) -> float:
            return float((run(first)[0] - exact).norm() / exact.norm())

        fast = torch.compile(model, fullgraph=True, dynamic=False, **ENGINES[engine])
        burst_seconds(fast, calls, 3)
        row = {f"{engine} error": error(fast), "eager error": error(model)}
    except Exception:  # The others' figures still stand.
        traceback.print_exc()
        return {}
    finally:
        ready.wait()
    with turn:
        row[engine] = milliseconds(fast, calls)
        return row | ({"eager": milliseconds(model, calls)} if engine == "flyback" else {})


def main() -> int:
    on_gpu = torch.cuda.is_available()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=list(MODELS), choices=MODELS)
    parser.add_argument("--batches", nargs="+", type=int, default=[1, 32] if on_gpu else [1])
    parser.add_argument(
        "--beside", nargs="*", default=["inductor-graphs"] if on_gpu else [], choices=ENGINES
    )
    args = parser.parse_args()
    engines = [*args.beside, "flyback"]
    jobs = list(itertools.product(args.models, args.batches, engines))
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
    context = multiprocessing.get_context("spawn")
    rows: dict[tuple[str, int], dict[str, float]] = {}
    with context.Manager() as manager, ProcessPoolExecutor(len(jobs), context) as pool:
        ready, turn = manager.Barrier(len(jobs)), manager.Lock()
        futures = [pool.submit(measure, name, n, engine, ready, turn) for name, n, engine in jobs]
        for (name, batch, _), future in zip(jobs, futures, strict=True):
            rows.setdefault((name, batch), collections.defaultdict(lambda: math.nan)).update(
                future.result()
            )

    columns = ["eager", *engines, "eager error", "flyback error"]
    print(
        f"Milliseconds in bf16 on {'the GPU' if on_gpu else 'the CPU'}, torch {torch.__version__}\n"
    )
    print("| model | batch |", " | ".join(columns), "|\n" + "| --- " * (len(columns) + 2) + "|")
    for (name, batch), row in rows.items():
        print(f"| {name} | {batch} |", " | ".join(f"{row[c]:.3g}" for c in columns), "|")
    return int(any(not row["flyback error"] <= 1.5 * row["eager error"] for row in rows.values()))


if __name__ == "__main__":
    sys.exit(main())
