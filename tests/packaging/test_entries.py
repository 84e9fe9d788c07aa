"""Several entry points in one `.fly` file."""

import flyback
import pytest
import torch
from safetensors.torch import load_file

from ..harness.support import on

WIDTH, SLOTS = 256, 32


class Memory(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.project = torch.nn.Linear(WIDTH, WIDTH, bias=False)
        self.cache = torch.nn.Buffer(torch.randn(SLOTS, WIDTH))

    def forward(self, x, positions):
        self.cache[positions] = self.project(x)
        return self.total()

    def total(self):
        return self.cache.sum(0)


def rows(count, first, device="cpu"):
    return on(device, (torch.randn(count, WIDTH), torch.arange(first, first + count)))


def exported(model, path, device="cpu"):
    length = {0: torch.export.Dim("length", max=SLOTS)}
    examples = {
        "prefill": flyback.Example(rows(20, 0, device), dynamic_shapes=(length, length)),
        "decode": flyback.Example(rows(1, 0, device)),
        "total": flyback.Example((), method="total"),
    }
    flyback.export(model, examples, path, tune=False)
    return flyback.load(path)


def assert_close(got, want):
    torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-4)


def test_entry_points_share_state_and_weights(device, tmp_path):
    model = Memory().to(device)
    program, at_first = exported(model, tmp_path / "m.fly", device), model.total()
    assert program.entries == ["prefill", "decode", "total"]
    for name, call in [("prefill", rows(7, 0)), ("decode", rows(1, 7)), ("decode", rows(1, 8))]:
        call = on(device, call)
        assert_close(program[name](*call), model(*call))
    assert_close(program["total"](), model.total())
    assert_close(program.fork()["total"](), at_first)
    program.reset()
    assert_close(program["total"](), at_first)

    stored = [part for key, part in load_file(tmp_path / "m.fly").items() if "weight." in key]
    assert sum(map(len, stored)) == model.project.weight.nbytes + model.cache.nbytes


def test_state_is_known_by_its_memory_and_not_by_its_name(tmp_path):
    class Tally:
        def __init__(self):
            self.ups, self.downs = torch.zeros(2), torch.zeros(2)
            self.first_up = self.ups[:1]

        def up(self, x):
            return self.ups.add_(x) + 0

        def down(self, x):
            return self.downs.sub_(x) + self.ups * 10

        def peek(self, x):
            return self.first_up + x

    one = torch.ones(2)

    def export(*methods):
        examples = {name: flyback.Example((one,), method=name) for name in methods}
        flyback.export(Tally(), examples, tmp_path / "m.fly")
        return flyback.load(tmp_path / "m.fly")

    program = export("up", "down")
    assert [program[name](one)[0] for name in ("up", "down", "up", "down")] == [1, 9, 2, 18]
    with pytest.raises(flyback.Unsupported, match="holds a different view"):
        export("up", "peek")


def test_a_plain_attribute_is_state_beside_quantized_weights(tmp_path):
    """Such weights make PyTorch decompose the program."""
    from torchao.quantization import Int8WeightOnlyConfig, quantize_

    class Running(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.layer, self.total = torch.nn.Linear(32, 32), torch.zeros(2, 32)

        def forward(self, x):
            return self.total.add_(self.layer(x)) * 2

    model, x = Running(), torch.randn(2, 32)
    quantize_(model, Int8WeightOnlyConfig(version=2))
    flyback.export(model, (x,), tmp_path / "m.fly")
    program = flyback.load(tmp_path / "m.fly")
    for calls in (1, 2):
        torch.testing.assert_close(program(x), model.layer(x) * 2 * calls, atol=1e-4, rtol=1e-4)


def test_wrong_names_and_examples(tmp_path):
    with pytest.raises(flyback.Error, match="no entry point 'step': it has prefill, decode, total"):
        exported(Memory(), tmp_path / "m.fly")["step"]
    with pytest.raises(TypeError, match="flyback.Example"):
        flyback.export(Memory(), {"x": torch.ones(1)}, tmp_path / "m.fly")
    with pytest.raises(flyback.Error, match="needs an entry point"):
        flyback.export(Memory(), {}, tmp_path / "m.fly")
