"""`while_loop`, `scan`, `map`, and recurrent layers of any length."""

from pathlib import Path

import flyback
import pytest
import torch
import torch.nn.functional as F
from torch import randn
from torch._higher_order_ops import scan
from torch._higher_order_ops.map import map as map_rows
from torch.export import Dim
from torch.testing import assert_close

from ..harness.support import Function, compiled, exported


def halved(x, y):
    def turn(count, x, y):
        return count + 1, y / 2, x + 0  # The two swap places.

    count = x.new_zeros((), dtype=torch.int64)
    return torch.while_loop(lambda _, x, y: (x + y).amax() > 1, turn, (count, x, y))


def test_while_loop(route, device):
    x, y = torch.rand(2, 5, device=device)
    fast = route(Function(halved), x.clone(), y.clone())
    for scale in 40, 0.1, 1000, 3:
        assert_close(fast(x * scale, y * scale), halved(x * scale, y * scale))


def test_scan_inside_map(device, tmp_path):
    def decayed(rows, weight, table):
        def turn(state, row):
            # Each turn changes its own copy of the table.
            state = (state @ weight + row).tanh() + (table * 2).index_fill(0, row.argmax()[None], 0)
            return state, state.sum()

        return map_rows(lambda sequence: scan(turn, table + 1, sequence), rows)

    def plain(rows, weight, table):
        states, sums = (table + 1).expand(len(rows), -1), []
        for row in rows.unbind(1):
            states = (states @ weight + row).tanh() + (table * 2).repeat(len(rows), 1).scatter(
                1, row.argmax(1, True), 0
            )
            sums.append(states.sum(1))
        return states, torch.stack(sums, 1)

    weight, table = randn(8, 8, device=device) / 3, randn(8, device=device)
    sizes = ({0: Dim.DYNAMIC, 1: Dim.DYNAMIC}, None, None)
    example = randn(3, 4, 8, device=device), weight, table
    program = exported(decayed, example, tmp_path, dynamic_shapes=sizes)
    for shape in (3, 4), (2, 9):
        rows = randn(*shape, 8, device=device)
        assert_close(program(rows, weight, table), plain(rows, weight, table), rtol=1e-4, atol=1e-4)


def test_a_long_recurrence_has_few_kernels(device, tmp_path):
    layer = torch.nn.LSTM(12, 16, bidirectional=True, batch_first=True).to(device)
    program = exported(layer, (randn(3, 501, 12, device=device),), tmp_path)
    for _ in range(3):  # Later calls are replayed.
        x = randn(3, 501, 12, device=device)
        assert_close(program(x), layer(x), rtol=1e-4, atol=1e-4)
    assert len({kernel["name"] for kernel in flyback.explain(program, x).json()["kernels"]}) <= 12


def test_a_recurrence_of_dynamic_length(device, tmp_path):
    layer = torch.nn.GRU(12, 16, 2).to(device)
    sizes = ({0: Dim.DYNAMIC},)
    program = exported(layer, (randn(5, 3, 12, device=device),), tmp_path, dynamic_shapes=sizes)
    for length in 5, 1, 40, 40, 40, 6:
        x = randn(length, 3, 12, device=device)
        assert_close(program(x), layer(x), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("kind", [torch.nn.LSTM, torch.nn.GRU])
def test_a_recurrence_that_dynamo_is_allowed_to_trace(kind, device):
    layer = kind(12, 16, batch_first=True, bidirectional=True).to(device)
    x, stages = randn(3, 40, 12, device=device), {}
    with torch._dynamo.config.patch(allow_rnn=True):
        got = compiled(lambda x: layer(x), observe=stages.__setitem__)(x)
    assert_close(got, layer(x), rtol=1e-4, atol=1e-4)
    assert stages["program"].count("launch") < 20


def test_a_loop_refuses_random_numbers():
    def noisy(rows):
        return map_rows(lambda row: row + torch.rand_like(row), rows)

    with pytest.raises(Exception, match="random numbers"):
        compiled(noisy)(randn(3, 4))


def test_a_file_of_version_2_runs():
    """It holds `halved` for five elements, and is never regenerated."""
    program = flyback.load(Path(__file__).parents[1] / "version2.fly")
    x, y = torch.arange(5.0) * 8, torch.ones(5)
    assert_close(program(x, y), halved(x, y))


def test_a_recurrence_survives_the_decomposition_of_its_neighbours(tmp_path):
    class Model(torch.nn.LSTM):
        def forward(self, x):
            return F.multi_margin_loss(super().forward(x)[0][:, -1], torch.tensor([0, 3]))

    model, sizes = Model(6, 8, batch_first=True, proj_size=4), ({1: Dim.DYNAMIC},)
    program = exported(model, (randn(2, 5, 6),), tmp_path, dynamic_shapes=sizes)
    assert_close(program(x := randn(2, 9, 6)), model(x), rtol=1e-4, atol=1e-4)
