"""Language models as transformers writes them. Vocabularies are cut, so that the layers show."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from . import Built, First, add, from_transformers

VOCABULARY, SLOTS = 8192, 2048


def sizes(width: int, hidden: int, heads: int, kv_heads: int, **more: Any) -> dict[str, Any]:
    return dict(
        hidden_size=width,
        intermediate_size=hidden,
        num_attention_heads=heads,
        num_key_value_heads=kv_heads,
        **more,
    )


Family = tuple[str, dict[str, Any]]
LLAMA_8B: Family = "Llama", sizes(4096, 14336, 32, 8)
QWEN3_600M: Family = "Qwen3", sizes(1024, 3072, 16, 8, head_dim=128)
QWEN3_30B_A3B: Family = (
    "Qwen3Moe",
    sizes(2048, 6144, 32, 4, head_dim=128, num_experts=128, moe_intermediate_size=768),
)
GPT_OSS_20B: Family = "GptOss", sizes(2880, 2880, 64, 8, num_local_experts=32)
GEMMA2_2B: Family = (
    "Gemma2",
    sizes(2304, 9216, 8, 4, sliding_window=1024, attn_implementation="eager"),
)
MAMBA2_780M: Family = "Mamba2", dict(hidden_size=1536, num_heads=48, n_groups=1)


def quantize(model: nn.Module, scheme: str) -> None:
    from torchao import quantization as ao

    config = {
        "int4": lambda: ao.Int4WeightOnlyConfig(128, int4_packing_format="tile_packed_to_4d"),
        "int8": lambda: ao.Int8WeightOnlyConfig(version=2),
        "w8a8": lambda: ao.Int8DynamicActivationInt8WeightConfig(version=2),
        "fp8": lambda: ao.Float8DynamicActivationFloat8WeightConfig(granularity=ao.PerRow()),
        "fp8-weights": lambda: ao.Float8WeightOnlyConfig(),
    }[scheme]
    ao.quantize_(model, config())


def causal(family: Family, depth: int, scheme: str | None) -> nn.Module:
    kind, config = family
    tokens = dict(vocab_size=VOCABULARY, pad_token_id=0, bos_token_id=1, eos_token_id=2)
    model = from_transformers(f"{kind}ForCausalLM", num_hidden_layers=depth, **tokens, **config)
    if scheme:
        quantize(model.requires_grad_(False), scheme)
    return model


class Step(nn.Module):
    """One token for each sequence, written to transformers' static cache at `position`."""

    def __init__(self, model: nn.Module, batch: int, slots: int) -> None:
        from transformers import StaticCache

        super().__init__()
        self.model, self.cache = model, StaticCache(model.config, max_cache_len=slots)
        model(torch.zeros(batch, 1, dtype=torch.long), past_key_values=self.cache)
        for layer in self.cache.layers:
            layer.keys.normal_()
            layer.values.normal_()

    def float(self) -> "Step":
        for layer in self.cache.layers:
            layer.keys, layer.values = layer.keys.float(), layer.values.float()
        return super().float()

    def forward(self, tokens: Tensor, position: Tensor) -> Tensor:
        for layer in self.cache.layers:
            layer.cumulative_length.copy_(position)
        return self.model(tokens, past_key_values=self.cache).logits


def decode(family: Family, depth: int, batch: int, scheme: str | None, full: bool) -> Built:
    depth, batch, slots = (depth, batch, SLOTS) if full else (1, min(batch, 20), 64)
    tokens = torch.randint(VOCABULARY, (batch, 1))
    return Step(causal(family, depth, scheme).eval(), batch, slots), (
        tokens,
        torch.tensor(slots // 2),
    )


def prefill(family: Family, depth: int, length: int, scheme: str | None, full: bool) -> Built:
    depth, length = (depth, length) if full else (min(depth, 2), 48)
    model = First(causal(family, depth, scheme), "input_ids", use_cache=False, logits_to_keep=16)
    return model, (torch.randint(VOCABULARY, (1, length)),)


add(
    "decode",
    {
        "llama-8b-decode-1": partial(decode, LLAMA_8B, 6, 1, None),
        "llama-8b-decode-64": partial(decode, LLAMA_8B, 3, 64, None),
        "llama-8b-int4-decode-1": partial(decode, LLAMA_8B, 8, 1, "int4"),
        "llama-8b-int4-decode-32": partial(decode, LLAMA_8B, 4, 32, "int4"),
        "llama-8b-fp8-decode-1": partial(decode, LLAMA_8B, 6, 1, "fp8"),
        "qwen3-600m-decode-1": partial(decode, QWEN3_600M, 14, 1, None),
    },
)
add(
    "prefill",
    {
        "llama-8b-prefill": partial(prefill, LLAMA_8B, 4, 2048, None),
        "llama-8b-int4-prefill": partial(prefill, LLAMA_8B, 4, 512, "int4"),
        "llama-8b-fp8-prefill": partial(prefill, LLAMA_8B, 4, 2048, "fp8"),
        "gemma2-2b-prefill": partial(prefill, GEMMA2_2B, 4, 4096, None),
        "mamba2-780m-prefill": partial(prefill, MAMBA2_780M, 2, 512, None),
    },
)
add(
    "experts",
    {
        "qwen3-30b-a3b-decode-1": partial(decode, QWEN3_30B_A3B, 2, 1, None),
        "qwen3-30b-a3b-decode-32": partial(decode, QWEN3_30B_A3B, 2, 32, None),
        "qwen3-30b-a3b-prefill": partial(prefill, QWEN3_30B_A3B, 2, 2048, None),
        "gpt-oss-20b-prefill": partial(prefill, GPT_OSS_20B, 2, 1024, None),
    },
)
