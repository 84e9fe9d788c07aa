"""The ways from a function to its compiled results, and PyTorch's own run of each one's graph."""

import contextlib
import copy
import dataclasses
import functools
import tempfile
from collections.abc import Callable
from unittest import mock

import flyback
import torch
from flyback import _export
from flyback._options import Options
from torch._dynamo.exc import BackendCompilerFailed, TorchDynamoException
from torch.export import Dim, ExportedProgram

from .guarded_memory import GuardedMemory
from .support import Function, command, compiled


class Untraced(Exception):
    """PyTorch gives Flyback no graph."""


@dataclasses.dataclass
class Setup:
    """How a trial compiles and calls, beyond its route."""

    memory: GuardedMemory | None = None
    arena: bool = True  # Without one, each temporary is an allocation of its own.
    automatic: bool = False  # torch.compile makes sizes dynamic only once they change.
    names_sizes: bool = False  # An export declares its sizes from 0 up, if PyTorch allows that.
    interpret: str = ""  # torch.compile interprets sm_90's "graph" or "schedule".


@dataclasses.dataclass
class Built:
    """A function as a route gives it."""

    run: Callable
    exported: ExportedProgram | None = None


def as_module(function) -> torch.nn.Module:
    return function if isinstance(function, torch.nn.Module) else Function(function)


def dynamic_shapes(calls, named: bool):
    """The sizes that differ between the calls are dynamic."""
    dim_for = functools.cache(lambda sizes: Dim(f"size{hash(sizes) % 10**9}", min=0))
    shapes = torch.export.ShapesCollection()
    for tensors in zip(*calls, strict=True):
        axes = dict(enumerate(zip(*(tensor.shape for tensor in tensors), strict=True)))
        varying = {axis: sizes for axis, sizes in axes.items() if len(set(sizes)) > 1}
        shapes[tensors[0]] = {a: dim_for(s) if named else Dim.AUTO for a, s in varying.items()}
    return shapes


def export(function, calls, setup: Setup, trace=torch.export.export) -> ExportedProgram:
    calls = copy.deepcopy(calls)
    if setup.names_sizes:
        with contextlib.suppress(torch._dynamo.exc.UserError):  # The trace has guards.
            return trace(as_module(function), calls[0], dynamic_shapes=dynamic_shapes(calls, True))
    return trace(as_module(function), calls[0], dynamic_shapes=dynamic_shapes(calls, False))


def load(path: str, setup: Setup):
    return setup.memory.load(path) if setup.memory and not setup.arena else flyback.load(path)


def is_dynamic(calls, setup: Setup) -> bool | None:
    return (len(calls) > 1 and not setup.automatic) or None


def by_compile(function, calls, device, setup: Setup) -> Built:
    stages = []
    torch.compiler.reset()
    options = {"observe": lambda stage, _: stages.append(stage), "reuse_memory": setup.arena}
    if setup.interpret:
        options |= {"interpret": setup.interpret, "arch": "sm_90"}
    fast = compiled(function, is_dynamic(calls, setup), **options)

    def run(*call):
        try:
            with torch._dynamo.config.patch(recompile_limit=len(calls) + 8):
                results = fast(*call)
        except BackendCompilerFailed as error:
            raise error.inner_exception from None
        except TorchDynamoException as error:
            raise Untraced(error) from None
        if "select" not in stages:
            raise Untraced("the graph is empty")
        return results

    return Built(run)


def by_file(function, calls, device, setup: Setup) -> Built:
    how = ["--no-tune", "--device", device, *([] if setup.arena else ["--no-arena"])]
    if device == "cuda":  # Naming it spares each compilation the start of the driver.
        how += ["--arch", "sm_{}{}".format(*torch.cuda.get_device_capability())]
    with tempfile.TemporaryDirectory() as folder:
        try:
            torch.export.save(exported := export(function, calls, setup), f"{folder}/model.pt2")
        except Exception as error:
            raise Untraced(error) from None
        done = command("compile", f"{folder}/model.pt2", "-o", f"{folder}/model.fly", *how)
        if done.returncode != 0:
            is_refusal = "cannot compile" in done.stderr and "internal error" not in done.stderr
            raise (flyback.Unsupported if is_refusal else flyback.Error)(done.stderr)
        return Built(load(f"{folder}/model.fly", setup), exported)


def by_export(function, calls, device, setup: Setup) -> Built:
    traces, trace = [], torch.export.export

    def noted(*args, **kwargs):
        try:
            traces.append(trace(*args, **kwargs))
        except torch._dynamo.exc.UserError:
            raise
        except Exception as error:
            raise Untraced(error) from None
        return traces[-1]

    def write(module, args, dynamic_shapes):
        flyback.export(module, args, f"{folder}/model.fly", dynamic_shapes, device, tune=False)
        return traces[0]

    options = functools.partial(Options, reuse_memory=setup.arena)
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.object(_export.torch.export, "export", noted),
        mock.patch("flyback._options.Options", options),
    ):
        try:
            exported = export(function, calls, setup, write)
        except torch._dynamo.exc.UserError as error:
            raise Untraced(error) from None
        return Built(load(f"{folder}/model.fly", setup), exported)


BUILDERS = {"compile": by_compile, "pt2": by_file, "export": by_export}


def in_pytorch(route: str, function, calls, device, setup: Setup) -> Built:
    if route != "compile":
        return Built(export(function, calls, setup).module())
    torch.compiler.reset()
    dynamic = is_dynamic(calls, setup)
    return Built(torch.compile(function, backend="aot_eager", fullgraph=True, dynamic=dynamic))


def failed_guard(exported: ExportedProgram, call) -> str | None:
    """What the trace assumed that the call breaks, by PyTorch's own record of it."""
    inputs = [node.meta["val"] for node in exported.graph.find_nodes(op="placeholder")]
    pairs = list(zip(inputs[len(inputs) - len(call) :], call, strict=True))
    sizes = [pair for fake, real in pairs for pair in zip(fake.shape, real.shape, strict=True)]
    steps = [
        pair for fake, real in pairs for pair in zip(fake.stride(), real.stride(), strict=True)
    ]
    symbolic = [(s.node, value) for s, value in sizes + steps if isinstance(s, torch.SymInt)]
    values = {node.expr: value for node, value in reversed(symbolic) if node.expr.is_Symbol}

    def value_of(formula):
        try:
            return formula.subs(values)
        except (ZeroDivisionError, AssertionError):  # PyTorch's functions refuse such operands.
            return False

    for size, value in sizes:
        if (value_of(size.node.expr) if isinstance(size, torch.SymInt) else size) != value:
            return f"{size} == {value}"
    for env in {node.shape_env for node, _ in symbolic}:
        for guard in env.guards:
            if value_of(env.replace(guard.expr)) == False:  # noqa: E712 (It may stay a formula.)
                return str(guard.expr)
    return None


def has_untraced_size(exported: ExportedProgram, call) -> bool:
    """PyTorch traces as if no dynamic size were 0 or 1."""
    inputs = [node.meta["val"] for node in exported.graph.find_nodes(op="placeholder")]
    return any(
        isinstance(size, torch.SymInt) and value < 2
        for fake, real in zip(inputs[len(inputs) - len(call) :], call, strict=True)
        for size, value in zip(fake.shape, real.shape, strict=True)
    )
