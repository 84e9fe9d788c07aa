"""The tensors of a GGUF file. A reader takes a matrix's blocks, as [N, blocks, bytes]."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from .._native import Unsupported
from ._checkpoints import Quantized
from ._weights import Weight, nibbles

ARCHITECTURES = "llama", "qwen2", "qwen3"
PLAIN = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}


def _half(blocks: Tensor, at: int) -> Tensor:
    return blocks[..., at : at + 2].contiguous().view(torch.float16)


def _planes(octets: Tensor, run: int, bits: int) -> Tensor:
    """Each `run` of bytes holds `run` numbers in its lowest `bits`, then as many in the next."""
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8, device=octets.device)[:, None]
    return torch.flatten(octets.unflatten(-1, (-1, 1, run)) >> shifts & (1 << bits) - 1, -3)


def _q4_0(blocks: Tensor) -> Weight:
    scales, codes = _half(blocks, 0).flatten(1), _planes(blocks[..., 2:], 16, 4).flatten(1)
    zeros = torch.full_like(scales, 8, dtype=torch.uint8)
    return Weight((1, 32), True, codes=nibbles(codes), scales=scales, zeros=zeros)


def _q5_0(blocks: Tensor) -> Weight:
    codes = _planes(blocks[..., 6:], 16, 4) | _planes(blocks[..., 2:6], 1, 1) << 4
    codes, scales = codes.flatten(1).to(torch.int8) - 16, _half(blocks, 0).flatten(1)
    return Weight((1, 32), codes=codes, scales=scales)


def _q8_0(blocks: Tensor) -> Weight:
    codes = blocks[..., 2:].flatten(1).view(torch.int8)
    return Weight((1, 32), codes=codes, scales=_half(blocks, 0).flatten(1))


def _k_scales(blocks: Tensor) -> dict[str, Tensor]:
    """Twelve bytes hold eight scales and eight minima of 6 bits, which two halves multiply."""
    low_scales, low_minima, rest = blocks[..., 4:16].split(4, -1)
    scales = torch.cat([low_scales & 63, rest & 15 | low_scales >> 6 << 4], -1)
    minima = torch.cat([low_minima & 63, rest >> 4 | low_minima >> 6 << 4], -1)
    return {
        "scales": (_half(blocks, 0).float() * scales).flatten(1),
        "minima": -(_half(blocks, 2).float() * minima).flatten(1),
    }


def _q4_k(blocks: Tensor) -> Weight:
    codes = nibbles(_planes(blocks[..., 16:], 32, 4).flatten(1))
    return Weight((1, 32), True, codes=codes, **_k_scales(blocks))


def _q5_k(blocks: Tensor) -> Weight:
    codes = _planes(blocks[..., 48:], 32, 4) | _planes(blocks[..., 16:48], 32, 1) << 4
    return Weight((1, 32), False, codes=codes.flatten(1).to(torch.int8), **_k_scales(blocks))


def _q6_k(blocks: Tensor) -> Weight:
    codes = _planes(blocks[..., :128], 64, 4) | _planes(blocks[..., 128:192], 32, 2) << 4
    scales = _half(blocks, 208).float() * blocks[..., 192:208].view(torch.int8)
    return Weight((1, 16), codes=codes.flatten(1).to(torch.int8) - 32, scales=scales.flatten(1))


READERS: dict[str, Callable[[Tensor], Weight]] = {
    "Q4_0": _q4_0,
    "Q5_0": _q5_0,
    "Q8_0": _q8_0,
    "Q4_K": _q4_k,
    "Q5_K": _q5_k,
    "Q6_K": _q6_k,
}


def read_gguf(path: str, model: Any, device: Any) -> Iterator[tuple[str, Tensor | Quantized]]:
    """By the names of the model's parameters."""
    import gguf

    reader, config = gguf.GGUFReader(path), model.config
    kind = reader.fields["general.architecture"].contents()
    if kind not in ARCHITECTURES or "blk.0.ffn_gate_inp.weight" in (t.name for t in reader.tensors):
        raise Unsupported(
            f"GGUF's {kind!r} is not supported (only dense {', '.join(ARCHITECTURES)})"
        )
    (architecture,) = (key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == kind)
    names = gguf.get_tensor_name_map(architecture, config.num_hidden_layers)
    keys = {names.get_name(key, (".weight", ".bias")): key for key in model.state_dict()}
    heads = {"attn_q": config.num_attention_heads, "attn_k": config.num_key_value_heads}
    for tensor in reader.tensors:
        data, encoding = torch.tensor(tensor.data, device=device), tensor.tensor_type.name
        if tensor.name == "rope_freqs.weight":  # Llama 3 divides each frequency by one of these.
            yield "model.rotary_emb.inv_freq", model.model.rotary_emb.inv_freq.to(device) / data
            continue
        if tensor.name not in keys:
            raise Unsupported(f"the model has no place for the tensor {tensor.name}")
        if kind == "llama" and (count := heads.get(tensor.name.split(".")[-2])):
            # llama.cpp interleaves the two halves that RoPE pairs.
            data = data.unflatten(0, (count, -1, 2)).transpose(1, 2).flatten(0, 2)
        if encoding in PLAIN:
            yield keys[tensor.name], data.view(PLAIN[encoding])
        elif encoding in READERS:
            blocks = data.unflatten(1, (-1, gguf.GGML_QUANT_SIZES[tensor.tensor_type][1]))
            yield keys[tensor.name], Quantized(READERS[encoding](blocks))
        else:
            known = ", ".join([*PLAIN, *READERS])
            raise Unsupported(
                f"{tensor.name} is in {encoding}, which is not supported (only {known})"
            )
