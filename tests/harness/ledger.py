"""A small model with weights, state, a dynamic size, two entry points and every kind of step.

The first release wrote it to tests/version1.fly, which must stay as it is.
"""

from pathlib import Path

import flyback
import torch

WIDTH = 16
VERSION_1 = Path(__file__).parents[1] / "version1.fly"


class Ledger(torch.nn.Module):
    def __init__(self):
        super().__init__()
        waves = torch.arange(WIDTH * WIDTH).view(WIDTH, WIDTH).sin()
        self.table = torch.nn.Buffer(waves[:8] + 1)
        self.mix = torch.nn.Buffer(waves)
        self.total = torch.nn.Buffer(torch.ones(WIDTH))

    def forward(self, tokens):
        rows = self.table[tokens]
        for _ in range(4):
            rows = (rows @ self.mix).tanh()
        self.total += rows.sum(0)
        return self.total.clone(), tokens.shape[0]

    def audit(self, count):
        torch._check(count.item() >= 0)
        return torch.cond(count > 2, torch.neg, torch.abs, (self.total,))


def export(path, device="cpu", arch=None):
    count = torch.export.Dim("count", max=64)
    examples = {
        "add": flyback.Example((torch.arange(3),), dynamic_shapes=({0: count},)),
        "audit": flyback.Example((torch.tensor(1),), method="audit"),
    }
    flyback.export(Ledger(), examples, path, device=device, arch=arch, tune=False)
    return path
