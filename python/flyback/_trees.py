"""How a model nests its arguments and its results."""

import collections
import dataclasses
import functools
import json
import pkgutil
import sys
from collections.abc import Iterator, Mapping
from typing import Any

from ._native import Error

Tree = dict[str, Any]  # PyTorch's serialized form: a type, a context and children


def keys_of(tree: Tree) -> list[Any] | None:
    """The keys of a mapping, which may be a class such as transformers' outputs."""
    context = _context(tree)
    has_keys = isinstance(context, list) and len(context) == len(tree["children_spec"])
    has_keys = has_keys and not any(isinstance(key, list) for key in context)  # A dataclass's.
    return context if has_keys else None


def flatten(value: Any, tree: Tree, where: str) -> Iterator[Any]:
    if tree["type"] is None:
        yield value
        return
    keys, children = keys_of(tree), tree["children_spec"]
    if keys is None:
        if not isinstance(value, tuple | list) or len(value) != len(children):
            raise Error(f"{where} must be a sequence of {len(children)} items")
        keys = list(range(len(children)))
    elif not isinstance(value, Mapping) or set(value) != set(keys):
        raise Error(f"{where} must be a mapping with the keys {keys}")
    for key, child in zip(keys, children, strict=True):
        yield from flatten(value[key], child, f"{where}[{key!r}]")


def _context(tree: Tree) -> Any:
    context = tree["context"]
    return json.loads(context) if isinstance(context, str) and context.startswith("[") else context


@functools.cache
def _named_tuple(name: str, *fields: str) -> Any:
    return collections.namedtuple(name, fields, rename=True)


@functools.cache
def _imported(path: str) -> Any:
    try:
        return pkgutil.resolve_name(path)
    except (ImportError, AttributeError, ValueError):
        return None


def _class_of(tree: Tree, may_import: bool) -> Any:
    """The model's own class for this node, or None if that cannot be had."""
    path: str = tree.get("class") or ":".join(tree["type"].rsplit(".", 1))
    return _imported(path) if may_import or path.partition(":")[0] in sys.modules else None


def _rebuilt(own: type, values: dict[str, Any]) -> Any:
    return _as_container(own)(**values)


@functools.cache
def _as_container(own: Any) -> type:
    """A subclass that also does what the plain dict or tuple, which it stands for, would."""
    members: dict[str, Any]
    if issubclass(own, collections.OrderedDict):  # transformers' outputs forbid these.
        names = "pop", "update", "setdefault", "__delitem__"
        members = {name: getattr(collections.OrderedDict, name) for name in names}
        members["__reduce__"] = lambda self: (_rebuilt, (own, dict(self)))
    else:
        fields = [field.name for field in dataclasses.fields(own)]

        def present(self: Any) -> tuple[Any, ...]:
            return tuple(item for name in fields if (item := getattr(self, name)) is not None)

        members = {
            "__getitem__": lambda self, index: present(self)[index],
            "__len__": lambda self: len(present(self)),
            "__reduce__": lambda self: (_rebuilt, (own, {n: getattr(self, n) for n in fields})),
        }
    return type(own.__name__, (own,), members | {"__module__": __name__})


def nest(leaves: Iterator[Any], tree: Tree, may_import: bool) -> Any:
    """In the model's own classes. Plain containers stand for those that cannot be had."""
    if tree["type"] is None:
        return next(leaves)
    items = [nest(leaves, child, may_import) for child in tree["children_spec"]]
    own = _class_of(tree, may_import)
    if "fields" in tree:
        fits = getattr(own, "_fields", None) == tuple(tree["fields"])
        return (own if fits else _named_tuple(tree["name"], *tree["fields"]))(*items)
    is_dataclass = isinstance(own, type) and dataclasses.is_dataclass(own)
    if (keys := keys_of(tree)) is not None:
        values = dict(zip(keys, items, strict=True))
        if is_dataclass and issubclass(own, collections.OrderedDict):
            return _rebuilt(own, values)
        return own(values) if own is collections.OrderedDict else values
    if is_dataclass:
        present, absent = _context(tree)
        return _rebuilt(own, dict(zip(present, items, strict=True)) | dict.fromkeys(absent))
    return items if tree["type"] == "builtins.list" else tuple(items)
