"""What Flyback and frozen Inductor gain from all threads."""

import copy
import functools
from typing import Any

import torch

import workloads
import zoo.measure

from .timing import Table, Time, compiled, in_turns


def models() -> dict[str, tuple[Any, Any]]:
    vit, (call, *_) = workloads.build("vit", "small")
    llama, tokens = zoo.ENTRIES["llama-8b-prefill"][1](False)
    return {"vit": (vit, call), "llama-8b-prefill": (llama.eval().requires_grad_(False), tokens)}


def times_on(threads: int, model: Any, args: Any) -> dict[str, Time]:
    """Inductor compiles for a number of threads, so both start anew."""
    torch.set_num_threads(threads)
    torch.compiler.reset()
    inductor = torch.compile(copy.deepcopy(model), dynamic=False, options={"freezing": True})
    routes = {"Inductor": inductor, "Flyback": compiled(model)}
    calls = {name: functools.partial(route, *args) for name, route in routes.items()}
    for call in calls.values():
        call()
    return in_turns(calls, rounds=3, rest=0.05)


def report() -> Table:
    threads = torch.get_num_threads()
    table = Table("model, ms: median (least)", "engine", "1 thread", f"{threads} threads", "gain")
    for name, (model, args) in models().items():
        one, many = times_on(1, model, args), times_on(threads, model, args)
        for engine in one:
            gain = one[engine].median / many[engine].median
            table.row(f"`{name}`", engine, one[engine], many[engine], f"{gain:.1f}")
    return table
