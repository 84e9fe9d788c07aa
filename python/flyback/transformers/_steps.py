"""A model's step as a function of tensors alone, for each layout of the KV cache.

The model builds its own attention, and with a dense cache its own masks.
"""

import contextlib
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers.cache_utils import Cache, DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

from .._native import Unsupported
from .._private import fake_mode
from . import _private

PLAIN_LAYERS = DynamicLayer, DynamicSlidingWindowLayer


class Places(NamedTuple):
    """Layer `i` has its keys in place `2 * i`, and its values in the next."""

    size: int
    write: Callable[[int, Tensor], object]
    read: Callable[[int], Tensor]


class _TracedLayer(DynamicLayer):  # type: ignore[misc]
    is_compileable = True

    def __init__(self, index: int, places: Places, start: Tensor | int, slots: int) -> None:
        super().__init__()
        self.first, self.places, self.start, self.slots = 2 * index, places, start, slots

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        # Both are written first. Reading a pool as it was before a write would copy it.
        self.places.write(self.first, keys)
        self.places.write(self.first + 1, values)
        return self.places.read(self.first), self.places.read(self.first + 1)

    def get_seq_length(self) -> Tensor | int:
        return self.start

    def get_mask_sizes(self, _: int) -> tuple[int, int]:
        return self.slots, 0


class TracedCache(Cache):  # type: ignore[misc]
    def __init__(self, places: Places, start: Tensor | int, slots: int) -> None:
        super().__init__([_TracedLayer(i, places, start, slots) for i in range(places.size // 2)])


def cache_name(model: Any) -> str:
    """What this version of transformers calls the argument."""
    parameters = inspect.signature(type(model).forward).parameters
    for name in _private.CACHE_NAMES:
        if name in parameters:
            return name
    raise Unsupported("the model has no KV cache")


@contextlib.contextmanager
def _indexed_experts(model: Any) -> Iterator[None]:
    """That spelling is traced for any dtype and number of tokens, and reaches the same kernels."""
    before = _private.experts_implementation(model)
    _private.set_experts_implementation(model, "batched_mm")
    try:
        yield
    finally:
        _private.set_experts_implementation(model, before)


class Step(nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        if not _private.has_plain_attention(model):
            raise Unsupported('the attention implementation is neither "sdpa" nor "eager"')
        if model.training:
            raise Unsupported("the model is in training mode")
        self.model, self.cache_name = model, cache_name(model)
        self.picks_rows = "logits_to_keep" in inspect.signature(type(model).forward).parameters

    def logits(self, cache: Cache, rows: Tensor | None, **inputs: Any) -> Tensor:
        """Of the tokens `rows`, or of all."""
        inputs |= {self.cache_name: cache, "use_cache": True, "return_dict": True}
        if self.picks_rows and rows is not None:
            inputs["logits_to_keep"], rows = rows, None
        with _indexed_experts(self.model):
            logits: Tensor = type(self.model).forward(self.model, **inputs).logits
        return logits if rows is None else logits[:, rows]


class DenseStep(Step):
    """Each of the `caches` is [batch, heads, slots, width]. All rows have `start` slots filled, of
    which `seen` tells the tokens from the padding. The step advances `start`.
    """

    def forward(
        self,
        tokens: Tensor,
        positions: Tensor,
        rows: Tensor,
        seen: Tensor,
        start: Tensor,
        *caches: Tensor,
    ) -> Tensor:
        first = start[0].clone()
        slots = first + torch.arange(tokens.shape[1], device=tokens.device)
        start.add_(tokens.shape[1])

        def write(place: int, new: Tensor) -> None:
            caches[place].index_copy_(2, slots, new)

        cache = TracedCache(Places(len(caches), write, caches.__getitem__), first, seen.shape[1])
        return self.logits(
            cache, rows, input_ids=tokens, position_ids=positions, attention_mask=seen
        )

    def cache_layouts(self) -> list[tuple[int, int, torch.dtype]]:
        """The heads, width and dtype of each of the `caches`."""
        cache = DynamicCache(config=self.model.config)
        if kinds := {type(layer) for layer in cache.layers} - set(PLAIN_LAYERS):
            raise Unsupported(f"the model's cache has a {kinds.pop().__name__}")
        tokens = torch.zeros(1, 2, dtype=torch.long, device=self.model.device)
        try:
            with contextlib.nullcontext() if _private.is_split(self.model) else fake_mode():
                self.logits(cache, None, input_ids=tokens)
        except Exception as error:
            reason = str(error).strip().partition("\n")[0]
            raise Unsupported(f"PyTorch cannot trace the model: {reason}") from error
        parts = [part for layer in cache.layers for part in (layer.keys, layer.values)]
        if not parts or any(part is None or part.ndim != 4 for part in parts):
            raise Unsupported("some of the model's layers keep no keys and values")
        return [(part.shape[1], part.shape[3], part.dtype) for part in parts]


class PagedStep(Step):
    """Each of the `pools` is [pages, page, heads, width]. A place is a pool, from a page on."""

    def __init__(self, model: Any, places: Sequence[tuple[int, int]], page: int) -> None:
        super().__init__(model)
        self.places, self.page = places, page

    def pages(self, pools: Sequence[Tensor], place: int) -> Tensor:
        """All are equally long, so that the layers share the work on their indices."""
        pool, first = pools[self.places[place][0]], self.places[place][1]
        return pool.narrow(0, first, pool.shape[0] - max(start for _, start in self.places))

    def masks(self, begin: Tensor | int, end: Tensor, keys: int) -> Any:
        """Each query, of [batch, queries], sees the keys from `begin` to `end`."""
        config, key = self.model.config.get_text_config(), torch.arange(keys, device=end.device)

        def mask(kind: str) -> Tensor:
            first = torch.zeros_like(end) + begin
            if kind == "sliding_attention":
                first = first.maximum(end - config.sliding_window)
            seen = ((key >= first[..., None]) & (key < end[..., None]))[:, None]
            if _private.masks_by_booleans(self.model):
                return seen
            return torch.where(seen, 0, -torch.inf).to(self.model.dtype)

        masks = {kind: mask(kind) for kind in layer_kinds(config)}
        return masks if len(masks) > 1 else masks.popitem()[1]


def layer_kinds(config: Any) -> list[str]:
    sliding = getattr(config, "sliding_window", None)
    alike = ["sliding_attention" if sliding else "full_attention"]
    return sorted(set(getattr(config, "layer_types", None) or alike))


class PackedStep(PagedStep):
    """The tokens of several requests follow each other, and so do the slots that they `read`."""

    def forward(
        self,
        tokens: Tensor,
        positions: Tensor,
        rows: Tensor,
        query_bounds: Tensor,
        key_bounds: Tensor,
        written: Tensor,
        read: Tensor,
        *pools: Tensor,
    ) -> Tensor:
        def write(place: int, new: Tensor) -> None:
            self.pages(pools, place).flatten(0, 1).index_copy_(0, written, new[0].transpose(0, 1))

        def gather(place: int) -> Tensor:
            return (
                self.pages(pools, place).flatten(0, 1).index_select(0, read).transpose(0, 1)[None]
            )

        queries = torch.arange(tokens.shape[1], dtype=query_bounds.dtype, device=tokens.device)
        request = torch.searchsorted(query_bounds, queries, right=True) - 1
        begin = key_bounds[request].clamp(max=read.shape[0] - 1)  # Padding sees one key.
        masks = self.masks(begin[None], begin + positions + 1, read.shape[0])
        cache = TracedCache(Places(len(self.places), write, gather), 0, read.shape[0])
        return self.logits(
            cache, rows, input_ids=tokens, position_ids=positions, attention_mask=masks
        )


class TableStep(PagedStep):
    """Each request has one token, and a row of the page `table`, in which -1 is no page."""

    def forward(
        self,
        tokens: Tensor,
        positions: Tensor,
        rows: Tensor,
        table: Tensor,
        spare_slot: Tensor,
        *pools: Tensor,
    ) -> Tensor:
        tokens, positions = tokens.T, positions.T.long()
        page = table.gather(1, positions // self.page).long()
        written = torch.where(page < 0, spare_slot, page * self.page + positions % self.page)[:, 0]
        pages = table.clamp(min=0).long()

        def write(place: int, new: Tensor) -> None:
            self.pages(pools, place).flatten(0, 1).index_copy_(0, written, new[:, :, 0])

        def gather(place: int) -> Tensor:
            return self.pages(pools, place)[pages].flatten(1, 2).transpose(1, 2)

        keys = table.shape[1] * self.page
        cache = TracedCache(Places(len(self.places), write, gather), 0, keys)
        masks = self.masks(0, positions + 1, keys)
        logits = self.logits(
            cache, None, input_ids=tokens, position_ids=positions, attention_mask=masks
        )
        return logits.transpose(0, 1)[:, rows]
