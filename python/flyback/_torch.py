"""PyTorch as the framework of a call."""

import os
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from . import _native, _private

_native.add_package_folder(os.path.dirname(os.path.dirname(torch.__file__)))  # for its NVRTC


class Torch:
    def __init__(self, device: torch.device) -> None:
        self.device, self.on_cpu = device, device.type == "cpu"

    def call(self, instance: _native.Instance, arguments: Sequence[Any], /) -> list[Any]:
        # The profiler sees a GPU's kernels by itself.
        if self.on_cpu and _private.is_profiling():
            span = torch.profiler.record_function
            return _native.with_spans(lambda: instance(arguments, self), span)
        return instance(arguments, self)

    def call_checked(
        self, instance: _native.Instance, arguments: list[Any], written: dict[int, str], /
    ) -> list[Any]:
        # DLPack would pass on the memory of a lazily negated tensor without its sign.
        plain = [a.resolve_neg() if isinstance(a, Tensor) and a.is_neg() else a for a in arguments]
        results = self.call(instance, plain)
        if written:
            for position in written:
                if plain[position] is not arguments[position]:
                    self.copy(arguments[position], plain[position])
            increment_version([arguments[position] for position in written])
        return results

    def stream(self) -> int:
        if self.on_cpu:
            torch.get_num_threads()  # The first time on a thread, this gives OpenMP the setting.
            return 0
        return _private.current_stream(self.device.index)

    def seed(self) -> int:
        return int(torch.empty((), dtype=torch.int64, device="cpu").random_())

    def seed_tensor(self) -> Tensor:
        """PyTorch's own kernel draws it, so each replay of a CUDA graph follows the generator."""
        return torch.empty((), dtype=torch.int64, device=self.device).random_()

    def empty(self, dtype: str, shape: list[int], strides: list[int], /) -> Tensor:
        return torch.empty_strided(shape, strides, dtype=getattr(torch, dtype), device=self.device)

    def view(self, base: Tensor, shape: list[int], strides: list[int], offset: int, /) -> Tensor:
        return base.as_strided(shape, strides, base.storage_offset() + offset)

    def copy(self, target: Tensor, source: Tensor, /) -> None:
        target.detach().copy_(source)

    def restrided(self, tensor: Tensor, strides: list[int], /) -> Tensor:
        copy = torch.empty_strided(tensor.shape, strides, dtype=tensor.dtype, device=self.device)
        distinct = tuple(slice(None if stride else 1) for stride in strides)
        copy[distinct] = tensor.detach()[distinct]
        return copy
