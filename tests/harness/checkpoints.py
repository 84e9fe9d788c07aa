"""Writes quantized checkpoints of tiny models, and compares `load` with their dequantized twins."""

import json
import operator
import shutil

import flyback
import gguf
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from .language_models import byte_tokenizer, language_model, padded_prompts
from .support import command

WIDE = {"hidden_size": 256, "intermediate_size": 512, "head_dim": 64, "num_hidden_layers": 1}
WIDE |= {"initializer_range": 0.05}


def write_checkpoint(folder, config, quantize, kind="llama"):
    """`quantize(key, weight)` gives the tensors to store, and the weight that they stand for.

    Returns a model of those weights.
    """
    language_model(kind, **WIDE).save_pretrained(folder / "plain")
    shutil.copytree(folder / "plain", folder / "quantized")
    plain, stored = load_file(folder / "plain/model.safetensors"), {}
    for key, weight in list(plain.items()):
        found = key.removesuffix(".weight").endswith("_proj") and quantize(key, weight)
        tensors, plain[key] = found or ({key: weight}, weight)
        stored |= tensors
    for name, tensors in ("plain", plain), ("quantized", stored):
        tensors = {key: tensor.contiguous() for key, tensor in tensors.items()}
        save_file(tensors, folder / name / "model.safetensors", {"format": "pt"})
    described = json.loads((folder / "plain/config.json").read_text())
    described["quantization_config"] = config
    (folder / "quantized/config.json").write_text(json.dumps(described))
    return AutoModelForCausalLM.from_pretrained(folder / "plain", dtype=torch.float32)


def write_gguf(path, model, encode=lambda name, array: (array, None)):
    """A Llama, in llama.cpp's order of rows. `encode` gives a matrix's data and type."""
    config, writer = model.config, gguf.GGUFWriter(path, "llama")
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_rope_dimension_count(config.head_dim)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_vocab_size(config.vocab_size)
    writer.add_tokenizer_model("no_vocab")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for key, weight in model.named_parameters():
        if key.endswith(("q_proj.weight", "k_proj.weight")):
            weight = (
                weight.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
            )
        name, array = names.get_name(key, [".weight"]), weight.float().numpy()
        data, kind = encode(name, array) if array.ndim == 2 else (array, None)
        writer.add_tensor(name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def assert_same_weights(loaded, plain, share, rtol=0):
    """The loaded model holds at most this `share` of the float32 bytes in its layers."""
    for key, want in plain.named_parameters():
        *path, name = key.split(".")
        got = operator.attrgetter(name)(loaded.get_submodule(".".join(path)))
        torch.testing.assert_close(got, want, rtol=rtol, atol=0, msg=key)
    held, full = (
        sum(t.nbytes for t in model.model.layers.state_dict().values()) for model in (loaded, plain)
    )
    assert held <= share * full


def assert_compiled_like_eager(loaded, tolerance=1e-4):
    prompts = padded_prompts([19, 4], loaded.device)
    how = {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
    found = loaded.generate(**prompts, **how, do_sample=False)
    mask = torch.nn.functional.pad(prompts["attention_mask"], (0, 2), value=1)
    positions = (mask.cumsum(1) - 1).clamp(min=0)
    want = type(loaded).forward(loaded, found.sequences[:, :-1], mask, positions).logits[:, -3:]
    assert (torch.stack(found.logits, 1) - want).norm() < tolerance * want.norm()


def remarks_on_a_gpu(folder, **how):
    """What `explain` says of the checkpoint's file for an H100."""
    model, fly = flyback.transformers.load(folder, dtype=torch.bfloat16, **how), folder / "gpu.fly"
    sizes = {"context": 64, "batch": 1, "device": "cuda", "arch": "sm_90", "tune": False}
    flyback.transformers.export(model, byte_tokenizer(), fly, **sizes)
    return "".join(command("explain", fly, "--entry", e).stdout for e in ("decode", "prefill"))
