"""Runs in eager PyTorch what Flyback cannot compile, between the parts that it can."""

import itertools
import operator
import warnings
from collections.abc import Callable, Sequence
from typing import Any, TypeGuard

import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import free_symbols

from . import _native
from ._compiled import CompiledGraph
from ._native import Unsupported
from ._options import Options
from ._private import OpOverload, pytree, storage_key
from ._report import as_fallback
from ._schema import operator_of

aten = torch.ops.aten
Boxed = Callable[[Sequence[Any]], Any]


def warn(message: str) -> None:
    warnings.warn(f"Flyback {message}", stacklevel=2)


def _tensors(node: fx.Node) -> list[Tensor]:
    return [leaf for leaf in pytree.tree_leaves(node.meta.get("val")) if isinstance(leaf, Tensor)]


def _storages(node: fx.Node) -> set[int]:
    return {storage_key(t) for t in _tensors(node) if t.layout == torch.strided}


def _symbols(node: fx.Node) -> set[Any]:
    leaves = pytree.tree_leaves(node.meta.get("val"))
    kinds = Tensor | torch.SymInt | torch.SymBool
    return set(free_symbols([leaf for leaf in leaves if isinstance(leaf, kinds)]))


def _is_unknown(node: fx.Node) -> bool:
    if not isinstance(node.target, OpOverload) or not _tensors(node):
        return False
    return not _native.knows_operator(str(node.target.overloadpacket))


def _keep_related_nodes_together(graph: fx.Graph) -> None:
    """Results follow their call, and a write its last read, where it can still be in place."""
    for node in graph.find_nodes(op="call_function", target=operator.getitem):
        node.all_input_nodes[0].append(node)
    for write in graph.find_nodes(op="call_function", target=aten.copy_.default):
        target, content = write.args[:2]
        aliases = [node for node in graph.nodes if _storages(node) & _storages(target)]
        last = max({content, *(user for alias in aliases for user in alias.users)} - {write})
        while last.next.target is operator.getitem or last.next.op == "placeholder":
            last = last.next
        if last < write:
            last.append(write)


def _writes_to_shared_inputs(nodes: list[fx.Node]) -> list[fx.Node]:
    """A program takes its inputs to be distinct memory, but an earlier part may give it a view."""
    inputs = {source for node in nodes for source in node.all_input_nodes} - set(nodes)
    return [
        node
        for node in nodes
        if node.target is aten.copy_.default
        and sum(bool(_storages(node) & _storages(source)) for source in inputs) > 1
    ]


def _name_sizes(graph: fx.Graph) -> dict[Any, fx.Node]:
    """The node that gives each symbol, so that one part can pass it to the next."""
    named: dict[Any, fx.Node] = {}

    def is_new(size: Any) -> TypeGuard[torch.SymInt]:
        is_symbol = isinstance(size, torch.SymInt) and size.node.expr.is_Symbol
        return is_symbol and size.node.expr not in named

    for node in graph.nodes:
        if is_new(value := node.meta.get("val")):
            named[value.node.expr] = node
        elif isinstance(value, Tensor) and node.op != "placeholder":
            for axis, size in enumerate(value.shape):
                if is_new(size):
                    with graph.inserting_after(node):
                        named[size.node.expr] = graph.call_function(aten.sym_size.int, (node, axis))
                    named[size.node.expr].meta["val"] = size
    return named


class _Part(torch.nn.Module):
    def __init__(self, compiled: CompiledGraph) -> None:
        super().__init__()
        self.compiled = compiled

    def forward(self, *inputs: Any) -> Any:
        def as_argument(value: Any) -> Any:
            is_real = isinstance(value, float)
            return torch.tensor(value, dtype=torch.float64, device="cpu") if is_real else value

        return self.compiled([as_argument(value) for value in inputs])


class _Splitter:
    """Replaces each run of nodes that Flyback can compile by one call."""

    def __init__(self, module: fx.GraphModule, frozen: set[str], options: Options) -> None:
        self.module, self.frozen, self.options = module, frozen, options
        _keep_related_nodes_together(module.graph)
        self.sizes = _name_sizes(module.graph)
        self.reasons: dict[Any, str] = {}
        self.waiting = [node for node in module.graph.nodes if node.op == "call_function"]
        self.eager: set[fx.Node] = set()

    def run(self) -> None:
        while self.waiting:
            nodes = list(itertools.takewhile(lambda node: node not in self.eager, self.waiting))
            if hazards := _writes_to_shared_inputs(nodes):
                self.leave(hazards)
                continue
            try:
                if any(map(_tensors, nodes)):
                    self.replace(nodes)
                del self.waiting[: len(nodes) + 1]
            except Unsupported as error:
                self.refuse(nodes, error)
        self.module.recompile()

    def leave(self, nodes: Sequence[fx.Node]) -> None:
        for node in nodes:
            self.eager.add(node)
            self.leave([user for user in node.users if user.target is operator.getitem])

    def refuse(self, nodes: list[fx.Node], error: Unsupported) -> None:
        name = getattr(error, "node", None)
        if named := next((node for node in nodes if node.name == name), None):
            self.reasons.setdefault(operator_of(named), str(error))
            alike = [node for node in self.waiting if node.target is named.target]
            self.leave(alike if _is_unknown(named) else [named])
        elif users := [n for n in nodes if any(i.name == name for i in n.all_input_nodes)]:
            # What gave the input was refused too, unless the input is the graph's own.
            if not self.reasons:
                self.reasons[name] = str(error)
            self.leave(users)
        else:
            self.reasons.setdefault(str(error), str(error))
            self.leave(nodes)

    def replace(self, nodes: list[fx.Node]) -> None:
        inside = set(nodes)
        used = [source for node in nodes for source in node.all_input_nodes]
        symbols = set().union(*map(_symbols, used + nodes))
        used += [node for symbol, node in self.sizes.items() if symbol in symbols]
        outside = [node for node in dict.fromkeys(used) if node not in inside]
        inputs = [node for node in outside if node.op != "get_attr"]
        named = set(self.sizes.values())
        outputs = [node for node in nodes if node in named or not inside.issuperset(node.users)]

        graph, copies = fx.Graph(), {}
        for node in inputs:
            copies[node] = graph.placeholder(node.name)
            copies[node].meta = node.meta
        for node in [node for node in outside if node.op == "get_attr"] + nodes:
            copies[node] = graph.node_copy(node, copies.__getitem__)
        graph.output(tuple(copies[node] for node in outputs))
        for node, copy in copies.items():
            copy.name = node.name
        part = CompiledGraph(fx.GraphModule(self.module, graph), self.frozen, self.options)

        self.module.add_submodule(name := f"from_{nodes[0].name}", _Part(part))
        with self.module.graph.inserting_before(nodes[0]):
            call = self.module.graph.call_module(name, tuple(inputs))
            for position, node in enumerate(outputs):
                result = self.module.graph.call_function(operator.getitem, (call, position))
                node.replace_all_uses_with(result, propagate_meta=True)
                self.sizes = {s: result if n is node else n for s, n in self.sizes.items()}
        for node in reversed(nodes):
            self.module.graph.erase_node(node)


def compile_around(module: fx.GraphModule, frozen: set[str], options: Options) -> Boxed:
    try:
        return CompiledGraph(module, frozen, options)
    except Unsupported:
        if not options.fallback:
            raise
    splitter = _Splitter(module, frozen, options)
    splitter.run()
    reasons = "; ".join(splitter.reasons.values())
    if reasons:
        warn(f"{reasons}. That runs in eager PyTorch.")
    return as_fallback(lambda inputs: module(*inputs), reasons)
