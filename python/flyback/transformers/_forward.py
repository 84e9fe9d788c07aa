"""A model's `forward`, compiled for the calls that generation makes."""

import functools
import inspect
import operator
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers.cache_utils import DynamicCache
from transformers.modeling_outputs import CausalLMOutputWithPast

from .._fallback import warn
from .._native import Unsupported
from .._options import Options
from .._private import tables_of
from . import _private
from ._cache import Buffers, Layer, buffers_of
from ._steps import PLAIN_LAYERS, DenseStep
from ._trace import ONE, Range, Trace

EXTRA_OUTPUTS = "output_attentions", "output_hidden_states", "output_router_logits"
IGNORED = "tokenizer", "assistant_tokenizer"  # `generate` hands them on.


class Snapshot:
    """Tells whether a model still has the modules and weights that were traced."""

    def __init__(self, model: nn.Module) -> None:
        self.model, self.tables = model, [table for m in model.modules() for table in tables_of(m)]
        self.members, self.facts = self._members(), self._facts()

    def _members(self) -> list[Any]:
        return [member for table in filter(None, self.tables) for member in table.values()]

    def _facts(self) -> tuple[Any, ...]:
        return self.model.training, self.model.dtype, self.model.device

    def holds(self) -> bool:
        members = self._members()
        same = len(members) == len(self.members) and all(map(operator.is_, members, self.members))
        return same and self._facts() == self.facts


class Programs:
    """For prefill, for decoding, and for decoding a single sequence. They share one trace, and all
    compile at once, so that no later call has to.
    """

    prefill: Callable[..., Tensor]
    decode: Callable[..., Tensor]
    decode_one: Callable[..., Tensor]

    def __init__(self, model: Any, options: Options) -> None:
        step = DenseStep(model)
        self.cache_name, self.layouts = step.cache_name, step.cache_layouts()
        self.rows = functools.lru_cache(16)(functools.partial(torch.arange, device=model.device))
        if _private.is_split(model):  # An export cannot hold its collectives.
            fast = torch.compile(step, backend="flyback", options=dict(vars(options)))
            self.prefill = self.decode = self.decode_one = fast
            return

        def arguments(batch: int, count: int, rows: int) -> tuple[Tensor, ...]:
            tokens = torch.zeros(batch, count, dtype=torch.long, device=model.device)
            buffers = Buffers(self.layouts, batch, 48, model.device)
            caches = map(Tensor.clone, buffers.tensors)
            return tokens, tokens.clone(), self.rows(rows), buffers.seen, buffers.start, *caches

        per_token, per_slot = {0: "sequences", 1: "tokens"}, {0: "sequences", 2: "slots"}
        axes = [per_token, per_token, {0: "rows"}, {0: "sequences", 1: "slots"}, {}]
        with torch.inference_mode(False):
            example = arguments(3, 7, 5)
        trace = Trace(step, example, axes + [per_slot] * len(self.layouts))
        compiled = functools.partial(trace.compile, options, slots=Range(1024))
        self.prefill = compiled(sequences=Range(1), tokens=Range(512), rows=Range(1))
        self.decode = compiled(sequences=Range(32), tokens=ONE, rows=ONE)
        self.decode_one = compiled(sequences=ONE, tokens=ONE, rows=ONE)
        for program in self.prefill, self.decode, self.decode_one:
            program(*arguments(1, 1, 1))


class Forward:
    """It runs the model's own `forward` for a call that it cannot speed up, and warns once."""

    def __init__(self, model: Any, options: Options) -> None:
        self.model, self.options = model, options
        own = model.forward
        self.__wrapped__: Callable[..., Any] = own.__wrapped__ if isinstance(own, Forward) else own
        self.names = list(inspect.signature(self.__wrapped__).parameters)
        self.lock, self.reasons = threading.Lock(), set[str]()
        self.snapshot: Snapshot | None = None
        self.programs: Programs | Unsupported = Unsupported()

    def __reduce__(self) -> tuple[Any, ...]:
        return object.__new__, (Forward,), (self.model, self.options, self.__wrapped__, self.names)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.model, self.options, self.__wrapped__, self.names = state
        self.lock, self.reasons, self.snapshot = threading.Lock(), set(), None

    def refuse(self, error: Unsupported) -> None:
        if not self.options.fallback:
            raise error
        if (reason := str(error).partition("\n")[0]) not in self.reasons:
            self.reasons.add(reason)
            warn(f"cannot speed up this call, since {reason}. It runs in eager PyTorch.")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        trains = torch.is_grad_enabled() and any(p.requires_grad for p in self.model.parameters())
        is_paged = "write_index" in kwargs  # `Batching` has refused the model, and said why.
        if not trains and not is_paged and not torch.compiler.is_compiling():
            try:
                return self._run(**dict(zip(self.names, args, strict=False)), **kwargs)
            except Unsupported as error:
                self.refuse(error)
        return self.__wrapped__(*args, **kwargs)

    def _programs(self, is_new_sequence: bool) -> Programs:
        with self.lock:
            if self.snapshot is None or (is_new_sequence and not self.snapshot.holds()):
                try:
                    self.programs = Programs(self.model, self.options)
                except Unsupported as error:
                    self.programs = error
                self.snapshot = Snapshot(self.model)
        if isinstance(self.programs, Unsupported):
            raise Unsupported(str(self.programs))
        return self.programs

    def _run(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Any = None,
        position_ids: Tensor | None = None,
        use_cache: bool | None = None,
        logits_to_keep: int | Tensor = 0,
        return_dict: bool | None = None,
        **others: Any,
    ) -> Any:
        config = self.model.config
        named = [others.pop(name, None) for name in _private.CACHE_NAMES]
        given = next((cache for cache in named if cache is not None), None)
        others = {name: getattr(config, name, None) for name in EXTRA_OUTPUTS} | others
        for name, value in others.items():
            if value is not None and name not in IGNORED and (name not in EXTRA_OUTPUTS or value):
                raise Unsupported(f"it has `{name}`")
        if input_ids is None or input_ids.ndim != 2 or input_ids.numel() == 0:
            raise Unsupported("`input_ids` is not [batch, tokens]")
        cache = DynamicCache() if given is None else given
        if type(cache) is not DynamicCache or cache.offloading:
            raise Unsupported("its cache is not a plain `DynamicCache`")
        if attention_mask is not None and getattr(attention_mask, "ndim", 0) != 2:
            raise Unsupported("`attention_mask` is not [batch, tokens]")
        # Without a cache and a mask, positions may mark packed sequences.
        is_bare = given is None and attention_mask is None
        if position_ids is not None and (position_ids.ndim != 2 or is_bare):
            raise Unsupported("`position_ids` are not those of one sequence a row")
        if input_ids.device != self.model.device or torch.is_autocast_enabled(
            input_ids.device.type
        ):
            raise Unsupported("it runs under autocast, or on several devices")
        is_new = not cache.layers or type(cache.layers[0]) is not Layer
        if is_new and any(type(layer) not in PLAIN_LAYERS for layer in cache.layers):
            raise Unsupported("its cache holds more than keys and values")

        programs = self._programs(is_new)
        buffers, (batch, count) = buffers_of(cache, programs.layouts, input_ids), input_ids.shape
        end = buffers.length + count
        if attention_mask is not None:
            if attention_mask.shape != (batch, end):
                raise Unsupported("`attention_mask` does not cover the cache and the tokens")
            buffers.seen[:, :end] = attention_mask
        if position_ids is None:
            position_ids = torch.arange(buffers.length, end, device=input_ids.device)
        if isinstance(logits_to_keep, int):
            rows = programs.rows(count - min(logits_to_keep or count, count), count)
        else:
            rows = logits_to_keep.long()
        program = programs.prefill
        if count == len(rows) == 1:
            program = programs.decode if batch > 1 else programs.decode_one
        logits = program(
            input_ids.long().contiguous(),
            position_ids.long().expand(batch, count).contiguous(),
            rows,
            buffers.seen,
            buffers.start,
            *buffers.tensors,
        )
        buffers.length = end
        is_kept = given is not None or (config.use_cache if use_cache is None else use_cache)
        kept = {programs.cache_name: cache} if is_kept else {}
        output = CausalLMOutputWithPast(logits=logits, **kept)
        return output.to_tuple() if return_dict is False else output
