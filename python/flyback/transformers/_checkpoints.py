"""The quantized formats of safetensors checkpoints. Each reader takes one layer's tensors."""

import json
import re
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._compiled import E2M1
from .._native import Unsupported
from ._weights import InputQuantizer, Weight, nibbles

Config = dict[str, Any]
Tensors = dict[str, Tensor]
"""By what follows the layer's name. A reader removes those that it uses."""
E4M3 = torch.float8_e4m3fn


class Quantized(NamedTuple):
    weight: Weight
    inputs: InputQuantizer | None = None
    input_scale: Tensor | None = None


def _choice(config: Config, key: str, known: Iterable[Any], default: Any = None) -> Any:
    value = default if config.get(key) is None else config[key]
    value = value.lower() if isinstance(value, str) else value
    if value not in known:
        listed = ", ".join(map(repr, known))
        raise Unsupported(f"{key} = {value!r} is not supported (only {listed})")
    return value


def _fields(words: Tensor, bits: int) -> Tensor:
    """The last axis as a stream of fields, from the lowest bits on."""
    octets = words.contiguous().view(torch.uint8)
    if bits == 3:
        single = _fields(octets, 1).unflatten(-1, (-1, 3))
        return torch.bitwise_or(single[..., 0], single[..., 1] << 1 | single[..., 2] << 2)
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8, device=words.device)
    return torch.flatten(octets[..., None] >> shifts & (1 << bits) - 1, -2)


def _integers(
    codes: Tensor, bits: int, scales: Tensor, zeros: Tensor, group: int, order: Tensor | None = None
) -> Weight:
    """Of unsigned codes. `order` is each column's group."""
    k = codes.shape[1]
    group = k if group <= 0 else group
    if order is not None and (
        bool((order < 0).any()) or order.equal(torch.arange(k).to(order) // group)
    ):
        order = None
    packed = bits <= 4 and k % 2 == 0
    codes = nibbles(codes) if packed else codes
    return Weight((1, group), packed, codes=codes, scales=scales, zeros=zeros, groups=order)


def _gptq(config: Config, _: str, tensors: Tensors) -> Quantized | None:
    kind = _choice(config, "checkpoint_format", ("gptq", "gptq_v2"), config.get("format", "gptq"))
    if "qweight" not in tensors:
        return None
    words, scales, order = tensors.pop("qweight"), tensors.pop("scales"), tensors.pop("g_idx", None)
    _choice(config, "bits", (2, 3, 4, 8))
    bits = (
        config["bits"] if order is None else words.shape[0] * words.element_size() * 8 // len(order)
    )
    codes, zeros = _fields(words.T, bits), _fields(tensors.pop("qzeros"), bits).T
    if kind == "gptq":  # It stores each zero point less 1.
        zeros = zeros + 1 & (1 << bits) - 1
    group = config["group_size"]
    return Quantized(_integers(codes, bits, scales.T, zeros[: len(codes)], group, order))


def _awq(config: Config, _: str, tensors: Tensors) -> Quantized | None:
    _choice(config, "version", ["gemm"], config.get("format", "gemm"))
    _choice(config, "bits", [4], 4)
    if "qweight" not in tensors:
        return None
    codes, zeros = (
        _fields(tensors.pop(name), 4).unflatten(1, (-1, 2, 4)).mT.flatten(1).T
        for name in ("qweight", "qzeros")  # A word holds the columns 0, 2, 4, 6, 1, 3, 5, 7.
    )
    return Quantized(_integers(codes, 4, tensors.pop("scales").T, zeros, config["group_size"]))


def _by_blocks(codes: Tensor, scales: Tensor, block: Iterable[int] | None, **more: Any) -> Weight:
    """Without a `block`, the scales are for the tensor, its rows, or groups within those."""
    n, k = codes.shape
    if block is None:
        scales = scales.reshape(-1, 1).expand(n, 1) if scales.numel() in (1, n) else scales
        block = 1, -(-k // scales.shape[1])
    rows, columns = block
    if scales.dtype == torch.float8_e8m0fnu:
        scales = scales.view(torch.uint8)
    return Weight((rows, columns), codes=codes, scales=scales, **more)


def _scheme_of(config: Config, layer: str) -> Config:
    """A layer's own name or pattern goes before its class."""
    schemes = [(t, s) for s in config["config_groups"].values() for t in s["targets"]]
    for target, scheme in sorted(schemes, key=lambda pair: pair[0][0].isupper()):
        if target[0].isupper() or re.match(
            target[3:] if target[:3] == "re:" else f"{target}$", layer
        ):
            return dict(scheme)
    raise Unsupported(f"no group of the configuration has the layer {layer}")


def _compressed_tensors(config: Config, layer: str, tensors: Tensors) -> Quantized | None:
    _choice(config.get("sparsity_config") or {}, "format", ["dense"], "dense")
    if config.get("transform_config"):
        raise Unsupported("transform_config is not supported")
    if "weight_scale" not in tensors:
        return None
    scheme = _scheme_of(config, layer)
    formats = "pack-quantized", "int-quantized", "float-quantized", "naive-quantized"
    kind = _choice(scheme, "format", formats, config.get("format"))
    how, scales = scheme["weights"], tensors.pop("weight_scale")
    zeros = tensors.pop("weight_zero_point", None)
    zeros = None if how.get("symmetric", True) else zeros
    if kind == "pack-quantized":
        bits, (n, k) = _choice(how, "num_bits", (2, 4, 8)), tensors.pop("weight_shape").tolist()
        _choice(how, "strategy", ("group", "channel"))
        codes = _fields(tensors.pop("weight_packed"), bits)[:, :k]
        if zeros is None:
            zeros = torch.full_like(scales, 1 << bits - 1, dtype=torch.uint8)
        else:
            zeros = _fields(zeros.T, bits).T[:n]
        group, order = how.get("group_size") or k, tensors.pop("weight_g_idx", None)
        weight = _integers(codes, bits, scales, zeros, group, order)
    else:
        block = how["block_structure"] if how["strategy"] == "block" else None
        zeros = None if zeros is None else zeros.expand(len(tensors["weight"]), zeros.shape[-1])
        weight = _by_blocks(tensors.pop("weight"), scales, block, zeros=zeros)
    if not (inputs := scheme.get("input_activations")):
        return Quantized(weight)
    _choice(inputs, "num_bits", [8])
    _choice(inputs, "symmetric", [True], True)
    _choice(inputs, "strategy", ("token", "group") if inputs["dynamic"] else ["tensor"])
    dtype, reach = (E4M3, 448) if inputs["type"] == "float" else (torch.int8, 127.5)
    quantizer = InputQuantizer(dtype, reach, inputs.get("group_size"))
    return Quantized(weight, quantizer, tensors.pop("input_scale", None))


def _float8(config: Config, _: str, tensors: Tensors) -> Quantized | None:
    _choice(config, "fmt", ["e4m3"], "e4m3")
    _choice(config, "activation_scheme", ("dynamic", "static"), "dynamic")
    scales = tensors.pop("weight_scale_inv", tensors.pop("weight_scale", None))
    if scales is None:
        return None
    block = config.get("weight_block_size")
    weight = _by_blocks(tensors.pop("weight"), scales, block)
    input_scale = tensors.pop("input_scale", tensors.pop("activation_scale", None))
    return Quantized(weight, InputQuantizer(E4M3, 448, block and block[1]), input_scale)


def _mxfp4(_: Config, __: str, tensors: Tensors) -> Quantized | None:
    if "blocks" not in tensors:
        return None
    codes, scales = tensors.pop("blocks").flatten(-2), tensors.pop("scales")
    table = torch.tensor(E2M1, device=codes.device)
    return Quantized(Weight((1, 32), True, codes=codes, scales=scales, table=table))


def _bitsandbytes(config: Config, _: str, tensors: Tensors) -> Quantized | None:
    _choice(config, "load_in_4bit", [True], False)
    kind = _choice(config, "bnb_4bit_quant_type", ("nf4", "fp4"), "fp4")
    if (described := tensors.pop(f"weight.quant_state.bitsandbytes__{kind}", None)) is None:
        return None
    state, scales = json.loads(bytes(described.tolist())), tensors.pop("weight.absmax")
    if "weight.nested_absmax" in tensors:
        outer = tensors.pop("weight.nested_absmax").repeat_interleave(state["nested_blocksize"])
        inner = tensors.pop("weight.nested_quant_map")[scales.int()]
        scales = inner * outer[: len(inner)] + state["nested_offset"]
    (n, k), size = state["shape"], state["blocksize"]
    if k % size:
        raise Unsupported(f"blocks of {size} that cross rows of {k} are not supported")
    codes = tensors.pop("weight").view(torch.uint8).view(n, k // 2)
    parts = {"scales": scales.view(n, -1), "table": tensors.pop("weight.quant_map")}
    return Quantized(Weight((1, size), True, codes=codes >> 4 | codes << 4, **parts))


READERS: dict[str, Callable[[Config, str, Tensors], Quantized | None]] = {
    "gptq": _gptq,
    "awq": _awq,
    "compressed-tensors": _compressed_tensors,
    "fp8": _float8,
    "mxfp4": _mxfp4,
    "bitsandbytes": _bitsandbytes,
}
