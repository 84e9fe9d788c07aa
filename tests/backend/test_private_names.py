"""Flyback's use of PyTorch's private names."""

import ast
import inspect
import re
from pathlib import Path

import flyback._backend
import pytest
import torch
from torchao.quantization import Int8WeightOnlyConfig, quantize_

from ..harness.support import compiled


def is_private(dotted):
    return any(part.startswith("_") and not part.endswith("__") for part in dotted.split("."))


def foreign_private_names(source):
    tree = ast.parse(source)
    own = {node.name for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)}
    own |= set(re.findall(r"self\.(\w+)", source))
    for node in ast.walk(tree):
        match node:
            case ast.Import():
                yield from (alias.name for alias in node.names)
            case ast.ImportFrom(level=0):
                yield from (f"{node.module}.{alias.name}" for alias in node.names)
            case ast.Attribute(value=ast.Name("self" | "sys")):
                pass
            case ast.Attribute() if node.attr not in own:
                yield node.attr


def test_they_are_all_in_one_file():
    for path in Path(flyback.__file__).parent.rglob("*.py"):
        found = list(filter(is_private, foreign_private_names(path.read_text())))
        assert bool(found) == (path.name == "_private.py"), (path, found)


@pytest.mark.parametrize(
    "name",
    [
        "torch._dynamo.bytecode_transformation.create_load_method",
        "torch._dynamo.source.SubclassAttrListSource",
        "torch._C._dynamo.guards.dict_version",
        "torch._dynamo.symbolic_convert.InstructionTranslator.current_tx",
    ],
)
def test_a_shortcut_that_does_not_fit_is_left_out(name, monkeypatch):
    model, x = torch.nn.Linear(64, 32).requires_grad_(False), torch.randn(3, 64)
    quantize_(model, Int8WeightOnlyConfig(version=2))
    lighten_calls = flyback._backend.lighten_calls

    def after_a_rename(module):
        with monkeypatch.context() as renamed:
            renamed.delattr(name)
            lighten_calls(module)

    monkeypatch.setattr(flyback._backend, "lighten_calls", after_a_rename)
    fast = compiled(model, dynamic=True)
    for rows in x, x[:2]:
        torch.testing.assert_close(fast(rows), model(rows), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("fits", [True, False])
def test_a_call_without_pytorchs_wrapper_still_counts_its_writes(fits, monkeypatch):
    if not fits:
        monkeypatch.delattr(flyback._private, "light_wrapper")
    cache, callers = torch.zeros(4), []
    call = flyback._backend.CompiledGraph.__call__

    def watched(*args):
        callers.extend(frame.function for frame in inspect.stack(0))
        return call(*args)

    monkeypatch.setattr(flyback._backend.CompiledGraph, "__call__", watched)
    with torch.no_grad():
        assert compiled(lambda cache: cache.add_(1) * 2)(cache).tolist() == [2] * 4
    assert cache._version == 1
    assert ("runtime_wrapper" in callers) != fits
