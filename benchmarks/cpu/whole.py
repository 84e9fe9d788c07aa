"""The four workloads, beside PyTorch's routes in one process."""

import functools
from collections.abc import Sequence
from typing import Any

import flyback
import torch
import torch._inductor.config as inductor_config
import torch.fx.experimental._config as symbolic_config

from workloads import build
from workloads.judge import Judge
from workloads.measure import ENGINES

from ..workloads import has_variant
from .timing import Table, compiled, in_turns

ROUTES = "eager", "Inductor", "eager on bf16", "Inductor on bf16", "frozen Inductor on bf16"


def pytorch_routes(name: str, model: Any, call: Sequence[Any], dynamic: bool) -> dict[str, Any]:
    """A workload with no bf16 variant is frozen as it is."""

    def inductor(own: Any, inputs: Sequence[Any], engine: str) -> Any:
        with inductor_config.patch(freezing=engine == "inductor-frozen"):
            fast = torch.compile(own, fullgraph=True, dynamic=dynamic, **ENGINES[engine])
            fast(*inputs)
        return functools.partial(fast, *inputs)

    routes = {
        "eager": functools.partial(model, *call),
        "Inductor": inductor(model, call, "inductor"),
    }
    if has_variant(name, "bf16"):
        model, (call, *_) = build(name, "small", variant="bf16")
        routes["eager on bf16"] = functools.partial(model, *call)
        routes["Inductor on bf16"] = inductor(model, call, "inductor")
    return routes | {"frozen Inductor on bf16": inductor(model, call, "inductor-frozen")}


def measure(name: str, table: Table) -> str:
    """Adds a row. For `llama`, it returns a note on how fast that reads memory."""
    torch.compiler.reset()
    model, calls = build(name, "small")
    dynamic = name == "local_attention"
    fast, judge = compiled(model, dynamic), Judge(name, model, calls)
    judge.examine(fast)
    routes = pytorch_routes(name, model, calls[0], dynamic)
    times = in_turns(routes | {"Flyback": lambda: fast(*calls[0])}, rounds=5, burst=0.3)
    ours, correct = times.pop("Flyback"), judge.verdict()["correct"]
    ratio = min(time.median for time in times.values()) / ours.median
    cells = (times.get(route, "") for route in ROUTES)
    table.is_correct &= correct
    table.row(f"`{name}`", *cells, ours, f"{ratio:.2f}", "yes" if correct else "no")
    if name != "llama":
        return ""
    report = flyback.bench(fast, *calls[0]).json()
    streamed = sum(kernel["bytes"] for kernel in report["kernels"] if kernel["flops"])
    rate, limit = streamed / ours.median / 1e6, report["roofline"]["bytes_per_second"] / 1e9
    return (
        f"\n`llama` reads {streamed / 1e6:.0f} MB of weights and KV cache at {rate:.1f} GB/s."
        f" A read loop gets {limit:.1f} GB/s."
    )


def report(names: Sequence[str]) -> Table:
    symbolic_config.use_duck_shape = False
    table = Table("workload, ms: median (least)", *ROUTES, "Flyback", "times as fast", "correct")
    if notes := "".join([measure(name, table) for name in names]):
        table.line(notes)
    return table
