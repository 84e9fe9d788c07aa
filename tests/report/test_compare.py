"""`flyback.compare` finds planted faults, and takes rounding for none."""

import flyback
import pytest
import torch
from torch import nn

from workloads import linears, vit


class Faulty(nn.GELU):
    """Stands in for a compiler's bug: it gives another result only when it is compiled."""

    def __init__(self, fault):
        super().__init__()
        self.fault = fault

    def forward(self, x):
        result = super().forward(x)
        return self.fault(result) if torch.compiler.is_compiling() else result


def stack(dtype):
    def block():
        return nn.Sequential(nn.Linear(32, 32), nn.GELU())

    return nn.Sequential(*(block() for _ in range(4))).to(dtype)


def at_one_place(x, value):
    return torch.where(torch.arange(x.numel(), device=x.device).view_as(x) == 5, value, x)


@pytest.mark.parametrize(
    ("dtype", "fault"),
    [
        (torch.float32, lambda x: x * 1.0001),
        (torch.bfloat16, lambda x: x * 1.05),
        (torch.bfloat16, lambda x: at_one_place(x, 3)),
        (torch.float32, lambda x: at_one_place(x, torch.nan)),
    ],
)
def test_the_first_fault_is_named(dtype, fault, device):
    model = stack(dtype).to(device)
    model[2][1], model[3][1] = Faulty(fault), Faulty(lambda x: -x)
    found = flyback.compare(model, (torch.randn(64, 32, dtype=dtype, device=device),))
    assert found.module == "2.1"
    assert str(found).startswith("2.1 departs from eager: its output differs by")


def test_a_wrong_write_is_found_and_the_model_is_left_alone():
    class Counter(nn.Module):
        def __init__(self):
            super().__init__()
            self.total = nn.Buffer(torch.zeros(4))

        def forward(self, x):
            self.total += 2 * x if torch.compiler.is_compiling() else x
            return x + 1

    model = nn.Sequential(Counter())
    assert "0 departs from eager: its buffer total" in str(flyback.compare(model, (torch.ones(4),)))
    assert not model[0].total.any()


def test_rounding_is_no_departure(device):
    model, x = vit.Block(64, 2, linears.Int8Dynamic), torch.randn(1, 26, 64, dtype=torch.bfloat16)
    options = {"freeze": True, "tune": False}
    assert flyback.compare(model.to(device), (x.to(device),), options=options) is None
