"""A file holds each call to all that its trace assumed, and refuses no more than that."""

import collections

import flyback
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from torch.export import Dim
from torch.testing import assert_close

from ..harness.support import command, saved
from ..random_programs import cond

AUTO = {0: Dim.AUTO}


@pytest.fixture(params=["flyback.export", "pt2"])
def build(request, tmp_path):
    def build(model, args, dynamic_shapes):
        path = tmp_path / "m.fly"
        if request.param == "pt2":
            source = saved(model, args, tmp_path / "m.pt2", dynamic_shapes=dynamic_shapes)
            done = command("compile", source, "-o", path)
            assert done.returncode == 0, done.stderr
        else:
            flyback.export(model, args, path, dynamic_shapes)
        return flyback.load(path)

    return build


def exported(tmp_path, model, args, dynamic_shapes):
    flyback.export(model, args, tmp_path / "m.fly", dynamic_shapes)
    return flyback.load(tmp_path / "m.fly")


def accepted(program, function, sizes):
    """The sizes that the program takes. It must be right for those, and explain a refusal."""
    taken = []
    for size in sizes:
        args = [torch.arange(n) + 1.0 for n in (size if isinstance(size, tuple) else [size])]
        try:
            got = program(*args)
        except flyback.Error as error:
            assert "was traced for" in str(error) or "must be" in str(error)
            continue
        assert_close(got, function(*args))
        taken.append(size)
    return taken


@pytest.mark.parametrize(
    "test",
    [
        lambda n: n % 2 == 0,
        lambda n: int(n * 0.3) == 3,
        lambda n: n & 5 == 4,
        lambda n: n**0.5 > 3.1,
    ],
    ids=["remainder", "float", "bits", "root"],
)
def test_the_branch_that_the_trace_took(build, test):
    def branch(x):
        return x + 1 if test(x.shape[0]) else x - 1

    program = build(branch, (torch.zeros(12),), (AUTO,))
    assert accepted(program, branch, range(2, 20)) == [n for n in range(2, 20) if test(n)]


def test_sizes_that_are_related(build, tmp_path):
    def head(x, x_0):
        return x[: x_0.shape[0]] * 2

    program = build(head, (torch.ones(9), torch.ones(5)), (AUTO, AUTO))
    assert accepted(program, head, [(4, 7), (8, 3), (2, 900), (900, 2)]) == [(8, 3), (900, 2)]
    save_file({"x": torch.ones(4), "x_0": torch.ones(7)}, tmp_path / "in")
    done = command("run", tmp_path / "m.fly", "-i", tmp_path / "in", "-o", tmp_path / "out")
    assert done.returncode == 2 and "was traced for inputs with" in done.stderr


SMALL = {
    "elementwise": (lambda x: x * 2, [0, 1, 2]),
    "sum": (lambda x: x.cumsum(0) + x.sum(), [0, 1, 2]),
    "head": (lambda x: x[:2] * 2, [2]),
    "tail": (lambda x: x[-2:] * 2, [2]),
    "view of the tail": (lambda x: x[-2::2], [1, 2]),
    "gather": (lambda x: x[None].gather(0, torch.zeros(1, 2, dtype=torch.int64)), [2]),
    "squeeze": (lambda x: x.squeeze() * 2, [0, 2]),
    "reflect": (lambda x: F.pad(x[None], (1, 1), "reflect"), [2]),
    "replicate": (lambda x: F.pad(x[None], (1, 1), "replicate"), [1, 2]),
    "largest": (lambda x: x.new_ones(max(x.shape[0], 2)), [0, 1, 2]),
}


@pytest.mark.parametrize("name", SMALL)
def test_sizes_of_zero_and_one(build, name):
    function, sizes = SMALL[name]
    program = build(function, (torch.ones(5),), ({0: Dim("n", min=0, max=64)},))
    assert accepted(program, function, range(3)) == sizes


def test_a_model_that_asks_whether_a_size_is_small(tmp_path):
    def differs(x):
        return x * 2 if x.shape[0] > 1 else x * 3

    def is_empty(x):
        return x.sum() if x.shape[0] else x.new_ones(())

    def agrees(x, mask=True):
        return x * (3 if x.shape[0] > 1 and not mask else 2)

    def agrees_at_one(x, mask=True):
        return x * (3 if x.shape[0] == 1 and not mask else 2)

    def also_in_the_graph(x):
        return x + (x.shape[0] > 1) if x.shape[0] > 1 else x * 3

    for function, sizes in [
        (also_in_the_graph, [2]),
        (differs, [2]),
        (is_empty, [1, 2]),
        (agrees, [1, 2]),
        (agrees_at_one, [0, 1, 2]),
    ]:
        program = exported(tmp_path, function, (torch.ones(5),), ({0: Dim("n", min=0)},))
        assert accepted(program, function, range(3)) == sizes


def test_a_cond_serves_small_sizes_too(build):
    def by_size(x):
        return cond(x.shape[0] > 1, lambda x: x * 2, lambda x: x * 3, x)

    def by_data(x):
        return cond(x.sum() > 2, lambda x: x + (x.shape[0] > 1), lambda x: x * 3, x)

    for function in (by_size, by_data):
        program = build(function, (torch.ones(5),), ({0: Dim("n", min=0)},))
        assert accepted(program, function, range(3)) == [0, 1, 2]


def test_nothing_is_divided_in_an_empty_tensor(build):
    program = build(lambda x: x.long() % x.shape[0], (torch.ones(5),), ({0: Dim("n", min=0)},))
    assert program(torch.ones(0)).shape == (0,)
    assert program(torch.full((3,), 7.0)).tolist() == [1, 1, 1]


def test_a_refused_call_leaves_the_state_alone(build):
    class Counter(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.x = torch.nn.Buffer(torch.zeros(2))  # It has the argument's name.

        def forward(self, x):
            return self.x.add_(1) + x[:2]

    program = build(Counter(), (torch.zeros(5),), (AUTO,))
    assert program(torch.zeros(3)).tolist() == [1, 1]
    with pytest.raises(flyback.Error, match="traced for larger sizes.*aten.slice"):
        program(torch.zeros(1))
    assert program(torch.zeros(4)).tolist() == [2, 2]


def test_a_division_by_a_size_of_zero_is_an_error(build):
    program = build(lambda x: x + 24 // (x.shape[0] - 1), (torch.zeros(5),), (AUTO,))
    assert program(torch.zeros(3)).tolist() == [12] * 3
    with pytest.raises(flyback.Error, match="divided by zero"):
        program(torch.zeros(1))


def test_named_results_keep_their_names(tmp_path):
    Pair = collections.namedtuple("Pair", "top rest")
    x = torch.tensor([3.0, 9.0, 1.0])
    got = exported(tmp_path, lambda x: Pair(x.topk(2), {"sum": x.sum()}), (x,), None)(x)
    assert got.top.values.tolist() == [9, 3] and got.top.indices.tolist() == [1, 0]
    assert got.rest == {"sum": 13}
