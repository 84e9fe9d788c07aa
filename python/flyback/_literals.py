"""Turns the tensors that a graph holds itself, as from `torch.tensor([1, 2])`, into inputs."""

import itertools
from typing import Any

import torch
from torch import Tensor, fx


def _add_input(module: fx.GraphModule, value: Any) -> fx.Node:
    graph = module.graph
    # An export renames its nodes, so the graph no longer knows which names are taken.
    taken = {name for node in graph.nodes for name in (node.name, node.target)}
    name = next(f"literal_{i}" for i in itertools.count() if f"literal_{i}" not in taken)
    with graph.inserting_before(next(node for node in graph.nodes if node.op != "placeholder")):
        added = graph.placeholder(name)
    added.name, added.meta["val"] = name, value
    module.recompile()
    return added


def _pass_literals_to_branches(module: fx.GraphModule, cond: fx.Node) -> None:
    """Both branches take the same operands, so each also gets the other's literals."""
    arguments: Any = cond.args
    branches = [getattr(module, branch.target) for branch in arguments[1:3]]
    operands = list(arguments[3])
    for branch, other in (branches, branches[::-1]):
        literals = lift_literals(branch)
        for node in branch.graph.find_nodes(op="placeholder"):
            if node.name not in literals:
                continue
            _add_input(other, node.meta["val"])
            setattr(module, name := f"_{cond.name}_operand_{len(operands)}", literals[node.name])
            with module.graph.inserting_before(cond):
                operands.append(module.graph.create_node("get_attr", name))
            operands[-1].meta["val"] = node.meta["val"]
    cond.args = (*arguments[:3], tuple(operands))


def lift_literals(module: fx.GraphModule) -> dict[str, Tensor]:
    """They become its last inputs, those of its branches too. Returns them by their names."""
    graph = module.graph
    for cond in graph.find_nodes(op="call_function", target=torch.ops.higher_order.cond):
        _pass_literals_to_branches(module, cond)
    literals: dict[str, Tensor] = {}
    for node in graph.find_nodes(op="get_attr"):
        if isinstance(value := getattr(module, node.target), Tensor):
            lifted = _add_input(module, node.meta.get("val", value))
            node.replace_all_uses_with(lifted)
            literals[lifted.name] = value
        if not node.users:
            graph.erase_node(node)
    module.recompile()
    return literals
