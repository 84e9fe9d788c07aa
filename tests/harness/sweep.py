"""Runs many trials in worker processes, and keeps their verdicts in a file, to resume from."""

import argparse
import gc
import json
import logging
import multiprocessing
import multiprocessing.connection
import os
import resource
import signal
import warnings
import zlib
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

import torch
import torch._dynamo


class Verdict(NamedTuple):
    kind: str
    detail: str = ""


PASSED = Verdict("passed")
FAULTS = ("wrong", "failed", "crashed", "unpinned")

Trials = Iterable[tuple[str, Callable[[], Verdict]]]


def failure(kind: str, error: BaseException) -> Verdict:
    return Verdict(kind, f"{type(error).__name__}: {' '.join(str(error).split())[:400]}")


def parser(description: str | None, name: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--workers", type=int, default=1)
    parser.add_argument("--results", type=Path, default=Path(f"build/{name}.jsonl"))
    parser.add_argument("--again", nargs="*", default=[], help="verdicts to forget first")
    parser.add_argument("--report", action="store_true", help="only sum up what has run")
    return parser


def read(path: Path) -> dict[str, Verdict]:
    lines = path.read_text().splitlines() if path.exists() else []
    return {key: Verdict(*verdict) for key, *verdict in map(json.loads, lines)}


def record(path: Path, key: str, verdict: Verdict) -> None:
    with path.open("a") as file:
        file.write(json.dumps([key, *verdict]) + "\n")


def has_usable_gpu() -> bool:
    """After an assertion in one of eager's kernels, it has none."""
    try:
        torch.cuda.synchronize()
    except RuntimeError:
        return False
    return True


def work(trials: Callable[[argparse.Namespace], Trials], how: argparse.Namespace, share: int):
    warnings.simplefilter("ignore")
    logging.disable(logging.CRITICAL)
    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    torch._C._set_cudnn_allow_tf32(False)  # Importing OpInfo locks the public switch.
    # What Dynamo measures and logs about itself would take a third of the time.
    torch._dynamo.guards.profile_guard_manager = lambda *_: 0.0
    torch._dynamo.utils._scrubbed_inductor_config_for_logging = lambda: None
    torch._dynamo.utils._get_dynamo_config_for_logging = lambda: None
    gc.freeze()
    if how.device == "cpu":  # A trial that asks for too much then fails alone.
        memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        resource.setrlimit(resource.RLIMIT_DATA, [memory // (how.workers + 1)] * 2)
    done = read(how.results)
    for key, trial in trials(how):
        if key in done or zlib.crc32(key.encode()) % how.workers != share:
            continue
        record(how.results, key, Verdict("crashed"))  # It stands if this process dies.
        record(how.results, key, trial())
        if how.device != "cpu" and not has_usable_gpu():
            os.kill(os.getpid(), signal.SIGKILL)  # Another worker takes its place.


def run(
    trials: Callable[[argparse.Namespace], Trials], how: argparse.Namespace, faults=FAULTS
) -> dict[str, Verdict]:
    """Runs the trials that have no verdict yet, prints the faults, and returns all verdicts."""
    if how.again:
        kept = [[key, *v] for key, v in read(how.results).items() if v.kind not in how.again]
        how.results.write_text("".join(json.dumps(line) + "\n" for line in kept))
    how.results.parent.mkdir(parents=True, exist_ok=True)
    running = {}

    def start(share: int) -> None:
        context = multiprocessing.get_context("spawn")
        worker = context.Process(target=work, args=(trials, how, share), daemon=True)
        worker.start()
        running[worker.sentinel] = worker, share

    for share in range(0 if how.report else how.workers):
        start(share)
    while running:
        worker, share = running.pop(multiprocessing.connection.wait(list(running))[0])
        worker.join()
        if worker.exitcode > 0:
            raise SystemExit("a worker failed outside its trials")
        if worker.exitcode < 0:
            start(share)
    verdicts = read(how.results)
    for key, verdict in verdicts.items():
        if verdict.kind in faults:
            print(f"{key}: {verdict.kind}: {verdict.detail}")
    return verdicts
