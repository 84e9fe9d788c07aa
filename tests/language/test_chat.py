"""The `.fly` file of a language model, and transformers' server."""

import functools
import socket
import subprocess
import sys
import time
import warnings
from concurrent.futures import ThreadPoolExecutor

import flyback
import numpy as np
import pytest
import torch
from flyback.chat import Chat

from examples import generate

from ..harness.language_models import VOCABULARY, byte_tokenizer, greedy_tokens, language_model
from ..harness.native import build_project, output_of

CONTEXT = 64


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    torch.manual_seed(0)
    folder = tmp_path_factory.mktemp("checkpoint")
    language_model(num_hidden_layers=1).save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    return folder


@functools.cache
def exported(checkpoint, device):
    fly = checkpoint / f"{device}.fly"
    how = "--device", device, "--context", CONTEXT, "--batch", 3, "--no-tune"
    output_of(sys.executable, "-m", "flyback.transformers", "export", checkpoint, "-o", fly, *how)
    return fly


def eager_model(checkpoint):
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(checkpoint)


def answer(model, messages, count):
    tokenizer = byte_tokenizer()
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    return greedy_tokens(model, prompt, count)


def test_a_file_chats_decodes_batches_and_samples(checkpoint, device, tmp_path):
    eager, fly = eager_model(checkpoint), exported(checkpoint, device)
    chat, prompt = Chat(fly), torch.randint(2, VOCABULARY, (CONTEXT,)).tolist()
    chat._facts["stop_tokens"] = []
    for length in CONTEXT, 1, 30, 31, 12:
        want = greedy_tokens(eager, prompt[:length], CONTEXT + 1 - length)
        assert list(chat.generate(prompt[:length])) == want
    with pytest.raises(flyback.Error, match="65 tokens, but the file takes 1 to 64"):
        next(chat.generate([*prompt, 1]))

    next(chat.generate(prompt[:20]))
    twin = chat.copy()
    chat.program.reset()
    assert list(twin.generate(prompt[:24])) == greedy_tokens(eager, prompt[:24], CONTEXT - 23)

    program, prompts = flyback.load(fly), [prompt[:9], prompt[9:11], prompt[20:25]]
    tokens = np.array([[-1] * (9 - len(own)) + own for own in prompts], np.int32)
    drawn = [program["prefill"](tokens, np.array([0]))[1]]
    for start in range(9, 14):
        drawn.append(program["decode_batch"](drawn[-1][:, None], np.array([start]))[1])
    assert np.stack(drawn, 1).tolist() == [greedy_tokens(eager, own, 6) for own in prompts]

    program["set_sampling"](np.array([2, 6, 0.8], np.float32))
    calls = [program["prefill"](tokens[[0, 0, 0]], np.array([0])) for _ in range(500)]
    top = torch.tensor(calls[0][0][0] / 2).topk(6)
    chances = top.values.softmax(0)
    chances *= chances.cumsum(0) - chances < 0.8
    want = torch.zeros(VOCABULARY).index_put((top.indices,), chances / chances.sum())
    shares = (
        torch.tensor(np.concatenate([c[1] for c in calls])).bincount(minlength=len(want)) / 1500
    )
    assert (shares > 0).equal(want > 0) and (shares - want).abs().max() < 0.07

    script = (
        "import runpy, sys\n"
        "sys.modules.update(torch=None, transformers=None)\n"
        "runpy.run_module('flyback.chat', run_name='__main__')"
    )
    printed = output_of(sys.executable, "-c", script, fly, "Hello", "--tokens", 12)
    want = byte_tokenizer().decode(answer(eager, [{"role": "user", "content": "Hello"}], 12))
    assert printed.split() == want.rstrip("\ufffd").split()

    steps = output_of(build_project("examples/deploy", tmp_path) / "decode", fly, 7, 12)
    assert [int(step.split()[0]) for step in steps.splitlines()] == greedy_tokens(eager, [7], 12)


def test_the_example_quantizes_with_torchao(checkpoint, capsys, monkeypatch):
    eager = eager_model(checkpoint)
    generate.quantize(eager, "8da4w")
    want = byte_tokenizer().decode(answer(eager, [{"role": "user", "content": "Hi"}], 8))
    words = "Hi", f"--model={checkpoint}", "--device=cpu", "--tokens=8", "--quantize=8da4w"
    monkeypatch.setattr(sys, "argv", ["generate.py", *words])
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Flyback")
        assert generate.main() == 0
    assert capsys.readouterr().out == want + "\n"


def test_the_server_keeps_streams_apart(checkpoint, tmp_path):
    openai = pytest.importorskip("openai")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    words = [sys.executable, "-m", "flyback.transformers", "serve", checkpoint, "--device", "cpu"]
    words += ["--host", "127.0.0.1", "--port", port, "--cb-block-size", 16, "--cb-num-blocks", 256]
    client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none", max_retries=0)

    def stream(text, tokens=16):
        messages = [{"role": "user", "content": text}]
        how = {"max_tokens": tokens, "temperature": 0, "stream": True}
        return client.chat.completions.create(model=str(checkpoint), messages=messages, **how)

    def reply(text):
        return "".join(part.choices[0].delta.content or "" for part in stream(text) if part.choices)

    def drop():
        with stream("Never mind", 1000) as parts:
            next(parts), next(parts)

    log = tmp_path / "log"
    with log.open("w") as file:
        server = subprocess.Popen(list(map(str, words)), stdout=file, stderr=file)
    try:
        while "Uvicorn running" not in log.read_text():
            assert server.poll() is None, log.read_text()
            time.sleep(0.2)
        texts = [f"Count to {i}, " * (i + 1) for i in range(16)]
        alone = list(map(reply, texts))
        with ThreadPoolExecutor(18) as pool:
            dropped, oversized = pool.submit(drop), pool.submit(reply, "long " * 2000)
            assert list(pool.map(reply, texts)) == alone
            dropped.result()
            assert isinstance(oversized.exception(), openai.OpenAIError)
        assert reply(texts[3]) == alone[3]
    finally:
        server.terminate()
        server.wait()
    want = answer(eager_model(checkpoint), [{"role": "user", "content": texts[0]}], 16)
    assert alone[0].rstrip("\ufffd") == byte_tokenizer().decode(want).rstrip("\ufffd")
    assert "Flyback cannot" not in log.read_text()
