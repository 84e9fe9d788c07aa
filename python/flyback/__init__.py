"""Flyback compiles PyTorch inference graphs into fused native kernels.

Use `torch.compile(model, backend="flyback")`, or `export` a model to a file and `load` it.
Only compiling needs PyTorch.
"""

import os
from collections.abc import Mapping
from typing import Any

from . import _native
from ._native import Error, Unsupported, synchronize
from ._program import Program, load

__all__ = ["Error", "Program", "Unsupported", "export", "load", "synchronize"]
__version__ = _native.version


def export(
    model: Any,
    args: tuple[Any, ...],
    path: str | os.PathLike[str],
    dynamic_shapes: Any = None,
    device: Any = None,
    *,
    kwargs: Mapping[str, Any] | None = None,
    arch: str | None = None,
    tune: bool = True,
) -> None:
    """Compiles a module or a function, with its weights as they are now, into a `.fly` file.

    `args`, `kwargs` and `dynamic_shapes` are as for `torch.export.export`. `device` defaults to
    that of the tensors. With an `arch` such as "sm_80", compiling for CUDA needs no GPU.
    """
    from ._export import write_package
    from ._options import Options

    options = Options(arch=arch, tune=tune)
    write_package(model, args, dict(kwargs or {}), dynamic_shapes, device, options, os.fspath(path))
