"""Times one layer's experts on a GPU, from the router's logits to the weighted sum.

python -m benchmarks.experts [--tokens T...]

A call goes through several layers, whose chosen experts together overflow L2.
"""

import argparse
import sys
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .formats import BF16, FORMATS
from .kernels import Case, microseconds

# The format, the experts, how many a token chooses, the model's width and an expert's.
MODELS = {
    "Qwen3-30B-A3B": ("bf16", 128, 8, 2048, 768),
    "gpt-oss-20b": ("mxfp4", 32, 4, 2880, 2880),
}
SPELLINGS = ("sorted", "indexed")
LAYERS = 3


class Experts(nn.Module):
    """In either of transformers' spellings: `grouped_mm` of sorted rows, or `bmm` by an index."""

    def __init__(
        self, name: str, experts: int, chosen: int, width: int, hidden: int, spelling: str
    ) -> None:
        super().__init__()
        self.gate_up = FORMATS[name](experts * 2 * hidden, width)
        self.down = FORMATS[name](experts * width, hidden)
        self.experts, self.chosen, self.spelling = experts, chosen, spelling

    def route(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        scores, ids = logits.topk(self.chosen)
        return scores.softmax(-1), ids

    def activate(self, both: Tensor) -> Tensor:
        gate, up = both.chunk(2, -1)
        return F.silu(gate) * up

    def forward(self, x: Tensor, logits: Tensor) -> Tensor:
        scores, ids = self.route(logits)
        gate_up, down = (
            w.view(self.experts, -1, w.shape[1]) for w in (self.gate_up(), self.down())
        )
        ids = ids.flatten()
        if self.spelling == "indexed":
            rows = x.repeat_interleave(self.chosen, 0)
            rows = self.activate(torch.bmm(gate_up[ids], rows[..., None])[..., 0])
            rows = torch.bmm(down[ids], rows[..., None])[..., 0]
        else:
            ids, order = ids.sort()
            counts = torch.histc(ids.float(), self.experts, 0, self.experts - 1)
            ends = counts.cumsum(0, dtype=torch.int32)
            rows = self.activate(torch._grouped_mm(x[order // self.chosen], gate_up.mT, ends))
            rows = torch._grouped_mm(rows, down.mT, ends)
            rows = torch.empty_like(rows).index_copy_(0, order, rows)
        return (rows.view(*scores.shape, -1) * scores[..., None]).sum(1).to(x.dtype)


def time_of(model: str, spelling: str, tokens: int) -> float:
    name, experts, chosen, width, hidden = MODELS[model]
    layers = [Experts(name, experts, chosen, width, hidden, spelling) for _ in range(LAYERS)]

    def through_all(x: Tensor, logits: list[Tensor]) -> Tensor:
        for layer, own in zip(layers, logits, strict=True):
            x = layer(x, own + x[:, :experts].sign())  # So that no router can run ahead.
        return x

    x = torch.randn(tokens, width, dtype=BF16) / 64
    logits = [torch.randn(tokens, experts) for _ in layers]
    torch.compiler.reset()
    options: dict[str, Any] = {"freeze": True, "fallback": False}
    run = torch.compile(through_all, backend="flyback", options=options)
    run(x, logits)
    (total,) = microseconds([lambda: run(x, logits)], Case(model, 1e11, through_all, []))
    return total / LAYERS


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", nargs="+", type=int, default=[1, 8, 32, 256, 4096])
    tokens = parser.parse_args().tokens
    if not torch.cuda.is_available():
        print("The benchmark of experts needs an NVIDIA GPU.")
        return 0
    torch.set_default_device("cuda")
    print(f"| µs for tokens | {' | '.join(map(str, tokens))} |\n{'| --- ' * (1 + len(tokens))}|")
    for model in MODELS:
        for spelling in SPELLINGS:
            cells = [f"{time_of(model, spelling, count):.1f}" for count in tokens]
            print(f"| {model}, {spelling} | {' | '.join(cells)} |", flush=True)
    return 0


if __name__ == "__main__":
    with torch.no_grad():
        sys.exit(main())
