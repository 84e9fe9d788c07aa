"""`flyback.transformers.accelerate`, beside the same tiny model in eager."""

import copy
import functools
import warnings
from unittest import mock

import flyback
import pytest
import torch
from flyback.transformers import _batching, accelerate
from transformers import ContinuousBatchingConfig, DynamicCache, GenerationConfig

from ..harness.language_models import (
    KINDS,
    VOCABULARY,
    byte_tokenizer,
    greedy_tokens,
    language_model,
    padded_prompts,
)

STRICT = {"fallback": False, "tune": False}
GREEDY = {"max_new_tokens": 10, "do_sample": False}


@functools.cache
def models(kind, device):
    """Eager, and accelerated and warmed up."""
    torch.manual_seed(0)
    eager = language_model(kind, device)
    fast = accelerate(copy.deepcopy(eager), STRICT)
    fast.generate(**padded_prompts([2], device), max_new_tokens=1)
    return eager, fast


def no_compiling():
    return mock.patch.object(flyback._native, "compile", side_effect=AssertionError)


def assert_same(eager, fast, prompts, **how):
    found = []
    for model in eager, fast:
        torch.manual_seed(1)
        found.append(model.generate(**prompts, **GREEDY | how).tolist())
    assert found[0] == found[1]


@pytest.mark.parametrize("kind", KINDS)
def test_greedy_tokens_are_eagers_for_any_prompts(kind, device):
    """The last outgrows its first buffers."""
    eager, fast = models(kind, device)
    with no_compiling():
        for lengths in [1], [23], [9, 3, 1], [2] * 19, [250, 40]:
            assert_same(eager, fast, padded_prompts(lengths, device))


class Streamer(list):
    def put(self, tokens):
        self.append(tokens.flatten().tolist())

    def end(self):
        self.append("end")


def test_the_modes_of_generate(device):
    (eager, fast), tokenizer = models("llama", device), byte_tokenizer()
    one, two = padded_prompts([12], device), padded_prompts([4, 7], device)
    one["input_ids"][0, 6:] = one["input_ids"][0, :6]
    answer = greedy_tokens(eager, one["input_ids"][0].tolist(), 40)
    stop = next(text for text in map(tokenizer.decode, answer[3:]) if text.isascii())
    with no_compiling():
        assert_same(eager, fast, two, do_sample=True, temperature=0.8, top_k=20, top_p=0.9)
        assert_same(eager, fast, two, repetition_penalty=1.5, no_repeat_ngram_size=1)
        assert_same(eager, fast, two, num_beams=3)
        assert_same(eager, fast, two, use_cache=False)
        assert_same(eager, fast, one, prompt_lookup_num_tokens=3)
        assert_same(eager, fast, one, prefill_chunk_size=5)
        assert_same(eager, fast, one, stop_strings=[stop], tokenizer=tokenizer, max_new_tokens=40)
        streamers = Streamer(), Streamer()
        for model, streamer in zip((eager, fast), streamers, strict=True):
            model.generate(**one, **GREEDY, eos_token_id=answer[4], streamer=streamer)
        assert streamers[0] == streamers[1]


def test_a_cache_passes_between_eager_and_compiled_calls(device):
    eager, fast = models("gemma3_text", device)
    tokens = torch.randint(VOCABULARY, (2, 20), device=device)
    cache, name = DynamicCache(config=eager.config), flyback.transformers._steps.cache_name(eager)
    turns = zip((eager, fast, eager, fast, fast), tokens.split([9, 4, 2, 1, 4], 1), strict=True)
    logits = torch.cat([model(part, **{name: cache}).logits for model, part in turns], 1)
    torch.testing.assert_close(logits, eager(tokens).logits, rtol=1e-3, atol=1e-3)
    twin = copy.deepcopy(cache)
    cache.crop(-3)
    assert (cache.get_seq_length(), twin.get_seq_length()) == (17, 20)
    again = fast(tokens[:, 17:], **{name: cache}).logits
    torch.testing.assert_close(again, logits[:, 17:], rtol=1e-3, atol=1e-3)


def test_other_modes_run_in_eager_with_one_warning():
    eager, prompts = language_model(), padded_prompts([5, 3])
    fast = accelerate(copy.deepcopy(eager))
    with warnings.catch_warnings(record=True) as heard:
        warnings.simplefilter("always")
        for _ in range(2):
            assert_same(eager, fast, prompts, cache_implementation="static")
    (warning,) = [str(w.message) for w in heard if "Flyback" in str(w.message)]
    assert "its cache is not a plain `DynamicCache`" in warning
    with pytest.warns(UserWarning, match="it has `output_hidden_states`"):
        assert len(fast(**prompts, output_hidden_states=True).hidden_states) == 3
    with torch.enable_grad():
        assert fast.requires_grad_()(**prompts).logits.requires_grad


def test_a_batch_that_cannot_be_traced_runs_in_eager():
    eager, prompts = language_model(), [[5, 6, 7], [8, 9]]
    eager.model.norm.register_forward_hook(lambda _, __, x: torch.stack(x.unbind(1), 1))
    sizes = ContinuousBatchingConfig(block_size=16, num_blocks=64, max_batch_tokens=64)
    how, fast = GenerationConfig(**GREEDY, eos_token_id=-1), accelerate(copy.deepcopy(eager))
    with pytest.warns(UserWarning, match="the model fixes the number of its"):
        found = fast.generate_batch(prompts, how, sizes, progress_bar=False).values()
    want = [greedy_tokens(eager, prompt, 10) for prompt in prompts]
    assert [output.generated_tokens for output in found] == want


def test_changed_weights_and_modules_are_seen():
    eager, prompts = language_model(num_hidden_layers=1), padded_prompts([5])
    fast = copy.deepcopy(accelerate(copy.deepcopy(eager), STRICT))
    assert_same(eager, fast, prompts)
    for model in eager, fast:
        model.model.layers[0].mlp.up_proj.weight.neg_()
    with no_compiling():
        assert_same(eager, fast, prompts)
    for model in eager, fast:
        model.model.layers[0].mlp.act_fn = torch.nn.Tanh()
    assert_same(eager, fast, prompts)


@pytest.mark.parametrize("kind", ["llama", "gpt_oss"])
def test_continuous_batching(kind, device, monkeypatch):
    """Prompts come in chunks, beside decoding requests. Two share their first pages."""
    eager, fast = models(kind, device)
    prompts = [torch.randint(VOCABULARY, (n,)).tolist() for n in (70, 1, 33, 5, 16, 90, 2)]
    prompts.append(prompts[0][:50])
    how = GenerationConfig(**GREEDY, eos_token_id=-1)
    sizes = ContinuousBatchingConfig(block_size=16, num_blocks=64, max_batch_tokens=64)

    def assert_all_same(prompts):
        found = fast.generate_batch(prompts, how, sizes, progress_bar=False).values()
        want = [greedy_tokens(eager, prompt, 10) for prompt in prompts]
        assert [(output.error, output.generated_tokens) for output in found] == [
            (None, tokens) for tokens in want
        ]

    assert_all_same(prompts)
    with no_compiling():
        assert_all_same(prompts[3:4])
        monkeypatch.setattr(_batching, "MOST_KEYS_OF_A_TILE", 0)  # Decoding gets its own step.
        assert_all_same([prompt[::-1] for prompt in prompts])
