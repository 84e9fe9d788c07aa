"""Runs PyTorch's OpInfo samples through both routes, and compares the results with eager's.

It runs every float32 sample, and three of each entry in bfloat16 and int64. Stopped, it resumes.
"""

import argparse
import collections
import contextlib
import copy
import functools
import random
import sys
from pathlib import Path

import torch
from torch import Tensor
from torch.testing._internal import common_methods_invocations as invocations
from torch.utils._pytree import tree_leaves

from .harness import comparison, sweep
from .harness.sweep import PASSED, Verdict

ENTRIES = {entry.full_name: entry for entry in invocations.op_db}
MOST_SAMPLES = {"float32": None, "bfloat16": 3, "int64": 3}
UNDEFINED_VALUES = {
    *("empty", "empty_like", "empty_permuted", "empty_strided"),
    *("new_empty", "new_empty_strided"),
}
# Which of several equal elements these point to is not defined.
ANY_OF_EQUALS = {"topk", "kthvalue", "median", "nanmedian", "mode", "sort"}

# OpInfo seeds inside the operator's call, where PyTorch cannot trace that.
invocations.wrapper_set_seed = lambda op, *args, **kwargs: op(*args, **kwargs)


def plain(result):
    """A .pt2 file cannot name the classes in `torch.return_types`."""
    return tuple(result) if isinstance(result, tuple) else result


def as_function(entry, sample):
    """The operator as a function of the sample's tensors alone, and those tensors."""
    scope, tensors = {"op": entry.op, "plain": plain}, []

    def spelled(value):
        if isinstance(value, Tensor):
            tensors.append(value)
            return f"t{len(tensors) - 1}"
        if any(isinstance(leaf, Tensor) for leaf in tree_leaves(value)):
            items = "".join(f"{spelled(item)}, " for item in value)
            return f"[{items}]" if isinstance(value, list) else f"({items})"
        scope[name := f"c{len(scope)}"] = value
        return name

    words = [spelled(value) for value in (sample.input, *sample.args)]
    words += [f"{key}={spelled(value)}" for key, value in sample.kwargs.items()]
    names = ", ".join(f"t{i}" for i in range(len(tensors)))
    return eval(f"lambda {names}: plain(op({', '.join(words)}))", scope), tuple(tensors)


def settle_ties(found, wanted):
    """Any indices will do that point to the values found."""
    if len(found) != 3:
        return found
    values, indices, source = found
    for axis in range(source.ndim):
        with contextlib.suppress(RuntimeError):  # Along another axis than the operator's.
            shape = [*source.shape[:axis], -1, *source.shape[axis + 1 :]]
            picked = source.cpu().gather(axis, indices.cpu().reshape(shape))
            if torch.equal(picked.reshape(values.shape), values.cpu()):
                return [values, wanted[1], source]
    return found


def draws_numbers(function, tensors, device: str) -> bool:
    generator = torch.default_generator if device == "cpu" else torch.cuda.default_generators[0]
    before = generator.get_state()
    with contextlib.suppress(Exception):
        function(*copy.deepcopy(tensors))
    return not torch.equal(generator.get_state(), before)


def trial(entry, sample, route: str, device: str) -> Verdict:
    function, tensors = as_function(entry, sample)
    judge = functools.partial(
        comparison.judge, function, [tensors], route, device, subject=entry.full_name
    )
    if entry.name in UNDEFINED_VALUES or draws_numbers(function, tensors, device):
        verdict = judge(settle=lambda found, wanted: wanted)
        return Verdict("random") if verdict == PASSED else verdict
    may_tie = entry.name in ANY_OF_EQUALS and not sample.kwargs.get("stable")
    return judge(settle=settle_ties if may_tie else None)


@functools.cache
def samples(name: str, dtype: str, device: str) -> list:
    """With their numbers, in a seeded order."""
    if not ENTRIES[name].supports_dtype(getattr(torch, dtype), device):
        return []
    torch.manual_seed(0)
    random.seed(0)
    every = ENTRIES[name].sample_inputs(device, getattr(torch, dtype), set_seed=False)
    numbered = list(enumerate(every))
    random.Random(name).shuffle(numbered)
    return numbered[: MOST_SAMPLES[dtype]]


def trials(how: argparse.Namespace) -> sweep.Trials:
    """The first samples of every entry, and then the rest, from the entry that has fewest."""
    names = how.only or random.Random(how.seed).sample(list(ENTRIES), how.entries)
    chosen = [
        (turn if turn < 3 else len(samples(name, dtype, how.device)), name, dtype, number, sample)
        for name in names
        for dtype in how.dtypes
        for turn, (number, sample) in enumerate(samples(name, dtype, how.device)[: how.samples])
    ]
    for _, name, dtype, number, sample in sorted(chosen, key=lambda item: item[0]):
        for route in how.routes:
            key = f"{how.device} {route} {dtype} {name} {number}"
            yield key, functools.partial(trial, ENTRIES[name], sample, route, how.device)


def outcomes(verdicts: dict[str, Verdict], device: str) -> dict[tuple[str, str, str], str]:
    """One word for each entry, route and dtype."""
    kinds = collections.defaultdict(list)
    for key, verdict in verdicts.items():
        on, route, dtype, name, _ = key.split()
        if on == device:
            kinds[name, route, dtype].append(verdict.kind)

    def word(found: list[str], expected: int) -> str:
        if set(found) & set(sweep.FAULTS):
            return "FAULT"
        if not set(found) & {"passed", "random"}:
            return "no" if "refused" in found else "untraced"
        if set(found) - {"passed", "random"}:
            return "partly"
        return "random" if "random" in found else "yes" if len(found) == expected else "sampled"

    return {
        (name, route, dtype): word(found, len(samples(name, dtype, device)))
        for (name, route, dtype), found in kinds.items()
    }


def tables(verdicts: dict[str, Verdict], device: str) -> tuple[str, str]:
    """How many entries have each outcome, and the outcomes of each entry."""
    words = outcomes(verdicts, device)
    columns = [(route, dtype) for dtype in MOST_SAMPLES for route in comparison.ROUTES]

    def table(title: str, rows: dict[str, list]) -> str:
        head = [[title, *(" ".join(column) for column in columns)], ["---"] * (len(columns) + 1)]
        lines = [*head, *([name, *map(str, cells)] for name, cells in rows.items())]
        return "".join(f"| {' | '.join(line)} |\n" for line in lines)

    counts = collections.Counter((word, *column) for (_, *column), word in words.items())
    ran = collections.Counter(tuple(key.split()[:3]) for key in verdicts)
    totals = {
        word: [counts[word, *column] for column in columns]
        for word in ("yes", "sampled", "random", "partly", "no", "untraced", "FAULT")
        if word in words.values()
    }
    totals["samples run"] = [ran[device, *column] for column in columns]
    names = sorted({name for name, _, _ in words})
    entries = {f"`{n}`": [words.get((n, *column), "") for column in columns] for n in names}
    return table("outcome", totals), table("entry", entries)


def main() -> int:
    parser = sweep.parser(__doc__, "opinfo")
    routes, dtypes = list(comparison.ROUTES), list(MOST_SAMPLES)
    parser.add_argument("--only", nargs="+", choices=ENTRIES, metavar="ENTRY")
    parser.add_argument("--routes", nargs="+", choices=routes, default=routes)
    parser.add_argument("--dtypes", nargs="+", choices=dtypes, default=dtypes)
    parser.add_argument("--entries", type=int, default=len(ENTRIES), help="how many to draw")
    parser.add_argument("--seed", type=int, default=0, help="for drawing the entries")
    parser.add_argument("--samples", type=int, help="at most this many of each entry")
    parser.add_argument("--page", type=Path, help="replace all below its heading 'Results'")
    how = parser.parse_args()
    verdicts = sweep.run(trials, how)
    totals, entries = tables(verdicts, how.device)
    print(totals)
    if how.page:
        start, heading, _ = how.page.read_text().partition("## Results\n")
        source = f"With torch {torch.__version__.partition('+')[0]}, on the device `{how.device}`."
        how.page.write_text(f"{start}{heading}\n{source}\n\n{totals}\n{entries}")
    return int(any(verdict.kind in sweep.FAULTS for verdict in verdicts.values()))


if __name__ == "__main__":
    sys.exit(main())
