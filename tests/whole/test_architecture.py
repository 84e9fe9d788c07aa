"""The architecture page shows what the compiler really prints."""

import re
from pathlib import Path

import torch

from ..harness.support import command, saved

PAGE = Path(__file__).parents[2] / "docs" / "architecture.md"


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.up = torch.nn.Linear(64, 128, dtype=torch.bfloat16)

    def forward(self, x):
        return self.up(x / x.abs().amax(-1, keepdim=True)).relu()


def test_each_excerpt_is_printed(tmp_path):
    source = saved(Model(), (torch.ones(32, 64, dtype=torch.bfloat16),), tmp_path / "model.pt2")
    how = ["--device", "cuda", "--arch", "sm_90", "--no-tune", "--stages"]
    printed = command("compile", source, "-o", tmp_path / "model.fly", *how).stdout.splitlines()
    excerpts = re.findall(r"```\n(.*?)\n```", PAGE.read_text(), re.DOTALL)[1:]
    assert len(excerpts) == 6
    assert [line for text in excerpts for line in text.splitlines() if line not in printed] == []
