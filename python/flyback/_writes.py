"""Notices the writes that PyTorch makes to weights without changing their versions.

Fused optimizers, observers, batch normalization and the broadcast by which a sharded optimizer
shares its results make such writes. Each of their operators gets a kernel just above the device's
own, so calls of compiled graphs pay nothing for the watch.
"""

import functools
import weakref
from typing import Any, Protocol

import torch

from ._private import BELOW_BACKEND_SELECT, OpOverload, pytree, schema_of, storage_key

OPERATORS = (
    *("_fused_adam_", "_fused_adamw_", "_fused_adagrad_", "_fused_sgd_"),
    *("native_batch_norm", "_native_batch_norm_legit", "cudnn_batch_norm", "miopen_batch_norm"),
    *("_batch_norm_with_update", "batch_norm_update_stats"),
    *("batch_norm_gather_stats", "batch_norm_gather_stats_with_counts"),
    "_fused_moving_avg_obs_fq_helper",
)
UNDECLARED = ("running_mean", "running_var", "tensors")  # Written, though schemas may not say so.


class Watcher(Protocol):
    def forget(self, written: set[int], /) -> None:
        """These storages, as `storage_key` names them, have been written."""


_watchers: weakref.WeakSet[Watcher] = weakref.WeakSet()


def _reporting_kernel(operator: OpOverload) -> Any:
    arguments = schema_of(operator).arguments
    written = [i for i, a in enumerate(arguments) if a.is_write or a.name in UNDECLARED]
    training = next((i for i, a in enumerate(arguments) if a.name == "training"), None)

    def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
        result = operator.redispatch(keys & BELOW_BACKEND_SELECT, *args, **kwargs)
        if training is None or args[training]:
            tensors = pytree.tree_leaves([args[i] for i in written if i < len(args)])
            storages = {storage_key(t) for t in tensors if t is not None}
            for watcher in list(_watchers):
                watcher.forget(storages)
        return result

    return torch.compiler.disable(kernel)


@functools.cache
def _install() -> list[torch.library.Library]:
    libraries = {name: torch.library.Library(name, "IMPL") for name in ("aten", "c10d")}
    packets = [getattr(torch.ops.aten, name) for name in OPERATORS]
    if torch.distributed.is_available():
        packets.append(torch.ops.c10d.broadcast_)
    for packet in packets:
        for operator in (getattr(packet, overload) for overload in packet.overloads()):
            kernel = _reporting_kernel(operator)
            libraries[operator.namespace].impl(operator, kernel, "BackendSelect", with_keyset=True)
    return list(libraries.values())


def watch(watcher: Watcher) -> None:
    """For as long as it lives."""
    _install()
    _watchers.add(watcher)
