"""The shortcuts through Dynamo's work at each call keep its meaning."""

import argparse
import sys

import pytest
import torch
from transformers import PreTrainedConfig

from ..harness.support import compiled


@pytest.fixture
def config():
    class Config(PreTrainedConfig):
        attribute_map = {"gain": "scale"}  # noqa: RUF012

        @property
        def bias(self):
            return self.table["bias"] if self.table else self.missing

    return Config(table={}, negate=True)


def configured(x, config):
    for step, name in enumerate(("gain", "shift", "negate", "bias")):
        x = x + 2**step * hasattr(config, name)
    return x


@pytest.mark.parametrize(
    "change",
    [
        lambda config: setattr(config, "shift", 1),
        lambda config: setattr(config, "scale", 1),
        lambda config: delattr(config, "negate"),
        lambda config: setattr(type(config), "shift", 1),
        lambda config: setattr(type(config), "scale", 1),
        lambda config: config.attribute_map.update(shift="negate"),
        lambda config: config.table.update(bias=1),
    ],
    ids=["set", "renamed", "deleted", "class", "renamed in class", "respelled", "property"],
)
def test_a_new_answer_of_hasattr_is_seen(change, config):
    fast, x = compiled(configured), torch.zeros(1)
    assert [fast(x, config).item() for _ in range(3)] == [4] * 3
    change(config)
    assert fast(x, config).item() == configured(x, config).item() != 4


def test_a_proxy_is_asked_in_every_call():
    class Proxy:
        def __getattribute__(self, name):
            return getattr(inner, name) if name == "shift" else super().__getattribute__(name)

    inner, proxy, x = argparse.Namespace(), Proxy(), torch.zeros(1)
    fast = compiled(lambda x, proxy: x + hasattr(proxy, "shift"))
    assert [fast(x, proxy).item() for _ in range(3)] == [0] * 3
    inner.shift = 1
    assert fast(x, proxy).item() == 1


def test_an_attribute_that_was_not_asked_for_traces_nothing(config):
    fast, x = compiled(configured), torch.zeros(1)
    fast(x, config)
    config.unrelated = 1
    with torch.compiler.set_stance("fail_on_recompile"):
        assert fast(x, config).item() == 4


def test_a_call_looks_up_nothing_in_python_and_opens_no_span(config):
    fast, x, called = compiled(lambda x, config: x + hasattr(config, "shift")), torch.zeros(1), []
    for _ in range(2):
        fast(x, config)
    sys.setprofile(lambda frame, *_: called.append(frame.f_code.co_name))
    try:
        fast(x, config)
    finally:
        sys.setprofile(None)
    assert "compile_wrapper" in called
    assert not {"__getattribute__", "record_pregraph_bytecode_enter"} & set(called)
    assert torch._dynamo.config.record_runtime_overhead  # Other backends keep theirs.
