"""Makes Dynamo's work at each call cheaper, with the same meaning.

It reads sizes and checks tensor subclasses through Python functions, which for a short model or a
decoding step take longer than the GPU does.
"""

import copy
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor, fx
from torch._C._dynamo.guards import dict_version
from torch._dynamo.bytecode_transformation import create_call_method, create_load_method
from torch._dynamo.guards import GuardBuilder
from torch._dynamo.source import AttrSource, SubclassAttrListSource, TensorPropertySource
from torch._guards import Source

from ._dynamo_guards import add_guard
from ._subclasses import inner_names, wraps_plain_tensors


class DirectProperty(TensorPropertySource):
    """A size or stride of a plain tensor, whose method runs no Python that could be traced."""

    def reconstruct(self, codegen: Any) -> None:
        arguments = [] if self.idx is None else [codegen.create_load_const(self.idx)]
        codegen(self.base)
        codegen.append_output(create_load_method(self.prop.method_name()))
        codegen.extend_output(arguments + create_call_method(len(arguments)))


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

    def __call__(self, *weights: Any) -> bool:
        versions = tuple([dict_version(weight.__dict__) for weight in weights])
        if (mutable := self.seen.get(versions)) is None:
            facts, mutable = describe(weights)
            if facts != self.facts:
                return False
            if len(self.seen) >= self.MOST_REMEMBERED:
                self.seen.clear()
            self.seen[versions] = mutable
        return mutable == self.mutable


def guard_together(weights: dict[Source, Any], inputs: dict[Source, Any]) -> None:
    replaced: set[tuple[Source, Any]] = set()
    for source, weight in weights.items():
        parts = {AttrSource(source, name) for name in inner_names(weight)} - inputs.keys()
        replaced |= {(part, GuardBuilder.TENSOR_MATCH) for part in parts}
        replaced.add((source, GuardBuilder.TENSOR_SUBCLASS_METADATA_MATCH))
        replaced.add((SubclassAttrListSource(source), GuardBuilder.EQUALS_MATCH))
    guards = torch._guards.TracingContext.get().guards_context.dynamo_guards
    for guard in list(guards):
        if (
            guard.originating_source,
            getattr(guard.create_fn, "func", guard.create_fn),
        ) in replaced:
            guards.inner.remove(guard)
    reason = "the parts or the metadata of a subclass weight changed"
    add_guard(SubclassGuard(tuple(weights.values())), weights, reason)


def lighten_calls(module: fx.GraphModule) -> None:
    nodes = module.graph.find_nodes(op="placeholder")
    arguments = {node: node.meta["grapharg"] for node in nodes if "grapharg" in node.meta}
    given = {argument.source: argument.example for argument in arguments.values()}
    weights = {}
    for node, argument in arguments.items():
        source, value = argument.source, argument.example
        if type(source) is TensorPropertySource and type(given.get(source.base)) is Tensor:
            argument.source = DirectProperty(source.base, source.prop, source.idx)
        if wraps_plain_tensors(node, value) and is_described_by_attributes(value):
            weights[source] = value
    if weights:
        guard_together(weights, given)
