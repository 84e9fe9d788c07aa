"""Faults that users reported in other compilers, and exact quantization."""

import pytest

from .cases import check, quantized, reported

CASES = {
    name: case
    for module in (quantized, reported)
    for name, case in vars(module).items()
    if name.startswith("case_")
}


@pytest.mark.parametrize("name", CASES)
def test_case(name, device):
    check.check(CASES[name], "flyback", device)
