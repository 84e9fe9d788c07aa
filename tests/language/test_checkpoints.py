"""`flyback.transformers.load`. slow/test_quantizers.py has the formats that need other packages."""

import flyback
import gguf
import numpy as np
import pytest
import torch
from flyback.transformers import load
from transformers import AutoModelForCausalLM
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from ..harness.checkpoints import (
    WIDE,
    assert_compiled_like_eager,
    assert_same_weights,
    write_checkpoint,
    write_gguf,
)
from ..harness.language_models import language_model

STRICT = {"dtype": torch.float32, "options": {"fallback": False, "tune": False}}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 64, "desc_act": True}


def as_gptq(key, weight):
    def words(codes):  # Eight neighbours along the last axis.
        return (codes.unflatten(-1, (-1, 8)) << torch.arange(0, 32, 4)).sum(-1).int()

    (n, k), layer = weight.shape, key.removesuffix("weight")
    codes, zeros = torch.randint(16, (n, k)), torch.randint(1, 16, (k // 64, n))
    scales, groups = (torch.rand(k // 64, n) / 64).half(), torch.randperm(k) // 64
    parts = dict(qweight=words(codes).T, qzeros=words(zeros - 1), scales=scales, g_idx=groups.int())
    stored = {layer + name: part for name, part in parts.items()}
    return stored, (codes - zeros[groups].T) * scales[groups].T.float()


def test_gptq_with_activation_order(device, tmp_path):
    plain = write_checkpoint(tmp_path, GPTQ, as_gptq).to(device)
    loaded = load(tmp_path / "quantized", device_map=device, **STRICT)
    assert_same_weights(loaded, plain, 0.15)
    assert_compiled_like_eager(loaded)


def test_mxfp4_experts(device, tmp_path):
    def quantize(key, weight):
        if weight.ndim == 2:
            return None
        experts, k, n = weight.shape
        blocks = torch.randint(256, (experts, n, k // 32, 16), dtype=torch.uint8)
        scales = torch.randint(119, 122, (experts, n, k // 32), dtype=torch.uint8)
        stored = {f"{key}_blocks": blocks, f"{key}_scales": scales}
        return stored, convert_moe_packed_tensors(blocks, scales).float().cpu()

    plain = write_checkpoint(tmp_path, {"quant_method": "mxfp4"}, quantize, "gpt_oss").to(device)
    loaded = load(tmp_path / "quantized", device_map=device, **STRICT)
    assert_same_weights(loaded, plain, 0.25)
    assert_compiled_like_eager(loaded)


def test_block_fp8_with_a_layer_for_each_expert(device, tmp_path):
    def quantize(key, weight):
        n, k = weight.shape
        scales = torch.rand(n // 128, k // 128) / 16
        codes = torch.randn(n, k).to(torch.float8_e4m3fn)
        spread = torch.kron(scales, torch.ones(128, 128))
        return {key: codes, f"{key}_scale_inv": scales}, codes.float() * spread

    config = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    plain = write_checkpoint(tmp_path, config, quantize, "qwen3_moe").to(device)
    loaded = load(tmp_path / "quantized", device_map=device, **STRICT)
    assert_same_weights(loaded, plain, 0.26)
    assert_compiled_like_eager(loaded, 0.02)  # An activation may round the other way.


def test_gguf(device, tmp_path):
    """Each matrix has another type, and random bytes but for its float16 scales."""
    kinds = iter(["Q6_K", "Q4_0", "Q8_0", "Q4_K", "Q5_K", "Q6_K", "Q4_K", "Q5_0"])
    halves = {"Q4_K": slice(0, 4), "Q5_K": slice(0, 4), "Q6_K": slice(208, 210)}

    def encode(_, array):
        kind, draw = gguf.GGMLQuantizationType[next(kinds)], np.random.default_rng(array.size)
        length, size = gguf.GGML_QUANT_SIZES[kind]
        blocks = draw.integers(256, size=(len(array), array.shape[1] // length, size), dtype="u1")
        scales = blocks[..., halves.get(kind.name, slice(0, 2))].view(np.float16)
        scales[:] = draw.random(scales.shape) * (1e-4 if length == 256 else 3e-3)
        return blocks.reshape(len(array), -1), kind

    write_gguf(tmp_path / "m.gguf", language_model(tie_word_embeddings=True, **WIDE), encode)
    plain = AutoModelForCausalLM.from_pretrained(tmp_path, gguf_file="m.gguf", dtype=torch.float32)
    loaded = load(tmp_path / "m.gguf", device_map=device, **STRICT)
    assert_same_weights(loaded, plain.to(device), 0.27)
    assert_compiled_like_eager(loaded)


@pytest.mark.parametrize(
    "changes, message",
    [
        ({"quant_method": "hqq"}, "the quantization 'hqq' is not supported"),
        ({"checkpoint_format": "marlin"}, "checkpoint_format = 'marlin' is not supported"),
        ({"quant_method": "awq", "version": "GEMV"}, "version = 'gemv' is not supported"),
        ({"quant_method": "bitsandbytes", "load_in_8bit": True}, "load_in_4bit = False"),
        ({"quant_method": "mxfp4"}, "the checkpoint lacks model.layers.0.self_attn.q_proj.weight"),
        ({"group_size": 32}, r"proj.weight has scales of \[256, .\] for blocks of \[1, 32\]"),
    ],
)
def test_an_unknown_variant_is_refused_by_name(changes, message, tmp_path):
    def in_order(key, weight):
        stored, weight = as_gptq(key, weight)
        return {name: part for name, part in stored.items() if "g_idx" not in name}, weight

    write_checkpoint(tmp_path, GPTQ | changes, in_order)
    with pytest.raises(flyback.Error, match=message):
        load(tmp_path / "quantized")
