"""Operators mean what they mean in eager, through both routes."""

import argparse
import itertools
import json
import zipfile

import flyback
import pytest
import torch
import torch.nn.functional as F
from flyback import _native

from .. import random_programs
from ..harness import comparison
from ..harness.support import command, saved
from ..harness.sweep import FAULTS, PASSED

DTYPES = [
    *(torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64),
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64),
]


@pytest.fixture(params=comparison.ROUTES)
def check(request, device):
    def check(function, *calls):
        assert comparison.judge(function, list(calls), request.param, device, "cpu") == PASSED

    return check


def load(source):
    done = command("compile", source, "-o", source.with_suffix(".fly"))
    assert done.returncode == 0, done.stderr
    return flyback.load(source.with_suffix(".fly"))


def test_every_inference_operator_of_core_aten_is_known():
    def is_core(name):
        packet, _, overload = name.removeprefix("aten::").partition(".")
        return (
            torch.Tag.core in getattr(getattr(torch.ops.aten, packet), overload or "default").tags
        )

    names = [name for name in torch._C._dispatch_get_all_op_names() if name.startswith("aten::")]
    core = {name.removeprefix("aten::").partition(".")[0] for name in names if is_core(name)}
    assert len(core) > 150
    unknown = {name for name in core if "backward" not in name and not _native.knows_operator(name)}
    # These give sizes, which the graph's record holds.
    assert {name for name in unknown if not name.startswith("sym_")} == set()


def test_a_sample_of_opinfo(device):
    pytest.importorskip("expecttest")
    from .. import opinfo

    how = argparse.Namespace(only=None, seed=0, entries=24, samples=1, device=device)
    how.routes, how.dtypes = list(comparison.ROUTES), list(opinfo.MOST_SAMPLES)
    verdicts = {key: trial() for key, trial in opinfo.trials(how)}
    assert {key: v for key, v in verdicts.items() if v.kind in FAULTS} == {}
    assert list(verdicts.values()).count(PASSED) > len(verdicts) / 2


@pytest.mark.parametrize("seed", range(12))
def test_random_program(seed, device):
    verdict = random_programs.trial(seed, device)
    assert verdict.kind in ("passed", "guarded"), verdict.detail


def test_each_pair_of_dtypes_is_promoted(check):
    def mix(*tensors):
        pairs = itertools.combinations(tensors, 2)
        return [result for a, b in pairs for result in (a * b, a[2] + b)]

    check(mix, tuple(torch.arange(-2, 5).to(dtype) for dtype in DTYPES))


def test_empty_and_zero_dimensional_tensors(check):
    def mix(empty, one):
        return (
            empty + one,
            empty.sum(0),
            empty.T @ empty,
            one.softmax(0),
            one.expand(2, 3).cumsum(1),
        )

    check(mix, (torch.zeros(0, 3), torch.tensor(2.0)))


def test_cond_runs_one_branch(check):
    def choose(x, at):
        return torch.cond(at.max() < 4, lambda: x[at] * 2, lambda: x[:2].cos())

    x = torch.randn(4)
    check(choose, (x, torch.tensor([3, 0])), (x, torch.tensor([9, 0])))


def test_sizes_that_depend_on_data(check):
    def select(x, counts):
        kept, length = x[x > 0], counts.sum().item()
        return kept * 2, x.nonzero(), x.repeat_interleave(counts), x.new_ones(length), length + 1

    check(select, *[(torch.randn(n), torch.randint(3, (n,))) for n in (6, 9)])


def test_resize(check):
    resize = torch.ops.aten.resize_.default
    check(lambda x: (resize(x + 1, [2, 2]), resize(x.clone(), [3, 2])), (torch.randn(2, 3),))


@pytest.mark.parametrize("layer", [torch.nn.LSTM, torch.nn.GRU, torch.nn.RNN])
def test_recurrent_layers(layer, tmp_path):
    model, x = layer(3, 4, 2, batch_first=True, bidirectional=True).eval(), torch.randn(2, 3, 3)
    torch.testing.assert_close(load(saved(model, (x,), tmp_path / "model.pt2"))(x), model(x))


def test_integer_arguments_and_results(tmp_path):
    def repeat(x, times):
        return x.repeat(times), x.shape[0] * times

    shapes = ({0: torch.export.Dim.DYNAMIC}, torch.export.Dim.DYNAMIC)
    program = load(saved(repeat, (torch.ones(2), 3), tmp_path / "m.pt2", dynamic_shapes=shapes))
    torch.testing.assert_close(program(torch.arange(5.0), 4), repeat(torch.arange(5.0), 4))


def test_what_an_export_assumed_of_sizes_is_checked(tmp_path):
    def branch(batch):
        x, y = batch["x"], batch["y"]
        return x + 1 if x.shape[0] % 3 == 0 and x.shape[0] > y.shape[0] else x - 1

    def batch(x, y):
        return {"x": torch.ones(x), "y": torch.ones(y)}

    shapes = (dict.fromkeys("xy", {0: torch.export.Dim.AUTO}),)
    program = load(saved(branch, (batch(6, 4),), tmp_path / "model.pt2", dynamic_shapes=shapes))
    assert program(batch(9, 2)).tolist() == [2] * 9
    for sizes in (7, 2), (9, 12):
        with pytest.raises(flyback.Error, match=r"traced for inputs with .*\['x'\]"):
            program(batch(*sizes))


@pytest.mark.parametrize(("major", "minor"), [(9, 0), (8, 99)])
def test_a_newer_schema_is_named_beside_the_known_one(major, minor, tmp_path):
    source, newer = saved(F.relu, (torch.ones(2),), tmp_path / "old.pt2"), tmp_path / "new.pt2"
    with zipfile.ZipFile(source) as old, zipfile.ZipFile(newer, "w") as new:
        for name in old.namelist():
            content = old.read(name)
            if name.endswith("models/model.json"):
                program = json.loads(content)
                program["schema_version"] = {"major": major, "minor": minor}
                program["graph_module"]["graph"]["nodes"][0]["inputs"][0]["arg"] = {"as_novelty": 1}
                content = json.dumps(program)
            new.writestr(name, content)
    done = command("compile", newer, "-o", tmp_path / "model.fly")
    assert done.returncode == 2
    assert f"schema {major}.{minor}, but this Flyback reads 8.0 to 8." in done.stderr
