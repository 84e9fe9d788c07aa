"""Traces a model for export, and gathers all that the trace assumed of its sizes.

PyTorch traces as if no dynamic size were 0 or 1, so `if n == 1` leaves no guard, although calls may
bring such sizes. The model's own comparisons are therefore watched while it is traced.
"""

import contextlib
import dataclasses
import operator
import os
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any
from unittest import mock

import sympy
import torch
from torch.export import ExportedProgram
from torch.fx.experimental import symbolic_shapes as shapes

from ._private import as_python

RELATIONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
TORCH_FOLDER = os.path.dirname(torch.__file__) + os.sep

Export = Callable[[], ExportedProgram]


def _formula_of(number: Any) -> sympy.Expr:
    if isinstance(number, torch.fx.Node):
        number = number.meta["val"]
    return number.node.expr if hasattr(number, "node") else sympy.sympify(number)


@dataclasses.dataclass(frozen=True)
class Comparison:
    """One that PyTorch decided without a guard. Its sides stay apart, or SymPy would fold it."""

    left: sympy.Expr
    relation: str
    right: sympy.Expr
    outcome: bool
    place: str
    waived_at_one: bool = False  # The graph is the same when its size is 1.

    @property
    def symbols(self) -> set[sympy.Symbol]:
        return set(self.left.free_symbols | self.right.free_symbols)

    def flips_at_one(self, symbol: sympy.Symbol) -> bool:
        if self.symbols != {symbol}:
            return False
        sides = (side.subs(symbol, 1) for side in (self.left, self.right))
        return bool(getattr(operator, self.relation)(*sides)) != self.outcome

    def is_made_by(self, graph: torch.fx.Graph) -> bool:
        nodes = graph.find_nodes(op="call_function", target=getattr(operator, self.relation))
        sides = [self.left, self.right]
        return any(node.users and list(map(_formula_of, node.args)) == sides for node in nodes)

    def spelled(self, spell: Callable[[sympy.Expr], str]) -> str:
        text = f"({spell(self.left)}) {RELATIONS[self.relation]} ({spell(self.right)})"
        text = text if self.outcome else f"not ({text})"
        return f"{text} or {spell(*self.symbols)} == 1" if self.waived_at_one else text


def _is_pytorchs(frame: FrameType) -> bool:
    """Its own code, or what it generates: a graph's `forward`, or Dynamo's guards."""
    code = frame.f_code
    return (
        code.co_filename.startswith(TORCH_FOLDER)
        or (code.co_filename, code.co_name) == ("<string>", "guard")
        or isinstance(frame.f_locals.get("self"), torch.fx.GraphModule)
    )


class _Watcher:
    """Watches one trace. The `flipped` comparisons get the other outcome."""

    def __init__(self, flipped: set[Comparison]) -> None:
        self.flipped = flipped
        self.results: list[tuple[Comparison, Any]] = []
        self.tested: list[torch.SymBool] = []

    def compare(self, original: Any, relation: str, left: Any, right: Any) -> Any:
        result, caller = original(left, right), sys._getframe(2)
        if result is NotImplemented or _is_pytorchs(caller):
            return result
        outcome = shapes.statically_known_true(result)
        if not outcome and not shapes.statically_known_false(result):
            return result
        a, b = _formula_of(left), _formula_of(right)
        if a.is_finite is False or b.is_finite is False:
            return result
        place = f"{os.path.basename(caller.f_code.co_filename)}:{caller.f_lineno}"
        comparison = Comparison(a, relation, b, outcome, place)
        self.results.append((comparison, result))
        return not outcome if comparison in self.flipped else result

    def trace(self, export: Export) -> tuple[ExportedProgram, list[Comparison]]:
        """Leaves out the comparisons that the graph makes itself, as for `torch.cond`."""
        truth_of = torch.SymBool.__bool__

        def watched(original: Any, relation: str) -> Callable[[Any, Any], Any]:
            return lambda left, right: self.compare(original, relation, left, right)

        def watched_truth(differs: Any) -> Callable[[Any], bool]:
            return lambda number: bool(self.compare(differs, "ne", number, 0))

        def test(condition: torch.SymBool) -> bool:
            self.tested.append(condition)
            return bool(truth_of(condition))

        with contextlib.ExitStack() as patches:
            patches.enter_context(mock.patch.object(torch.SymBool, "__bool__", test))
            for kind in (torch.SymInt, torch.SymFloat):
                methods: Any = {
                    f"__{r}__": watched(getattr(kind, f"__{r}__"), r) for r in RELATIONS
                }
                truth = watched_truth(kind.__ne__)
                patches.enter_context(mock.patch.multiple(kind, __bool__=truth, **methods))
            exported = export()
        tested = set(map(id, self.tested))
        return exported, [
            comparison
            for comparison, result in self.results
            if id(result) in tested or not comparison.is_made_by(exported.graph)
        ]


def _are_alike(first: ExportedProgram, second: ExportedProgram) -> bool:
    def parts(exported: ExportedProgram) -> tuple[list[Any], list[Any]]:
        graphs = [m for m in exported.graph_module.modules() if isinstance(m, torch.fx.GraphModule)]
        held = [getattr(m, n.target) for m in graphs for n in m.graph.find_nodes(op="get_attr")]
        tensors = [t for t in [*exported.constants.values(), *held] if isinstance(t, torch.Tensor)]
        return [exported.call_spec, *(graph.code for graph in graphs)], tensors

    (code, tensors), (other_code, others) = parts(first), parts(second)
    return code == other_code and all(
        a is b or a.equal(b) for a, b in zip(tensors, others, strict=True)
    )


def trace(export: Export) -> tuple[ExportedProgram, list[Comparison]]:
    """Returns the program, and the comparisons that must come out as they did for it to be right.

    A model often asks whether a length is 1, and then does the same either way. Tracing it again
    with the other answer shows that, and such a size may still be 1.
    """
    exported, seen = _Watcher(set()).trace(export)
    waived: set[Comparison] = set()
    for symbol, allowed in exported.range_constraints.items():
        flipped = {comparison for comparison in seen if comparison.flips_at_one(symbol)}
        if not flipped or allowed.lower > 2:
            continue
        # What fails on the other path is the model's own refusal of that size.
        with contextlib.suppress(Exception):
            other, seen_there = _Watcher(flipped).trace(export)
            if _are_alike(exported, other):
                seen += seen_there
                waived |= flipped
    return exported, [
        dataclasses.replace(c, waived_at_one=c in waived) for c in dict.fromkeys(seen)
    ]


def guards_of(exported: ExportedProgram, comparisons: list[Comparison]) -> list[dict[str, str]]:
    """Each as a `formula` over the graph's symbols, and as `text` in terms of the inputs."""
    numbers: list[Any] = []
    for node in exported.graph.find_nodes(op="placeholder"):
        value = node.meta.get("val")
        is_tensor = isinstance(value, torch.Tensor) and value.layout == torch.strided
        numbers += [*value.shape, *value.stride()] if is_tensor else [value]
    given = [number.node for number in numbers if isinstance(number, torch.SymInt)]
    if not given:
        return []
    env, symbols = given[0].shape_env, {s for number in given for s in number.expr.free_symbols}

    def is_about_inputs(mentioned: set[sympy.Symbol]) -> bool:
        """The graph asserts what concerns sizes from the data, and depends on no storage offset."""
        return all(env.replace(symbol).free_symbols <= symbols for symbol in mentioned)

    def formula(expression: sympy.Basic) -> str:
        return str(sympy.srepr(env.replace(expression)))

    def text(expression: sympy.Basic) -> str:
        sources = {s: env.var_to_sources.get(s) for s in expression.free_symbols}
        names = {s: found[0].name for s, found in sources.items() if found}
        return as_python(expression, names)

    recorded = [guard.expr for guard in env.guards if is_about_inputs(guard.expr.free_symbols)]
    return [{"formula": formula(guard), "text": text(guard)} for guard in recorded] + [
        {"formula": c.spelled(formula), "text": f"{c.spelled(text)}, at {c.place}"}
        for c in comparisons
        if is_about_inputs(c.symbols)
    ]
