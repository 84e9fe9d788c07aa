"""A recommender, a graph network, and attention written with flex_attention."""

from collections.abc import Callable
from functools import partial
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from . import BF16, Built, add


def mlp(*widths: int) -> nn.Sequential:
    return nn.Sequential(*(m for a, b in pairwise(widths) for m in (nn.Linear(a, b), nn.ReLU())))


class Recommender(nn.Module):
    """DLRM: pooled embeddings meet in pairwise products."""

    def __init__(self, tables: int, rows: int) -> None:
        super().__init__()
        self.bags = nn.ModuleList(nn.EmbeddingBag(rows, 128, mode="sum") for _ in range(tables))
        self.pairs = nn.Buffer(torch.tril_indices(tables + 1, tables + 1, -1))
        self.bottom, self.top = (
            mlp(13, 512, 256, 128),
            mlp(128 + self.pairs.shape[1], 1024, 512, 64),
        )

    def forward(self, dense: Tensor, items: Tensor, offsets: Tensor) -> Tensor:
        own = self.bottom(dense)
        features = torch.stack(
            [own, *(bag(items[i], offsets) for i, bag in enumerate(self.bags))], 1
        )
        products = (features @ features.mT)[:, self.pairs[0], self.pairs[1]]
        return self.top(torch.cat([own, products], 1))


def dlrm(full: bool) -> Built:
    batch, rows = (4096, 100_000) if full else (64, 1000)
    offsets = torch.randint(batch * 8, (batch,)).sort().values
    offsets[0] = 0
    inputs = torch.randn(batch, 13, dtype=BF16), torch.randint(rows, (16, batch * 8)), offsets
    return Recommender(16, rows).to(BF16), inputs


class Sage(nn.Module):
    """GraphSAGE: each node averages its neighbours, given as a list of edges."""

    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(256, 128) for _ in range(3))

    def forward(self, x: Tensor, source: Tensor, target: Tensor) -> Tensor:
        degree = x.new_zeros(len(x)).index_add(0, target, x.new_ones(len(target))).clamp(min=1)
        for layer in self.layers:
            mean = torch.zeros_like(x).index_add(0, target, x[source]) / degree[:, None]
            x = layer(torch.cat([x, mean], 1)).relu()
        return x


def sage(full: bool) -> Built:
    nodes = 100_000 if full else 2000
    return Sage(), (torch.randn(nodes, 128), *torch.randint(nodes, (2, 15 * nodes)))


class Flex(nn.Module):
    def __init__(self, length: int, mask: Callable, score: Callable | None) -> None:
        super().__init__()
        self.qkv, self.out = nn.Linear(2048, 3 * 2048), nn.Linear(2048, 2048)
        device = self.out.weight.device
        self.blocks, self.score = create_block_mask(mask, None, None, length, length, device), score

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(x).unflatten(-1, (3, 16, 128)).permute(2, 0, 3, 1, 4)
        mixed = flex_attention(3 * q, k, v, self.score, self.blocks)
        return self.out(mixed.transpose(1, 2).flatten(2))


def flex(mask: Callable, score: Callable | None, full: bool) -> Built:
    length = 8192 if full else 256
    return Flex(length, mask, score).to(BF16), (torch.randn(1, length, 2048, dtype=BF16),)


def window(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
    return (key <= query) & (query - key < 1024)


def capped(score: Tensor, *_: Tensor) -> Tensor:
    return 30 * torch.tanh(score / 30)


add(
    "others",
    {"dlrm": dlrm, "graphsage-fp32": sage, "flex-window-capped": partial(flex, window, capped)},
)
