"""Lets a graph take the plain tensors inside its subclass weights, such as torchao's.

PyTorch would take them apart by itself, but at every call, and for longer than a decoding step.
"""

import collections
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.autograd.graph import increment_version

from . import _private
from ._compiled import picker, versions_of


def wraps_plain_tensors(node: fx.Node, given: Any) -> bool:
    """Whether it is a parameter of that kind, with static sizes."""
    if not isinstance(given, torch.nn.Parameter) or not _private.is_wrapper_subclass(given):
        return False
    is_static = all(type(size) is int for size in node.meta["example_value"].shape)
    return is_static and all(type(getattr(given, n)) is Tensor for n in inner_names(given))


def inner_names(weight: Any) -> list[str]:
    return list(weight.__tensor_flatten__()[0])


def assembler(weight: Any) -> Callable[..., Any]:
    names, context = weight.__tensor_flatten__()
    unflatten, shape, strides = type(weight).__tensor_unflatten__, weight.shape, weight.stride()

    def assemble(*inner: Tensor) -> Any:
        return unflatten(dict(zip(names, inner, strict=True)), context, shape, strides)

    return assemble


def taken_apart(module: Any, weights: dict[Any, Any]) -> fx.GraphModule:
    """A copy whose last inputs are the tensors in `weights`, which it puts together again."""
    graph, copies, inner = fx.Graph(), {}, collections.defaultdict(list)
    for node in module.graph.find_nodes(op="placeholder"):
        if node not in weights:
            copies[node] = graph.node_copy(node)
            _private.take_source(copies[node], node)
    for node, weight in weights.items():
        for name in inner_names(weight):
            part = graph.placeholder(f"{node.name}_{name}")
            _private.take_source(part, None)  # The model may also read it by itself.
            inner[node].append(part)
    for node, weight in weights.items():
        copies[node] = graph.call_function(assembler(weight), tuple(inner[node]))
    graph.output(graph.graph_copy(module.graph, copies))
    copy = fx.GraphModule(module, graph)
    copy.meta = module.meta
    _private.take_weight_sources(copy, module)
    return copy


def with_plain_weights(
    module: fx.GraphModule,
    inputs: Sequence[Any],
    backend: Callable[..., Callable[..., Any]],
    freeze: bool,
) -> Callable[..., Any]:
    nodes = module.graph.find_nodes(op="placeholder")
    wrapped = [i for i, node in enumerate(nodes) if wraps_plain_tensors(node, inputs[i])]
    if not wrapped:
        return backend(module, inputs)
    pick_others = picker(sorted(set(range(len(nodes))) - set(wrapped)))
    pick_weights = picker(wrapped)
    pick_owners = picker([i for i in wrapped for _ in inner_names(inputs[i])])
    names = [name for i in wrapped for name in inner_names(inputs[i])]
    seen: dict[int, int] = {}
    latest: tuple[list[int], list[int]] = [], []

    def pass_on_writes(weights: Sequence[Any]) -> None:
        """A write to a subclass, as by `load_state_dict`, counts only on the outside."""
        nonlocal latest
        with _private.without_subclass_functions():
            now = list(map(id, weights)), versions_of(weights)
        if now == latest:
            return
        for weight, key, version in zip(weights, *now, strict=True):
            if seen.get(key, version) != version:
                increment_version([getattr(weight, name) for name in inner_names(weight)])
            seen[key] = version
        latest = now

    def plain(given: Sequence[Any]) -> list[Any]:
        if freeze:
            pass_on_writes(pick_weights(given))
        return [*pick_others(given), *map(getattr, pick_owners(given), names)]

    compiled = backend(taken_apart(module, {nodes[i]: inputs[i] for i in wrapped}), plain(inputs))
    return lambda *given: compiled(*plain(given))
