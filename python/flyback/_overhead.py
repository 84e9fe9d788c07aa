"""Makes Dynamo's work at each call cheaper, with the same meaning.

It reads sizes and checks tensor subclasses through Python functions, which for a short model or a
decoding step take longer than the GPU does. A shortcut that does not fit this version of PyTorch is
left out.
"""

import contextlib
import copy
from collections.abc import Hashable
from typing import Any

from torch import Tensor, fx

from . import _private
from ._subclasses import inner_names, wraps_plain_tensors

if_it_fits = contextlib.suppress(ImportError, AttributeError, TypeError)


def is_described_by_attributes(weight: Any) -> bool:
    """Whether a subclass's parts and metadata are simply attributes, as torchao's are."""
    names, metadata = weight.__tensor_flatten__()
    if not isinstance(metadata, dict) or hasattr(weight, "__metadata_guard__"):
        return False
    of_any_tensor = {"dtype", "shape", "device"}
    return {*names, *metadata} <= {*vars(weight), *of_any_tensor} and all(
        getattr(weight, name) == value for name, value in metadata.items()
    )


def describe(weights: tuple[Any, ...]) -> tuple[list[Any], list[Any]]:
    """Their metadata and their parts' layouts, and what in that can change in place."""
    facts: list[Any] = []
    mutable: list[Any] = []
    for weight in weights:
        names, metadata = weight.__tensor_flatten__()
        parts = [getattr(weight, name) for name in names]
        layouts = [(type(p), p.dtype, p.device, p.shape, p.stride()) for p in parts]
        facts.append((names, metadata, layouts))
        mutable += [value for value in metadata.values() if not isinstance(value, Hashable)]
    return facts, mutable


class SubclassGuard:
    """One guard for all subclass weights, which takes them apart only after an attribute is set.

    Without guards on their attributes, Dynamo also skips the modules that hold them.
    """

    MOST_REMEMBERED = 16

    def __init__(self, weights: tuple[Any, ...]) -> None:
        self.facts, self.mutable = copy.deepcopy(describe(weights))
        self.seen: dict[tuple[int, ...], list[Any]] = {}
        self.dict_version = _private.dict_versions()

    def __call__(self, *weights: Any) -> bool:
        versions = tuple(map(self.dict_version, map(vars, weights)))
        if (mutable := self.seen.get(versions)) is None:
            facts, mutable = describe(weights)
            if facts != self.facts:
                return False
            if len(self.seen) >= self.MOST_REMEMBERED:
                self.seen.clear()
            self.seen[versions] = mutable
        return mutable == self.mutable


def guard_together(weights: dict[Any, Any], inputs: dict[Any, Any]) -> None:
    """Both map Dynamo's sources to their values. Its guards go only once the new one stands."""
    reason = "the parts or the metadata of a subclass weight changed"
    _private.add_guard(SubclassGuard(tuple(weights.values())), weights, reason)
    parts = {source: inner_names(weight) for source, weight in weights.items()}
    _private.remove_subclass_guards(parts, kept=set(inputs))


def lighten_calls(module: fx.GraphModule) -> None:
    nodes = module.graph.find_nodes(op="placeholder")
    arguments = {node: node.meta["grapharg"] for node in nodes if "grapharg" in node.meta}
    given = {argument.source: argument.example for argument in arguments.values()}
    weights = {
        argument.source: value
        for node, argument in arguments.items()
        if wraps_plain_tensors(node, value := argument.example)
        and is_described_by_attributes(value)
    }
    with if_it_fits:
        plain = {source for source, value in given.items() if type(value) is Tensor}
        _private.read_sizes_directly(arguments.values(), plain)
    with if_it_fits:
        if weights:
            guard_together(weights, given)
