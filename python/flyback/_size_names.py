"""Gives sizes the names of their `torch.export.Dim`s, in place of the trace's own, such as s43."""

import re
from typing import Any

import torch
from torch.export import ExportedProgram

from ._schema import Json

FORMULAS = "expr_str", "formula"  # The keys that hold one.
# What a formula could read back as a name, and PyTorch or the compiler would not use themselves.
USABLE = re.compile(r"(?!(s|u|zf|zuf|i|read|rounded)\d+$|[tT]rue$|[fF]alse$)[A-Za-z_]\w*", re.ASCII)


def _declared_names(exported: ExportedProgram) -> dict[str, str]:
    inputs = [node.meta["val"] for node in exported.graph.find_nodes(op="placeholder")]
    sizes = [size for value in inputs for size in getattr(value, "shape", [value])]
    names: dict[str, str] = {}
    for node in (size.node for size in sizes if isinstance(size, torch.SymInt)):
        declared = node.shape_env.source_name_to_debug_name
        for source in node.shape_env.var_to_sources.get(node.expr, []):
            name = declared.get(source.name, "")
            if USABLE.fullmatch(name) and name not in names.values():
                names.setdefault(str(node.expr), name)
    return names


def with_declared_names(program: Json, exported: ExportedProgram) -> Json:
    names = _declared_names(exported)
    if not names:
        return program

    def renamed(formula: str) -> str:
        return re.sub(r"\w+", lambda word: names.get(word[0], word[0]), formula)

    def visit(value: Any) -> Any:
        if isinstance(value, dict):
            return {k: renamed(v) if k in FORMULAS else visit(v) for k, v in value.items()}
        return [visit(item) for item in value] if isinstance(value, list) else value

    ranges = {renamed(name): bounds for name, bounds in program["range_constraints"].items()}
    return dict(visit(program), range_constraints=ranges)
