"""Loaded `.fly` files."""

import json
import os
import sys
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from . import _native
from ._file import File
from ._frameworks import Framework, NumPy
from ._native import Error
from ._trees import flatten, keys_of, nest

Path = str | os.PathLike[str]


class Entry:
    """An entry point. Call it as the model was called, with torch tensors or NumPy arrays."""

    def __init__(self, instance: _native.Instance, ordinal: int, lock: threading.Lock) -> None:
        self._instance, self._ordinal, self._lock = instance, ordinal, lock
        self._trees, self._written = json.loads(instance.trees), instance.written

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        arguments = list(self._arguments(args, kwargs))
        framework = self._framework(arguments)
        with self._lock:
            results = framework.call_checked(self._instance, arguments, self._written)
        # A result's class usually lives in a module that imports PyTorch.
        return nest(iter(results), self._trees["results"], not isinstance(framework, NumPy))

    def _arguments(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Iterator[Any]:
        positional, keywords = self._trees["arguments"]["children_spec"]
        children = positional["children_spec"] + keywords["children_spec"]
        names = self._trees["names"][: len(positional["children_spec"])] + (keys_of(keywords) or [])
        given = dict(zip(names, args, strict=False)) | kwargs
        if len(args) + len(kwargs) != len(names) or set(given) != set(names):
            got = f"{len(args)} by position" + "".join(f", {name}" for name in kwargs)
            raise Error(f"the program takes the inputs ({', '.join(names)}), but got {got}")
        leaves = iter(self._trees["leaves"])
        for name, child in zip(names, children, strict=True):
            for value in flatten(given[name], child, f"the input '{name}'"):
                leaf = next(leaves)
                if "constant" in leaf:
                    _check_constant(leaf, value)
                else:
                    yield _as_argument(leaf["name"], value)

    def _framework(self, arguments: list[Any]) -> Framework:
        tensors = [argument for argument in arguments if not isinstance(argument, int)]
        arrays = sum(isinstance(tensor, np.ndarray) for tensor in tensors)
        if 0 < arrays < len(tensors):
            raise Error("the inputs must be all torch tensors or all NumPy arrays")
        if arrays or sys.modules.get("torch") is None:
            return NumPy()
        import torch

        from ._torch import Torch

        on_cpu = self._instance.device == "cpu"
        return Torch(torch.device("cpu" if on_cpu else f"cuda:{self._ordinal}"))


class Program:
    """A compiled model with its state. `program["name"]` is an entry point, and calling the program
    calls its first. Calls take turns: give each thread a `fork` to run them side by side.

    It can be pickled and copied, with its state.
    """

    def __init__(self, session: _native.Session, ordinal: int, file: File) -> None:
        self._session, self._ordinal, self._file = session, ordinal, file
        self._lock = threading.Lock()
        self._entries = {
            name: Entry(session.entry(name), ordinal, self._lock) for name in session.entries
        }
        self._first = next(iter(self._entries.values()))

    @property
    def device(self) -> str:
        """Either "cpu" or "cuda"."""
        return self._session.entry("").device

    @property
    def entries(self) -> list[str]:
        """The names of the entry points, which share the weights and the state."""
        return list(self._entries)

    def __getitem__(self, name: str) -> Entry:
        if name not in self._entries:
            raise Error(
                f"the program has no entry point {name!r}: it has {', '.join(self.entries)}"
            )
        return self._entries[name]

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._first(*args, **kwargs)

    def reset(self) -> None:
        """Gives the buffers that the model writes the values that they had when it was exported."""
        with self._lock:
            self._session.reset()

    def fork(self) -> "Program":
        """A program that shares this one's kernels and weights, and has a fresh state."""
        return Program(self._session.fork(), self._ordinal, self._file)

    def copy(self) -> "Program":
        """As `fork`, but with this one's state as it is now."""
        twin = self.fork()
        with self._lock:
            twin._session.set_state(self._session.state())
        return twin

    def reweight(self, checkpoint: Path | Sequence[Path], path: Path) -> "Program":
        """Writes this program with other weights to `path`, and loads that. Nothing is compiled.

        `checkpoint` is safetensors files or folders of them, with each tensor under its name in the
        model's `state_dict`.
        """
        files = [checkpoint] if isinstance(checkpoint, str | os.PathLike) else checkpoint
        _native.reweight(self._file.open_path, [os.fspath(f) for f in files], os.fspath(path))
        return load(path, gpu=self._ordinal)

    def __reduce__(self) -> tuple[Any, ...]:
        with self._lock:
            return _restored, (self._file, self._ordinal, self._session.state())


def _restored(file: File, gpu: int, state: dict[str, bytes]) -> Program:
    session = _native.Session(file.open_path, gpu)
    session.set_state(state)
    return Program(session, gpu, file)


def _as_argument(name: str, value: Any) -> Any:
    if isinstance(value, int | np.integer):
        return int(value)
    if not hasattr(value, "__dlpack__"):
        raise Error(f"the input '{name}' must be a tensor, but is a {type(value).__name__}")
    return value


def _check_constant(leaf: dict[str, Any], value: Any) -> None:
    ((kind, wanted),) = leaf["constant"].items()
    wanted = None if kind == "as_none" else float(wanted) if kind == "as_float" else wanted
    if not isinstance(value, int | float | str | None) or value != wanted:
        raise Error(
            f"the export fixed the input '{leaf['name']}' as {wanted!r}, but it is {value!r}"
        )


def load(path: str | os.PathLike[str], *, gpu: int = 0) -> Program:
    """Opens a `.fly` file, on the GPU with this index if it is for CUDA.

    The file holds native code, so trust it as you would a library.
    """
    return Program(_native.Session(path, gpu), gpu, File(path))
