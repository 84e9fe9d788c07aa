"""Measures compiling and loading: at the full size on a GPU, else at the small size on the CPU.

python -m benchmarks.compiling [--names vit llama] [--parts export warm cold load disk layers]

`export` and `warm` run side by side. `cold`, `load` and `disk` each read what the part before them
has left in --folder.
"""

import argparse
import collections
import contextlib
import ctypes
import gc
import json
import multiprocessing
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any
from unittest import mock

import flyback
import torch
from flyback._compiled import CompiledGraph

from workloads import NAMES, build, llama

PARTS = ("export", "warm", "cold", "load", "disk", "layers")
PROGRAM = shutil.which("flyback", path=f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}")
SIZE, DEVICE = ("full", "cuda") if torch.cuda.is_available() else ("small", "cpu")
WEIGHT_WORK = (
    "reading weights",
    "scanning weights",
    "packing weights",
    "hashing weights",
    "writing",
)
GIB = 2**30
DUCK_SHAPES = "torch.fx.experimental._config.use_duck_shape"
# A child's peak memory starts at its parent's, so a small process stands between.
WATCHER = """
import resource, subprocess, sys, time
start = time.perf_counter()
subprocess.run(sys.argv[1:], check=True)
used = resource.getrusage(resource.RUSAGE_CHILDREN)
print(time.perf_counter() - start, used.ru_utime + used.ru_stime, used.ru_maxrss / 2**20)
"""


def report(part: str, name: str, figures: dict[str, float]) -> None:
    rounded = {key: float(f"{value:.3g}") for key, value in figures.items()}
    print(json.dumps({"part": part, "name": name} | rounded), flush=True)


def seconds_of(work: Callable[[], Any]) -> float:
    wait = torch.cuda.synchronize if DEVICE == "cuda" else lambda: None
    wait()
    start = time.perf_counter()
    work()
    wait()
    return time.perf_counter() - start


@contextlib.contextmanager
def freed_memory_kept() -> Iterator[None]:
    """Saving copies each weight twice, and new pages cost several times as much as the copies."""
    mallopt = ctypes.CDLL(None).mallopt
    trim_threshold, most_mappings = -1, -4
    mallopt(trim_threshold, 2**31 - 1), mallopt(most_mappings, 0)
    yield
    mallopt(trim_threshold, 64 << 20), mallopt(most_mappings, 65536)


def export(name: str, folder: Path) -> None:
    start = time.perf_counter()
    model, calls = build(name, SIZE, DEVICE)
    shapes = [
        {axis: torch.export.Dim.DYNAMIC for axis in range(x.dim()) if x.size(axis) != y.size(axis)}
        for x, y in zip(calls[0], calls[-1], strict=True)
    ]
    with mock.patch(DUCK_SHAPES, False):
        exported = torch.export.export(model, calls[0], dynamic_shapes=shapes)
    tracing, draft = time.perf_counter() - start, folder / f"{name}.draft.pt2"
    with freed_memory_kept():
        saving = seconds_of(lambda: torch.export.save(exported, draft))
    torch.save(calls[0], folder / f"{name}.call")
    draft.rename(folder / f"{name}.pt2")
    report("export", name, {"tracing_s": tracing, "saving_s": saving})


@torch.no_grad()
def warm(name: str, folder: Path) -> None:
    """Times all that follows tracing, up to the first result: once cold, and once more afresh."""
    os.environ["FLYBACK_CACHE_DIR"] = tempfile.mkdtemp(dir=folder)
    model, calls = build(name, SIZE, DEVICE)
    times = []

    def twice(*traced: Any) -> Callable[[Any], Any]:
        def first_call(inputs: Any) -> Any:
            results = []
            for _ in range(2):
                times.append(seconds_of(lambda: results.append(CompiledGraph(*traced)(inputs))))
            return results[-1]

        return first_call

    dynamic = [x.shape for x in calls[0]] != [x.shape for x in calls[-1]]
    options: dict[str, Any] = {"freeze": True, "fallback": False}
    fast = torch.compile(model, backend="flyback", fullgraph=True, dynamic=dynamic, options=options)
    with (
        mock.patch("flyback._fallback.CompiledGraph", twice),
        mock.patch(DUCK_SHAPES, False),
    ):
        tracing = seconds_of(lambda: fast(*calls[0])) - sum(times)
    report("warm", name, {"tracing_s": tracing, "cold_adds_s": times[0], "warm_adds_s": times[1]})


def run_compiler(source: Path, cache: str, *flags: str) -> dict[str, float]:
    """Its times and peak memory, and the seconds of each piece of its work."""
    words = [str(PROGRAM), "compile", str(source), "-o", str(source.with_suffix(".fly")), *flags]
    done = subprocess.run(
        [sys.executable, "-S", "-c", WATCHER, *words],
        env=os.environ
        | {"FLYBACK_CACHE_DIR": cache, "CUDA_CACHE_PATH": cache, "FLYBACK_TIMES": "1"},
        capture_output=True,
        text=True,
        check=False,
    )
    if done.returncode != 0:
        sys.exit(done.stderr)
    pieces: dict[str, float] = collections.defaultdict(float)
    for doing, seconds in re.findall(r"flyback: (.*) took (\S+) s", done.stderr):
        pieces[doing] += float(seconds)
    total, cpu, peak = map(float, done.stdout.split())
    without = total - sum(pieces[doing] for doing in WEIGHT_WORK)
    return {"total_s": total, "without_weights_s": without, "cpu_s": cpu, "ram_gib": peak} | pieces


def cold(name: str, folder: Path) -> None:
    source = folder / f"{name}.pt2"
    figures = run_compiler(source, tempfile.mkdtemp(dir=folder))
    report("cold", name, {"pt2_gib": source.stat().st_size / GIB} | figures)


def read_whole(path: Path) -> None:
    block = bytearray(4 << 20)
    with path.open("rb", buffering=0) as file:
        while file.readinto(block):
            pass


def free_gpu_memory() -> tuple[int, int]:
    flyback.synchronize()
    gc.collect()
    torch.cuda.empty_cache()
    return torch.cuda.mem_get_info()


def load(name: str, folder: Path) -> None:
    """From the page cache, twice, beside one plain read of the file and a copy of as many bytes.

    `held_gib` is the GPU memory that the program holds after a call, and `gpu_in_use_gib` all that
    is taken then, with CUDA's own.
    """
    path = folder / f"{name}.fly"
    size = path.stat().st_size
    figures = {"fly_gib": size / GIB, "read_s": seconds_of(lambda: read_whole(path))}
    programs: list[flyback.Program] = []
    for key in ("load_s", "second_load_s"):
        programs.clear()
        figures[key] = seconds_of(lambda: programs.append(flyback.load(path)))
    programs[0](*torch.load(folder / f"{name}.call"))
    if DEVICE == "cuda":
        free, total = free_gpu_memory()
        programs.clear()
        figures["held_gib"] = (free_gpu_memory()[0] - free) / GIB
        figures["gpu_in_use_gib"] = (total - free) / GIB
        pinned = torch.empty(min(size, GIB // 4), dtype=torch.uint8, pin_memory=True)
        target = pinned.cuda()
        figures["pinned_copy_s"] = seconds_of(lambda: target.copy_(pinned)) * size / len(pinned)
    report("load", name, figures)


def disk(name: str, folder: Path) -> None:
    """With the file out of the page cache. The least of three turns each."""
    path = folder / f"{name}.fly"

    def from_disk(work: Callable[[Path], Any]) -> float:
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        return seconds_of(lambda: work(path))

    reads, loads = zip(
        *[(from_disk(read_whole), from_disk(flyback.load)) for _ in range(3)], strict=True
    )
    report("disk", name, {"read_s": min(reads), "load_s": min(loads)})


def layers(folder: Path) -> None:
    """The tiny `llama` for sm_90. A warm cache leaves out the kernels, which all depths share."""
    for depth in (10, 100):
        source = folder / f"layers{depth}.pt2"
        if not source.exists():
            with mock.patch.dict(llama.SIZES, tiny=llama.SIZES["tiny"]._replace(depth=depth)):
                model, calls = build("llama", "tiny")
            torch.export.save(torch.export.export(model, calls[0]), source)
        cache, flags = tempfile.mkdtemp(dir=folder), ["--device=cuda", "--arch=sm_90", "--no-tune"]
        runs = [run_compiler(source, cache, *flags) for _ in range(4)]
        for label, alike in [("cold", runs[:1]), ("warm", runs[1:])]:
            least = {key: min(run[key] for run in alike) for key in ("total_s", "cpu_s", "ram_gib")}
            report("layers", f"{depth}, {label}", least)


def measure(parts: list[str], names: list[str], folder: Path) -> None:
    jobs = [(part, name) for part in (export, warm) if part.__name__ in parts for name in names]
    if jobs == [(export, names[0])]:  # Another process would take seconds to import PyTorch.
        export(names[0], folder)
        gc.collect()
    else:
        workers = max(len(os.sched_getaffinity(0)) // 2, 1)
        context = multiprocessing.get_context("spawn")
        with ProcessPoolExecutor(workers, context, max_tasks_per_child=1) as pool:
            for job in [pool.submit(part, name, folder) for part, name in jobs]:
                job.result()
    for name in names:
        for part in (cold, load, disk):
            if part.__name__ in parts:
                part(name, folder)
    if "layers" in parts:
        layers(folder)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--names", nargs="+", default=NAMES, choices=NAMES)
    parser.add_argument("--parts", nargs="+", default=PARTS, choices=PARTS)
    parser.add_argument("--folder", type=Path, help="default: a temporary one, for up to 20 GB")
    args = parser.parse_args()
    print(f"Size {SIZE} on {DEVICE}, {len(os.sched_getaffinity(0))} cores", flush=True)
    with tempfile.TemporaryDirectory() as scratch:
        folder = args.folder or Path(scratch)
        folder.mkdir(exist_ok=True)
        measure(args.parts, args.names, folder)


if __name__ == "__main__":
    main()
