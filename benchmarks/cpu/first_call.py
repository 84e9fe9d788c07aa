"""First calls with empty caches, each in a process of its own."""

import multiprocessing
import os
import tempfile
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor

import torch
import torch.fx.experimental._config as symbolic_config

from workloads import build
from workloads.measure import ENGINES

from .timing import Table, clock


@torch.no_grad()
def seconds(name: str, engine: str) -> float:
    """How much longer the first call takes than the second."""
    with tempfile.TemporaryDirectory() as scratch:
        for tool in ("TORCHINDUCTOR", "FLYBACK"):
            os.environ[f"{tool}_CACHE_DIR"] = os.path.join(scratch, tool.lower())
        os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = str(torch.get_num_threads())
        model, calls = build(name, "small")
        symbolic_config.use_duck_shape = False
        dynamic = name == "local_attention"
        fast = torch.compile(model, fullgraph=True, dynamic=dynamic, **ENGINES[engine])
        start = clock()
        fast(*calls[0])
        middle = clock()
        fast(*calls[1])
        return 2 * middle - start - clock()


def report(names: Sequence[str]) -> Table:
    table = Table("workload", "tracing, s", "Inductor, s", "Flyback, s", "share, without tracing")
    for name in names:
        with ProcessPoolExecutor(
            1, multiprocessing.get_context("spawn"), max_tasks_per_child=1
        ) as p:
            tracing, theirs, ours = p.map(
                seconds, [name] * 3, ["trace-only", "inductor", "flyback"]
            )
        share = (ours - tracing) / (theirs - tracing)
        table.row(f"`{name}`", f"{tracing:.1f}", f"{theirs:.1f}", f"{ours:.1f}", f"{share:.0%}")
    return table
