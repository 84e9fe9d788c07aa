"""Makes Dynamo's work at each call cheaper, with the same meaning.

It reads sizes, and checks tensor subclasses and configurations, through Python functions. For a
short model or a decoding step they take longer than the GPU does. A shortcut that does not fit this
version of PyTorch is left out.
"""

import collections
import contextlib
import copy
import gc
import inspect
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


class HasattrGuard:
    """One guard of `hasattr` for several names, which asks again only after an attribute is set.

    transformers' configurations have a `__getattribute__` in Python, which renames attributes.
    Dynamo traces that, and so guards the type, and all that it reads but the last lookup.
    """

    def __init__(self, owner: Any, names: list[str]) -> None:
        self.names, self.answers = names, [hasattr(owner, name) for name in names]
        # A class shows only a proxy of its dict, and that has no version.
        self.of_classes = gc.get_referents(*map(vars, type(owner).__mro__[:-1]))
        self.seen: list[int] = []
        self.dict_version = _private.dict_versions()

    def __call__(self, owner: Any) -> bool:
        own = object.__getattribute__(owner, "__dict__")
        versions = [self.dict_version(own), *map(self.dict_version, self.of_classes)]
        if versions != self.seen and [hasattr(owner, name) for name in self.names] == self.answers:
            self.seen = versions
        return versions == self.seen


def is_setting(owner: Any, name: str) -> bool:
    """Of such a configuration. Another class's lookup, or a property, may ask other objects."""
    kind = type(owner)
    return (
        getattr(kind.__getattribute__, "__module__", "").startswith("transformers.")
        and not hasattr(kind, "__getattr__")
        and not hasattr(inspect.getattr_static(kind, name, None), "__get__")
    )


def merge_hasattr_guards() -> None:
    owners, guards = {}, collections.defaultdict[Any, dict[Any, str]](dict)
    for source, owner, name, guard in _private.hasattr_guards():
        if is_setting(owner, name):
            owners[source], guards[source][guard] = owner, name
    for source, names in guards.items():
        merged = HasattrGuard(owners[source], sorted({*names.values()}))
        _private.add_guard(merged, [source], f"{source.name} gained or lost one of {merged.names}")
        for guard in names:
            _private.remove_guard(guard)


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
    with if_it_fits:
        merge_hasattr_guards()
    with if_it_fits:
        _private.leave_out_profiler_span()
