"""Runs in eager PyTorch what Flyback cannot compile, between the parts that it can."""

import operator
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx
from torch.fx.passes.split_module import split_module

from ._compiled import CompiledGraph
from ._native import Unsupported
from ._options import Options
from ._report import as_fallback

Boxed = Callable[[Sequence[Any]], Any]


def warn(message: str) -> None:
    warnings.warn(f"Flyback {message}", stacklevel=2)


class _Part(torch.nn.Module):
    def __init__(self, compiled: Boxed, is_single: bool) -> None:
        super().__init__()
        self.compiled, self.is_single = compiled, is_single

    def forward(self, *inputs: Any) -> Any:
        results = self.compiled(inputs)
        return results[0] if self.is_single else results


def _in_eager(module: fx.GraphModule) -> Boxed:
    return lambda inputs: module(*inputs)


def compile_around(
    module: fx.GraphModule, frozen: set[str], options: Options, reported: set[str]
) -> Boxed:
    """Splits the graph at the first node that is refused, and compiles what lies on each side."""
    try:
        return CompiledGraph(module, frozen, options)
    except Unsupported as error:
        if not options.fallback:
            raise
        reason, name = str(error), getattr(error, "node", None)
    nodes = list(module.graph.nodes)
    refused = next((n for n in nodes if n.name == name and n.op == "call_function"), None)
    if (subject := str(refused.target) if refused else reason) not in reported:
        reported.add(subject)
        warn(f"{reason}. {'It' if refused else 'That part of the graph'} runs in eager PyTorch.")
    # A part cannot learn a size that depends on data from another, so such graphs stay whole.
    if refused is None or any("unbacked_bindings" in node.meta for node in nodes):
        return as_fallback(_in_eager(module), reason)

    before = set(nodes[: nodes.index(refused)])

    def side(node: fx.Node) -> int:
        if node.target is operator.getitem:
            return side(node.all_input_nodes[0])
        return 1 if node is refused else 0 if node in before else 2

    whole = split_module(module, module, side, keep_original_order=True)
    for call in whole.graph.find_nodes(op="call_module"):
        if call.target == "submod_1":
            continue
        part = whole.get_submodule(call.target)
        inputs = zip(part.graph.find_nodes(op="placeholder"), call.args, strict=True)
        part_frozen = {own.name for own, given in inputs if given.name in frozen}
        output = part.graph.output_node()
        is_single = not isinstance(output.args[0], tuple | list)
        if is_single:
            output.args = ((output.args[0],),)
            part.recompile()
        compiled = compile_around(part, part_frozen, options, reported)
        setattr(whole, call.target, _Part(compiled, is_single))
    return as_fallback(_in_eager(whole), reason)
