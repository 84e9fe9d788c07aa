"""The shortcuts through Dynamo's work at each call keep its meaning."""

import sys

import pytest
import torch

from ..harness.support import compiled


@pytest.fixture
def config():
    class Config:
        """Renames attributes as it looks them up, as transformers' configurations do."""

        spellings = {"gain": "scale"}  # noqa: RUF012

        def __getattribute__(self, name):
            return super().__getattribute__(super().__getattribute__("spellings").get(name, name))

        @property
        def bias(self):
            return self.table["bias"] if self.table else self.missing

    made = Config()
    made.table, made.negate = {}, True
    return made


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
        lambda config: config.spellings.update(shift="negate"),
        lambda config: config.table.update(bias=1),
    ],
    ids=["set", "renamed", "deleted", "class", "renamed in class", "respelled", "property"],
)
def test_a_new_answer_of_hasattr_is_seen(change, config):
    fast, x = compiled(configured), torch.zeros(1)
    assert [fast(x, config).item() for _ in range(3)] == [4] * 3
    change(config)
    assert fast(x, config).item() == configured(x, config).item() != 4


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
