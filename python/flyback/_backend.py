"""The backend that `torch.compile(backend="flyback")` finds."""

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from . import _decompositions, _native, _private
from ._aliasing import eager_on_overlap, guard_sharing, has_merged_inputs
from ._compiled import CompiledGraph, changed_at
from ._fallback import compile_around, warn
from ._literals import lift_literals
from ._native import Unsupported
from ._options import Options, convolutions_use_tf32
from ._overhead import if_it_fits, lighten_calls
from ._report import as_fallback
from ._subclasses import with_plain_weights


def return_views_of_written_inputs(module: fx.GraphModule) -> None:
    """Makes each result that views an input's new content view the input itself.

    PyTorch rebuilds such a result from its storage offset, which must be the one in the input.
    """
    graph, output = module.graph, module.graph.output_node()
    writes = graph.find_nodes(op="call_function", target=torch.ops.aten.copy_.default)
    holders: dict[Any, fx.Node] = {write.args[1]: write.args[0] for write in writes}

    def in_input(node: Any) -> fx.Node | None:
        if not isinstance(node, fx.Node) or node in holders:
            return holders.get(node)
        is_view = node.target is operator.getitem or getattr(node.target, "is_view", False)
        if not is_view or (base := in_input(node.args[0])) is None:
            return None
        with graph.inserting_before(output):
            view = graph.node_copy(node, lambda old: base if old is node.args[0] else old)
        args, kwargs = fx.map_arg((view.args, view.kwargs), lambda source: source.meta["val"])
        mode = _private.fake_mode_of(args)
        assert mode is not None and mode.shape_env is not None and callable(view.target)
        with mode, mode.shape_env.ignore_fresh_unbacked_symbols():
            view.meta["val"] = view.target(*args, **kwargs)
        return holders.setdefault(node, view)

    results: Any = output.args[0]
    output.args = (tuple(in_input(result) or result for result in results),)


def return_memory_of_lazy_conjugates(module: fx.GraphModule) -> list[int]:
    """Such a result's memory lacks the sign. This gives the positions that are to get it back."""
    graph, output = module.graph, module.graph.output_node()
    results: Any = output.args[0]
    plain: dict[int, fx.Node] = {}
    for position, result in enumerate(results):
        value = result.meta.get("val") if isinstance(result, fx.Node) else None
        if isinstance(value, Tensor) and value.is_conj():
            with graph.inserting_before(output):
                plain[position] = graph.call_function(_private.LAZY_CONJUGATE, (result,))
            plain[position].meta["val"] = value.conj()
    output.args = (tuple(plain.get(position, result) for position, result in enumerate(results)),)
    return list(plain)


def unwritten_weights(module: fx.GraphModule) -> set[str]:
    inputs = module.graph.find_nodes(op="placeholder")
    written = {
        n.args[0]
        for n in module.graph.find_nodes(op="call_function", target=torch.ops.aten.copy_.default)
    }
    weights = [inputs[position] for position in _private.weight_positions()]
    return {
        node.name
        for node in weights
        if node not in written
        and isinstance(value := node.meta.get("val"), Tensor)
        and all(isinstance(size, int) for size in (*value.shape, *value.stride()))
    }


def merged_storages(module: fx.GraphModule) -> dict[int, int]:
    """PyTorch passes overlapping inputs as their whole storage, but traces only the part they span.

    This gives that part's length, by the position of the storage among the inputs.
    """
    return {
        position: int(node.meta["val"].numel())
        for position, node in enumerate(module.graph.find_nodes(op="placeholder"))
        if _private.is_whole_storage(node)
    }


def needs_gradients(module: fx.GraphModule) -> bool:
    results = [
        node.meta.get("example_value") for node in module.graph.output_node().all_input_nodes
    ]
    return torch.is_grad_enabled() and any(
        isinstance(r, Tensor) and r.requires_grad for r in results
    )


def refuse_writes_to_host_doubles(module: fx.GraphModule) -> None:
    for node in module.graph.find_nodes(op="placeholder"):
        value: Any = node.meta.get("example_value")
        is_double = (
            isinstance(value, Tensor) and value.dtype == torch.float64 and not value.is_inference()
        )
        if is_double and value.is_cpu and value.ndim == 0 and _private.version_of(value) > 0:
            raise _decompositions.Mistraced(
                f"cannot compile a write to {node.name}, a 0-d float64 input on the CPU: "
                "PyTorch's tracing can lose it"
            )


def refuse_unfit_gpus(module: fx.GraphModule, options: Options) -> None:
    """Kernels compile only at the first call, which is too late for the fallback."""
    values = [node.meta.get("example_value") for node in module.graph.nodes]
    for gpu in {value.device for value in values if isinstance(value, Tensor) and value.is_cuda}:
        _native.check_gpu(options.settings(gpu))


def convolutions(module: fx.GraphModule) -> list[fx.Node]:
    return [
        node
        for part in module.modules()
        if isinstance(part, fx.GraphModule)
        for node in part.graph.nodes
        if node.target is torch.ops.aten.convolution.default
    ]


def specialize_filters(module: fx.GraphModule) -> None:
    """`dynamic=True` also makes the channels and taps of weights that are arguments dynamic.

    The fast kernels need them static. Groups may be a dynamic batch, and the first axis with them.
    """
    for node in convolutions(module) if _private.all_sizes_are_dynamic() else ():
        weight: Any = node.args[1]
        for size in weight.meta["val"].shape[isinstance(node.args[-1], fx.Node) :]:
            if isinstance(size, torch.SymInt) and size.node.has_hint():
                int(size)  # This adds a guard.


def guard_tf32(module: fx.GraphModule) -> None:
    """Dynamo guards the setting for matrix products, but not the one for convolutions."""
    results = [node.meta["val"] for node in convolutions(module)]
    if any(result.is_cuda and result.dtype == torch.float32 for result in results):
        traced = convolutions_use_tf32()
        _private.add_guard(
            lambda: convolutions_use_tf32() == traced, [], "cuDNN's TF32 setting changed"
        )


def compile_graph(
    module: fx.GraphModule,
    example_inputs: Sequence[Any],
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Callable[..., Any]:
    chosen = Options.parse(mode, options)
    if needs_gradients(module):
        reason = "only compiles inference, and this graph needs gradients: use torch.no_grad()"
        if not chosen.fallback:
            raise Unsupported(f"Flyback {reason}")
        warn(f"{reason}. It runs in eager PyTorch.")
        return as_fallback(module.forward, "the graph needs gradients")

    light: dict[int, Callable[..., Any] | None] = {}  # By the number of inputs that it takes.

    def compile_functional(functional: fx.GraphModule, _: Sequence[Any]) -> Callable[..., Any]:
        frozen = unwritten_weights(functional) if chosen.freeze else set()
        guard_tf32(functional)
        specialize_filters(functional)
        return_views_of_written_inputs(functional)
        conjugates = return_memory_of_lazy_conjugates(functional)
        traced = functional.graph.find_nodes(op="placeholder")
        storages, literals = merged_storages(functional), lift_literals(functional)
        with _private.without_fake_mode():
            compiled = compile_around(functional, frozen | set(literals), chosen)
        if has_merged_inputs(functional) or not isinstance(compiled, CompiledGraph):
            guard_sharing(module)
        extra = list(literals.values())

        def run(inputs: list[Any]) -> Any:
            for position, length in storages.items():
                inputs[position] = inputs[position][:length]
            results = compiled(inputs + extra if extra else inputs)
            return changed_at(conjugates, Tensor.conj, results) if conjugates else results

        if isinstance(compiled, CompiledGraph):
            with if_it_fits:
                light[len(traced)] = _private.light_wrapper(traced, run)
        return _private.boxed(run)

    def trace(plain: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        wrapped = _private.aot_autograd(
            fw_compiler=compile_functional,
            decompositions=_decompositions.table(),
            keep_inference_input_mutations=True,
        )(plain, inputs)
        return light.get(len(inputs)) or wrapped

    lighten_calls(module)
    try:
        refuse_unfit_gpus(module, chosen)
        refuse_writes_to_host_doubles(module)
        values = (node.meta.get("example_value") for node in module.graph.nodes)
        with _decompositions.composites_kept(values), _decompositions.recurrences_kept(module):
            compiled = with_plain_weights(module, example_inputs, trace, chosen.freeze)
        return eager_on_overlap(compiled, module) if chosen.fallback else compiled
    except Unsupported as error:
        if not chosen.fallback:
            raise
        reason = str(error).partition("\n")[0]
        warn(f"{reason}. The whole graph runs in eager PyTorch.")
        return as_fallback(module.forward, reason)
