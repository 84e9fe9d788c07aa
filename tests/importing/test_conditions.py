"""`torch.cond`: nested, with sizes from the data, and with constants of its own."""

import pytest
import torch

from ..harness import comparison, routes
from ..harness.sweep import PASSED
from ..random_programs import cond


@pytest.mark.parametrize("route", routes.BUILDERS)
def test_a_read_in_a_branch_that_does_not_run(route, device):
    def nested(x):
        def rest(x):
            return cond(x.sum() < -9, lambda x: x * 3, lambda x: x - 1, x)

        return cond(x.sum() > 0, lambda x: x * 2, rest, x)

    calls = [(torch.full((3,), value),) for value in (1.0, -1.0, -5.0, 2.0)]
    assert comparison.judge(nested, calls, route, device, "cpu") == PASSED


@pytest.mark.parametrize("route", ["compile", "export"])
def test_constants_in_nested_branches(route, device):
    def scaled(*factors):
        return lambda x: x * torch.tensor(factors, device=x.device)

    def nested(literal_0):
        def rest(x):
            return cond(x.sum() < -9, scaled(2.0, 3.0), lambda x: x - 1, x)

        return cond(literal_0.sum() > 0, scaled(5.0, 7.0), rest, scaled(1.0, 2.0)(literal_0))

    calls = [(torch.full((2,), value),) for value in (1.0, -1.0, -5.0)]
    assert comparison.judge(nested, calls, route, device, "cpu") == PASSED
