"""What a loaded program gives back, where it can go, and what its sizes are called."""

import copy
import dataclasses
import json
import multiprocessing
import pickle
from typing import NamedTuple

import flyback
import numpy as np
import pytest
import torch
from torch.export import Dim

from ..harness.support import command


class Pair(NamedTuple):
    low: torch.Tensor
    high: torch.Tensor


@dataclasses.dataclass
class Sums:
    rows: torch.Tensor
    total: torch.Tensor
    unused: None = None


torch.export.register_dataclass(Sums, serialized_type_name="sums")


def loaded(model, args, folder, **how):
    flyback.export(model, args, folder / "m.fly", tune=False, **how)
    return flyback.load(folder / "m.fly")


def test_results_come_in_the_models_own_types(tmp_path):
    outputs = pytest.importorskip("transformers.modeling_outputs")

    def model(x):
        return (
            outputs.BaseModelOutput(x + 1, attentions=(x * 2,)),
            Pair(-x, +x),
            Sums(x * 3, x.sum()),
        )

    x = torch.arange(3.0)
    output, pair, sums = loaded(model, (x,), tmp_path)(x)
    assert isinstance(output, outputs.BaseModelOutput) and output.hidden_states is None
    assert output.last_hidden_state is output["last_hidden_state"] is output[0]
    assert pickle.loads(pickle.dumps(output)).attentions[0].tolist() == [0, 2, 4]
    assert type(pair) is Pair and pair.low.tolist() == [0, -1, -2]
    assert isinstance(sums, Sums) and (sums.total, sums.unused) == (3, None)
    # All that a dict and a tuple can do.
    output.update(more=output.pop("attentions"))
    del output["last_hidden_state"]
    assert list(output) == ["more"]
    assert [part.tolist() for part in sums] == [[0, 3, 6], 3]


class Counter(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.count = torch.nn.Buffer(torch.zeros(2))

    def forward(self, x):
        return self.count.add_(x) + 0


def test_a_copy_goes_on_from_the_same_state(device, tmp_path):
    x = torch.ones(2, device=device)
    program = loaded(Counter().to(device), (x,), tmp_path)
    program(x)
    twin, by_name = copy.copy(program), pickle.dumps(program)
    assert [each(x)[0] for each in (program, twin, pickle.loads(by_name))] == [2, 2, 2]
    (tmp_path / "m.fly").unlink()
    assert pickle.loads(pickle.dumps(program))(x)[0] == 3
    with pytest.raises(flyback.Error, match="is gone or has changed"):
        pickle.loads(by_name)


def test_a_program_goes_to_a_worker(tmp_path):
    program = loaded(Counter(), (torch.ones(2),), tmp_path)
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        assert pool.apply(program, (np.full(2, 5, np.float32),)).tolist() == [5, 5]


def test_sizes_have_the_names_of_their_dims(tmp_path):
    batch = Dim("batch", max=64)
    sizes = {0: batch, 1: Dim("length")}, {0: 2 * batch}
    args = torch.ones(3, 5), torch.ones(6)
    program = loaded(lambda s1, y: s1.sum(1) + y[::2], args, tmp_path, dynamic_shapes=sizes)
    assert program(torch.ones(4, 7), torch.ones(8)).tolist() == [8] * 4
    assert "batch = 3, length = 5" in command("explain", tmp_path / "m.fly").stdout

    def bench(*words):
        return command("bench", *words, tmp_path / "m.fly", "--seconds", 0, "--json")

    report = json.loads(bench("--size", "batch=8", "--size", "length=100").stdout)
    assert "s1: f32[8, 100] random, y: f32[16]" in json.dumps(report)
    assert "has no size 'rows': it has batch, length" in bench("--size", "rows=1").stderr
    assert "at most 64, but is 65" in bench("--size", "batch=65").stderr
    assert "such as batch=8" in bench("--size", "batch").stderr
