"""Gives a `DynamicCache` buffers with room to grow, which a compiled step writes in place."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import DynamicLayer

Layout = tuple[int, int, torch.dtype]
"""Heads, width and dtype."""

FEWEST_SLOTS = 256


class Buffers:
    """What a `DenseStep` takes. `tensors` has the keys, then the values, of each layer."""

    @torch.inference_mode(False)  # They may be written outside it.
    def __init__(
        self, layouts: Sequence[Layout], batch: int, slots: int, device: torch.device
    ) -> None:
        # Zeros, since a masked NaN may spread. Caches of one layout take one kernel to clear.
        stacks = {
            (heads, width, dtype): iter(
                torch.zeros(count, batch, heads, slots, width, dtype=dtype, device=device)
            )
            for (heads, width, dtype), count in {own: layouts.count(own) for own in layouts}.items()
        }
        self.tensors = [next(stacks[layout]) for layout in layouts]
        self.seen = torch.ones(batch, slots, dtype=torch.bool, device=device)
        self.start = torch.zeros(1, dtype=torch.long, device=device)
        self.length = 0  # The value of `start`.
        self.assigned: dict[int, Tensor | None] = {}  # What transformers has put in their place.


def _place(offset: int) -> Any:
    def get(layer: "Layer") -> Tensor | None:
        buffers: Buffers = layer.buffers
        place: int = 2 * layer.index + offset
        if place in buffers.assigned:
            return buffers.assigned[place]
        return torch.narrow(buffers.tensors[place], 2, 0, buffers.length)

    def assign(layer: "Layer", tensor: Tensor | None) -> None:
        layer.buffers.assigned[2 * layer.index + offset] = tensor

    return property(get, assign)


class Layer(DynamicLayer):  # type: ignore[misc]
    """Its keys and values are views of the buffers, until transformers crops or reorders them."""

    keys, values = _place(0), _place(1)

    def __init__(self, buffers: Buffers, index: int) -> None:
        self.buffers, self.index, self.is_initialized = buffers, index, True
        self.dtype, self.device = buffers.tensors[2 * index].dtype, buffers.seen.device


def _is_cropped(buffers: Buffers, length: int) -> bool:
    """Whether all that was assigned is the buffers' own first `length` slots."""
    return len(buffers.assigned) == len(buffers.tensors) and all(
        held is not None
        and (held.data_ptr(), held.shape) == (whole.data_ptr(), whole[:, :, :length].shape)
        for place, whole in enumerate(buffers.tensors)
        for held in [buffers.assigned[place]]
    )


def buffers_of(cache: Any, layouts: Sequence[Layout], tokens: Tensor) -> Buffers:
    """They hold what the cache does, and have room for `tokens`."""
    batch, count = tokens.shape
    own = cache.layers[0].buffers if cache.layers and type(cache.layers[0]) is Layer else None
    length = own.length if own and not own.assigned else cache.get_seq_length()
    if own and own.seen.shape[0] == batch and length + count <= own.seen.shape[1]:
        if own.assigned and _is_cropped(own, length):
            own.assigned, own.length = {}, length
            own.start.fill_(length)
        if not own.assigned:
            return own
    slots = max(1 << (length + count).bit_length(), FEWEST_SLOTS)
    buffers = Buffers(layouts, batch, slots, tokens.device)
    if length > 0:
        held = [part for layer in cache.layers for part in (layer.keys, layer.values)]
        for whole, part in zip(buffers.tensors, held, strict=True):
            whole[:, :, length - part.shape[2] : length] = part  # A sliding layer keeps the last.
        buffers.length = length
        buffers.start.fill_(length)
    cache.layers = [Layer(buffers, index) for index in range(len(layouts) // 2)]
    return buffers
