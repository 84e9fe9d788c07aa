import os
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, TypeVar

from ._frameworks import Framework

_T = TypeVar("_T")

version: str

class Error(RuntimeError):
    """Bad input, or a machine that lacks something."""

class Unsupported(Error):
    """A valid model that Flyback cannot compile."""

class OutOfMemory(Error):
    """A load or a call has failed for lack of memory. All else is as usable as before."""

class Overlap(Error):
    """An input that the model writes shares memory with another. Nothing has been written."""

class Settings:
    choose: Callable[[list[str]], int]
    thorough: bool
    interpret: str
    def __init__(
        self,
        device: str,
        arch: str,
        ordinal: int,
        tune: bool,
        reuse_memory: bool,
        tf32: tuple[bool, bool],
        observe: Callable[[str, str], None] | None,
    ) -> None: ...

class Package:
    """Entry points, which `write` compiles into a `.fly` file. They share the weights and the state
    that lie at one address. That memory must outlive the package.
    """

    def __init__(self, path: str, /) -> None: ...
    def add_entry(
        self, name: str, program: str, weights: dict[str, tuple[int, int]], settings: Settings, /
    ) -> None: ...
    def write(self) -> None: ...

class Executable:
    """A program whose kernels are on a device."""

class Instance:
    """An executable with the addresses of its constants. It serves one call at a time."""

    device: str
    executable: Executable
    trees: str
    launch_count: int
    written: dict[int, str]
    """The names of the arguments that it writes, by their positions."""
    def __init__(
        self, code: Executable, constants: list[int], overlap: bool, graphs: bool, owner: object, /
    ) -> None:
        """`owner` lives as long as the instance, or any CUDA graph that has captured a call."""

    def __call__(self, arguments: Sequence[Any], framework: Framework, /) -> list[Any]: ...
    def call_from_host(self, arguments: Sequence[Any], framework: Framework, /) -> list[Any]:
        """For a GPU's program, with arguments and results in host memory."""

class Session:
    """A loaded `.fly` file, with its state."""

    entries: list[str]
    def __init__(self, path: str | os.PathLike[str], ordinal: int, /) -> None: ...
    def entry(self, name: str, /) -> Instance: ...
    def reset(self) -> None: ...
    def fork(self) -> Session: ...
    def state(self) -> dict[str, bytes]: ...
    def set_state(self, state: dict[str, bytes], /) -> None: ...

def compile(
    program: str,
    settings: Settings,
    range_of: Callable[[str], tuple[float, float, bool, bool, bool, bool]],
    /,
) -> tuple[Executable, Executable]:
    """Returns the program, and the packer that makes its constants from the frozen weights."""

def check(program: str, /) -> None:
    """Raises `Unsupported`, with the attribute `node` if one is to blame, unless it can be read."""

def reweight(input: str, checkpoints: list[str], output: str, /) -> None: ...
def check_gpu(settings: Settings, /) -> None:
    """Raises `Unsupported` if the GPU is too old for Flyback, or too new for NVRTC."""

def knows_operator(name: str, /) -> bool: ...
def add_package_folder(folder: str, /) -> None: ...
def beside_capture(function: Callable[[], _T], /) -> _T:
    """Calls the function, which may allocate and wait for streams that are not capturing."""

def synchronize() -> None:
    """Waits for every GPU that Flyback has used, and raises any error that a kernel reported."""

class Report:
    title: str
    def add_cost(self, message: str, modules: list[str], /) -> None: ...
    def text(self, folded: bool, /) -> str: ...
    def json(self) -> str: ...
    def write_html(self, path: str, /) -> None: ...
    def write_code(self, folder: str, /) -> None: ...

def trace(function: Callable[[], Any], /) -> Report:
    """What one call of the function launches."""

def bench(function: Callable[[], Any], seconds: float, /) -> Report:
    """The same with times, from calls that take about this long."""

def with_spans(
    function: Callable[[], list[Any]], span: Callable[[str], AbstractContextManager[Any]], /
) -> list[Any]:
    """Calls the function, and runs each of its kernels inside `span(name)`."""
