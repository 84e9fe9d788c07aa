"""Checkpoints that each format's own tool has written, beside that tool's dequantization.

`make test-quantizers` installs the tools, without the packages that only their kernels need.
"""

import importlib.util
import shutil
import subprocess
from pathlib import Path

import pytest
import torch
from flyback.transformers import load
from torch import nn
from transformers import AutoModelForCausalLM

from ..harness.checkpoints import (
    WIDE,
    assert_compiled_like_eager,
    assert_same_weights,
    remarks_on_a_gpu,
    write_checkpoint,
    write_gguf,
)
from ..harness.language_models import language_model, padded_prompts

STRICT = {"dtype": torch.float32, "options": {"fallback": False, "tune": False}}


def module_of(package, path, monkeypatch):
    """One file of a package whose `__init__` imports far more."""
    spec = importlib.util.find_spec(package)
    monkeypatch.setitem(importlib.sys.modules, package, importlib.util.module_from_spec(spec))
    spec = importlib.util.spec_from_file_location("tool", Path(spec.origin).parent / path)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


def as_linear(weight):
    layer = nn.Linear(*weight.T.shape, bias=False)
    layer.weight.copy_(weight)
    return layer


def ranges(groups, bits):
    """The scale and the zero point of each of the `groups` along the last axis."""
    low, high = groups.aminmax(dim=-1)
    scales = ((high - low) / (2**bits - 2)).half().float()
    return scales, (-low / scales).ceil().clamp(1, 2**bits - 1)


def assert_loads(folder, plain, share, rtol=0, tolerance=1e-4, **how):
    loaded = load(folder, **STRICT, **how)
    assert_same_weights(loaded, plain, share, rtol)
    assert_compiled_like_eager(loaded, tolerance)
    remarks = remarks_on_a_gpu(folder, **how)
    assert "skinny" in remarks or "streaming" in remarks
    assert not any(words in remarks for words in ("not recognised", "expanded")), remarks
    return loaded


@pytest.mark.parametrize("bits, is_shuffled", [(4, True), (4, False), (8, False), (3, True)])
def test_gptq(bits, is_shuffled, tmp_path, monkeypatch):
    tool = module_of("auto_gptq", "nn_modules/qlinear/qlinear_cuda.py", monkeypatch)

    def quantize(key, weight):
        n, k = weight.shape
        order = torch.randperm(k) if is_shuffled else torch.arange(k)
        scales, zeros = ranges(weight[:, order].view(n, -1, 128), bits)
        layer = tool.QuantLinear(bits, 128, k, n, False, weight_dtype=torch.float32)
        layer.pack(as_linear(weight), scales, zeros, (order.argsort() // 128).int())
        stored = {key.removesuffix("weight") + name: t for name, t in layer.state_dict().items()}
        return stored, layer(torch.eye(k)).T

    config = {"quant_method": "gptq", "bits": bits, "group_size": 128, "desc_act": is_shuffled}
    plain = write_checkpoint(tmp_path, config, quantize)
    assert_loads(tmp_path / "quantized", plain, 0.27 if bits == 8 else 0.15)


def test_awq(tmp_path, monkeypatch):
    tool = module_of("awq", "modules/linear/gemm.py", monkeypatch)

    def quantize(key, weight):
        scales, zeros = ranges(weight.unflatten(1, (-1, 128)), 4)
        layer = tool.WQLinear_GEMM.from_linear(as_linear(weight), 4, 128, False, scales.T, zeros.T)
        stored = {key.removesuffix("weight") + name: t for name, t in layer.state_dict().items()}
        return stored, tool.dequantize_gemm(layer.qweight, layer.qzeros, scales.T, 4, 128).T

    config = {"quant_method": "awq", "bits": 4, "group_size": 128, "version": "gemm"}
    assert_loads(tmp_path / "quantized", write_checkpoint(tmp_path, config, quantize), 0.15)


@pytest.mark.parametrize("is_nested", [False, True])
def test_bitsandbytes(is_nested, tmp_path):
    from bitsandbytes.functional import dequantize_4bit, quantize_4bit

    def quantize(key, weight):
        codes, state = quantize_4bit(weight, quant_type="nf4", compress_statistics=is_nested)
        stored = {f"{key}.{name}": part.clone() for name, part in state.as_dict(True).items()}
        return stored | {key: codes}, dequantize_4bit(codes, state)

    config = {"quant_method": "bitsandbytes", "load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}
    plain = write_checkpoint(tmp_path, config, quantize)
    assert_loads(tmp_path / "quantized", plain, 0.15, rtol=1e-6)


@pytest.mark.parametrize(
    "scheme", ["W4A16", "W4A16_ASYM", "W8A16", "W8A8", "FP8", "FP8_DYNAMIC", "FP8_BLOCK"]
)
def test_compressed_tensors(scheme, tmp_path):
    from compressed_tensors import ModelCompressor, quantization
    from compressed_tensors.quantization.utils import calculate_qparams

    model = language_model(**WIDE)
    config = quantization.QuantizationConfig(config_groups={scheme: ["Linear"]}, ignore=["lm_head"])
    quantization.apply_quantization_config(model, config)
    for layer in filter(lambda module: hasattr(module, "weight_scale"), model.modules()):
        n, groups = (*layer.weight_scale.shape, 1)[:2]
        blocks = layer.weight.view(n, len(layer.weight) // n, groups, -1)
        found = calculate_qparams(
            blocks.amin((1, 3)), blocks.amax((1, 3)), layer.quantization_scheme.weights
        )
        for name, value in zip(("weight_scale", "weight_zero_point"), found, strict=True):
            getattr(layer, name).copy_(value.view_as(layer.weight_scale))
        if hasattr(layer, "input_scale"):
            layer.input_scale.fill_(0.02)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(tmp_path)
    compressor.update_config(tmp_path)
    prompts = padded_prompts([9])
    want = model(**prompts).logits  # This expands it.

    plain = language_model(**WIDE)
    plain.load_state_dict(model.state_dict(), strict=False)
    tolerance = 1e-4 if "A16" in scheme else 0.03  # An activation may round the other way.
    loaded = assert_loads(tmp_path, plain, 0.15 if "W4" in scheme else 0.27, 1e-6, tolerance)
    assert (type(loaded).forward(loaded, **prompts).logits - want).norm() < 1e-3 * want.norm()


@pytest.mark.parametrize("kind", ["Q4_0", "Q8_0", "Q4_K_M", "Q5_K_M", "Q6_K"])
def test_gguf(kind, tmp_path):
    if not shutil.which("llama-quantize"):
        pytest.skip("needs llama.cpp's llama-quantize, which conda-forge has")
    write_gguf(tmp_path / "plain.gguf", language_model(**WIDE))
    subprocess.run(["llama-quantize", "plain.gguf", "m.gguf", kind], cwd=tmp_path, check=True)
    plain = AutoModelForCausalLM.from_pretrained(tmp_path, gguf_file="m.gguf", dtype=torch.float32)
    assert_loads(tmp_path, plain, 0.33, gguf_file="m.gguf")
