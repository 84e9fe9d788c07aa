"""Faults that users reported in other compilers, and exact quantization.

Of `reported_more`, only a selection runs unless pytest has `--all-cases`.
"""

import pytest

from ..cases import check, quantized, reported, reported_more

QUICK = [
    "case_autocast_attention_with_float32_mask",
    "case_caches_are_views_of_one_pool",
    "case_nearest_resize_by_awkward_factor",
    "case_quantize_to_float8",
    "case_resize_of_byte_image",
]


def cases_of(module):
    return {name: case for name, case in vars(module).items() if name.startswith("case_")}


CASES, MORE = cases_of(quantized) | cases_of(reported), cases_of(reported_more)


def pytest_generate_tests(metafunc):
    if "more" in metafunc.fixturenames:
        metafunc.parametrize("more", MORE if metafunc.config.getoption("--all-cases") else QUICK)


@pytest.mark.parametrize("name", CASES)
def test_case(name, device):
    check.check(CASES[name], "flyback", device, export=False)


@pytest.mark.parametrize("export", [False, True], ids=["compile", "export"])
def test_case_by_each_route(more, export, device):
    check.check(MORE[more], "flyback", device, export)
