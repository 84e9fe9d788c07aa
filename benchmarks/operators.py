"""Times PyTorch's OpInfo entries on large inputs, beside eager, to find the slow ones.

A sample of each entry is enlarged to a size and to ten times that. It is compiled for the larger,
and again with dynamic sizes for a hundredth of the smaller. It is slow if it takes over twice
eager's time, plus 0.1 ms for the call, and `explain`'s remarks then follow its times. Stopped, the
sweep resumes.
"""

import argparse
import collections
import contextlib
import fcntl
import functools
import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import flyback
import torch
from torch import Tensor
from torch.testing._internal.opinfo.core import BinaryUfuncInfo, UnaryUfuncInfo
from torch.utils._pytree import tree_leaves

from tests import opinfo
from tests.harness import sweep
from tests.harness.sweep import Verdict

ELEMENTS = {"cpu": 100_000, "cuda": 2_000_000}
LONGEST_MS = 5  # Eager's time at the smaller size, where work grows faster than the tensors.


@contextlib.contextmanager
def turn_on(device: str) -> Iterator[None]:
    """The workers take turns on a GPU, by a lock on this file."""
    with open(__file__) as lock:
        if device != "cpu":
            fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def cpu_milliseconds(call: Callable[[], Any]) -> float:
    """There is one thread, whose own time counts."""
    start = time.process_time()
    call()
    return 1e3 * (time.process_time() - start)


def gpu_milliseconds(call: Callable[[], Any]) -> float:
    """The call is queued behind a wait, so the host's time counts only where the GPU needs it."""
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda._sleep(1_000_000)
    start.record()
    call()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end))


def milliseconds(function: Callable[..., Any], tensors: list[Tensor]) -> float:
    """The least of up to a dozen calls. After a compilation, the first six or so are slow."""
    device, call = tensors[0].device.type, functools.partial(function, *tensors)
    timed = cpu_milliseconds if device == "cpu" else gpu_milliseconds
    call()
    with turn_on(device):
        times = [timed(call)]
        while len(times) < 12 and sum(times) < 30:
            times.append(timed(call))
    return min(times)


@dataclass
class Problem:
    """A sample, in which the axes that have one of `sizes` grow by a factor."""

    function: Callable[..., Any]
    tensors: tuple[Tensor, ...]
    sizes: set[int]
    spreads_indices: bool

    def inputs(self, factor: float, device: str) -> list[Tensor]:
        def grown(like: Tensor) -> Tensor:
            shape = [round(n * factor) if n in self.sizes else n for n in like.shape]
            if shape == [*like.shape] or like.numel() == 0:
                return like.to(device) if like.numel() else like.new_empty(shape, device=device)
            new = like.new_empty(shape, device=device)
            if like.dtype == torch.bool or like.is_complex():
                return new.random_(2) if like.dtype == torch.bool else new.normal_()
            low, high = (bound.item() for bound in like.nan_to_num(0, 0, 0).aminmax())
            if like.is_floating_point():
                return new.uniform_(low, high)
            return new.random_(int(low), int((high + 1) * (factor if self.spreads_indices else 1)))

        return [grown(tensor) for tensor in self.tensors]

    def elements(self, factor: float) -> int:
        """Of the largest operand or result. On the CPU, a bad index is a harmless error."""
        inputs = self.inputs(factor, "cpu")
        leaves = tree_leaves([inputs, self.function(*inputs)])
        return max(leaf.numel() for leaf in leaves if isinstance(leaf, Tensor))

    def factors(self, device: str) -> list[float]:
        """For a hundredth of the size, the size, and ten times that."""
        power = max(math.log2(self.elements(4) / self.elements(2)), 1)
        size, factor_for = (
            ELEMENTS[device] / 64,
            lambda n: 2 * (n / self.elements(2)) ** (1 / power),
        )
        while size < ELEMENTS[device]:
            if milliseconds(self.function, self.inputs(factor_for(size), device)) > LONGEST_MS / 4:
                break
            size *= 4
        return [max(factor_for(size * times), 1) for times in (0.01, 1, 10)]


def problems(name: str) -> Iterator[Problem]:
    """One for each sample that can grow, from those with the most elements."""
    samples = opinfo.samples(name, "float32", "cpu") or opinfo.samples(name, "int64", "cpu")
    calls = [opinfo.as_function(opinfo.ENTRIES[name], sample) for _, sample in samples[:40]]
    calls = [call for call in calls if call[1] and all(t.layout == torch.strided for t in call[1])]
    for function, tensors in sorted(calls, key=lambda call: -call[1][0].numel()):
        sizes = sorted({n for n in tensors[0].shape if n > 1}, reverse=True)
        ways = [{*sizes}, *({n} for n in sizes)]
        for way in (
            Problem(function, tensors, s, spreads) for s in ways for spreads in (True, False)
        ):
            with contextlib.suppress(Exception):
                # Odd factors show where sizes must divide each other, as with groups.
                if way.elements(4) > way.elements(2) and all(map(way.elements, (2.3, 2.7, 3.5))):
                    yield way
                    break


def trial(name: str, device: str, dynamic: bool) -> Verdict:
    problem = next(problems(name), None)
    if problem is None:
        return Verdict("cannot grow")
    torch.compiler.reset()
    options: dict[str, Any] = {"fallback": False, "tune": False}
    fast = torch.compile(
        problem.function, backend="flyback", fullgraph=True, dynamic=dynamic, options=options
    )
    figures, is_slow = [], False
    try:
        tiny, *factors = problem.factors(device)
        if dynamic:
            fast(*problem.inputs(tiny, device))
        for factor in factors if dynamic else factors[1:]:
            inputs = problem.inputs(factor, device)
            own, eager = milliseconds(fast, inputs), milliseconds(problem.function, inputs)
            is_slow |= own > 2 * eager + 0.1
            figures.append(f"{[*inputs[0].shape]} {own:.3g} ms (eager {eager:.3g})")
            if own > 200:
                break
        if is_slow:
            costs = flyback.explain(fast, *inputs).json()["costs"]
            figures += [cost["message"] for cost in costs] or ["no remark"]
    except Exception as error:
        return sweep.failure("refused", error)
    return Verdict("slow" if is_slow else "passed", ", ".join(figures))


def trials(how: argparse.Namespace) -> sweep.Trials:
    """Elementwise operators come last."""
    is_elementwise = lambda n: isinstance(opinfo.ENTRIES[n], UnaryUfuncInfo | BinaryUfuncInfo)  # noqa: E731
    for name in how.only or sorted(opinfo.ENTRIES, key=is_elementwise):
        for sizes in how.sizes:
            run = functools.partial(trial, name, how.device, sizes == "dynamic")
            yield f"{how.device} {sizes} {name}", run


def main() -> None:
    parser, sizes = sweep.parser(__doc__, "operators"), ["static", "dynamic"]
    parser.add_argument("--only", nargs="+", choices=opinfo.ENTRIES, metavar="ENTRY")
    parser.add_argument("--sizes", nargs="+", choices=sizes, default=sizes)
    verdicts = sweep.run(trials, parser.parse_args(), faults=("slow", "crashed"))
    print(dict(collections.Counter(verdict.kind for verdict in verdicts.values())))


if __name__ == "__main__":
    main()
