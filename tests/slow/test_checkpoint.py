"""examples/generate.py on its default checkpoint."""

import re
import subprocess
import sys

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from examples import generate

from ..harness.language_models import greedy_tokens
from ..harness.native import ROOT

PROMPTS = ["Why is the sky blue?", "Translate into French: the café on the corner opens at seven."]
TOKENS = 32


@pytest.mark.parametrize("route", ["generate", "file"])
def test_greedy_text_is_eagers(route, tmp_path):
    name, fly = generate.make_parser().get_default("model"), tmp_path / "m.fly"
    how = ["--device=cpu", f"--tokens={TOKENS}", *(["--fly", fly] if route == "file" else [])]
    done = subprocess.run(
        [sys.executable, ROOT / "examples" / "generate.py", *PROMPTS, *how],
        capture_output=True,
        text=True,
        check=False,
    )
    assert done.returncode == 0, done.stderr
    print(done.stdout, *re.findall(r"^\[\w.*\]$", done.stderr, re.MULTILINE), sep="\n")
    assert done.stderr.count("tokens per second") == len(PROMPTS)

    tokenizer = AutoTokenizer.from_pretrained(name)
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    answers = [greedy_tokens(model, generate.encode(tokenizer, text), TOKENS) for text in PROMPTS]
    assert done.stdout == "".join(
        tokenizer.decode(answer, skip_special_tokens=True) + "\n" for answer in answers
    )
    if route == "file":
        assert fly.stat().st_size < 1.1 * sum(weight.nbytes for weight in model.parameters())
