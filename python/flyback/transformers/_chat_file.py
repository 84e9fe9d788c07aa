"""Writes the `.fly` file that `flyback.chat` runs. docs/transformers.md lists its entry points."""

import json
from typing import Any

import torch
from torch import Tensor, nn

from .. import _export, _native
from .._example import Example
from .._options import Options
from ._steps import DenseStep
from ._trace import ONE, Range, Trace


def _greedy(logits: Tensor, *_: Tensor) -> Tensor:
    return logits.argmax(1)


def _sampled(logits: Tensor, settings: Tensor, uniform: Tensor) -> Tensor:
    """Top-k, then top-p, as in transformers. The draw inverts the cumulative distribution."""
    temperature, top_k, top_p = settings.unbind()
    scores, order = logits.sort(1, descending=True)
    rank = torch.arange(scores.shape[1], device=scores.device)
    weights = ((scores - scores[:, :1]) / temperature).exp() * ((rank < top_k) | (top_k < 1))
    sums = weights.cumsum(1)
    last = (sums < top_p * sums[:, -1:]).sum(1, keepdim=True).clamp(max=scores.shape[1] - 1)
    return order.gather(1, (sums < uniform * sums.gather(1, last)).sum(1, keepdim=True)).sum(1)


class _Chat(nn.Module):
    seen: Tensor
    sampling: Tensor

    def __init__(self, model: Any, context: int, batch: int) -> None:
        super().__init__()
        self.step, how = DenseStep(model), model.generation_config
        self.caches = nn.Module()
        with torch.device(model.device):
            for place, (heads, width, dtype) in enumerate(self.step.cache_layouts()):
                cache = torch.zeros(batch, heads, context, width, dtype=dtype)
                self.caches.register_buffer(str(place), cache, persistent=False)
            seen = torch.zeros(batch, context, dtype=torch.bool)
            self.register_buffer("seen", seen, persistent=False)
            temperature = (
                (1 if how.temperature is None else how.temperature) if how.do_sample else 0
            )
            settings = torch.tensor([temperature, how.top_k or 0, how.top_p or 1.0])
            self.register_buffer("sampling", settings, persistent=False)

    def forward(self, tokens: Tensor, start: Tensor) -> tuple[Tensor, Tensor]:
        batch, count = tokens.shape
        slots = start + torch.arange(count, device=tokens.device)
        seen = self.seen.narrow(0, 0, batch).index_copy_(1, slots, tokens >= 0)
        positions = (seen.cumsum(1).index_select(1, slots) - 1).clamp(min=0)
        caches = [cache.narrow(0, 0, batch) for cache in self.caches.buffers()]
        last = torch.full((1,), count - 1, device=tokens.device)
        logits = self.step(tokens.clamp(min=0), positions, last, seen, start.clone(), *caches)
        logits, uniform = logits[:, 0].float(), torch.rand(batch, 1, device=tokens.device)
        operands = logits, self.sampling.clone(), uniform
        return logits, torch.cond(self.sampling[0] > 0, _sampled, _greedy, operands).int()

    def set_sampling(self, settings: Tensor) -> Tensor:
        before = self.sampling.clone()
        self.sampling.copy_(torch.where(settings.isnan(), before, settings))
        return before


class _Description(nn.Module):
    content: Tensor

    def __init__(self, description: dict[str, Any], device: torch.device) -> None:
        super().__init__()
        content = torch.frombuffer(bytearray(json.dumps(description).encode()), dtype=torch.uint8)
        self.register_buffer("content", content.to(device), persistent=False)

    def forward(self) -> Tensor:
        return self.content.clone()


def _with_checkpoint_names(program: str, weights: dict[str, Any]) -> _export.Entry:
    """So that `flyback reweight` finds them."""
    renamed = {name.removeprefix("step.model."): weight for name, weight in weights.items()}
    return program.replace('_name": "step.model.', '_name": "'), renamed


def write_chat_file(
    model: Any, tokenizer: Any, path: str, context: int, batch: int, device: Any, options: Options
) -> None:
    most = getattr(model.config.get_text_config(), "max_position_embeddings", context)
    if not 3 <= context <= most:
        raise ValueError(f"the context must be from 3 to {most} tokens for this model")
    if batch < 1:
        raise ValueError("the batch must be at least 1")
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise _native.Unsupported("the tokenizer is not one of the tokenizers library")
    package, chat = _native.Package(path), _Chat(model, context, batch)
    ends = model.generation_config.eos_token_id
    ends = [*(ends if isinstance(ends, list) else [ends]), tokenizer.eos_token_id]
    description = {
        "tokenizer": tokenizer.backend_tokenizer.to_str(),
        "chat_template": tokenizer.chat_template and tokenizer.get_chat_template(),
        "special_tokens": tokenizer.special_tokens_map,
        "stop_tokens": sorted(set(ends) - {None}),
        "context": context,
        "batch": batch,
    }

    tokens = torch.zeros(min(batch, 2), 3, dtype=torch.int32, device=model.device)
    start = torch.zeros(1, dtype=torch.long, device=model.device)
    axes = {0: "sequences", 1: "tokens"} if batch > 1 else {1: "tokens"}
    trace = Trace(chat, (tokens, start), [axes, {}])
    # A declared range would give a GPU a variant for each doubling of the length.
    entries = {
        "decode": trace.entry(sequences=ONE, tokens=ONE),
        "prefill": trace.entry(sequences=Range(1, batch), tokens=Range(min(context, 512))),
        "decode_batch": trace.entry(sequences=Range(batch, batch), tokens=ONE),
        "set_sampling": _export.traced(
            chat, Example((chat.sampling.clone(),), method="set_sampling")
        ),
        "describe": _export.traced(_Description(description, model.device), Example(())),
    }
    entries = {name: _with_checkpoint_names(*entry) for name, entry in entries.items()}
    _export.write_entries(package, entries, options.settings(torch.device(device or model.device)))
