"""Inputs that share memory with one that the graph writes.

A trace holds only for the overlap that its example had, and Dynamo has no guard on that.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from . import _private
from ._fallback import warn
from ._native import Overlap


def _tensor_inputs(module: fx.GraphModule) -> list[fx.Node]:
    nodes = module.graph.find_nodes(op="placeholder")
    values = [node.meta.get("example_value") for node in nodes]
    return [
        node
        for node, value in zip(nodes, values, strict=True)
        if isinstance(value, Tensor) and value.layout == torch.strided and "grapharg" in node.meta
    ]


def _may_be_written(node: fx.Node) -> bool:
    value = node.meta["example_value"]
    return bool(value.is_inference() or _private.version_of(value) > 0)


def has_merged_inputs(functional: fx.GraphModule) -> bool:
    """PyTorch passes overlapping inputs as one base, and fixes their offsets in the graph."""
    return any(
        _private.is_whole_storage(node) or _private.is_common_base(node)
        for node in functional.graph.find_nodes(op="placeholder")
    )


def _place(tensor: Tensor) -> tuple[Any, ...]:
    base = _private.base_of(tensor)
    layout = None if base is None else (base.shape, base.stride(), base.storage_offset())
    return tensor.storage_offset(), layout


def _sharing(tensors: Sequence[Tensor], written: list[int]) -> list[tuple[Any, ...]]:
    """For each tensor in a written storage that holds several: their first, and where it lies."""
    groups: dict[int, list[int]] = {}
    for position, tensor in enumerate(tensors):
        groups.setdefault(_private.storage_key(tensor), []).append(position)
    return [
        (position, group[0], _place(tensors[position]))
        for group in groups.values()
        if len(group) > 1 and any(position in written for position in group)
        for position in group
    ]


def guard_sharing(module: fx.GraphModule) -> None:
    """Makes Dynamo trace again when written inputs share memory otherwise than now.

    The guard runs in Python, so it is only for graphs that the runtime's own check does not cover.
    """
    nodes = _tensor_inputs(module)
    written = [position for position, node in enumerate(nodes) if _may_be_written(node)]
    if not written:
        return
    arguments = [node.meta["grapharg"] for node in nodes]
    traced = _sharing([argument.example for argument in arguments], written)
    _private.add_guard(
        lambda *tensors: _sharing(tensors, written) == traced,
        [argument.source for argument in arguments],
        "the written inputs share memory in another way",
    )


def eager_on_overlap(compiled: Callable[..., Any], module: fx.GraphModule) -> Callable[..., Any]:
    """The runtime refuses a call whose written inputs overlap others, before it writes anything."""
    if not any(map(_may_be_written, _tensor_inputs(module))):
        return compiled

    def call(*inputs: Any) -> Any:
        try:
            return compiled(*inputs)
        except Overlap:
            warn("traced inputs that do not overlap. Calls where they do run in eager PyTorch.")
        return module.forward(*inputs)

    return call
