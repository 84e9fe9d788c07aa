"""Runs a function through one of Flyback's routes, and judges the results by eager's."""

import copy
import functools
import tempfile

import flyback
import torch
from flyback._decompositions import Mistraced
from torch import Tensor
from torch._dynamo.exc import BackendCompilerFailed, TorchDynamoException
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils._pytree import tree_leaves, tree_map_only

from .cases.check import move, sharing, steps
from .support import Function, command, compiled
from .sweep import PASSED, Verdict, failure

# Relative and absolute.
TOLERANCES = {
    torch.float64: (1e-7, 1e-7),
    torch.float32: (1e-4, 1e-5),
    torch.float16: (1e-3, 1e-3),
    torch.bfloat16: (1.6e-2, 1e-3),
}


class Untraced(Exception):
    """PyTorch gives Flyback no graph."""


def through_compile(function, calls, device, backend="flyback"):
    stages, dynamic = [], len(calls) > 1 or None
    torch.compiler.reset()
    if backend != "flyback":
        fast = torch.compile(function, backend=backend, fullgraph=True, dynamic=dynamic)
        return [fast(*call) for call in calls]
    fast = compiled(function, dynamic, observe=lambda stage, _: stages.append(stage))
    try:
        results = [fast(*call) for call in calls]
    except BackendCompilerFailed as error:
        raise error.inner_exception from None
    except TorchDynamoException as error:
        raise Untraced(error) from None
    if "program" not in stages:
        raise Untraced("the graph is empty")
    return results


def export(function, calls):
    """The sizes that differ between the calls are dynamic."""
    shapes = torch.export.ShapesCollection()
    for first, *others in zip(*calls, strict=True):
        varying = [a for a, n in enumerate(first.shape) if any(t.shape[a] != n for t in others)]
        shapes[first] = dict.fromkeys(varying, torch.export.Dim.AUTO)
    return torch.export.export(Function(function), calls[0], dynamic_shapes=shapes)


def through_file(function, calls, device, backend="flyback"):
    if backend != "flyback":
        module = export(function, copy.deepcopy(calls)).module()
        return [module(*call) for call in calls]
    how = ["--no-tune", "--device", device]
    if device == "cuda":  # Naming it spares each compilation the start of the driver.
        how += ["--arch", "sm_{}{}".format(*torch.cuda.get_device_capability())]
    with tempfile.TemporaryDirectory() as folder:
        try:
            torch.export.save(export(function, copy.deepcopy(calls)), f"{folder}/model.pt2")
        except Exception as error:
            raise Untraced(error) from None
        done = command("compile", f"{folder}/model.pt2", "-o", f"{folder}/model.fly", *how)
        if done.returncode != 0:
            is_refusal = "cannot compile" in done.stderr and "internal error" not in done.stderr
            raise (flyback.Unsupported if is_refusal else flyback.Error)(done.stderr)
        program = flyback.load(f"{folder}/model.fly")
        return [program(*call) for call in calls]


ROUTES = {"compile": through_compile, "pt2": through_file}


def eagerly(function, calls, device):
    return [function(*call) for call in calls]


def observed(run, function, calls, device):
    """The results, and then the arguments, which may have been written."""
    calls = copy.deepcopy(calls)
    if any(tensor.device.type != device for tensor in tree_leaves(calls)) and device == "cuda":
        calls = move(calls, device)
    return tree_leaves((run(function, calls, device), calls))


def assert_same_kinds(found, wanted):
    for got, want in zip(found, wanted, strict=True):
        if isinstance(want, Tensor):
            assert got.dtype == want.dtype, f"{got.dtype}, not {want.dtype}"
            assert got.shape == want.shape, f"{got.shape}, not {want.shape}"


def assert_as_accurate(got, want, exact):
    """Close to eager, or else no further from a float64 run than twice what eager is."""
    rtol, atol = TOLERANCES.get(getattr(want, "dtype", None), (None, None))
    close = functools.partial(torch.testing.assert_close, equal_nan=True, check_device=False)
    try:
        close(got, want, rtol=rtol, atol=atol)
    except AssertionError:
        if rtol is None:
            raise
        truth = exact().double()
        atol += 2 * (want - truth).nan_to_num(0, 0, 0).abs().max().item()
        close(got.double(), truth, rtol=rtol, atol=atol)


def all_steps(leaves):
    return [steps(leaf) for leaf in leaves if isinstance(leaf, Tensor)]


def foretold(function, calls, device):
    """What PyTorch expects of the results without computing them."""
    with FakeTensorMode(
        allow_non_fake_inputs=True, shape_env=ShapeEnv(), static_shapes=True
    ) as mode:
        return eagerly(function, tree_map_only(Tensor, mode.from_tensor, calls), device)


def judge(function, calls, route, device, eager_device=None, settle=None) -> Verdict:
    """`settle` may replace found results where eager's are only one of the right answers.

    Where Flyback differs from eager, but so does PyTorch's traced graph when PyTorch runs it, the
    verdict is "mistraced". Strides and shared memory may be those of eager or of that graph.
    """
    eager_device = eager_device or device
    in_pytorch = functools.partial(ROUTES[route], backend="aot_eager")

    @functools.cache
    def exact():
        wide = tree_map_only(Tensor, lambda t: t.double() if t.is_floating_point() else t, calls)
        return observed(eagerly, function, wide, eager_device)

    def compare_values(found):
        assert_same_kinds(found, wanted)
        found = settle(found, wanted) if settle else found
        for i, (got, want) in enumerate(zip(found, wanted, strict=True)):
            assert_as_accurate(got, want, lambda i=i: exact()[i])

    def compare_memory(found):
        own = all_steps(found)
        if device == eager_device and own != all_steps(wanted):
            others = (observed(run, function, calls, device) for run in (in_pytorch, foretold))
            assert own in map(all_steps, others), f"strides {own}, not {all_steps(wanted)}"
        if sharing(found) != sharing(wanted):
            traced = sharing(observed(in_pytorch, function, calls, device))
            assert sharing(found) == traced, f"sharing {sharing(found)}, not {sharing(wanted)}"

    try:
        wanted = observed(eagerly, function, calls, eager_device)
    except Exception as error:
        return failure("untraced", error)
    kind = "failed"
    try:
        found = observed(ROUTES[route], function, calls, device)
        flyback.synchronize()
        kind = "wrong"
        compare_values(found)
        compare_memory(found)
        return PASSED
    except Untraced as error:
        return failure("untraced", error)
    except Mistraced as error:
        return failure("mistraced", error)
    except flyback.Unsupported as error:
        return failure("refused", error)
    except Exception as error:
        verdict = failure(kind, error)
    try:
        compare_values(observed(in_pytorch, function, calls, eager_device))
    except Exception as error:
        return Verdict("mistraced", f"{verdict.detail} In PyTorch: {failure(kind, error).detail}")
    return verdict
