"""Compares Flyback with eager on seeded random programs, and shrinks those that differ.

A program mixes views, in-place writes, reductions, indexing, dtypes, arithmetic on sizes, nested
conditions and state, under names that collide. Its values are small whole numbers, which its dtypes
hold exactly, so that comparisons and rounding cannot hide or fake a fault. Seeds take turns at
torch.compile, a .pt2 file and flyback.export. Most programs have dynamic sizes, and are also called
with sizes of 0, of 1 and of 100 times the example's. All buffers are in guarded memory.

Stopped, it resumes.
"""

import argparse
import collections
import dataclasses
import functools
import math
import random
import re
import sys

import torch
import torch.nn.functional as F
from torch import Tensor

from .cases.check import sharing
from .harness import comparison, routes, sweep
from .harness.guarded_memory import GuardedMemory
from .harness.sweep import Verdict

DTYPES = [
    *("bool", "uint8", "int8", "int16", "int32", "int64", "int64"),
    *("float16", "bfloat16", "float32", "float32", "float32", "float64"),
]
# Sums up to twice these are still whole.
LARGEST = {torch.bfloat16: 128, torch.float16: 1024, torch.float32: 2**16, torch.float64: 2**16}
# What the interpreter runs of a compilation for sm_90.
INTERPRETED = ("graph", "schedule")
MOST_ELEMENTS, MOST_FAR_ELEMENTS = 40_000, 200_000
# For arguments and state alike. Most are also names that PyTorch or Flyback give to other things.
NAMES = ["k", "b_k", "x", "x_0", "seed", "output_0", "literal_0", "add", "s0", "flat_args", "input"]

# {x} is a tensor, {y} and {z} are others, {d} and {e} are axes of {x}, {k} is 1 to 3, {i} is a
# small index, {c} a small number, {t} a dtype and {b} a bool. {n} is a number from NUMBERS, {size}
# and {other} are sizes, and {state} is a buffer. What eager refuses is drawn again.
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
NUMBERS = """
{size} - {k}
{size} // {k}
{size} % ({k} + 1)
{k} - {size}
({k} - {size}) // 2
{size} // -{k}
24 // ({size} - 1)
{other} // {size}
{other} % {size}
({size} + {other}) // 2
{size} * {other} % 7
{size} - {other}
{other}
max({size} - 3, {i})
min({size}, {other})
min({size}, {k})
abs({size} - 4)
({size} + 3) & ~3
{size} >> 1
({size} | {other}) % 5
math.trunc({size} * 0.3)
math.trunc({size} * 0.1 * 3)
math.trunc(({k} - {size}) * 0.7)
math.trunc({size} ** 0.5)
math.ceil({size} / 3)
round({size} / 4)
"""
SIZES = """
{x}[: {n}]
{x}[..., {n} :]
{x}[..., {i} : {n} : {k}]
{x}.flatten()[: {k} + 2]
{x}.select({d}, {n})
{x}.narrow({d}, 0, {n})
{x} + ({n})
{x}.roll({n}, {d})
{x}.tril({n})
{x}.topk({n}, {d})[0]
{x}.diff(dim={d})
{x}.squeeze()
{x}.split({k} + 1, {d})[-1]
F.pad({x}, ({i}, {n}))
F.pad({x}.float()[None], ({k2} - 1, 1), "reflect")
F.pad({x}.float()[None], ({k}, 1), "replicate")
F.interpolate({x}.float().flatten()[None, None], {n})
F.adaptive_max_pool1d({x}.float().flatten()[None], {k})
torch.arange({n}, device={x}.device)
{x} + 1 if ({n}) % 2 else {x} * 2
{x} + 1 if {size} > {k} else {x} * 2
{x} + 1 if {size} == {bit} else {x} + {k}
"""
CONDITIONS = """
{cond}(torch.atleast_1d({x}).float().clone(memory_format=torch.contiguous_format))
"""
# In a branch, `a` is the operand.
TESTS = """
a.sum() > {c}
a.amax() < {k}
a.shape[{d}] > {k} + 2
a.shape[{d}] % 2 == 0
"""
BRANCHES = """
a + {k}
a.flip({d}) * 2
a.cumsum({d})
a - a.sum({d}, True)
a * a.shape[{d}]
a + torch.tensor([{c}], device=a.device)
{cond}(a)
{cond}(a - {k})
"""
# The state's values stay small, however many calls there are.
STATE_WRITES = """
{state}.add_({x}.long().sum()).remainder_(5)
{state}[: {n}].neg_()
{state}.copy_({state}.roll({k}, 0))
{state}.index_fill_(0, {x}.flatten()[:2].long() % 8, {k})
{state}[{x}.shape[{d}] % 8].fill_({k})
"""
STATE_READS = """
{x}.float() + {state}.sum()
{state}[: {x}.shape[{d}]] * 2
{state}[{x}.flatten()[:3].long() % 8]
"""
# These round, so their results are only returned.
ENDINGS = """
{x}.float().softmax({d})
{x}.float().mean({d}, {b}) * {y}
{x}.double().var({d}, correction=0)
F.layer_norm({x}.float(), {x}.shape[-1:], eps=1.0)
({x}.float() / 8).tanh() + {y}
"""
KINDS = {VIEWS: 12, WRITES: 8, ELEMENTWISE: 10, REDUCTIONS: 8, INDEXING: 8, ENDINGS: 2}
KINDS |= {SIZES: 12, CONDITIONS: 1, STATE_WRITES: 3, STATE_READS: 2}
FAULTS = (*sweep.FAULTS, "refused")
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


def cond(test, then, otherwise, operand):
    """Outside a trace, `torch.cond` would compile its branches."""
    if torch.compiler.is_compiling():
        return torch.cond(test, then, otherwise, (operand,))
    return then(operand) if test else otherwise(operand)


GLOBALS = {"torch": torch, "F": F, "math": math, "cond": cond}


@dataclasses.dataclass(frozen=True)
class Program:
    seed: int
    inputs: dict[str, Input]
    arguments: tuple[str, ...]  # The names under which it takes its inputs.
    state: tuple[str, ...]
    sizes: tuple[dict[str, int], ...]  # One for each call.
    invalid_sizes: tuple[dict[str, int], ...] = ()  # Eager raises an error for these.
    lines: tuple[str, ...] = ()
    results: tuple[str, ...] = ()

    @property
    def route(self) -> str:
        return list(routes.BUILDERS)[self.seed % len(routes.BUILDERS)]

    def call(self, sizes: dict[str, int]) -> tuple[Tensor, ...]:
        return tuple(
            spec.make(sizes, torch.Generator().manual_seed(self.seed * 8 + int(name[1:])))
            for name, spec in self.inputs.items()
        )

    def source(self) -> str:
        names = ", ".join(self.arguments)
        lines = [f"{', '.join(self.inputs)} = {names}", *self.lines]
        lines.append(f"return [{', '.join(self.results)}]")
        return "\n    ".join([f"def forward(self, {names}):", *lines])

    def model(self) -> torch.nn.Module:
        exec(self.source(), scope := dict(GLOBALS))
        model = type("Model", (torch.nn.Module,), {"forward": scope["forward"]})()
        for name, dtype in zip(self.state, (torch.float32, torch.int64), strict=False):
            model.register_buffer(name, (torch.arange(24).view(8, 3) % 5).to(dtype))
        return model

    def __str__(self) -> str:
        return f"{self.route} {self.inputs} {self.sizes} {self.invalid_sizes}\n{self.source()}"

    def judge(self, device: str) -> Verdict:
        """The device may also be one of `INTERPRETED`."""
        draw = random.Random(self.seed)
        interpret, route = (device, "compile") if device in INTERPRETED else ("", self.route)
        device = "cpu" if interpret else device
        setup = routes.Setup(
            GuardedMemory(device, self.seed),
            arena=draw.random() < 0.2,
            automatic=draw.random() < 0.3,
            names_sizes=draw.random() < 0.4,
            interpret=interpret,
        )
        calls, invalid = (list(map(self.call, sizes)) for sizes in (self.sizes, self.invalid_sizes))
        how = {"setup": setup, "invalid": invalid, "subject": self.source()}
        return comparison.judge(self.model(), calls, route, device, "cpu", **how)


def overlaps(tensor: Tensor) -> bool:
    if tensor.is_contiguous():
        return False
    places = torch.arange(tensor.untyped_storage().nbytes() // tensor.itemsize)
    return places.as_strided(tensor.shape, tensor.stride()).unique().numel() < tensor.numel()


ERRORS = (RuntimeError, IndexError, TypeError, ValueError, ZeroDivisionError)


def is_sound(line: str, scope: dict, most_elements: int) -> bool:
    """Runs the line in eager, and says whether its meaning is defined and its values are exact."""
    name = re.match(r"\w+", line)[0]
    if name != "self" and " = " not in line:
        target, others = scope[name], set(re.findall(r"\b[tv]\d+", line)) - {name}
        memory = [scope[other].untyped_storage().data_ptr() for other in others]
        if overlaps(target) or target.untyped_storage().data_ptr() in memory:
            return False
    exec(line, scope)
    if name == "self":
        return True
    value = scope[name]
    if value.numel() > most_elements or value.ndim > 5:
        return False
    may_round = name.startswith("r") or not value.is_floating_point()
    return may_round or bool((value.abs() <= LARGEST[value.dtype]).all())


def fresh_scope(program: Program, sizes: dict[str, int]) -> dict:
    inputs = dict(zip(program.inputs, program.call(sizes), strict=True))
    return GLOBALS | inputs | {"self": dataclasses.replace(program, lines=()).model()}


def scope_after(program: Program, sizes: dict[str, int]) -> dict:
    exec("\n".join(program.lines), scope := fresh_scope(program, sizes))
    return scope


def aliases(scope: dict) -> list[int]:
    """Empty tensors count as their own memory."""
    tensors = [value for value in scope.values() if isinstance(value, Tensor)]
    return sharing([tensor if tensor.numel() else torch.ones(1) for tensor in tensors])


def growth_of(program: Program, near: dict, name: str) -> int:
    """100, or less if a tensor would then be huge, judged by how it grows when the size doubles."""
    example = program.sizes[0]
    try:
        doubled = scope_after(program, example | {name: 2 * example[name]})
    except ERRORS:
        return 2
    counts = [
        (max(t.numel(), 1), doubled[key].numel()) for key, t in near.items() if torch.is_tensor(t)
    ]

    def fits(factor: int) -> bool:
        return all(a * (b / a) ** math.log2(factor) <= MOST_FAR_ELEMENTS for a, b in counts)

    return next(filter(fits, (100, 10)), 2)


def with_far_calls(program: Program, draw: random.Random) -> Program:
    """Adds calls with sizes far from the example's, where the program's meaning is defined."""
    example = program.sizes[0]
    near = scope_after(program, example)
    large = [example | {name: example[name] * growth_of(program, near, name)} for name in "nm"]
    far = large + [example | {name: size} for name in "nm" for size in (0, 1)]
    far += [{"n": 1, "m": 1}, {"n": 2, "m": 2}]
    draw.shuffle(far)
    writes = any(" = " not in line for line in program.lines)
    valid, invalid, seen = [], [], [[t.shape for t in program.call(s)] for s in program.sizes]
    for sizes in far:
        scope = fresh_scope(program, sizes)
        if (shapes := [scope[name].shape for name in program.inputs]) in seen:
            continue
        seen.append(shapes)
        try:
            if not all(is_sound(line, scope, MOST_FAR_ELEMENTS) for line in program.lines):
                continue
        except ERRORS:
            invalid.append(sizes)
            continue
        # Where only a size of 1 makes a view of `reshape`'s copy, a write means something else.
        if not writes or 1 not in sizes.values() or aliases(scope) == aliases(near):
            valid.append(sizes)
    if program.route == "compile":  # It traces again for each 0 or 1, which takes long.
        small = [sizes for sizes in valid if min(sizes.values()) < 2]
        valid = [sizes for sizes in valid if sizes in large] + small[: draw.randint(0, 1)]
    return dataclasses.replace(program, sizes=(*program.sizes, *valid), invalid_sizes=(*invalid,))


def draw_from(draw: random.Random, templates: str) -> str:
    return draw.choice(templates.strip().splitlines())


def draw_cond(draw: random.Random, depth: int) -> str:
    """A template for a function of one tensor."""

    def branch() -> str:
        body = draw_from(draw, BRANCHES)
        if "{cond}" not in body:
            return body
        return body.replace("{cond}", draw_cond(draw, depth - 1)) if depth else branch()

    return (
        f"(lambda a: cond({draw_from(draw, TESTS)}, lambda a: {branch()}, lambda a: {branch()}, a))"
    )


def draw_line(draw: random.Random, template: str, names: list[str], scope: dict) -> str:
    x = draw.choice(names[-3:] if draw.random() < 0.6 else names)
    axes = range(-scope[x].ndim, max(scope[x].ndim, 1))
    y, z, d = draw.choice(names), draw.choice(names), draw.choice(axes)
    template = template.replace("{n}", draw_from(draw, NUMBERS))
    if "{cond}" in template:
        template = template.replace("{cond}", draw_cond(draw, 2))
    return template.format(
        **{"x": x, "y": y, "z": z, "d": d, "e": draw.choice(axes)},
        **{name: draw.randint(1, 3) for name in ("k", "k2")},
        **{name: draw.randint(-2, 2) for name in ("i", "i2")},
        c=draw.choice([-2, -1, 0, 1, 2, 3, 2.0]),
        t=f"torch.{draw.choice(DTYPES)}",
        b=draw.choice([True, False]),
        bit=draw.randint(0, 1),
        size=f"{x}.shape[{d}]",
        other=f"{y}.shape[-1]",
        state=f"self.{draw.choice([name for name, _ in scope['self'].named_buffers()])}",
        index=f"{y}.flatten()[:7].long() % {x}.shape[{d}]",
    )


def generate(seed: int) -> Program:
    draw = random.Random(seed)
    is_dynamic = draw.random() < 0.8
    lengths = [2, 3, 4, 5, 6, 7, 8, 9, 16] if is_dynamic else [2, 3, 4, 5, 6, 8, 9, 16, 33, 70]
    sizes = [dict(zip("nm", draw.sample(lengths, 2), strict=True)) for _ in range(1 + is_dynamic)]
    while is_dynamic and any(sizes[0][name] == sizes[1][name] for name in "nm"):
        sizes[1] = dict(zip("nm", draw.sample([*lengths, 33, 70], 2), strict=True))
    axes = ["n", "n", "m", "m", 1, draw.choice([2, 3, 4])]
    inputs = {
        f"t{i}": Input(
            tuple(draw.sample(axes, draw.choice([0, 1, 1, 2, 2, 2, 2, 3, 3]) or int(i == 0))),
            draw.choice(DTYPES),
            draw.choice(LAYOUTS),
        )
        for i in range(draw.randint(1, 4))
    }
    arguments = draw.sample(NAMES, len(inputs))
    state = dict.fromkeys([draw.choice(arguments), draw.choice(NAMES)])
    program = Program(seed, inputs, tuple(arguments), tuple(state), tuple(sizes))
    names, endings = list(inputs), []
    scopes = [scope_after(program, each) for each in sizes]
    for number in range(draw.choice([3, 3, 4, 4, 4, 5, 5, 6, 8, 14])):
        (kind,) = draw.choices(list(KINDS), list(KINDS.values()))
        template = draw_from(draw, kind)
        name = (
            None if kind in (WRITES, STATE_WRITES) else f"{'r' if kind is ENDINGS else 'v'}{number}"
        )
        for _ in range(8):
            line = draw_line(draw, template, names, scopes[0])
            line = f"{name} = {line}" if name else line
            try:
                is_kept = all(is_sound(line, scope, MOST_ELEMENTS) for scope in scopes)
            except ERRORS:
                is_kept = False
            # Most of what follows an empty tensor would be empty too.
            if is_kept and (not name or scopes[0][name].numel() or seed % 7 == 0):
                program = dataclasses.replace(program, lines=(*program.lines, line))
                if name:
                    (endings if kind is ENDINGS else names).append(name)
                break
            if not name:
                scopes = [scope_after(program, each) for each in sizes]
    made, text = names[len(inputs) :] + endings, "\n".join(program.lines)
    is_unused = {name: len(re.findall(rf"\b{name}\b", text)) == 1 for name in made}
    results = [name for name in made if is_unused[name] or draw.random() < 0.15]
    results += [f"self.{name} + 0" for name in state if re.search(rf"^self\.{name}\b", text, re.M)]
    program = dataclasses.replace(program, results=tuple(results or inputs))
    return with_far_calls(program, draw) if is_dynamic else program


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
    smaller = next(
        (p for p in simpler(program) if p.results and p.judge(device).kind == kind), None
    )
    return program if smaller is None else shrink(smaller, kind, device)


def trial(seed: int, device: str, shrinks: bool = True) -> Verdict:
    program = generate(seed)
    verdict = program.judge(device)
    if verdict.kind not in FAULTS:
        return verdict
    if shrinks:
        program = shrink(program, verdict.kind, device)
        verdict = program.judge(device)
    return Verdict(verdict.kind, f"{verdict.detail}\n{program}")


def trials(how: argparse.Namespace) -> sweep.Trials:
    for seed in range(how.first, how.first + how.count):
        yield f"{how.device} {seed}", functools.partial(trial, seed, how.device, not how.no_shrink)


def main() -> int:
    parser = sweep.parser(__doc__, "random_programs")
    parser.add_argument("--first", type=int, default=0, help="seed")
    parser.add_argument("--count", type=int, default=5000)
    parser.add_argument("--no-shrink", action="store_true", help="show faults as they were drawn")
    verdicts = sweep.run(trials, parser.parse_args(), FAULTS).values()
    kinds = collections.Counter(verdict.kind for verdict in verdicts)
    print(", ".join(f"{count} {kind}" for kind, count in kinds.most_common()))
    guarded = [re.findall(r"\d+", v.detail) for v in verdicts if v.kind == "guarded"]
    refused, made = (sum(int(counts[i]) for counts in guarded) for i in (0, 1))
    print(f"In the guarded programs, the trace's guards refused {refused} of {made} calls.")
    excused = [v.detail.partition(":")[0] for v in verdicts if v.kind in ("untraced", "mistraced")]
    for cause, count in collections.Counter(excused).most_common():
        print(f"{count} excused: {cause}")
    return int(bool(kinds.keys() & FAULTS))


if __name__ == "__main__":
    sys.exit(main())
