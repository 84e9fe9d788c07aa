"""Compares Flyback with eager on seeded random programs, and shrinks those that differ.

A program mixes views, in-place writes, reductions, indexing and dtypes. Its values are small whole
numbers, which every dtype holds exactly, so that comparisons and rounding cannot hide or fake a
fault. Even seeds go through torch.compile, odd ones through a .pt2 file. Stopped, it resumes.
"""

import argparse
import collections
import dataclasses
import functools
import random
import re
import sys

import torch
import torch.nn.functional as F
from torch import Tensor

from . import comparison, sweep
from .sweep import Verdict

DTYPES = [
    *("bool", "uint8", "int8", "int16", "int32", "int64", "int64"),
    *("float16", "bfloat16", "float32", "float32", "float32", "float64"),
]
LARGEST = 128  # Of any float. Sums up to twice this are still whole in bfloat16.
MOST_ELEMENTS = 40_000

# {x} is a tensor, {y} and {z} are others, {d} and {e} are axes of {x}, {k} is 1 to 3, {i} is a
# small index, {c} a small number, {t} a dtype and {b} a bool. What eager refuses is drawn again.
VIEWS = """
{x}.transpose({d}, {e})
{x}.movedim({d}, {e})
{x}.unsqueeze({d})
{x}.select({d}, {i})
{x}[{k}:]
{x}[..., :-{k}]
{x}[..., {i}::{k}]
{x}[:, {i}:{i2}]
{x}.narrow({d}, {i}, {k})
{x}.flatten()
{x}.flatten({d})
{x}.reshape(-1, {x}.shape[{d}])
{x}.reshape({x}.shape[{d}], -1)
{x}.reshape({y}.shape)
{x}.unflatten({d}, ({k}, -1))
{x}.unsqueeze({d}).expand_as({y})
{x}.expand({k}, *{x}.shape)
{x}.diagonal({i}, {d}, {e})
{x}.unfold({d}, {k}, {k2})
{x}.chunk(2, {d})[{i}]
{x}.contiguous()
{x}.to({t})
{x}.to({t})
"""
WRITES = """
{x}.add_({y})
{x}.mul_({c})
{x}.sub_({y}, alpha={k})
{x}.copy_({y})
{x}.copy_({x}.flip({d}))
{x}.fill_({k})
{x}.neg_()
{x}.clamp_(-{k}, {k2})
{x}.masked_fill_({y} > {c}, {k})
{x}[{k}:].copy_({x}[:-{k}].clone())
{x}.select({d}, {i}).copy_({y})
{x}[..., {i}::2].add_({k})
{x}.cumsum_({d})
{x}.tril_({i})
{x}.index_fill_({d}, {index}, {k})
{x}.index_add_({d}, {index}, {x}.index_select({d}, {index}))
{x}.index_put_(({y} > {c},), {z}.flatten()[0].to({x}.dtype).clone())
{x}.index_put_(({y}.long() % {x}.shape[0],), {z}.to({x}.dtype, copy=True), True)
{x}.scatter_({d}, {y}.long() % {x}.shape[{d}], {k})
"""
ELEMENTWISE = """
{x} + {y}
{x} - {y}
{x} * {y}
{x} * {c} + {y}
{x} + {x}.shape[{d}]
{x} // {k}
{x} % -{k}
{x}.div({y}.abs().clamp(1, 9), rounding_mode="trunc")
torch.maximum({x}, {y})
torch.where({x} > {y}, {z}, {c})
{x} <= {y}
{x} == {c}
{x} & {y}
{x} ^ {y}
~{x}
{x} >> {k}
{x}.abs()
{x}.relu()
{x}.sign()
{x}.clone()
({x} / 2).round()
{x} + torch.arange({x}.shape[-1], device={x}.device)
torch.full_like({x}, {k})
"""
REDUCTIONS = """
{x}.sum({d}, {b})
{x}.sum(({d}, {e}), {b})
{x}.sum()
{x}.amax({d}, {b})
{x} - {x}.amin({d}, True)
{x}.argmax({d}, {b})
{x}.argmin()
{x}.max({d}, {b})[{bit}]
{x}.any({d}, {b})
{x}.cumsum({d})
{x}.cummax({d})[{bit}]
{x}.sort(dim={d}, descending={b}, stable=True)[{bit}]
{x}.topk({k}, {d})[0]
{x} @ {y}.to({x}.dtype)
{x} @ {y}.to({x}.dtype).mT
F.linear({x}.sign(), {y}.to({x}.dtype).sign())
F.conv1d({x}.float().sign(), {y}.float().sign(), stride={k}, padding={k2})
F.max_pool1d({x}.float(), {k}, {k2}, ceil_mode={b})
"""
INDEXING = """
torch.cat([{x}, {y}], {d})
torch.cat([{x}, {y}, {x}, {z}, {y}], {d})
torch.stack([{x}, {y}], {d})
F.pad({x}, ({i}, {i2}), value={k})
{x}.flip({d})
{x}.roll({i}, {d})
{x}.repeat_interleave({k}, {d})
{x}.tile({k}, {k2})
{x}.triu({i})
{x}.index_select({d}, {index})
{x}[torch.atleast_1d({y}).long() % {x}.shape[0] - {x}.shape[0]]
{x}[..., torch.atleast_1d({y}).long() % {x}.shape[-1]]
{x}.gather({d}, {y}.long() % {x}.shape[{d}])
{x}.scatter_add({d}, {y}.long() % {x}.shape[{d}], {z}.to({x}.dtype))
{x}.scatter_reduce({d}, {y}.long() % {x}.shape[{d}], {z}.to({x}.dtype), "amax")
{x}.masked_scatter({y} > {c}, {z}.to({x}.dtype))
{x}[torch.atleast_1d({y}) > {c}].sum(0)
"""
# These round, so their results are only returned.
ENDINGS = """
{x}.float().softmax({d})
{x}.float().mean({d}, {b}) * {y}
{x}.double().var({d}, correction=0)
F.layer_norm({x}.float(), {x}.shape[-1:], eps=1.0)
({x}.float() / 8).tanh() + {y}
"""
KINDS = {VIEWS: 6, WRITES: 4, ELEMENTWISE: 6, REDUCTIONS: 4, INDEXING: 4, ENDINGS: 1}
LAYOUTS = ["", "", "", "transposed", "strided", "offset"]


@dataclasses.dataclass(frozen=True)
class Input:
    shape: tuple[int | str, ...]
    dtype: str
    layout: str

    def make(self, sizes: dict[str, int], generator: torch.Generator) -> Tensor:
        shape = [sizes.get(size, size) for size in self.shape]
        room = {"transposed": shape[::-1], "strided": [*shape, 2], "offset": [2, *shape]}
        low, high = {"bool": (0, 2), "uint8": (0, 7)}.get(self.dtype, (-4, 5))
        whole = torch.randint(low, high, room.get(self.layout, shape), generator=generator)
        whole = whole.to(getattr(torch, self.dtype))
        if self.layout == "transposed":
            return whole.permute(list(range(len(shape)))[::-1])
        return whole[..., 0] if self.layout == "strided" else whole[1] if self.layout else whole


@dataclasses.dataclass(frozen=True)
class Program:
    seed: int
    inputs: dict[str, Input]
    sizes: list[dict[str, int]]  # One for each call.
    lines: tuple[str, ...] = ()
    results: tuple[str, ...] = ()

    def calls(self) -> list[tuple[Tensor, ...]]:
        return [
            tuple(
                spec.make(sizes, torch.Generator().manual_seed(self.seed * 8 + int(name[1:])))
                for name, spec in self.inputs.items()
            )
            for sizes in self.sizes
        ]

    def source(self) -> str:
        lines = [*self.lines, f"return [{', '.join(self.results)}]"]
        return "\n    ".join([f"def program({', '.join(self.inputs)}):", *lines])

    def __str__(self) -> str:
        return f"{self.inputs} {self.sizes}\n{self.source()}"

    def judge(self, device: str) -> Verdict:
        scope = {"torch": torch, "F": F}
        exec(self.source(), scope)
        route = list(comparison.ROUTES)[self.seed % 2]
        return comparison.judge(scope["program"], self.calls(), route, device, eager_device="cpu")


def overlaps(tensor: Tensor) -> bool:
    places = torch.arange(tensor.untyped_storage().nbytes())
    return places.as_strided(tensor.shape, tensor.stride()).unique().numel() < tensor.numel()


def is_sound(line: str, scope: dict, may_round: bool) -> bool:
    """Runs the line in eager, and says whether its meaning is defined and its values are exact."""
    if written := re.match(r"(\w+)[.[]", line):
        target, others = scope[written[1]], set(re.findall(r"\b[tv]\d+", line)) - {written[1]}
        memory = [scope[name].untyped_storage().data_ptr() for name in others]
        if overlaps(target) or target.untyped_storage().data_ptr() in memory:
            return False
    try:
        exec(line, scope)
    except (RuntimeError, IndexError, TypeError, ValueError, ZeroDivisionError):
        return False
    value = scope[re.match(r"\w+", line)[0]]
    if value.numel() > MOST_ELEMENTS or value.ndim > 5:
        return False
    return may_round or not value.is_floating_point() or bool((value.abs() <= LARGEST).all())


def scopes_after(program: Program) -> list[dict]:
    scopes = [dict(zip(program.inputs, call, strict=True)) for call in program.calls()]
    for scope in scopes:
        scope.update(torch=torch, F=F)
        exec("\n".join(program.lines), scope)
    return scopes


def draw_line(draw: random.Random, template: str, names: list[str], scope: dict) -> str:
    x = draw.choice(names[-3:] if draw.random() < 0.6 else names)
    axes = range(-scope[x].ndim, max(scope[x].ndim, 1))
    y, z, d = draw.choice(names), draw.choice(names), draw.choice(axes)
    return template.format(
        **{"x": x, "y": y, "z": z, "d": d, "e": draw.choice(axes)},
        **{name: draw.randint(1, 3) for name in ("k", "k2")},
        **{name: draw.randint(-2, 2) for name in ("i", "i2")},
        c=draw.choice([-2, -1, 0, 1, 2, 3, 2.0]),
        t=f"torch.{draw.choice(DTYPES)}",
        b=draw.choice([True, False]),
        bit=draw.randint(0, 1),
        index=f"{y}.flatten()[:7].long() % {x}.shape[{d}]",
    )


def generate(seed: int) -> Program:
    draw = random.Random(seed)
    lengths = [2, 3, 4, 5, 6, 8, 9, 16, 33, 70]
    calls = 3 if draw.random() < 0.25 else 1  # With several calls, the sizes are dynamic.
    sizes = [dict(zip("nm", draw.sample(lengths, 2), strict=True)) for _ in range(calls)]
    axes = ["n", "n", "m", "m", 1, draw.choice([2, 3, 4])]
    inputs = {
        f"t{i}": Input(
            tuple(draw.sample(axes, draw.choice([0, 1, 1, 2, 2, 2, 2, 3, 3]) or int(i == 0))),
            draw.choice(DTYPES),
            draw.choice(LAYOUTS),
        )
        for i in range(draw.randint(1, 4))
    }
    program, names, endings = Program(seed, inputs, sizes), list(inputs), []
    scopes = scopes_after(program)
    for number in range(draw.choice([3, 3, 4, 4, 4, 5, 5, 6, 8, 14])):
        (kind,) = draw.choices(list(KINDS), list(KINDS.values()))
        template = draw.choice(kind.strip().splitlines())
        for _ in range(8):
            line = draw_line(draw, template, names, scopes[0])
            line = line if kind is WRITES else f"v{number} = {line}"
            is_kept = all(is_sound(line, scope, kind is ENDINGS) for scope in scopes)
            # Most of what follows an empty tensor would be empty too.
            if is_kept and (kind is WRITES or scopes[0][f"v{number}"].numel() or seed % 7 == 0):
                program = dataclasses.replace(program, lines=(*program.lines, line))
                if kind is not WRITES:
                    (endings if kind is ENDINGS else names).append(f"v{number}")
                break
            if kind is WRITES:
                scopes = scopes_after(program)
    made, text = names[len(inputs) :] + endings, "\n".join(program.lines)
    is_unused = {name: len(re.findall(rf"\b{name}\b", text)) == 1 for name in made}
    results = [name for name in made if is_unused[name] or draw.random() < 0.15]
    return dataclasses.replace(program, results=tuple(results or inputs))


def simpler(program: Program):
    def without(items, i):
        return items[:i] + items[i + 1 :]

    for i, line in reversed(list(enumerate(program.lines))):
        name, _, value = line.partition(" = ")
        rest = "\n".join(program.lines[i + 1 :])
        if not value or not re.search(rf"\b{name}\b", rest):
            lines, results = without(program.lines, i), set(program.results) - {name}
            if name in program.results:
                yield dataclasses.replace(program, lines=lines, results=tuple(sorted(results)))
                results |= set(re.findall(r"\bv\d+", value))
            yield dataclasses.replace(program, lines=lines, results=tuple(sorted(results)))
    for i in range(len(program.results)):
        yield dataclasses.replace(program, results=without(program.results, i))


def shrink(program: Program, kind: str, device: str) -> Program:
    """Leaves out lines and results for as long as the verdict stays of this kind."""
    smaller = next((p for p in simpler(program) if p.judge(device).kind == kind), None)
    return program if smaller is None else shrink(smaller, kind, device)


def trial(seed: int, device: str) -> Verdict:
    program = generate(seed)
    verdict = program.judge(device)
    if verdict.kind in ("untraced", "mistraced") and len(program.sizes) > 1:
        # Mostly, what the export assumed of the first call's sizes does not hold for the others.
        program = dataclasses.replace(program, sizes=program.sizes[:1])
        verdict = program.judge(device)
    if verdict.kind not in (*sweep.FAULTS, "refused"):
        return verdict
    program = shrink(program, verdict.kind, device)
    return Verdict(verdict.kind, f"{program.judge(device).detail}\n{program}")


def trials(how: argparse.Namespace) -> sweep.Trials:
    for seed in range(how.first, how.first + how.count):
        yield f"{how.device} {seed}", functools.partial(trial, seed, how.device)


def main() -> int:
    parser = sweep.parser(__doc__, "random_programs")
    parser.add_argument("--first", type=int, default=0, help="seed")
    parser.add_argument("--count", type=int, default=10_000)
    verdicts = sweep.run(trials, parser.parse_args(), (*sweep.FAULTS, "refused"))
    kinds = collections.Counter(verdict.kind for verdict in verdicts.values())
    print(", ".join(f"{count} {kind}" for kind, count in kinds.most_common()))
    return int(bool(kinds.keys() - {"passed", "untraced", "mistraced"}))


if __name__ == "__main__":
    sys.exit(main())
