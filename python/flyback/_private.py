"""Every private name of PyTorch's that Flyback uses, so that a new version changes only this file.

Dynamo takes seconds to import, and a loaded program has no need of it. So each function imports
what it needs of it.
"""

import contextlib
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any
from unittest import mock

import torch
from torch import Tensor, fx
from torch._ops import HigherOrderOperator as HigherOrderOperator
from torch._ops import OperatorBase as OperatorBase
from torch._ops import OpOverload as OpOverload
from torch.utils import _python_dispatch, _pytree

# Tensors and calls

pytree = _pytree
TorchDispatchMode = _python_dispatch.TorchDispatchMode
is_wrapper_subclass = _python_dispatch.is_traceable_wrapper_subclass
without_dispatch_modes = _python_dispatch._disable_current_modes
without_subclass_functions = torch._C.DisableTorchFunctionSubclass
version_of: Callable[[Tensor], int] = operator.attrgetter("_version")
base_of: Callable[[Tensor], Tensor | None] = operator.attrgetter("_base")


def storage_key(tensor: Tensor) -> int:
    """Tells storages apart, fake ones too."""
    return int(tensor.untyped_storage()._cdata)


def is_profiling() -> bool:
    return torch.autograd.profiler._is_profiler_enabled


def current_stream(gpu: int) -> int:
    return torch._C._cuda_getCurrentRawStream(gpu)


def tables_of(module: torch.nn.Module) -> tuple[Mapping[Any, Any], ...]:
    """Those of its own modules, weights and forward hooks."""
    hooks = module._forward_hooks, module._forward_pre_hooks
    return module._modules, module._parameters, module._buffers, *hooks


# Operators

schema_of: Callable[[OpOverload], Any] = operator.attrgetter("_schema")
BELOW_BACKEND_SELECT = torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.BackendSelect)
COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
LAZY_CONJUGATE = torch.ops.aten._conj.default
FFTS = [getattr(torch.ops.aten, f"_fft_{kind}").default for kind in ("c2c", "r2c", "c2r")]


def decompositions() -> dict[Any, Callable[..., Any]]:
    from torch._decomp import decomposition_table

    return decomposition_table


def composites_replaced(
    kept: Iterable[OpOverload], respelled: Mapping[OpOverload, Callable[..., Any]]
) -> contextlib.AbstractContextManager[Any]:
    """Meanwhile, tracing does not dissolve the composite operators that are `kept`."""
    from torch._export.utils import _special_op_to_preserve_cia
    from torch.export.exported_program import _override_composite_implicit_decomp

    whole: dict[Any, Any] = dict.fromkeys(kept, _special_op_to_preserve_cia)
    return _override_composite_implicit_decomp(whole | dict(respelled))


@contextlib.contextmanager
def _entry_replaced(table: dict[Any, Any], key: Any, value: Any = None) -> Iterator[None]:
    """Unlike `mock.patch.dict`, it keeps what modules that are imported meanwhile add."""
    before = {key: table.pop(key)} if key in table else {}
    table.update({key: value} if value else {})
    try:
        yield
    finally:
        table.pop(key, None)
        table.update(before)


@contextlib.contextmanager
def faked(rules: Mapping[OpOverload, Callable[..., Any]]) -> Iterator[None]:
    """Meanwhile, these composite operators are traced whole, with the results that a rule makes."""
    import torch._dynamo  # noqa: F401 (it reads the decompositions as it is imported)
    from torch._subclasses.fake_impls import op_implementations_dict

    def in_mode(mode: Any, op: OpOverload, *args: Any, **kwargs: Any) -> Any:
        with mode:
            return rules[op](*args, **kwargs)

    with contextlib.ExitStack() as patches:
        for op in rules:
            patches.enter_context(_entry_replaced(op_implementations_dict, op, in_mode))
            # These would spell the operator out before its rule is asked.
            patches.enter_context(_entry_replaced(decompositions(), op))
            patches.enter_context(mock.patch.dict(op.py_kernels, clear=True))
        patches.enter_context(composites_replaced(rules, {}))
        yield


# Tracing


def aot_autograd(**how: Any) -> Callable[..., Callable[..., Any]]:
    from torch._dynamo.backends.common import aot_autograd

    return aot_autograd(**how)


def boxed(function: Callable[[list[Any]], Any]) -> Callable[[list[Any]], Any]:
    """Tells AOTAutograd that it takes its inputs as one list."""
    vars(function)["_boxed_call"] = True
    return function


def fake_mode() -> contextlib.AbstractContextManager[Any]:
    """Under it, operators give only the shapes and dtypes of their results."""
    return torch._subclasses.FakeTensorMode(allow_non_fake_inputs=True)


def without_fake_mode() -> contextlib.AbstractContextManager[Any]:
    return torch._subclasses.fake_tensor.unset_fake_temporarily()


def fake_mode_of(values: Any) -> Any:
    return torch._guards.detect_fake_mode(values)


def weight_positions() -> list[int]:
    """Among the inputs of the graph that AOTAutograd is compiling."""
    metadata = torch._guards.TracingContext.get().fw_metadata
    return metadata.static_input_indices if metadata else []


def light_wrapper(
    inputs: list[fx.Node], run: Callable[[list[Any]], Any]
) -> Callable[..., Any] | None:
    """AOTAutograd's wrapper of `run`, where that only counts writes and marks dynamic sizes."""
    from torch._functorch._aot_autograd import runtime_wrappers
    from torch._functorch._aot_autograd.descriptors import PlainAOTInput

    renamed = getattr(runtime_wrappers, "mark_dynamo_propagated_dynamic_indices", None)
    mark_dynamic = renamed or runtime_wrappers.maybe_mark_dynamic_helper
    facts: Any = torch._guards.TracingContext.get().fw_metadata
    if (
        torch.is_grad_enabled()
        or any(node.meta.get("desc") != PlainAOTInput(i) for i, node in enumerate(inputs))
        or facts.num_mutated_inp_runtime_indices + facts.num_outputs_aliased > 0
        or facts.grad_enabled_mutation is not None
        or any(hasattr(result, "attrs") for result in facts.subclass_fw_graph_out_meta)
    ):
        return None
    written = facts.mutated_graph_handled_indices_seen_by_autograd
    dynamic = [(i, own.dynamic_dims) for i, own in enumerate(facts.output_info) if own.dynamic_dims]

    def call(*given: Any) -> Any:
        if written:
            torch._C._increment_version([given[position] for position in written])
        results = run([*given])
        for position, axes in dynamic:
            mark_dynamic(results[position], axes)
        return results

    return call


def is_whole_storage(node: fx.Node) -> bool:
    """Whether AOTAutograd made this input of several that overlap, and have no common base."""
    from torch._functorch._aot_autograd.descriptors import SyntheticBaseAOTInput

    return isinstance(node.meta.get("desc"), SyntheticBaseAOTInput)


def is_common_base(node: fx.Node) -> bool:
    from torch._functorch._aot_autograd.descriptors import ViewBaseAOTInput

    return isinstance(node.meta.get("desc"), ViewBaseAOTInput)


def dynamo_configured(settings: dict[str, Any]) -> contextlib.AbstractContextManager[Any]:
    patch: contextlib.AbstractContextManager[Any] = torch._dynamo.config.patch(settings)
    return patch


def all_sizes_are_dynamic() -> bool:
    """Whether Dynamo is tracing under `dynamic=True`."""
    return not torch._dynamo.config.assume_static_by_default


def take_source(node: fx.Node, original: fx.Node | None) -> None:
    """Gives an input the place where Dynamo found another. With none, it becomes a weight."""
    vars(node)["_dynamo_source"] = vars(original)["_dynamo_source"] if original else None
    if original is None:
        node.meta["tensor_dict"] = {"_dynamo_static_input_type": "unguarded"}


def take_weight_sources(module: Any, original: Any) -> None:
    module._param_name_to_source = original._param_name_to_source


@contextlib.contextmanager
def constants_added_to(constants: dict[str, Any]) -> Iterator[None]:
    """`run_decompositions` loses the constants that a tensor subclass makes while it is traced."""
    from torch._export.passes import lift_constants_pass as passes

    lift = passes.lift_constants_pass

    def lift_and_keep(*args: Any) -> Any:
        lifted = lift(*args)
        constants.update({name: lifted[name] for name in lifted.keys() - constants.keys()})
        return lifted

    with mock.patch.object(passes, "lift_constants_pass", lift_and_keep):
        yield


def as_python(expression: Any, names: Mapping[Any, str]) -> str:
    """Spells a formula of sizes, with these names for its symbols."""
    from torch.utils._sympy.printers import PythonPrinter

    class Printer(PythonPrinter):
        def _print_Symbol(self, symbol: Any) -> str:
            return names.get(symbol, str(symbol))

    return str(Printer().doprint(expression))


# Dynamo's guards. A source is the place where it found a value.


def _guards() -> Any:
    return torch._guards.TracingContext.get().guards_context.dynamo_guards


def add_guard(holds: Callable[..., bool], sources: Iterable[Any], reason: str) -> None:
    """Dynamo traces again when `holds`, given the values of the sources, is false."""
    from torch._dynamo.guards import _get_closure_vars
    from torch._dynamo.source import GlobalStateSource

    call = f"holds({', '.join(source.name for source in sources)})"
    scope = _get_closure_vars() | {"holds": holds}

    def install(builder: Any, _: Any) -> None:
        builder.add_python_lambda_leaf_guard_to_root([call], [reason], scope)

    _guards().add(GlobalStateSource().make_guard(install))


def remove_guard(guard: Any) -> None:
    _guards().inner.remove(guard)


def dict_versions() -> Callable[[Any], int]:
    """Returns the function whose result changes with each write to a dict."""
    return torch._C._dynamo.guards.dict_version


def remove_subclass_guards(parts: Mapping[Any, list[str]], kept: Iterable[Any]) -> None:
    """Those on each source's metadata, and on its `parts` that are not among the `kept` sources."""
    from torch._dynamo.guards import GuardBuilder
    from torch._dynamo.source import AttrSource, SubclassAttrListSource

    removed: set[tuple[Any, Any]] = set()
    for source, names in parts.items():
        own = {AttrSource(source, name) for name in names}.difference(kept)
        removed |= {(part, GuardBuilder.TENSOR_MATCH) for part in own}
        removed.add((source, GuardBuilder.TENSOR_SUBCLASS_METADATA_MATCH))
        removed.add((SubclassAttrListSource(source), GuardBuilder.EQUALS_MATCH))
    for guard in list(_guards()):
        if (guard.originating_source, getattr(guard.create_fn, "func", guard.create_fn)) in removed:
            remove_guard(guard)


def _output_graph() -> Any:
    from torch._dynamo.symbolic_convert import InstructionTranslator

    return InstructionTranslator.current_tx().output


def hasattr_guards() -> Iterator[tuple[Any, Any, str, Any]]:
    """For each of Dynamo's guards of `hasattr`: a source, its value, the name, and the guard."""
    from torch._dynamo.guards import GuardBuilder, _get_closure_vars
    from torch._dynamo.source import AttrSource

    graph = _output_graph()
    scope = _get_closure_vars() | {"L": graph.local_scope, "G": graph.global_scope}
    for guard in _guards():
        source, make = guard.originating_source, guard.create_fn
        if make is GuardBuilder.HASATTR and type(source) is AttrSource:
            name, source = source.member, source.base
        elif getattr(make, "func", None) is GuardBuilder.HASATTR:  # As later versions spell it.
            name = make.keywords["attr"]
        else:
            continue
        if not name.startswith("__"):
            yield source, eval(source.name, scope), name, guard


def leave_out_profiler_span() -> None:
    """Dynamo would open one in every call while it gathers this graph's inputs."""
    graph, meanwhile = _output_graph(), contextlib.ExitStack()
    graph.add_cleanup_hook(meanwhile.close)
    meanwhile.enter_context(dynamo_configured({"record_runtime_overhead": False}))


def read_sizes_directly(arguments: Iterable[Any], plain_tensors: set[Any]) -> None:
    """Has Dynamo call `size` and `stride` of these sources itself, and not by way of Python."""
    from torch._dynamo.bytecode_transformation import create_call_method, create_load_method
    from torch._dynamo.codegen import PyCodegen
    from torch._dynamo.source import TensorPropertySource

    constant, extend = PyCodegen.create_load_const, PyCodegen.extend_output

    def made_direct(source: Any) -> Any:
        base, method, axis = source.base, source.prop.method_name(), source.idx

        class DirectProperty(TensorPropertySource):
            def reconstruct(self, codegen: Any) -> None:
                axes = [] if axis is None else [constant(codegen, axis)]
                codegen(base)
                extend(codegen, [create_load_method(method), *axes, *create_call_method(len(axes))])

        return DirectProperty(base, source.prop, axis)

    for argument in arguments:
        if type(argument.source) is TensorPropertySource and argument.source.base in plain_tensors:
            argument.source = made_direct(argument.source)
