"""Timings that take turns, so that all meet the same noise."""

import os
import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch


def clock() -> float:
    """On one thread, the processor time of this process and its children, which other work on the
    machine hardly changes."""
    if torch.get_num_threads() > 1:
        return time.perf_counter()
    return time.process_time() + (used := os.times()).children_user + used.children_system


class Time(NamedTuple):
    """Milliseconds a call."""

    median: float
    least: float

    def __str__(self) -> str:
        return (
            f"{self.median:.3g} ({self.least:.3g})" if self.median < 999 else f"{self.median:.0f}"
        )


def in_turns(
    calls: Mapping[str, Callable[[], Any]], rounds: int = 7, burst: float = 0.2, rest: float = 0
) -> dict[str, Time]:
    """Each turn makes calls for `burst` seconds. `rest` lets the last one's threads sleep."""
    times: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(rounds):
        for name, call in calls.items():
            time.sleep(rest)
            end = (last := clock()) + burst
            while last < end:
                call()
                times[name].append((now := clock()) - last)
                last = now
    return {name: Time(1e3 * statistics.median(own), 1e3 * min(own)) for name, own in times.items()}


def compiled(model: Any, dynamic: bool = False) -> Any:
    options: dict[str, Any] = {"fallback": False, "freeze": True}
    return torch.compile(model, backend="flyback", fullgraph=True, dynamic=dynamic, options=options)


class Table:
    """Markdown, which is printed as it grows."""

    def __init__(self, *heading: str) -> None:
        self.text, self.is_correct = "", True
        self.row(*heading)
        self.row(*["---"] * len(heading))

    def line(self, line: str) -> None:
        print(line, flush=True)
        self.text += f"{line}\n"

    def row(self, *cells: object) -> None:
        self.line(f"| {' | '.join(map(str, cells))} |")
