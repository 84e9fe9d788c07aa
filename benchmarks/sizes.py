"""Times one program for many sizes on a GPU, beside a static compilation for each.

python -m benchmarks.sizes [vit] [bert] [frames] [layouts]
"""

import argparse
import copy
import os
import statistics
import sys
import tempfile
from collections.abc import Callable, Sequence
from typing import Any

import flyback
import torch
import torch.fx.experimental._config as symbolic_config
from torch import Tensor, nn
from torch.export import Dim
from torch.utils._pytree import tree_leaves

from workloads import build
from workloads.local_attention import frame
from workloads.measure import ENGINES, burst_seconds, milliseconds


def compiled(model: nn.Module, dynamic: bool) -> Callable[..., Any]:
    torch.compiler.reset()
    symbolic_config.use_duck_shape = False
    fast: Callable[..., Any] = torch.compile(
        model, fullgraph=True, dynamic=dynamic, **ENGINES["flyback"]
    )
    return fast


def print_cost(name: str, plain: float, own: float, agrees: bool) -> None:
    figures = f"{plain:.3f} | {own:.3f} | {own / plain - 1:+.0%}"
    print(f"| {name} | {figures}{'' if agrees else ', wrong'} |", flush=True)


def exported(model: nn.Module, example: Tensor, axes: Any = None) -> Callable[..., Any]:
    with tempfile.TemporaryDirectory() as folder:
        path = os.path.join(folder, "model.fly")
        flyback.export(model, (example,), path, dynamic_shapes=axes and (axes,))
        return flyback.load(path)


def compare(name: str, model: nn.Module, inputs: Sequence[Tensor], axis: int) -> bool:
    size = Dim("size", min=inputs[0].shape[axis], max=inputs[-1].shape[axis])
    dynamic, correct = exported(model, inputs[2], {axis: size}), True
    for x in inputs:
        got, want = (tree_leaves(run(x))[0].float() for run in (dynamic, model))
        agrees = bool((got - want).norm() < 0.05 * want.norm())
        static, own = (milliseconds(run, [(x,)] * 3) for run in (exported(model, x), dynamic))
        print_cost(f"{name} {x.shape[axis]}", static, own, agrees)
        correct &= agrees
    return correct


def vit() -> bool:
    model, calls = build("vit", "full", "cuda", "bf16")
    images = [torch.randn_like(calls[0][0].repeat(n, 1, 1, 1)) for n in (1, 3, 8, 20, 32)]
    return compare("bf16 `vit`, batch", model, images, 0)


class Bert(nn.Module):
    def __init__(self) -> None:
        from transformers import BertConfig, BertModel

        super().__init__()
        self.bert = BertModel(BertConfig())

    def forward(self, tokens: Tensor) -> Any:
        return self.bert(tokens).last_hidden_state


def bert() -> bool:
    model = Bert().to("cuda", torch.bfloat16).eval()
    tokens = [torch.randint(30000, (1, n), device="cuda") for n in (8, 40, 128, 300, 512)]
    return compare("BERT, length", model, tokens, 1)


def frames() -> bool:
    """The local attention on frames that it has not seen."""
    model, calls = build("local_attention", "full", "cuda")
    fast, extra = compiled(model, dynamic=True), []
    milliseconds(fast, calls)
    for height in range(10, 60):
        with torch.device("cuda"):
            new = [frame(height, 2 * height - 11, 256)]
        extra.append(1e3 * (burst_seconds(fast, new, 1) - burst_seconds(fast, new, 1)))
    print(f"\nA new frame adds {statistics.median(extra):.3f} ms, and {max(extra):.3f} at most.")
    return True


def padded(tensor: Tensor, first: int) -> Tensor:
    """The axes from `first` on make up rows, which start at multiples of 64."""
    rows = tensor.flatten(first)
    return nn.functional.pad(rows, (0, -rows.shape[-1] % 64))[..., : rows.shape[-1]].view_as(tensor)


def layouts() -> bool:
    """What inputs and weights cost more when they are not contiguous."""

    def cost(name: str, dynamic: bool, *pairs: tuple[nn.Module, Sequence[Tensor]]) -> bool:
        (want, plain), (got, ms) = (
            (tree_leaves(fast(*call))[0].float(), milliseconds(fast, [tuple(call)] * 3))
            for model, call in pairs
            for fast in [compiled(model, dynamic)]
        )
        agrees = bool((got - want).norm() < 0.01 * want.norm())
        print_cost(name, plain, ms, agrees)
        return agrees

    print("\n| layout | contiguous, ms | that layout, ms | cost |\n" + "| --- " * 4 + "|")
    model, (call, *_) = build("local_attention", "full", "cuda")
    scores, offsets, outside, mask, values = call
    shared = offsets[..., :1].expand_as(offsets)
    strided = {
        "padded mask": (scores, offsets, outside, padded(mask, 3), values),
        "all inputs padded": tuple(padded(tensor, 3) for tensor in call),
        "broadcast offsets": (scores, shared, outside, mask, values),
    }
    correct = [
        cost(
            f"`local_attention`, {name}", True, (model, [t.contiguous() for t in own]), (model, own)
        )
        for name, own in strided.items()
    ]
    vit, (call, *_) = build("vit", "full", "cuda", "bf16")
    by_pixel = copy.deepcopy(vit).to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    correct.append(cost("bf16 `vit`, channels-last weights", False, (vit, call), (by_pixel, call)))
    return all(correct)


def main() -> int:
    parts = {part.__name__: part for part in (vit, bert, frames, layouts)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="|".join(parts))
    chosen = parser.parse_args().parts or list(parts)
    if unknown := set(chosen) - set(parts):
        parser.error(f"there is no part {min(unknown)!r}")
    if not torch.cuda.is_available():
        print("The benchmark of sizes needs an NVIDIA GPU.")
        return 0
    print("| size | static, ms | dynamic, ms | cost |\n" + "| --- " * 4 + "|")
    correct = [parts[name]() for name in chosen]
    return 0 if all(correct) else 1


if __name__ == "__main__":
    with torch.no_grad():
        sys.exit(main())
