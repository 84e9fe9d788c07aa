"""Measures engines on the zoo, and prints a line of JSON for each pair.

    python -m zoo.measure --engines flyback inductor --only 'decode|vision' --jobs 9 > rows.jsonl

Each pair has a process of its own, with empty caches. While one is timed, the others are stopped.
On 80 GB, more than 9 jobs of Flyback can run out of GPU memory for the float32 reference.

ms, eager_ms        per call, the median of 5 back-to-back bursts, host time included
first_call_s        processor time of the first call, on all threads and in child processes
error, eager_error  relative L2 distance from the same model in float32, without TF32
correct             error is at most 1.5 times eager's, plus 1e-5; only Flyback is judged
graphs, fallbacks   how many graphs PyTorch traced, and Flyback's warnings
top                 microseconds, launches and name of the longest kernels
"""

import argparse
import contextlib
import copy
import importlib
import json
import os
import re
import signal
import statistics
import subprocess
import sys
import tempfile
import threading
import time
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor, nn

from . import ENTRIES, diffusion, encoders, language, others, vision  # noqa: F401

FROZEN_GRAPHS = {"triton.cudagraphs": True, "freezing": True}
ENGINES: dict[str, dict[str, Any]] = {
    "flyback": {"backend": "flyback", "options": {"freeze": True}},
    "flyback-live": {"backend": "flyback"},
    "inductor": {"options": FROZEN_GRAPHS},
    "inductor-live": {"mode": "reduce-overhead"},  # the faster for steps that write a cache
    "inductor-max": {"options": FROZEN_GRAPHS | {"max_autotune": True}},
}


def without_tf32() -> None:
    """torchao turns it on for products, and PyTorch leaves it off."""
    torch.set_float32_matmul_precision("highest")


def in_float32(model: nn.Module, args: tuple[Any, ...]) -> Tensor:
    wide = copy.deepcopy(model)
    for layer in wide.modules():
        if isinstance(layer, nn.Linear) and type(layer.weight) is not nn.Parameter:
            identity = torch.eye(layer.in_features, dtype=layer.weight.dtype, device=args[0].device)
            layer.weight = nn.Parameter(nn.functional.linear(identity, layer.weight).T.contiguous())
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        return wide.float()(*(a.float() if a.is_floating_point() else a for a in args))


def burst_seconds(call: Callable[[], Any], count: int) -> float:
    finish = torch.cuda.synchronize if torch.cuda.is_available() else lambda: None
    finish()
    start = time.perf_counter()
    for _ in range(count):
        call()
    finish()
    return (time.perf_counter() - start) / count


def milliseconds(call: Callable[[], Any]) -> float:
    once = burst_seconds(call, 1)
    if once > 0.15:
        return 1e3 * once
    count = max(1, int(0.04 / burst_seconds(call, 2)))
    return 1e3 * statistics.median(burst_seconds(call, count) for _ in range(5))


def kernels(call: Callable[[], Any]) -> list[tuple[int, int, str]]:
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        burst_seconds(call, 1)
    events = [e for e in profile.key_averages() if e.device_type.name == "CUDA"]
    return sorted(((round(e.device_time_total), e.count, e.key[:80]) for e in events), reverse=True)


def alone(work: Callable[[], Any]) -> Any:
    """Has the parent stop the other processes for as long as the work takes."""
    print("@stop", flush=True)
    input()
    result = work()
    print("@resume", flush=True)
    return result


@torch.no_grad()
def measure(name: str, engine: str, full: bool) -> dict[str, Any]:
    on_gpu = torch.cuda.is_available()
    torch.manual_seed(0)
    with torch.device("cuda" if on_gpu else "cpu"):
        model, args = ENTRIES[name][1](full)
    model.eval().requires_grad_(False)
    without_tf32()
    torch.cuda.empty_cache()
    row: dict[str, Any] = {}
    exact = in_float32(model, args) if engine.startswith("flyback") else None

    def error(result: Tensor) -> float:
        return float((result.float() - exact).norm() / exact.norm())

    if exact is not None:
        row["eager_error"] = error(model(*args))
    torch.compiler.reset()
    torch._dynamo.utils.counters.clear()
    torch.cuda.empty_cache()
    fast, start = torch.compile(model, dynamic=False, **ENGINES[engine]), sum(os.times()[:4])
    with warnings.catch_warnings(record=True) as heard:
        warnings.simplefilter("always")
        burst_seconds(lambda: fast(*args), 1)
    row["first_call_s"] = sum(os.times()[:4]) - start
    row["fallbacks"] = [str(w.message)[:300] for w in heard if "Flyback" in str(w.message)]
    row["graphs"] = torch._dynamo.utils.counters["stats"]["unique_graphs"]
    burst_seconds(lambda: fast(*args), 2 if on_gpu else 1)
    routes = {"ms": fast}
    if exact is not None:
        row["error"] = error(fast(*args))
        row["correct"] = row["error"] <= 1.5 * row["eager_error"] + 1e-5
        routes["eager_ms"] = model
    row |= alone(lambda: {key: milliseconds(lambda: f(*args)) for key, f in routes.items()})  # noqa: B023
    if on_gpu:
        kernels(lambda: torch.ones(1, device="cuda"))
        found = alone(lambda: kernels(lambda: fast(*args)))
        row |= {"kernels": sum(count for _, count, _ in found), "top": found[:8]}
    return {key: float(f"{v:.4g}") if isinstance(v, float) else v for key, v in row.items()}


class Workers:
    def __init__(self, limit: float) -> None:
        self.running: set[subprocess.Popen[str]] = set()
        self.turn, self.limit = threading.Lock(), limit

    def end(self, *_: Any) -> None:
        self.tell_others(None, signal.SIGKILL)
        os._exit(1)

    def tell_others(self, own: subprocess.Popen[str] | None, number: int) -> None:
        for process in list(self.running - {own}):
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, number)

    def run(self, name: str, engine: str) -> None:
        row = {"name": name, "family": ENTRIES[name][0], "engine": engine}
        command = [sys.executable, "-m", __spec__.name, *sys.argv[1:], "--worker", name, engine]
        with tempfile.TemporaryDirectory() as cache, tempfile.TemporaryFile("w+") as log:
            caches = {
                f"{t}_CACHE_DIR": f"{cache}/{t}" for t in ("TORCHINDUCTOR", "TRITON", "FLYBACK")
            }
            with self.turn:
                process = subprocess.Popen(
                    command,
                    env={"TORCHINDUCTOR_COMPILE_THREADS": "1"} | os.environ | caches,
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=log,
                    text=True,
                    start_new_session=True,
                )
                self.running.add(process)
            watchdog = threading.Timer(self.limit, os.killpg, (process.pid, signal.SIGKILL))
            watchdog.start()
            assert process.stdout
            for line in process.stdout:
                if line == "@stop\n":
                    with self.turn:
                        self.tell_others(process, signal.SIGSTOP)
                        time.sleep(0.1)
                        try:
                            print(file=process.stdin, flush=True)
                            next((ln for ln in process.stdout if ln == "@resume\n"), None)
                        finally:
                            self.tell_others(process, signal.SIGCONT)
                elif line.startswith("@{"):
                    row |= json.loads(line[1:])
            watchdog.cancel()
            self.running.discard(process)
            if process.wait() or "ms" not in row:
                log.seek(0)
                row["failed"] = f"status {process.returncode}: {log.read()[-1200:]}"
        print(json.dumps(row), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--engines", nargs="+", choices=ENGINES, default=["flyback"])
    parser.add_argument("--only", default="", help="a pattern for 'FAMILY/NAME'")
    parser.add_argument("--size", choices=("small", "full"), help="default: full on a GPU")
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--limit", type=float, default=300, help="seconds for one pair")
    parser.add_argument("--also", nargs="*", default=[], help="modules that add entries")
    parser.add_argument("--worker", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    for module in args.also:
        importlib.import_module(module)
    if args.worker:
        full = args.size == "full" if args.size else torch.cuda.is_available()
        print("@" + json.dumps(measure(*args.worker, full)), flush=True)
        os._exit(0)
    names = [
        name for name, (family, _) in ENTRIES.items() if re.search(args.only, f"{family}/{name}")
    ]
    names.sort(key=lambda name: ENTRIES[name][0] not in ("diffusion", "vision"))  # slow ones first
    workers = Workers(args.limit)
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, workers.end)
    with ThreadPoolExecutor(args.jobs) as pool:
        for job in [pool.submit(workers.run, name, e) for e in args.engines for name in names]:
            job.result()


if __name__ == "__main__":
    main()
