"""A seeded sample of the tuner's candidates compiles. Each asserts its shared memory."""

import random

import flyback
import pytest
import torch
import torch.nn.functional as F
from flyback._export import write_package
from flyback._options import Options

from benchmarks.spellings import SPELLINGS

BF16 = torch.bfloat16


class EachFamily(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.int4 = SPELLINGS["8da4w"](1024, 520, 128)
        self.linear = torch.nn.Linear(200, 2120, dtype=BF16)

    def forward(self, one, few, many, q, kv):
        return (
            self.int4(one),
            self.int4(few),
            self.linear(many).relu(),
            F.scaled_dot_product_attention(q, kv, kv, is_causal=True),
            F.scaled_dot_product_attention(q[:, :, :1], kv, kv),
        )


@pytest.mark.parametrize("arch, seed", [("sm_90", 0), ("sm_90", 1), ("sm_89", 2), ("sm_120", 3)])
def test_a_sample_of_candidates_compiles(arch, seed, tmp_path):
    shapes = (1, 1024), (11, 1024), (2300, 200), (1, 6, 421, 64), (1, 6, 459, 64)
    example = flyback.Example(tuple(torch.zeros(shape, dtype=BF16) for shape in shapes))
    draw, chosen, codes = random.Random(seed), [], []

    def choose(tiles):
        # The tuner times no others.
        chosen.append(draw.randrange(min(len(tiles), 10)))
        return chosen[-1]

    def observe(stage, printed):
        codes.extend([printed] if stage == "code" and "kSharedBytes" in printed else [])

    options = Options(arch=arch, tune=False, choose=choose, observe=observe)
    write_package(EachFamily(), {"forward": example}, "cuda", options, str(tmp_path / "m.fly"))
    assert len(codes) == 5 and any(chosen)
