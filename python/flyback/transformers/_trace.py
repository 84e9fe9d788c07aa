"""One trace of a step, compiled for the several ranges of sizes at which it is called."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import sympy
import torch
from torch import Tensor, nn
from torch.export import Dim
from torch.export.graph_signature import InputKind

from .. import _export
from .._compiled import CompiledGraph
from .._native import Unsupported
from .._options import Options
from .._schema import Json

Axes = Mapping[int, str]
"""The dynamic axes of an argument, each with the name of its size."""


class Range(NamedTuple):
    """From 1 on. Kernels are tuned for the `typical` size."""

    typical: int
    high: int | None = None


ONE = Range(1, 1)


def _within(
    program: Json, symbols: Mapping[sympy.Symbol, str], ranges: Mapping[str, Range]
) -> Json:
    """The program for these ranges. Sizes of one name become one, and a constant if it is 1."""
    first = {name: symbol for symbol, name in reversed(list(symbols.items()))}
    hints = {sympy.srepr(symbol): ranges[name].typical for name, symbol in first.items()}
    replacements = {
        sympy.srepr(symbol): sympy.srepr(sympy.S.One if ranges[name] == ONE else first[name])
        for symbol, name in symbols.items()
    }
    pattern = re.compile("|".join(map(re.escape, replacements)))

    def formula(text: str) -> str:
        return pattern.sub(lambda found: replacements[found[0]], text)

    def visit(value: Any) -> Any:
        if isinstance(value, list):
            return [visit(item) for item in value]
        if not isinstance(value, dict):
            return value
        if "formula" in value:
            return value | {"formula": formula(value["formula"])}
        if text := formula(value.get("expr_str", "")):
            hint = {"as_int": hints[text]} if text in hints else value["hint"]
            return {"expr_str": text, "hint": hint}
        return {key: visit(item) for key, item in value.items()}

    program = dict(visit(program))
    for name, symbol in first.items():
        bounds = program["range_constraints"][symbol.name]
        low = bounds["min_val"] if bounds["min_val"] > 2 else 1
        bounds.update(min_val=low, max_val=ranges[name].high or bounds["max_val"])
    return program


class Trace:
    """A step's graph, in which the named sizes are dynamic and the others the example's.

    PyTorch traces as if no dynamic size were 1. What transformers does differently for one token is
    only a shortcut, so the graph holds for that too.
    """

    def __init__(self, step: nn.Module, example: Sequence[Tensor], axes: Sequence[Axes]) -> None:
        dynamic: Any = torch.export.ShapesCollection()
        for tensor, named in zip(example, axes, strict=True):
            dynamic[tensor] = dict.fromkeys(named, Dim.AUTO)
        try:
            with torch.inference_mode(False), torch.no_grad():
                exported = torch.export.export(step, tuple(example), dynamic_shapes=dynamic)
                self.exported, self.program = _export.readable(exported, [])
        except Unsupported:
            raise
        except Exception as error:
            reason = str(error).strip().partition("\n")[0]
            raise Unsupported(f"PyTorch cannot trace the model: {reason}") from error
        self.weights = _export.held_weights(self.exported)
        self.symbols: dict[sympy.Symbol, str] = {}
        arguments = self.exported.graph.find_nodes(op="placeholder")[-len(axes) :]
        for node, named in zip(arguments, axes, strict=True):
            for axis, name in named.items():
                size = node.meta["val"].shape[axis]
                if not isinstance(size, torch.SymInt) or not size.node.expr.is_Symbol:
                    raise Unsupported(f"the model fixes the number of its {name} at {size}")
                self.symbols[size.node.expr] = name

    def _program(self, ranges: Mapping[str, Range]) -> Json:
        return _within(json.loads(self.program), self.symbols, ranges)

    def entry(self, **ranges: Range) -> _export.Entry:
        """For a `.fly` file."""
        return json.dumps(self._program(ranges)), self.weights

    def compile(self, options: Options, **ranges: Range) -> Callable[..., Tensor]:
        """A function of the step's arguments, which compiles at its first call."""
        program, specs = self._program(ranges), self.exported.graph_signature.input_specs
        held = [spec for spec in specs if spec.kind != InputKind.USER_INPUT]
        for position, spec in enumerate(program["graph_module"]["signature"]["input_specs"]):
            if position < len(held):
                spec["parameter"]["parameter_name"] = str(position)
        frozen = {spec.arg.name for spec in held}
        graph = CompiledGraph(self.exported.graph_module, frozen, options, program)
        weights = [self.weights[spec.target or ""] for spec in held]
        return lambda *arguments: graph([*weights, *arguments])[-1]
