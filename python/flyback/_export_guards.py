"""Traces a model for export, and gathers all that the trace assumed of its sizes.

PyTorch traces as if no dynamic size were 0 or 1, so `if n == 1` leaves no guard, although calls may
bring such sizes. The model's own comparisons are therefore watched while it is traced.
"""

import contextlib
import dataclasses
import operator
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import sympy
import torch
from torch.export import ExportedProgram
from torch.fx.experimental import symbolic_shapes as shapes
from torch.utils._sympy.printers import PythonPrinter

RELATIONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
TORCH_FOLDER = os.path.dirname(torch.__file__) + os.sep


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

    def spelled(self, spell: Callable[[sympy.Expr], str]) -> str:
        text = f"({spell(self.left)}) {RELATIONS[self.relation]} ({spell(self.right)})"
        text = text if self.outcome else f"not ({text})"
        return f"{text} or {spell(*self.symbols)} == 1" if self.waived_at_one else text


@contextlib.contextmanager
def _watching(seen: list[Comparison], taken_as_one: sympy.Symbol | None) -> Iterator[None]:
    """The comparisons of `taken_as_one` come out as they would if it were 1."""

    def compare(original: Any, relation: str, left: Any, right: Any) -> Any:
        result, caller = original(left, right), sys._getframe(2)
        if caller.f_code.co_filename.startswith(TORCH_FOLDER) or result is NotImplemented:
            return result
        outcome = shapes.statically_known_true(result)
        if not outcome and not shapes.statically_known_false(result):
            return result
        a, b = (x.node.expr if hasattr(x, "node") else sympy.sympify(x) for x in (left, right))
        place = f"{os.path.basename(caller.f_code.co_filename)}:{caller.f_lineno}"
        comparison = Comparison(a, relation, b, outcome, place)
        if a.is_finite is not False and b.is_finite is not False and comparison not in seen:
            seen.append(comparison)
        return not outcome if taken_as_one and comparison.flips_at_one(taken_as_one) else result

    def watched(original: Any, relation: str) -> Callable[[Any, Any], Any]:
        return lambda left, right: compare(original, relation, left, right)

    with contextlib.ExitStack() as patches:
        for kind in (torch.SymInt, torch.SymFloat):
            is_nonzero = kind.__ne__
            for relation in RELATIONS:
                method = watched(getattr(kind, f"__{relation}__"), relation)
                patches.enter_context(mock.patch.object(kind, f"__{relation}__", method))
            truth = lambda x, original=is_nonzero: bool(compare(original, "ne", x, 0))  # noqa: E731
            patches.enter_context(mock.patch.object(kind, "__bool__", truth))
        yield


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


def trace(export: Callable[[], ExportedProgram]) -> tuple[ExportedProgram, list[Comparison]]:
    """Returns the program, and the comparisons that must come out as they did for it to be right.

    A model often asks whether a length is 1, and then does the same either way. Tracing it again
    with the other answer shows that, and such a size may still be 1.
    """
    seen: list[Comparison] = []
    with _watching(seen, None):
        exported = export()
    harmless = set()
    for symbol in sorted({s for c in seen for s in c.symbols if c.flips_at_one(s)}, key=str):
        if symbol not in exported.range_constraints or exported.range_constraints[symbol].lower > 2:
            continue
        # What fails on the other path is the model's own refusal of that size.
        with contextlib.suppress(Exception), _watching(seen, symbol):
            if _are_alike(exported, export()):
                harmless |= {c for c in seen if c.flips_at_one(symbol)}
    return exported, [dataclasses.replace(c, waived_at_one=c in harmless) for c in seen]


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
        return str(_Printer(names).doprint(expression))

    recorded = [guard.expr for guard in env.guards if is_about_inputs(guard.expr.free_symbols)]
    return [{"formula": formula(guard), "text": text(guard)} for guard in recorded] + [
        {"formula": c.spelled(formula), "text": f"{c.spelled(text)}, at {c.place}"}
        for c in comparisons
        if is_about_inputs(c.symbols)
    ]


class _Printer(PythonPrinter):
    def __init__(self, names: dict[sympy.Symbol, str]) -> None:
        super().__init__()
        self.names = names

    def _print_Symbol(self, symbol: sympy.Symbol) -> str:
        return self.names.get(symbol, str(symbol))
