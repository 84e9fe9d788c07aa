"""examples/generate.py on a small Llama with random weights. slow/ has it on a checkpoint."""

import copy

import pytest
import torch
from safetensors.torch import load_file
from transformers import LlamaConfig, LlamaForCausalLM

from examples import generate

SLOTS = 48


def random_llama(device):
    config = LlamaConfig(
        vocab_size=320,
        hidden_size=128,
        intermediate_size=256,
        num_hidden_layers=1,
        num_attention_heads=4,
        num_key_value_heads=2,
        initializer_range=0.2,
        eos_token_id=None,
    )
    return LlamaForCausalLM(config).to(device).eval().requires_grad_(False)


def eager_tokens(model, prompt, count):
    tokens = torch.tensor([prompt], device=model.device)
    mask = torch.ones_like(tokens)
    whole = model.generate(tokens, attention_mask=mask, max_new_tokens=count, do_sample=False)
    return whole[0, len(prompt) :].tolist()


def stored_bytes(path):
    return sum(len(part) for key, part in load_file(path).items() if key.startswith("weight."))


@pytest.mark.parametrize("route", ["torch.compile", "file"])
def test_greedy_tokens_are_eagers_for_every_prompt_length(route, device, tmp_path):
    eager = random_llama(device)
    decoder, fly = generate.Decoder(copy.deepcopy(eager), SLOTS), tmp_path / "m.fly"
    if route == "file":
        engine = generate.compile_to_file(decoder, str(fly))
        once = sum(tensor.nbytes for tensor in [*decoder.parameters(), *decoder.buffers()])
        assert once <= stored_bytes(fly) < 1.03 * once
    else:
        engine = generate.compile_in_place(decoder)
    list(engine.generate([1, 2, 3, 4, 5], limit=2))
    with torch.compiler.set_stance("fail_on_recompile"):
        for length in range(SLOTS, 0, -1):
            prompt = torch.randint(320, (length,)).tolist()
            count = 20 if length % 12 == 1 else 2
            want = eager_tokens(eager, prompt, min(count, SLOTS + 1 - length))
            assert list(engine.generate(prompt, count)) == want
