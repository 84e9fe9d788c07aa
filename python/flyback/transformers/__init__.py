"""Causal language models of transformers, compiled: `load` a checkpoint, or `accelerate` a model.

transformers keeps the models, the generation loops, the scheduler and the server.
"""

import os
from collections.abc import Mapping
from typing import Any, TypeVar

from torch import nn

from .._options import Options
from . import _private
from ._batching import Batching
from ._cache import Layer
from ._chat_file import write_chat_file
from ._forward import Forward
from ._load import load_model

__all__ = ["accelerate", "export", "load"]

_Model = TypeVar("_Model", bound=nn.Module)


def accelerate(model: _Model, options: Mapping[str, Any] | None = None) -> _Model:
    """Makes `generate`, `generate_batch` and plain calls of the model run compiled, and returns it.

    `options` are the backend's. The weights are always frozen.
    """
    if not hasattr(model, "generate") or model.config.is_encoder_decoder:  # type: ignore[union-attr]
        raise TypeError(f"the model must be a causal language model, not a {type(model).__name__}")
    forward = Forward(model, Options.parse(None, {**(options or {}), "freeze": True}))
    batching = Batching(forward)
    vars(model).update(
        forward=forward,
        init_continuous_batching=batching.start,
        destroy_cached_continuous_batching_manager=batching.destroy,
    )
    _private.defer_stop_checks(Layer)
    return model


def load(
    name: str | os.PathLike[str], *, options: Mapping[str, Any] | None = None, **kwargs: Any
) -> Any:
    """As `AutoModelForCausalLM.from_pretrained`, and then `accelerate`.

    The weights of a quantized checkpoint or a GGUF file stay packed.
    """
    return accelerate(load_model(os.fspath(name), **kwargs), options)


def export(
    model: nn.Module,
    tokenizer: Any,
    path: str | os.PathLike[str],
    *,
    context: int = 2048,
    batch: int = 4,
    device: Any = None,
    arch: str | None = None,
    tune: bool = True,
) -> None:
    """Writes a `.fly` file for `flyback.chat`, whose KV cache holds `batch` x `context` tokens."""
    options = Options(arch=arch, tune=tune)
    write_chat_file(model, tokenizer, os.fspath(path), context, batch, device, options)
