"""A model that transformers splits over two processes. This file is also their script."""

import sys

import flyback
import torch

from ..harness.language_models import language_model, padded_prompts
from ..harness.native import ROOT, output_of


def tokens_of(model):
    torch.manual_seed(1)
    calls = [padded_prompts(lengths) for lengths in ([6], [3, 9])]
    return [model.generate(**call, max_new_tokens=6, do_sample=False).tolist() for call in calls]


def test_two_ranks_generate_the_same_text(tmp_path):
    (model := language_model()).save_pretrained(tmp_path)
    words = ["-m", "torch.distributed.run", "--nproc-per-node", 2, "--master-addr", "127.0.0.1"]
    output_of(sys.executable, *words, "-m", __spec__.name, tmp_path, cwd=ROOT)
    for rank in "01":
        assert torch.load(tmp_path / rank) == (tokens_of(model), True)


if __name__ == "__main__":
    stages = {}
    options = {"observe": stages.__setitem__}
    split = flyback.transformers.load(sys.argv[1], tp_plan="auto", options=options)
    found = tokens_of(split), "program" in stages
    torch.save(found, f"{sys.argv[1]}/{torch.distributed.get_rank()}")
    torch.distributed.destroy_process_group()
