"""Tiny language models with random weights, and a tokenizer for them."""

import tokenizers
import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM

VOCABULARY = 256 + 2
SIZES = dict(
    vocab_size=VOCABULARY,
    hidden_size=128,
    intermediate_size=256,
    num_hidden_layers=2,
    num_attention_heads=4,
    num_key_value_heads=2,
    head_dim=32,
    initializer_range=0.2,
    pad_token_id=0,
    bos_token_id=None,
    eos_token_id=None,
)
WINDOWS = dict(sliding_window=6, layer_types=["sliding_attention", "full_attention"])
KINDS = {
    "llama": {},
    "qwen3": {},
    "gemma3_text": WINDOWS | dict(tie_word_embeddings=False),
    "qwen3_moe": dict(num_experts=4, num_experts_per_tok=2, moe_intermediate_size=128),
    "gpt_oss": WINDOWS | dict(num_local_experts=4, num_experts_per_tok=2),
}
TEMPLATE = (
    "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}a:{% endif %}"
)


def language_model(kind="llama", device="cpu", **changes):
    sizes = SIZES | KINDS.get(kind, {}) | changes
    if "layer_types" in sizes:
        sizes["layer_types"] = sizes["layer_types"][: sizes["num_hidden_layers"]]
    config = AutoConfig.for_model(kind, **sizes)
    return AutoModelForCausalLM.from_config(config).to(device).eval().requires_grad_(False)


def byte_tokenizer():
    words = ["<pad>", "<end>", *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())]
    inner = tokenizers.Tokenizer(tokenizers.models.BPE({w: i for i, w in enumerate(words)}, []))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    inner.decoder = tokenizers.decoders.ByteLevel()
    how = dict(pad_token="<pad>", eos_token="<end>", padding_side="left", chat_template=TEMPLATE)
    return transformers.PreTrainedTokenizerFast(tokenizer_object=inner, **how)


def padded_prompts(lengths, device="cpu"):
    """As arguments of `generate`."""
    mask = torch.arange(max(lengths), 0, -1) <= torch.tensor(lengths)[:, None]
    tokens = torch.randint(2, VOCABULARY, mask.shape) * mask
    return {"input_ids": tokens.to(device), "attention_mask": mask.long().to(device)}


def greedy_tokens(model, prompt, count):
    tokens = torch.tensor([prompt], device=model.device)
    mask = torch.ones_like(tokens)
    whole = model.generate(tokens, attention_mask=mask, max_new_tokens=count, do_sample=False)
    return whole[0, len(prompt) :].tolist()
