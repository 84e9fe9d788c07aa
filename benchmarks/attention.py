"""Times attention on a GPU: masks in each form, flex_attention beside Inductor, and paged caches.

python -m benchmarks.attention [masks] [flex] [paged]
"""

import math
import statistics
import sys
from collections.abc import Callable
from functools import partial
from itertools import product
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from .kernels import Case, compiled, microseconds, randn, run_tables

HEADS, KV_HEADS, WIDTH = 32, 8, 128


def timed(function: Callable[..., Tensor], *arguments: Any) -> tuple[float, Tensor]:
    result = function(*arguments)
    return microseconds([function], Case("", 1e11, function, arguments))[0], result


def agrees(got: Tensor, want: Tensor) -> str:
    return "" if (got.float() - want.float()).norm() < 0.01 * want.float().norm() else ", wrong"


def operands(length: int, batch: int = 1, heads: int = HEADS) -> list[Tensor]:
    return [randn(batch, length, heads, WIDTH).transpose(1, 2) for _ in range(3)]


def causal(batch: Any, head: Any, query: Tensor, key: Tensor) -> Tensor:
    return key <= query


def window(batch: Any, head: Any, query: Tensor, key: Tensor) -> Tensor:
    return (key <= query) & (query - key < 1024)


def masks() -> None:
    print("| mask | tokens | µs | of `is_causal` |\n" + "| --- " * 4 + "|")
    for length, name, sees in (4096, "causal", causal), (8192, "window of 1,024", window):
        qkv, position = operands(length), torch.arange(length, device="cuda")
        mask = sees(0, 0, position[:, None], position)
        blocks = create_block_mask(sees, None, None, length, length)
        base, _ = timed(compiled(partial(F.scaled_dot_product_attention, is_causal=True)), *qkv)
        print(f"| `is_causal` | {length} | {base:.0f} | |")
        want = F.scaled_dot_product_attention(qkv[0], qkv[1], qkv[2], mask)
        forms: dict[str, tuple[Any, ...]] = {
            "boolean": (F.scaled_dot_product_attention, mask),
            "additive": (F.scaled_dot_product_attention, mask.bfloat16().log()),
            "`mask_mod`": (flex_attention, None, blocks),
        }
        for form, (function, *more) in forms.items():
            time, got = timed(compiled(function), *qkv, *more)
            print(
                f"| {name}, {form} | {length} | {time:.0f} | {time / base:.0%}{agrees(got, want)} |"
            )


def flex(length: int = 4096) -> None:
    document = torch.randint(length, (5,), device="cuda").sort().values
    document = torch.bucketize(torch.arange(length, device="cuda"), document)
    slopes = 2 ** torch.linspace(-0.5, -8, 16, device="cuda")
    cases: dict[str, tuple[Any, Any]] = {
        "causal": (causal, None),
        "window": (window, None),
        "documents": (lambda b, h, q, k: (k <= q) & (document[q] == document[k]), None),
        "ALiBi": (causal, lambda score, b, h, q, k: score + slopes[h] * (k - q)),
        "soft cap": (causal, lambda score, *_: 30 * torch.tanh(score / 30)),
        "prefix": (lambda b, h, q, k: (k <= q) | (k < length // 4), None),
    }
    print("| flex_attention | Inductor, µs | Flyback, µs | speed |\n" + "| --- " * 4 + "|")
    qkv, ratios = operands(length, 4, 16), []
    for name, (sees, score_mod) in cases.items():
        arguments = *qkv, score_mod, create_block_mask(sees, None, None, length, length)
        ours, got = timed(compiled(flex_attention), *arguments)
        rival: Callable[..., Any] = flex_attention
        theirs, want = timed(torch.compile(rival, dynamic=False), *arguments)
        ratios.append(theirs / ours)
        print(f"| {name} | {theirs:.0f} | {ours:.0f} | {ratios[-1]:.2f}{agrees(got, want)} |")
    print(f"\nGeometric mean {statistics.geometric_mean(ratios):.2f}.")


def decode(q: Tensor, keys: Tensor, values: Tensor, table: Tensor, lengths: Tensor) -> Tensor:
    k, v = (pool[table].flatten(1, 2).transpose(1, 2).to(q.dtype) for pool in (keys, values))
    sees = torch.arange(k.size(2), device=q.device) < lengths[:, None, None, None]
    return F.scaled_dot_product_attention(q, k, v, sees, enable_gqa=True)


def paged_arguments(lengths: Tensor, page: int, dtype: torch.dtype) -> list[Tensor]:
    batch, pages = len(lengths), math.ceil(int(lengths.max()) / page)
    pools = [randn(batch * pages, page, KV_HEADS, WIDTH).to(dtype) for _ in range(2)]
    table = torch.randperm(batch * pages, dtype=torch.int32, device="cuda").view(batch, pages)
    return [randn(batch, HEADS, 1, WIDTH), *pools, table, lengths.int().cuda()]


def paged() -> None:
    print("| batch | keys | page | cache | µs | TB/s |\n" + "| --- " * 6 + "|")
    uneven = torch.cat([torch.randint(1, 8192, (31,)), torch.tensor([8192])])
    for lengths in torch.full((32,), 2048), torch.full((128,), 2048), uneven:
        for dtype, page in product((torch.bfloat16, torch.float8_e4m3fn), (16, 256)):
            arguments = paged_arguments(lengths, page, dtype)
            time, got = timed(compiled(decode), *arguments)
            first = [x[:2] if len(x) == len(lengths) else x for x in arguments]
            rate = 2 * int(lengths.sum()) * KV_HEADS * WIDTH * dtype.itemsize / time / 1e6
            keys = "1 to 8,192" if lengths is uneven else "2,048"
            figures = f"{time:.0f} | {rate:.2f}{agrees(got[:2], decode(*first))}"
            print(f"| {len(lengths)} | {keys} | {page} | {str(dtype)[6:]} | {figures} |")


if __name__ == "__main__":
    sys.exit(run_tables(__doc__, masks, flex, paged))
