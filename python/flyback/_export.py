"""From a model to a `.fly` file, by way of `torch.export`."""

import copy
import functools
import json
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, InputSpec, OutputKind, TensorArgument

from . import _decompositions, _native, _torch  # noqa: F401 (_torch says where NVRTC is)
from ._example import Example
from ._export_guards import Comparison, guards_of, trace
from ._literals import lift_literals
from ._options import Options
from ._private import COMPOSITE, constants_added_to, is_wrapper_subclass, pytree
from ._schema import Json, write_program
from ._size_names import with_declared_names

Entry = tuple[str, dict[str, Any]]
"""A program in JSON, and its weights by name."""


class _Function(torch.nn.Module):
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.forward = function


def _as_module(model: Any, method: str) -> torch.nn.Module:
    """A module whose `forward` is that method, and whose weights have their usual names."""
    if isinstance(model, ExportedProgram):
        raise TypeError(
            "the model is already exported: pass its module(), with any dynamic_shapes again, or "
            "save it with torch.export.save for `flyback compile`"
        )
    if not isinstance(model, torch.nn.Module):
        return _Function(model if method == "forward" else getattr(model, method))
    if method == "forward":
        return model
    twin = copy.copy(model)  # It shares the tables of weights, in which tracing swaps them.
    twin.forward = getattr(model, method)
    return twin


def held_weights(exported: ExportedProgram) -> dict[str, Any]:
    return {**exported.state_dict, **exported.constants}


def _as_tree(spec: pytree.TreeSpec) -> Json:
    """PyTorch's serialized form. It has none for named tuples, nor for classes without a name."""
    children = [_as_tree(child) for child in spec.children()]
    named = spec.context if isinstance(spec.context, type) else spec.type
    place = {"class": f"{named.__module__}:{named.__qualname__}"} if named else {}
    if isinstance(named, type) and issubclass(named, tuple) and hasattr(named, "__match_args__"):
        fields = place | {"name": named.__name__, "fields": named.__match_args__}
        return {"type": "builtins.tuple", "context": "null", "children_spec": children} | fields
    try:
        alone = pytree.TreeSpec(spec.type, spec.context, [pytree.treespec_leaf()] * len(children))
        tree: Json = json.loads(pytree.treespec_dumps(alone))[1]
    except NotImplementedError as error:
        raise _native.Unsupported(f"cannot describe an argument or a result: {error}") from None
    return tree | place | {"children_spec": children}


def _hold_literals_as_constants(exported: ExportedProgram) -> None:
    """PyTorch leaves those of a branch in the branch."""
    graph, specs = exported.graph, exported.graph_signature.input_specs
    literals = lift_literals(exported.graph_module)
    place = sum(spec.kind != InputKind.USER_INPUT for spec in specs)
    inputs = graph.find_nodes(op="placeholder")
    for node in inputs[len(specs) :]:
        name = f"<{node.name}>"  # No attribute has such a name.
        exported.constants[name] = literals[node.name]
        graph.find_nodes(op="placeholder")[place].prepend(node)
        specs.insert(place, InputSpec(InputKind.CONSTANT_TENSOR, TensorArgument(node.name), name))
    exported.graph_module.recompile()


def _as_json(exported: ExportedProgram, comparisons: list[Comparison]) -> str:
    signature = exported.graph_signature
    weights = {
        s.arg.name: s.target
        for s in signature.input_specs
        if s.kind != InputKind.USER_INPUT and s.target
    }
    program = write_program(exported.graph_module, weights)
    program["caller_checks_guards"] = False
    program["guards_code"] = guards_of(exported, comparisons)
    # The trace's own ranges start at 2, whatever was declared.
    for symbol, declared in exported.range_constraints.items():
        if str(symbol) in program["range_constraints"] and declared.lower == 0:
            program["range_constraints"][str(symbol)]["min_val"] = 0
    described = program["graph_module"]
    for spec in described["signature"]["input_specs"]:
        if held := spec.get("parameter"):
            held["persistent"] = held["parameter_name"] in exported.state_dict
    for position, spec in enumerate(signature.output_specs):
        if spec.kind != OutputKind.USER_OUTPUT:
            kind = spec.kind.name.lower()
            written = {kind: {kind.removesuffix("_mutation") + "_name": spec.target}}
            described["signature"]["output_specs"][position] = written
    call = exported.module_call_graph[0].signature
    assert call is not None
    described["module_call_graph"] = [
        {
            "signature": {
                "in_spec": json.dumps([1, _as_tree(call.in_spec)]),
                "out_spec": json.dumps([1, _as_tree(call.out_spec)]),
                "forward_arg_names": call.forward_arg_names or [],
            }
        }
    ]
    return json.dumps(with_declared_names(program, exported))


def _give_buffers_one_name(exported: ExportedProgram) -> None:
    """PyTorch cannot decompose a program that writes a tensor which it holds twice, as happens to
    transformers' static cache. All but the first name are left unused and empty.
    """
    first: dict[int, torch.fx.Node] = {}
    inputs = exported.graph.find_nodes(op="placeholder")
    for spec, node in zip(exported.graph_signature.input_specs, inputs, strict=True):
        if spec.target and spec.kind in (InputKind.BUFFER, InputKind.CONSTANT_TENSOR):
            table: Any = exported.state_dict if spec.persistent else exported.constants
            if (twin := first.setdefault(id(table[spec.target]), node)) is not node:
                node.replace_all_uses_with(twin)
                table[spec.target] = torch.empty(0, device=table[spec.target].device)
    exported.graph_module.recompile()


def _hold_constants_as_buffers(exported: ExportedProgram) -> None:
    """PyTorch cannot decompose a program that writes a plain tensor attribute."""
    for spec in exported.graph_signature.input_specs:
        if spec.kind == InputKind.CONSTANT_TENSOR:
            spec.kind, spec.persistent = InputKind.BUFFER, False


def readable(
    exported: ExportedProgram, comparisons: list[Comparison]
) -> tuple[ExportedProgram, str]:
    """The program as it is if Flyback can read that, and decomposed otherwise."""
    _hold_literals_as_constants(exported)
    if not any(map(is_wrapper_subclass, held_weights(exported).values())):
        try:
            program = _as_json(exported, comparisons)
            _native.check(program)
            return exported, program
        except _native.Unsupported:
            pass
    table = {
        op: decomposition
        for op, decomposition in torch.export.default_decompositions().items()
        if op not in (*_decompositions.KEPT_WHOLE, *_decompositions.RECURRENCES)
        and op.has_kernel_for_dispatch_key(COMPOSITE)
    }
    _give_buffers_one_name(exported)
    _hold_constants_as_buffers(exported)
    with constants_added_to(exported.constants):
        exported = exported.run_decompositions(table | _decompositions.table())
    return exported, _as_json(exported, comparisons)


def _in_host_memory(
    weights: dict[str, Any], storages: dict[int, torch.UntypedStorage]
) -> dict[str, Tensor]:
    """Keeps strides, and keeps weights that share memory sharing it, by way of `storages`."""
    moved = {}
    for name, weight in weights.items():
        if not isinstance(weight, Tensor) or weight.is_meta:
            raise _native.Error(f"the weight '{name}' is not a tensor with data")
        source = weight.untyped_storage()
        if source.data_ptr() not in storages:
            storages[source.data_ptr()] = source.cpu()
        host = torch.empty(0, dtype=weight.dtype, device="cpu")
        layout = weight.storage_offset(), weight.shape, weight.stride()
        moved[name] = host.set_(storages[source.data_ptr()], *layout)
        if weight.is_neg():  # Its memory lacks the sign.
            signed = moved[name] = host.new_empty_strided(host.shape, host.stride()).copy_(-host)
            storages[signed.data_ptr()] = signed.untyped_storage()
    return moved


def _bytes_spanned(tensor: Tensor) -> int:
    last = sum((n - 1) * stride for n, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return (last + 1) * tensor.element_size() if tensor.numel() else 0


def traced(model: Any, example: Example) -> Entry:
    export = functools.partial(
        torch.export.export,
        _as_module(model, example.method),
        example.args,
        dict(example.kwargs or {}),
        dynamic_shapes=example.dynamic_shapes,
    )
    with torch.no_grad(), _decompositions.recurrences_kept():
        exported, program = readable(*trace(export))
    return program, held_weights(exported)


def write_entries(
    package: _native.Package, entries: Mapping[str, Entry], settings: _native.Settings
) -> None:
    storages: dict[int, torch.UntypedStorage] = {}
    for name, (program, held) in entries.items():
        weights = _in_host_memory(held, storages)
        places = {key: (w.data_ptr(), _bytes_spanned(w)) for key, w in weights.items()}
        package.add_entry(name, program, places, settings)
    package.write()


def write_package(
    model: Any, examples: Mapping[str, Example], device: Any, options: Options, path: str
) -> None:
    package = _native.Package(path)
    entries = {name: traced(model, example) for name, example in examples.items()}
    if device is None:
        leaves = pytree.tree_leaves((entries, [(e.args, e.kwargs) for e in examples.values()]))
        device = next((t.device for t in leaves if isinstance(t, Tensor) and not t.is_cpu), "cpu")
    write_entries(package, entries, options.settings(torch.device(device)))
