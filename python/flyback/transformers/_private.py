"""Every name of transformers' that Flyback uses and that is private or differs between versions."""

import copy
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import transformers.generation.utils
from packaging.version import Version
from torch import Tensor

from .._native import Unsupported

OLDEST, NEWEST = "5.17", "5.27"
if not Version(OLDEST) <= Version(transformers.__version__) < Version("6.dev0"):
    raise ImportError(
        f"flyback.transformers is tested with transformers {OLDEST} to {NEWEST}, "
        f"but this is {transformers.__version__}"
    )

CACHE_NAMES = "cache", "past_key_values"


def is_split(model: Any) -> bool:
    """Whether each of several processes holds a part of it."""
    return (getattr(model, "_tp_size", None) or 1) > 1


def masks_by_booleans(model: Any) -> bool:
    return bool(model.config._attn_implementation == "sdpa")


def has_plain_attention(model: Any) -> bool:
    return model.config._attn_implementation in ("sdpa", "eager")


def experts_implementation(model: Any) -> str | None:
    return getattr(model.config, "_experts_implementation", None)


def set_experts_implementation(model: Any, name: str | None) -> None:
    model.config._experts_implementation = name


@functools.cache
def defer_stop_checks(layer_type: type) -> None:
    """Has `generate` queue the next step before it reads a token, for caches of such layers.

    transformers does that by itself on "mps". A cache that the caller gets back is left alone,
    since it would be cropped at each step.
    """
    check = transformers.generation.utils.DeferredStopCheck
    by_itself = check.is_supported

    def is_supported(device: Any, cache: Any, is_returned: bool, *args: Any, **kwargs: Any) -> Any:
        is_own = any(type(layer) is layer_type for layer in getattr(cache, "layers", ()))
        if is_own and device.type == "cuda" and not is_returned:
            device = torch.device("mps")
        return by_itself(device, cache, is_returned, *args, **kwargs)

    check.is_supported = staticmethod(is_supported)


def twin_for_batching(model: Any, forward: Callable[..., Any]) -> Any:
    """What continuous batching is to see. For "flash" attention it builds no masks on the host, and
    uses CUDA graphs. Without sliding windows, all layers share one page table.
    """
    twin = copy.copy(model)
    twin.config, twin.forward = copy.deepcopy(model.config), forward
    twin.config._attn_implementation = "paged|flash_flyback"
    text = twin.config.get_text_config()
    text.sliding_window, text.layer_types = None, ["full_attention"] * text.num_hidden_layers
    return twin


class Pages(NamedTuple):
    """The memory of a paged cache."""

    views: list[Tensor]  # The keys, then the values, of each layer, as [pages, page, heads, width].
    spare_slot: int  # Padding writes there.


def pages_of(cache: Any) -> Pages:
    """Unwritten slots hold zeros, since a masked NaN may spread."""
    try:
        if hasattr(cache, "layer_to_allocator"):
            layers = sorted(cache.layer_to_allocator.items())
            views = [view for i, owner in layers for view in owner.get_cache_for_block_table(i)]
            return Pages(views, layers[0][1].write_trash_index)
        pairs = zip(cache.key_cache, cache.value_cache, strict=True)
        views = [view.zero_().unflatten(0, (-1, cache.block_size)) for p in pairs for view in p]
        return Pages(views, cache.write_trash_index)
    except AttributeError as error:
        raise Unsupported(
            f"the paged cache of transformers {transformers.__version__} is not that of "
            f"{OLDEST} to {NEWEST}: {error}"
        ) from None


def page_size_of(config: Any) -> int:
    return int(getattr(config, "page_size", None) or config.block_size)


def refuse_oversized_requests(manager: Any) -> None:
    """In 5.17, a request that outgrows the whole cache would end the loop for all."""
    if not hasattr(type(manager), "_create_batch_processor"):
        return

    def add(scheduler: Any, request: Any) -> None:
        tokens, room = len(request.initial_tokens) + (request.max_new_tokens or 1), scheduler.cache
        if tokens > room.num_pages:
            raise ValueError(
                f"the request needs {tokens} tokens, but the cache has {room.num_pages}"
            )
        type(scheduler).add_waiting_request(scheduler, request)

    def create() -> Any:
        processor = type(manager)._create_batch_processor(manager)
        processor.scheduler.add_waiting_request = functools.partial(add, processor.scheduler)
        return processor

    manager._create_batch_processor = create


def _load_for_server(load: Callable[..., Any], owner: Any, name: str, **_: Any) -> Any:
    if owner.quantization:
        raise Unsupported("--quantization is not supported: serve a quantized checkpoint")
    name, _at, revision = name.partition("@")
    name, _colon, file = name.partition(":")
    how = {"revision": revision or None, "trust_remote_code": owner.trust_remote_code}
    how |= {"gguf_file": file} if file else {}
    with torch.no_grad():
        return load(name, dtype=owner.dtype, device_map=owner.device, **how)


def make_server_use(load: Callable[..., Any]) -> None:
    """The server may pickle its loader for another process, so the hook is part of the instance."""
    from transformers.cli.serving import model_manager

    owner = getattr(model_manager, "ModelLoader", model_manager.ModelManager)
    initialize = owner.__init__

    def with_hook(self: Any, *args: Any, **kwargs: Any) -> None:
        self._load_model = functools.partial(_load_for_server, load, self)
        initialize(self, *args, **kwargs)

    owner.__init__ = with_hook
