"""Makes Dynamo's work at each call cheaper, with the same meaning.

It reads sizes and checks tensor subclasses through Python functions, which for a short model or a
decoding step take longer than the GPU does.
"""

import dataclasses
import enum
from typing import Any

import torch
from torch import Tensor, fx
from torch._dynamo.bytecode_transformation import create_call_method, create_load_method
from torch._dynamo.guards import GuardBuilder
from torch._dynamo.source import AttrSource, SubclassAttrListSource, TensorPropertySource
from torch._guards import Guard, Source


class DirectProperty(TensorPropertySource):
    """A size or stride of a plain tensor, whose method runs no Python that could be traced."""

    def reconstruct(self, codegen: Any) -> None:
        arguments = [] if self.idx is None else [codegen.create_load_const(self.idx)]
        codegen(self.base)
        codegen.append_output(create_load_method(self.prop.method_name()))
        codegen.extend_output(arguments + create_call_method(len(arguments)))


def guards_for(value: Any, source: Source) -> list[Guard] | None:
    """Guards that hold while it stays equal, and which PyTorch checks in C++."""
    if value is None or isinstance(value, (bool, enum.Enum)):
        return [source.make_guard(GuardBuilder.ID_MATCH)]
    items = value if type(value) in (list, tuple, torch.Size) else [value]
    if all(type(item) in (int, str, torch.dtype, torch.device) for item in items):
        return [source.make_guard(GuardBuilder.EQUALS_MATCH)]
    if not dataclasses.is_dataclass(value):
        return None
    fields = attribute_guards(vars(value), source)
    return None if fields is None else [source.make_guard(GuardBuilder.TYPE_MATCH), *fields]


def attribute_guards(attributes: dict[str, Any], source: Source) -> list[Guard] | None:
    each = [guards_for(value, AttrSource(source, name)) for name, value in attributes.items()]
    return None if None in each else [guard for guards in each for guard in guards or ()]


def metadata_guards(weight: Any, source: Source) -> list[Guard] | None:
    """For a subclass whose metadata is simply some of its attributes, as torchao's is."""
    metadata, attributes = weight.__tensor_flatten__()[1], vars(weight)
    if not isinstance(metadata, dict) or hasattr(weight, "__metadata_guard__"):
        return None
    if any(getattr(weight, name, weight) != value for name, value in metadata.items()):
        return None
    if metadata.keys() - attributes.keys() - {"dtype", "shape", "device"}:  # Any tensor's guards.
        return None
    own = {name: value for name, value in attributes.items() if name in metadata or value is None}
    return attribute_guards(own, source)


def lighten_calls(module: fx.GraphModule) -> None:
    nodes = module.graph.find_nodes(op="placeholder")
    arguments = [node.meta["grapharg"] for node in nodes if "grapharg" in node.meta]
    given = {argument.source: argument.example for argument in arguments}
    for argument in arguments:
        source = argument.source
        if type(source) is TensorPropertySource and type(given.get(source.base)) is Tensor:
            argument.source = DirectProperty(source.base, source.prop, source.idx)

    guards = torch._guards.TracingContext.get().guards_context.dynamo_guards
    by_source = {(guard.originating_source, guard.create_fn): guard for guard in guards}
    for source, value in given.items():
        slow = by_source.get((source, GuardBuilder.TENSOR_SUBCLASS_METADATA_MATCH))
        if slow and (quick := metadata_guards(value, source)) is not None:
            guards.inner.remove(slow)
            guards.inner.remove(
                by_source[SubclassAttrListSource(source), GuardBuilder.EQUALS_MATCH]
            )
            guards.update(quick)
