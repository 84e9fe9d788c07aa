"""Flyback compiles PyTorch inference graphs into fused native kernels.

Use `torch.compile(model, backend="flyback")`, or `export` a model to a file and `load` it.
Only compiling needs PyTorch.
"""

import importlib
import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from . import _native
from ._example import Example
from ._native import Error, OutOfMemory, Unsupported, synchronize
from ._program import Entry, Program, load
from ._report import Report, bench, explain

if TYPE_CHECKING:
    from ._compare import Departure

__all__ = [
    "Entry",
    "Error",
    "Example",
    "OutOfMemory",
    "Program",
    "Report",
    "Unsupported",
    "bench",
    "compare",
    "explain",
    "export",
    "load",
    "synchronize",
]
__version__ = _native.version


def __getattr__(name: str) -> Any:
    if name == "transformers":  # It imports PyTorch.
        return importlib.import_module(".transformers", __name__)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def export(
    model: Any,
    args: tuple[Any, ...] | Mapping[str, Example],
    path: str | os.PathLike[str],
    dynamic_shapes: Any = None,
    device: Any = None,
    *,
    kwargs: Mapping[str, Any] | None = None,
    arch: str | None = None,
    tune: bool = True,
    thorough: bool = False,
) -> None:
    """Compiles a module or a function, with its weights as they are now, into a `.fly` file.

    `args`, `kwargs` and `dynamic_shapes` are as for `torch.export.export`. `device` defaults to
    that of the tensors. With an `arch` such as "sm_80", compiling for CUDA needs no GPU.

    For several entry points, which share the weights and the state, `args` maps each one's name to
    its `Example`.
    """
    from ._export import write_package
    from ._options import Options

    if not isinstance(args, Mapping):
        args = {"forward": Example(args, kwargs, dynamic_shapes)}
    elif not all(isinstance(example, Example) for example in args.values()):
        raise TypeError("args must be a tuple, or map names of entry points to flyback.Example")
    elif kwargs is not None or dynamic_shapes is not None:
        raise TypeError("with several entry points, each Example has its kwargs and dynamic_shapes")
    options = Options(arch=arch, tune=tune, thorough=thorough)
    write_package(model, args, device, options, os.fspath(path))


def compare(
    model: Any,
    args: tuple[Any, ...],
    kwargs: Mapping[str, Any] | None = None,
    *,
    options: Mapping[str, Any] | None = None,
) -> "Departure | None":
    """Returns the first module whose compiled result departs from eager's, or None.

    Each module is compiled alone, with the backend's `options`, on the inputs that it gets in an
    eager run. The model and its inputs are left as they are.
    """
    from ._compare import first_departure

    if not isinstance(args, tuple | list):
        raise TypeError(f"args must be a tuple of inputs, but is a {type(args).__name__}")
    return first_departure(model, (tuple(args), dict(kwargs or {})), options or {})
