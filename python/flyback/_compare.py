"""Finds the first module whose compiled result departs from eager's."""

import builtins
import copy
import dataclasses
import math
import types
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ._private import TorchDispatchMode, dynamo_configured, pytree, schema_of

Inputs = tuple[tuple[Any, ...], dict[str, Any]]
Runner = Callable[[nn.Module, tuple[Any, ...], dict[str, Any]], Any]

NOISY_RUNS = 3
MARGIN = 2  # How many times the noisy runs' distance from eager a result may have.
SUMMING_ULPS = 32  # Full-precision results also differ by the order of their sums.


@dataclasses.dataclass(frozen=True)
class Departure:
    """A module, by its full path, that gives another result when it is compiled."""

    module: str
    detail: str

    def __str__(self) -> str:
        return f"{self.module or 'the model itself'} departs from eager: {self.detail}"


def jittered(value: Tensor, least: float = 0) -> Tensor:
    """As if it had been rounded otherwise. Small whole numbers, as in masks, are exact."""
    if not value.is_floating_point() or value.element_size() < 2 or type(value) is not Tensor:
        return value
    step = max(torch.finfo(value.dtype).eps * (SUMMING_ULPS if value.itemsize > 2 else 1), least)
    noise = torch.empty_like(value).uniform_(-step, step)
    is_exact = ~value.isfinite() | (value == value.round()) & (value.abs() < 1 / step)
    return torch.empty_like(value).copy_(value.where(is_exact, value + value * noise))


class Jitter(TorchDispatchMode):
    """Disturbs the last bits of what each operator computes."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **kwargs or {})
        if op.is_view or schema_of(op).is_mutable:
            return result
        backends: Any = torch.backends
        name = op.overloadpacket.__name__
        setting = backends.cudnn.conv if "conv" in name else backends.cuda.matmul
        is_tf32 = ("conv" in name or name.endswith("mm")) and setting.fp32_precision == "tf32"
        return pytree.tree_map_only(
            Tensor, lambda t: jittered(t, (is_tf32 and t.is_cuda) / 2**10), result
        )


def run_plainly(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return module(*args, **kwargs)


def run_noisily(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    args, kwargs = pytree.tree_map_only(Tensor, jittered, (args, kwargs))
    with Jitter():
        return module(*args, **kwargs)


def outcome(run: Runner, module: nn.Module, inputs: Inputs) -> dict[str, Any]:
    """What a call to a copy of the module returns and leaves in its buffers, by name."""
    module, (args, kwargs) = copy.deepcopy(
        (module, inputs), {id(p): p for p in module.parameters()}
    )
    leaves, _ = pytree.tree_flatten_with_path(run(module, args, kwargs))
    outputs = {f"output{pytree.keystr(path)}": leaf for path, leaf in leaves}
    return outputs | {f"buffer {name}": buffer for name, buffer in module.named_buffers()}


def distances(got: Tensor, want: Tensor) -> tuple[float, float]:
    """The root mean square and the largest of the differences. Only one NaN is infinitely far."""
    is_equal = (got == want) | got.isnan() & want.isnan()
    if is_equal.all():
        return 0, 0
    gaps = (got.double() - want.double()).abs().nan_to_num(math.inf, math.inf).where(~is_equal, 0)
    return gaps.square().mean().sqrt().item(), gaps.max().item()


def difference(got: Any, want: Any, noisy: list[Any]) -> str | None:
    if type(want) not in (Tensor, nn.Parameter):
        is_plain = isinstance(want, int | str) and all(other == want for other in noisy)
        return f"is {got!r}, not {want!r}" if is_plain and got != want else None
    if any(other.shape != want.shape for other in noisy):  # Rounding decides even its size.
        return None
    if (got.dtype, got.shape) != (want.dtype, want.shape):
        return f"is {got.dtype}{list(got.shape)}, not {want.dtype}{list(want.shape)}"
    by_rounding = zip(*(distances(other, want) for other in noisy), strict=True)
    measures = ("a root mean square of", "up to")
    for measure, found, each in zip(measures, distances(got, want), by_rounding, strict=True):
        if found > MARGIN * max(each):
            return f"differs by {measure} {found:.3g}, where rounding explains {max(each):.3g}"
    return None


def examine(path: str, module: nn.Module, inputs: Inputs, compiled: Runner) -> Departure | None:
    want = outcome(run_plainly, module, inputs)
    noisy = [outcome(run_noisily, module, inputs) for _ in range(NOISY_RUNS)]
    got = outcome(compiled, module, inputs)
    for name, value in want.items():
        if found := difference(got.get(name), value, [other.get(name) for other in noisy]):
            return Departure(path, f"its {name} {found}")
    return None


def calls_in(model: nn.Module, inputs: Inputs) -> list[tuple[str, Inputs]]:
    """Each call of a module in an eager run, with its inputs, in the order in which they return."""
    model, (args, kwargs) = copy.deepcopy((model, inputs), {id(p): p for p in model.parameters()})
    paths = {module: path for path, module in model.named_modules()}
    running: list[tuple[str, Inputs]] = []
    returned: list[tuple[str, Inputs]] = []

    def enter(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        running.append((paths[module], copy.deepcopy((args, kwargs))))

    for module in paths:
        if not isinstance(module, torch.jit.ScriptModule):
            module.register_forward_pre_hook(enter, with_kwargs=True, prepend=True)
            module.register_forward_hook(lambda *_: returned.append(running.pop()))
    model(*args, **kwargs)
    return returned


def first_departure(model: Any, inputs: Inputs, options: Mapping[str, Any]) -> Departure | None:
    model = getattr(model, "_orig_mod", model)
    if not isinstance(model, nn.Module):
        raise TypeError(f"compare takes a torch.nn.Module, but got a {type(model).__name__}")
    # Dynamo keeps its graphs on this new code object, so they go with it. Equal layers share one.
    scope = {"__name__": __name__, "__builtins__": builtins}
    runner = types.FunctionType(run_plainly.__code__.replace(), scope)
    compiled = torch.compile(runner, backend="flyback", dynamic=False, options=dict(options))
    limits = {"recompile_limit": 1 << 20, "accumulated_recompile_limit": 1 << 20}
    gpus = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
    with torch.no_grad(), dynamo_configured(limits), torch.random.fork_rng(gpus):
        for path, given in calls_in(model, inputs):
            if found := examine(path, model.get_submodule(path), given, compiled):
                return found
    return None
