"""Writes valid inputs for the fuzzers to start from, with a graph for each operator that PyTorch's
own test database has and Flyback compiles.

python -m tests.fuzz.seeds FOLDER
"""

import contextlib
import io
import json
import logging
import sys
import tempfile
import warnings
import zipfile
from pathlib import Path

import flyback
import safetensors
import safetensors.torch
import torch
from flyback._schema import write_program
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from ..harness import ledger
from ..harness.support import Function

FORMULAS = (
    "Mul(Integer(32), Symbol('s11', positive=True, integer=True))",
    "Add(FloorDiv(Symbol('s0'), Integer(2)), PythonMod(u0, 7), Pow(s1, 2))",
    "Max(1, Min(s0, u0 - 3)) * -2 + (s0 * s1 + 5) // 4 % 3",
    "And(GreaterThan(u0, 0), Not(Equality(s0, 2)), Or(true, StrictLessThan(s1, 9)))",
    "s0 != 2 and not (s1 <= abs(u0) or math.floor(float(s0) * 1.5 / 4) == 3)",
    "TruncToInt(Mul(Float('0.5', precision=53), ToFloat(s0)))",
    "Piecewise(ExprCondPair(s0, GreaterThan(s0, 3)), ExprCondPair(1, true))",
    "Where(NonNegative(u1), CeilDiv(s0, s1), ModularIndexing(s0 ** 2, 3, LShift(1, 4)))",
)


def archives():
    count = {0: torch.export.Dim("count", max=64)}
    audit = ledger.Ledger()
    audit.forward = audit.audit
    programs = [
        torch.export.export(ledger.Ledger(), (torch.arange(3),), dynamic_shapes=(count,)),
        torch.export.export(audit, (torch.tensor(1),)).run_decompositions({}),
        torch.export.export(torch.nn.Linear(2, 2), (torch.ones(2),)),
        torch.export.export(Function(lambda x, n: (x[1:], n, None)), (torch.ones(2), 3)),
        torch.export.export(
            Function(lambda batch: batch["x"].view(-1, 2) if batch["x"].shape[0] != 6 else None),
            ({"x": torch.ones(8)},),
            dynamic_shapes=({"x": [torch.export.Dim.AUTO]},),
        ),
    ]
    for program in programs:
        program.example_inputs = None
        stored, deflated = io.BytesIO(), io.BytesIO()
        torch.export.save(program, stored)
        with (
            zipfile.ZipFile(stored) as old,
            zipfile.ZipFile(deflated, "w", zipfile.ZIP_DEFLATED) as new,
        ):
            for name in old.namelist():
                new.writestr(name, old.read(name))
            yield "graph", old.read("archive/models/model.json")
        yield "archive", stored.getvalue()
        yield "archive", deflated.getvalue()


def graph_of(operator, sample):
    leaves, tree = tree_flatten((sample.input, sample.args, sample.kwargs))

    def call(*tensors):
        given = iter(tensors)
        first, args, kwargs = tree_unflatten(
            [next(given) if isinstance(leaf, torch.Tensor) else leaf for leaf in leaves], tree
        )
        return tree_leaves(operator.op(first, *args, **kwargs))

    tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
    traced = make_fx(call, tracing_mode="fake", pre_dispatch=True)(*tensors)
    graph = json.dumps(write_program(traced, {}))
    flyback._native.check(graph)
    return graph


def operators():
    for operator in op_db:
        with contextlib.suppress(Exception):  # It is one that PyTorch or Flyback refuses.
            samples = operator.sample_inputs("cpu", torch.float32)
            sample = next(sample for sample in samples if sample.input.dim() > 1)
            yield "graph", graph_of(operator, sample).encode()


def packages():
    with tempfile.TemporaryDirectory() as folder:
        for device, arch in [("cpu", "portable"), ("cuda", "sm_90")]:
            path = ledger.export(f"{folder}/ledger.fly", device, arch)
            with safetensors.safe_open(path, "pt") as file:
                for entry in json.loads(file.metadata()["flyback.manifest"])["entries"]:
                    for code in entry["codes"]:
                        code["source"] = ""
                    yield "manifest", json.dumps(entry).encode()
        flyback.export(lambda x: x[1:], (torch.ones(2),), path)
        yield "safetensors", Path(path).read_bytes()
    tensors = {"x": torch.ones(2, 3), "empty": torch.ones(0), "n": torch.tensor(1)}
    yield "safetensors", safetensors.torch.save(tensors, {"key": "value"})


def main():
    warnings.simplefilter("ignore")
    logging.disable()
    formulas = [("formula", formula.encode()) for formula in FORMULAS]
    for number, (parser, content) in enumerate([*formulas, *archives(), *packages(), *operators()]):
        folder = Path(sys.argv[1], parser)
        folder.mkdir(parents=True, exist_ok=True)
        (folder / f"seed{number}").write_bytes(content)


if __name__ == "__main__":
    main()
