"""Continuous batching: transformers schedules the requests, and compiled steps read its pages."""

import copy
import math
import weakref
from collections.abc import Callable
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import ContinuousBatchingConfig
from transformers.modeling_outputs import CausalLMOutputWithPast

from .._native import Unsupported
from .._private import storage_key
from . import _private
from ._forward import Forward, Snapshot
from ._steps import DenseStep, PackedStep, TableStep, layer_kinds
from ._trace import Axes, Range, Trace

LONGEST_TABLE = 1 << 15
"""In tokens. transformers gives longer requests the packed step."""

MOST_KEYS_OF_A_TILE = 1 << 14
"""Decoding requests share one tile of the packed step's attention, which reads all their keys in
turn. With more keys than this, a step of their own costs less."""


class Pools:
    """A paged cache as tensors that do not overlap. Several layers may be views of one."""

    def __init__(self, cache: Any) -> None:
        views, spare_slot = _private.pages_of(cache)
        self.tensors: list[Tensor] = []
        self.places: list[tuple[int, int]] = []
        indices: dict[int, int] = {}
        for view in views:
            page = view[0].shape
            if (index := indices.setdefault(storage_key(view), len(indices))) == len(self.tensors):
                count = view.untyped_storage().nbytes() // view[0].nbytes
                self.tensors.append(view.as_strided((count, *page), view.stride(), 0))
            self.places.append((index, view.storage_offset() // page.numel()))
        self.spare_slot = torch.tensor([spare_slot], device=views[0].device)


class Packed(NamedTuple):
    """What a `PackedStep` takes."""

    tokens: Tensor
    positions: Tensor
    rows: Tensor
    query_bounds: Tensor
    key_bounds: Tensor
    written: Tensor
    read: Tensor

    def leading_decodes(self) -> list[int]:
        """The key bounds of the leading requests with one token. The host waits for them."""
        queries, keys = torch.stack([self.query_bounds, self.key_bounds]).tolist()
        count = next((i for i, bound in enumerate(queries) if bound != i), len(queries))
        return list(keys[: min(count, self.tokens.shape[1])])

    def first(self, key_bounds: list[int], page: int) -> tuple[Tensor, ...]:
        """Those requests, as a `TableStep` takes them."""
        count, longest = len(key_bounds) - 1, max(b - a for a, b in pairwise(key_bounds))
        bounds = self.key_bounds[: count + 1, None]
        firsts = bounds[:-1] + torch.arange(0, longest, page, device=bounds.device)
        table = (self.read[firsts.minimum(bounds[1:] - 1)] // page).int()
        rows = self.rows.clamp(max=count - 1)
        return self.tokens[:, :count], self.positions[:, :count], rows, table

    def after(self, count: int, keys: int) -> "Packed":
        return Packed(
            self.tokens[:, count:],
            self.positions[:, count:],
            (self.rows - count).clamp(min=0),
            self.query_bounds[count:] - count,
            self.key_bounds[count:] - keys,
            self.written[count:],
            self.read[keys:],
        )


class Programs:
    """For any batch, and for one in which all requests decode."""

    def __init__(self, forward: Forward, pools: Pools) -> None:
        model, options, page = forward.model, forward.options, pools.tensors[0].shape[1]

        def zeros(*shape: int, dtype: torch.dtype = torch.int32) -> Tensor:
            return torch.zeros(shape, dtype=dtype, device=model.device)

        def compiled(
            step: Any, arguments: list[tuple[Tensor, Axes]], **ranges: Range
        ) -> Callable[..., Tensor]:
            count = max(first for _, first in pools.places) + 9
            for pool in pools.tensors:
                arguments.append((zeros(count, *pool.shape[1:], dtype=pool.dtype), {0: "pages"}))
            example, axes = zip(*arguments, strict=True)
            module: nn.Module = step(model, pools.places, page)
            try:
                trace = Trace(module, example, axes)
                return trace.compile(options, pages=Range(len(pools.tensors[0])), **ranges)
            except Unsupported as error:
                forward.refuse(error)
                return module

        def tokens() -> list[tuple[Tensor, Axes]]:
            per_token = {1: "tokens"}
            return [(zeros(1, 7), per_token), (zeros(1, 7), per_token), (zeros(3), {0: "rows"})]

        with torch.inference_mode(False):
            packed = tokens() + [(zeros(4), {0: "bounds"}), (zeros(4), {0: "bounds"})]
            packed += [(zeros(7, dtype=torch.long), {0: "tokens"})]
            packed += [(zeros(11, dtype=torch.long), {0: "keys"})]
            sizes = {"tokens": Range(4096), "rows": Range(32), "bounds": Range(33)}
            self.packed = compiled(PackedStep, packed, keys=Range(16384), **sizes)
            tabled = tokens() + [(zeros(7, 5), {0: "tokens", 1: "entries"})]
            tabled += [(zeros(1, dtype=torch.long), {})]
            sizes = {"tokens": Range(128), "rows": Range(128), "entries": Range(-(-2048 // page))}
            self.tabled = compiled(TableStep, tabled, **sizes)

    def mixed(self, batch: Packed, pools: Pools) -> Tensor:
        """The logits of a batch that has prompts, and may have decoding requests before them."""
        has_long_past = len(batch.read) - len(batch.written) > MOST_KEYS_OF_A_TILE
        may_wait = not (batch.read.is_cuda and torch.cuda.is_current_stream_capturing())
        bounds = batch.leading_decodes() if has_long_past and may_wait else [0]
        if bounds[-1] <= MOST_KEYS_OF_A_TILE:
            return self.packed(*batch, *pools.tensors)
        count, page = len(bounds) - 1, pools.tensors[0].shape[1]
        first = self.tabled(*batch.first(bounds, page), pools.spare_slot, *pools.tensors)
        rest = self.packed(*batch.after(count, bounds[-1]), *pools.tensors)
        return torch.where((batch.rows < count)[:, None], first, rest)


class Batching:
    """Gives transformers' manager a twin of the model, whose `forward` is `step`."""

    def __init__(self, forward: Forward) -> None:
        self.forward = forward
        self.twin: Any = None
        self.pools: weakref.WeakKeyDictionary[Any, Pools] = weakref.WeakKeyDictionary()
        self.programs: dict[Any, Programs] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Batching, (self.forward,)

    def _check(self) -> None:
        model = self.forward.model
        config = model.config.get_text_config()
        if kinds := set(layer_kinds(config)) - {"full_attention", "sliding_attention"}:
            raise Unsupported(f"the model has {kinds.pop()}")
        if getattr(config, "kv_lora_rank", None) or _private.is_split(model):
            raise Unsupported("its paged cache holds latents, or is split over processes")
        DenseStep(model).cache_layouts()

    def start(
        self,
        generation_config: Any = None,
        continuous_batching_config: Any = None,
        workload_hints: Any = None,
    ) -> Any:
        model, configs = self.forward.model, (generation_config, continuous_batching_config)
        config = copy.copy(continuous_batching_config or ContinuousBatchingConfig())
        if self.twin is None or not self.snapshot.holds():
            try:
                self._check()
            except Unsupported as error:
                self.forward.refuse(error)
                return type(model).init_continuous_batching(model, *configs, workload_hints)
            self.twin, self.programs = _private.twin_for_batching(model, self.step), {}
            self.snapshot: Snapshot = Snapshot(model)
        self.twin.generation_config = model.generation_config
        if model.device.type == "cuda" and config.use_cuda_graph is None:
            # A compiled step replays its own CUDA graph for any sizes. transformers' need padding.
            config.use_cuda_graph = False
            config.use_async_batching = config.use_async_batching is not False
        entries = config.max_blocks_per_request
        manager = type(model).init_continuous_batching(
            self.twin, generation_config, config, workload_hints
        )

        # transformers keeps the page table for kernels that it knows.
        if entries is None:
            longest = getattr(model.config.get_text_config(), "max_position_embeddings", math.inf)
            if workload_hints is not None:
                longest = workload_hints.max_prompt_length + workload_hints.max_generated_length
            page = _private.page_size_of(manager.continuous_batching_config)
            entries = int(min(longest, LONGEST_TABLE)) // page + 2
        manager.continuous_batching_config.max_blocks_per_request = entries
        _private.refuse_oversized_requests(manager)
        return manager

    def destroy(self) -> None:
        for owner in filter(None, (self.forward.model, self.twin)):
            type(owner).destroy_cached_continuous_batching_manager(owner)

    def step(
        self,
        input_ids: Tensor,
        position_ids: Tensor,
        cache: Any,
        logits_to_keep: Tensor | None = None,
        **batch: Any,
    ) -> Any:
        if "write_index" not in batch:  # transformers asks for the shapes of keys and values.
            return self.forward.__wrapped__(
                input_ids=input_ids, position_ids=position_ids, cache=cache, **batch
            )
        assert logits_to_keep is not None
        if cache not in self.pools:
            self.pools[cache] = Pools(cache)
        pools = self.pools[cache]
        if (key := (*pools.places, pools.tensors[0].shape[1:])) not in self.programs:
            self.programs[key] = Programs(self.forward, pools)
        programs, tokens = self.programs[key], (input_ids, position_ids, logits_to_keep)
        if (table := batch["block_table"]) is not None:
            logits = programs.tabled(*tokens, table[0], pools.spare_slot, *pools.tensors)
        else:
            (written,), (read,) = batch["write_index"], batch["read_index"]
            bounds = batch["cu_seq_lens_k"]
            bounds = bounds["full_attention"] if isinstance(bounds, dict) else bounds
            # Where no request has a past, nothing is listed to be read.
            packed = Packed(
                *tokens, batch["cu_seq_lens_q"], bounds, written, read if len(read) else written
            )
            logits = programs.mixed(packed, pools)
        return CausalLMOutputWithPast(logits=logits)
