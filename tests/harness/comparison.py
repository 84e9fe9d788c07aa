"""Runs a function through one of Flyback's routes, and judges the results by eager's."""

import contextlib
import copy
import functools
import re

import flyback
import torch
from flyback._decompositions import Mistraced
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils._pytree import tree_leaves, tree_map_only

from ..cases.check import move, sharing, steps
from . import pytorch_failures, routes
from .routes import Built, Setup, Untraced
from .sweep import PASSED, Verdict, failure

# `flyback.export` reads a graph as these do, so tests of single operators leave it out.
ROUTES = ("compile", "pt2")
REFUSAL = re.compile("the model was traced for|(dimension|stride) \\d+ of the input .* must be")
# Relative and absolute.
TOLERANCES = {
    torch.float64: (1e-7, 1e-7),
    torch.float32: (1e-4, 1e-5),
    torch.float16: (1e-3, 1e-3),
    torch.bfloat16: (1.6e-2, 1e-3),
}


def eagerly(function, calls, device, setup) -> Built:
    return Built(function)


def foretold(function, calls, device, setup) -> Built:
    """What PyTorch expects of the results without computing them."""

    def run(*call):
        options = {"allow_non_fake_inputs": True, "static_shapes": True}
        with FakeTensorMode(shape_env=ShapeEnv(), **options) as mode:
            return function(*tree_map_only(Tensor, mode.from_tensor, call))

    return Built(run)


def placed(function, calls, device, memory=None):
    """Copies of a module and of the calls, which a run may write."""
    calls = copy.deepcopy(calls)
    if isinstance(function, torch.nn.Module):
        function = copy.deepcopy(function).to(device)
        for name, buffer in function.named_buffers() if memory else ():
            setattr(function, name, memory.copy_of(buffer))
    if memory:
        return function, memory.copy_of(calls)
    if any(tensor.device.type != device for tensor in tree_leaves(calls)) and device == "cuda":
        calls = move(calls, device)
    return function, calls


def answer(built: Built, call):
    """The results, or the error if the program refuses the call, as its trace's guards must."""
    try:
        results = built.run(*call)
    except flyback.Error as error:
        if built.exported is None or not REFUSAL.search(str(error)):
            raise
        is_due = routes.failed_guard(built.exported, call)
        assert is_due or routes.has_untraced_size(built.exported, call), f"no guard fails: {error}"
        return error
    unchecked = built.exported and routes.failed_guard(built.exported, call)
    assert not unchecked, f"the guard {unchecked} was not checked"
    return results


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


class Trial:
    """One function and its calls, on one route."""

    def __init__(self, function, calls, route, device, eager_device, settle, setup) -> None:
        self.function, self.calls, self.route, self.setup = function, calls, route, setup
        self.device, self.eager_device, self.settle = device, eager_device, settle
        self.in_pytorch = functools.partial(routes.in_pytorch, route)
        self.answered = list(range(len(calls)))  # The calls that no guard refused.
        self.small: list[int] = []  # Those of an export with a size of 0 or 1.

    def observed(self, build, device, calls=None):
        """For each answered call its results, and then its arguments, which may be written."""
        function, calls = placed(self.function, calls or self.calls, device)
        run = build(function, calls, device, self.setup).run
        return {i: (run(*calls[i]), calls[i]) for i in self.answered}

    def compiled(self, invalid):
        """As `observed`, through Flyback. Eager refuses the `invalid` calls, so they go last."""
        memory = self.setup.memory
        function, calls = placed(self.function, [*self.calls, *invalid], self.device, memory)
        valid, invalid = calls[: len(self.calls)], calls[len(self.calls) :]
        examples = placed(self.function, self.calls, self.device) if memory else (function, valid)
        with memory.in_use() if memory else contextlib.nullcontext():
            # An export copies its model, but torch.compile runs on the model's own buffers.
            model = function if self.route == "compile" else examples[0]
            built = routes.BUILDERS[self.route](model, examples[1], self.device, self.setup)
            answers = [answer(built, call) for call in valid]
            flyback.synchronize()
            for call in invalid if built.exported else ():
                with contextlib.suppress(flyback.Error):
                    built.run(*call)
                with contextlib.suppress(flyback.Error):
                    flyback.synchronize()
        if memory:
            memory.check()
        self.answered = [i for i in self.answered if not isinstance(answers[i], flyback.Error)]
        if built.exported:
            self.small = [
                i for i in self.answered if routes.has_untraced_size(built.exported, valid[i])
            ]
        return {i: (answers[i], valid[i]) for i in self.answered}

    def compare_values(self, found, wanted) -> None:
        @functools.cache
        def exact():
            def widened(tensor):
                return tensor.double() if tensor.is_floating_point() else tensor

            wide = tree_map_only(Tensor, widened, self.calls)
            return tree_leaves(self.observed(eagerly, self.eager_device, wide))

        found, wanted = tree_leaves(found), tree_leaves(wanted)
        assert_same_kinds(found, wanted)
        found = self.settle(found, wanted) if self.settle else found
        for i, (got, want) in enumerate(zip(found, wanted, strict=True)):
            assert_as_accurate(got, want, lambda i=i: exact()[i])

    def compare_memory(self, found, wanted) -> None:
        """Strides and shared memory may be eager's, or those of PyTorch's graph.

        Where eager makes a view only because a size is 1, an export copies as for other sizes.
        """

        def leaves(observed):
            return tree_leaves([seen for i, seen in observed.items() if i not in self.small])

        found, wanted = leaves(found), leaves(wanted)
        own = all_steps(found)
        if self.device == self.eager_device and own != all_steps(wanted):
            others = (leaves(self.observed(b, self.device)) for b in (self.in_pytorch, foretold))
            assert own in map(all_steps, others), f"strides {own}, not {all_steps(wanted)}"
        if sharing(found) != sharing(wanted):
            traced = sharing(leaves(self.observed(self.in_pytorch, self.device)))
            assert sharing(found) == traced, f"sharing {sharing(found)}, not {sharing(wanted)}"


def judge(
    function,
    calls,
    route,
    device,
    eager_device=None,
    settle=None,
    *,
    setup=None,
    invalid=(),
    subject="",
) -> Verdict:
    """`settle` may replace found results where eager's are only one of the right answers.

    The verdict is "guarded" if all is right, but guards of the trace refused some calls. It is
    "untraced" if PyTorch gives no graph, and "mistraced" if that graph differs from eager when
    PyTorch runs it too. Both need a pin for this `subject` in `pytorch_failures`.
    """
    trial = Trial(function, calls, route, device, eager_device or device, settle, setup or Setup())

    def excused(kind: str, error: Exception, otherwise: Verdict | None = None) -> Verdict:
        detail = failure(kind, error).detail
        if cause := pytorch_failures.cause_of(detail, subject, route):
            return Verdict(kind, f"{cause}: {detail}")
        if otherwise is None:
            return Verdict("unpinned", detail)
        return Verdict(otherwise.kind, f"{otherwise.detail} In PyTorch, unpinned: {detail}")

    try:
        wanted = trial.observed(eagerly, trial.eager_device)
    except Exception as error:
        return excused("untraced", error)
    kind = "failed"
    try:
        found = trial.compiled(invalid)
        kind, refused = "wrong", len(calls) - len(found)
        if refused:  # They must have left the state as it was.
            wanted = trial.observed(eagerly, trial.eager_device)
        trial.compare_values(found, wanted)
        trial.compare_memory(found, wanted)
        return Verdict("guarded", f"{refused} of {len(calls)} calls") if refused else PASSED
    except Untraced as error:
        return excused("untraced", error)
    except Mistraced as error:
        return excused("mistraced", error)
    except flyback.Unsupported as error:
        return failure("refused", error)
    except Exception as error:
        verdict = failure(kind, error)
        if str(error).startswith("strides"):  # They are those that the trace recorded.
            return excused("mistraced", error, verdict)
    try:
        trial.compare_values(trial.observed(trial.in_pytorch, trial.eager_device), wanted)
    except Exception as error:
        return excused("mistraced", error, verdict)
    return verdict
