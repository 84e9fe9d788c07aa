"""Gives each buffer of a call memory of its own, in which an access out of bounds shows.

On the CPU a buffer touches a page that cannot be read or written: half of the time after it, and
half of the time before it. All else around it, and around a GPU's buffer, is filled with bytes that
are NaN as floats, and must stay so. New buffers start with those bytes too.
"""

import contextlib
import ctypes
import json
import mmap
import random
from collections.abc import Iterator
from unittest import mock

import flyback
import torch
from flyback import _native
from flyback._torch import Torch
from safetensors import safe_open
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_map_only

POISON = 0xFF
PAGE = mmap.PAGESIZE
LIBC = ctypes.CDLL(None, use_errno=True)


def pages_between_traps(length: int) -> Tensor:
    region = torch.frombuffer(mmap.mmap(-1, length + 2 * PAGE), dtype=torch.uint8)
    for trap in (region.data_ptr(), region.data_ptr() + PAGE + length):
        if LIBC.mprotect(ctypes.c_void_p(trap), ctypes.c_size_t(PAGE), 0) != 0:
            raise OSError(ctypes.get_errno(), "cannot protect a page")
    return region[PAGE:-PAGE]


class GuardedMemory:
    def __init__(self, device: str, seed: int = 0) -> None:
        self.device, self.draw = device, random.Random(seed)
        self.margins: list[Tensor] = []
        self.gaps: list[tuple[Tensor, Tensor]] = []

    def allocate(self, length: int) -> Tensor:
        """Bytes that are all of their storage."""
        if self.device == "cpu":
            room = pages_between_traps(length // PAGE * PAGE + PAGE)
            start = self.draw.choice([0, len(room) - length])
        else:
            room = torch.empty(length + 2 * PAGE, dtype=torch.uint8, device=self.device)
            start = PAGE
        room.fill_(POISON)
        self.margins += [room[:start], room[start + length :]]
        return torch.from_dlpack(room[start : start + length]) if length else room.new_empty(0)

    def empty(self, dtype: torch.dtype, shape, strides) -> Tensor:
        last = sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
        with _disable_current_modes():
            held = self.allocate(0 if 0 in shape else (last + 1) * dtype.itemsize)
            return held.new_empty(0, dtype=dtype).set_(held.untyped_storage(), 0, shape, strides)

    def copy_of(self, values):
        """Keeps strides and offsets. What lies between a tensor's elements is guarded too."""

        def one(tensor: Tensor) -> Tensor:
            held = self.allocate(tensor.untyped_storage().nbytes())
            layout = tensor.storage_offset(), tensor.shape, tensor.stride()
            copy = held.new_empty(0, dtype=tensor.dtype).set_(held.untyped_storage(), *layout)
            if tensor.numel():
                is_gap = torch.ones(len(held) // tensor.itemsize, dtype=torch.bool)
                is_gap.as_strided(*layout[1:], layout[0]).fill_(False)
                self.gaps.append((held.view(-1, tensor.itemsize), is_gap.to(self.device)))
            return copy.copy_(tensor)

        return tree_map_only(Tensor, one, values)

    def load(self, path: str) -> flyback.Entry:
        """The file's first entry point, with its weights and its state in this memory."""
        with safe_open(path, "pt") as file:
            entry = json.loads(file.metadata()["flyback.manifest"])["entries"][0]
            roles = ("constant", "state")
            names = [p["name"] for p in entry["signature"]["parameters"] if p["role"] in roles]
            stored = {
                key.removeprefix("weight."): file.get_tensor(key) for key in file.offset_keys()
            }
        contents = [stored.get(name, torch.empty(0, dtype=torch.uint8)) for name in names]
        places = [self.allocate(len(content)).copy_(content).data_ptr() for content in contents]
        loaded = flyback.load(path)[entry["name"]]
        loaded._instance = _native.Instance(loaded._instance.executable, places, True, True, ())
        return loaded

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        """Calls take their outputs, their temporaries and copies of their inputs from it."""
        restrided = Torch.restrided

        def empty(_, dtype, shape, strides):
            return self.empty(getattr(torch, dtype), shape, strides)

        def copied(framework, tensor, strides):
            return self.copy_of(restrided(framework, tensor, strides))

        with mock.patch.multiple(Torch, empty=empty, restrided=copied):
            yield

    def check(self) -> None:
        around = [*self.margins, *(elements[is_gap].flatten() for elements, is_gap in self.gaps)]
        assert not around or (torch.cat(around) == POISON).all(), "a write outside a tensor"
