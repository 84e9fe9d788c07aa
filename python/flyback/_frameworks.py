"""What a call needs from the library whose tensors it was given."""

import secrets
import sys
from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np

from ._native import Error, Instance


class Framework(Protocol):
    def call(self, instance: Instance, arguments: Sequence[Any], /) -> list[Any]: ...
    def call_checked(
        self, instance: Instance, arguments: list[Any], written: dict[int, str], /
    ) -> list[Any]:
        """As `call`, for arguments that no guard has seen. `written` is the instance's."""

    def stream(self) -> int: ...
    def seed(self) -> int: ...
    def seed_tensor(self) -> Any:
        """A new seed, as a 0-d int64 tensor on the device."""

    def empty(self, dtype: str, shape: list[int], strides: list[int], /) -> Any: ...
    def view(self, base: Any, shape: list[int], strides: list[int], offset: int, /) -> Any: ...
    def copy(self, target: Any, source: Any, /) -> None: ...
    def restrided(self, tensor: Any, strides: list[int], /) -> Any:
        """A copy with these strides."""


class NumPy:
    def call(self, instance: Instance, arguments: Sequence[Any], /) -> list[Any]:
        if instance.device == "cpu":
            return instance(arguments, self)
        for name in instance.written.values():
            raise Error(f"the model writes its input '{name}', so that must be on its GPU")
        return instance.call_from_host(list(map(np.asarray, arguments)), self)

    def call_checked(
        self, instance: Instance, arguments: list[Any], written: dict[int, str], /
    ) -> list[Any]:
        for position, array in enumerate(arguments):
            # DLPack takes neither read-only arrays nor those of the other byte order.
            if not isinstance(array, np.ndarray) or (
                array.flags.writeable and array.dtype.isnative
            ):
                continue
            if position in written:
                fault = "has the other byte order" if array.flags.writeable else "is read-only"
                raise Error(f"the model writes its input '{written[position]}', but that {fault}")
            arguments[position] = array.astype(array.dtype.newbyteorder("="))
        return self.call(instance, arguments)

    def stream(self) -> int:
        if torch := sys.modules.get("torch"):
            torch.get_num_threads()  # As in `Torch.stream`.
        return 0

    def seed(self) -> int:
        return secrets.randbits(63)

    def seed_tensor(self) -> Any:
        return np.array(self.seed(), np.int64)

    def empty(self, dtype: str, shape: list[int], strides: list[int], /) -> Any:
        if dtype.startswith(("bfloat", "float8")):
            raise Error(f"the program returns {dtype}, which NumPy lacks: pass torch tensors")
        span = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
        return self.view(np.empty(max(span, 1), dtype), shape, strides, 0)

    def view(self, base: Any, shape: list[int], strides: list[int], offset: int, /) -> Any:
        flat = np.lib.stride_tricks.as_strided(base, (offset + 1,), (base.itemsize,))[offset:]
        return np.lib.stride_tricks.as_strided(flat, shape, [s * base.itemsize for s in strides])

    def copy(self, target: Any, source: Any, /) -> None:
        target[...] = source

    def restrided(self, tensor: Any, strides: list[int], /) -> Any:
        copy = self.empty(tensor.dtype.name, tensor.shape, strides)
        copy[...] = tensor
        return copy
