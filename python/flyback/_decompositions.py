"""Which operators PyTorch takes apart before Flyback sees a graph: only those it does not know."""

import contextlib
import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import fx

from . import _native, _private

aten = torch.ops.aten

RESIZES = (
    *(f"upsample_nearest{rank}d" for rank in (1, 2, 3)),
    *(f"_upsample_nearest_exact{rank}d" for rank in (1, 2, 3)),
    *("upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d", "upsample_bicubic2d"),
)
# PyTorch dissolves these composites while it traces, unless it is told to keep them. Its spellings
# of the resizes do not always give what eager gives, and that of `one_hot` checks nothing.
KEPT_WHOLE = (
    *(aten.linear.default, aten.rms_norm.default, aten.scaled_dot_product_attention.default),
    aten.bilinear.default,
    aten.one_hot.default,
    *(aten.lstm_cell.default, aten.gru_cell.default),  # On a GPU they become opaque kernels.
    *(getattr(aten, name).vec for name in RESIZES),
)
RECURRENCES = aten.lstm.input, aten.gru.input, aten.rnn_tanh.input, aten.rnn_relu.input


class Mistraced(_native.Unsupported):
    """PyTorch's graph would mean something else than the model, so no part of it may run."""


def _write_windows(windows: torch.Tensor, sizes: list[int], dim: int, size: int, step: int) -> Any:
    """PyTorch spells a write through `unfold` with its gradient, which is zero in the gaps."""
    if sizes and windows.shape[dim % len(sizes)] * size < sizes[dim]:
        raise Mistraced(
            "cannot compile a write through aten.unfold whose windows leave gaps: "
            "PyTorch's tracing loses what is in the gaps"
        )
    spell = _private.decompositions()[aten.unfold_backward.default]
    return spell(windows, sizes, dim, size, step)


def _with_ascending_axes(transform: Any, x: torch.Tensor, axes: list[int], *more: Any) -> Any:
    """For axes in any other order, PyTorch traces an FFT's result with strides that overlap."""
    if (ascending := sorted(axes)) == list(axes):
        return NotImplemented
    return transform(x.movedim(axes, ascending), ascending, *more).movedim(ascending, axes)


@functools.cache
def table() -> dict[Any, Callable[..., Any]]:
    """The operators for which only PyTorch has a meaning, and those that it would mistrace."""
    long_tail = {
        op: decomposition
        for op, decomposition in _private.decompositions().items()
        if isinstance(op, _private.OpOverload)
        and op.namespace == "aten"
        and not _native.knows_operator(str(op.overloadpacket))
    }
    transforms = {op: functools.partial(_with_ascending_axes, op) for op in _private.FFTS}
    return long_tail | transforms | {aten.unfold_backward.default: _write_windows}


def _dropout(x: torch.Tensor, p: float, train: bool) -> Any:
    """When it drops nothing, eager returns the tensor itself, and PyTorch's spelling a copy."""
    return aten.native_dropout(x, p, train)[0] if train and p else x


def _knows_composites(value: Any) -> bool:
    """torchao's tensors do. Other subclasses, such as DTensor, have rules only for their parts."""
    return not _private.is_wrapper_subclass(value) or type(value).__module__.startswith("torchao.")


def composites_kept(values: Iterable[Any] = ()) -> contextlib.AbstractContextManager[Any]:
    """For tracing a graph that computes these `values`."""
    whole = KEPT_WHOLE if all(map(_knows_composites, values)) else ()
    return _private.composites_replaced(whole, {aten.dropout.default: _dropout})


def _recurrent_results(x: torch.Tensor, state: Any, *more: Any) -> tuple[torch.Tensor, ...]:
    states = state if isinstance(state, list | tuple) else [state]
    is_bidirectional, is_batch_first = more[-2:]
    width, time = states[0].size(2) * (1 + is_bidirectional), int(is_batch_first)
    outputs = x.new_empty(x.size(time), x.size(1 - time), width).transpose(0, time)
    return outputs, *(own.new_empty(own.shape) for own in states)


def recurrences_kept(
    traced: fx.GraphModule | None = None,
) -> contextlib.AbstractContextManager[Any]:
    """PyTorch would unroll them, even only to find their shapes, and so fix their length."""
    functions = torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu
    if traced and not any(node.target in functions for node in traced.graph.nodes):
        return contextlib.nullcontext()
    return _private.faked(dict.fromkeys(RECURRENCES, _recurrent_results))


def _encoder_layer_result(x: torch.Tensor, width: int, *_: Any, **__: Any) -> torch.Tensor:
    """Without it, PyTorch leaves `nn.TransformerEncoderLayer` to eager if a size is dynamic."""
    if x.size(-1) != width:
        raise RuntimeError(f"the layer takes a width of {width}, not {x.size(-1)}")
    return x.new_empty(x.shape)


def _gru_cell_results(_: Any, __: Any, state: torch.Tensor, *biases: Any) -> Any:
    """Without it, PyTorch leaves `nn.GRUCell` to eager on a GPU. The second is a workspace."""
    return state.new_empty(state.shape), state.new_empty(state.size(0), 5 * state.size(1))


for _name, _rule in (
    ("_transformer_encoder_layer_fwd", _encoder_layer_result),
    ("_thnn_fused_gru_cell", _gru_cell_results),
):
    with contextlib.suppress(RuntimeError):  # PyTorch refuses if it has one of its own.
        torch.library.register_fake(f"aten::{_name}", _rule)
