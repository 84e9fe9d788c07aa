"""Writes an FX graph in PyTorch's export schema, which is what the compiler reads."""

import math
import operator
import re
from typing import Any

import sympy
import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from . import _private
from ._native import Unsupported

Json = dict[str, Any]

DTYPE_CODES = {
    getattr(torch, name): code
    for name, code in {
        "uint8": 1,
        "int8": 2,
        "int16": 3,
        "int32": 4,
        "int64": 5,
        "float16": 6,
        "float32": 7,
        "float64": 8,
        "complex64": 10,
        "complex128": 11,
        "bool": 12,
        "bfloat16": 13,
        "uint16": 28,
        "float8_e4m3fn": 29,
        "float8_e5m2": 30,
        "float8_e8m0fnu": 33,
        "uint32": 34,
        "uint64": 35,
        "float4_e2m1fn_x2": 1000,  # As in src/import/microscaling.cpp.
    }.items()
}
SYMBOLIC_KINDS = {torch.SymInt: "sym_int", torch.SymBool: "sym_bool", torch.SymFloat: "sym_float"}
STRIDED_LAYOUT = 7
WRAPPERS = ("auto_functionalized", "auto_functionalized_v2", "with_effects")


def refuse(node: fx.Node, reason: str) -> Unsupported:
    error = Unsupported(f"cannot compile {describe(node)}: {reason}")
    error.node = node.name  # type: ignore[attr-defined]
    return error


def describe(node: fx.Node) -> str:
    module = _module_path(node)
    frames = re.findall(r'File "([^"]*)", line (\d+)', node.meta.get("stack_trace") or "")
    own = [frame for frame in frames if "/torch/" not in frame[0]] or frames
    line = f" at {own[-1][0].rpartition('/')[2]}:{own[-1][1]}" if own else ""
    return (
        _target(node).removeprefix("torch.ops.") + (f" in module {module}" if module else "") + line
    )


def operator_of(node: fx.Node) -> Any:
    """PyTorch wraps a custom operator that writes its arguments, or has another effect."""
    if getattr(node.target, "__name__", "") not in WRAPPERS:
        return node.target
    return next(argument for argument in node.args if not isinstance(argument, fx.Node))


def _target(node: fx.Node) -> str:
    target = operator_of(node)
    if isinstance(target, _private.OpOverload):
        return f"torch.ops.{target}"
    if isinstance(target, _private.HigherOrderOperator):
        return f"torch.ops.higher_order.{target.name()}"
    return target if isinstance(target, str) else f"{target.__module__}.{target.__name__}"


def _module_path(node: fx.Node) -> str:
    """Dynamo's `L['self']._modules['blocks']._modules['1']` is `blocks.1`."""
    stack = list((node.meta.get("nn_module_stack") or {}).values())
    path = re.sub(r"^[LG]\['\w+'\]|\._modules", "", stack[-1][0] if stack else "")
    return re.sub(r"\['?(\w+)'?\]", r".\1", path).lstrip(".")


def _results(output: fx.Node) -> Any:
    """The function that a higher-order operator takes may return one value on its own."""
    return output.args[0] if isinstance(output.args[0], tuple | list) else output.args[:1]


def _is_fixed_size(node: fx.Node) -> bool:
    """A size, or arithmetic on sizes, that the trace has found to be one number."""
    is_operator = isinstance(node.target, _private.OperatorBase)
    is_size = node.target is torch.ops.aten.sym_size.int or not is_operator
    return is_size and isinstance(node.meta.get("val"), int)


def _real(value: float) -> float | str:
    special = "NaN" if math.isnan(value) else "Infinity" if value > 0 else "-Infinity"
    return value if math.isfinite(value) else special


def _refuse_lazy_conjugates(values: Any) -> None:
    """The memory of such an input or result lacks the sign."""
    if any(isinstance(value, torch.Tensor) and value.is_conj() for value in values):
        raise Unsupported("a lazily conjugated input or result is not supported")


def _computes_in_uint64(node: fx.Node) -> bool:
    dtypes = {getattr(n.meta.get("val"), "dtype", None) for n in (node, *node.all_input_nodes)}
    return dtypes - {torch.bool, None} == {torch.uint64}


def under_guards(expression: sympy.Expr, shapes: ShapeEnv) -> sympy.Expr:
    """PyTorch leaves `a * b` as it is after `a * b == 225`, since that fixes neither size."""
    for guard in shapes.guards:
        if isinstance(guard.expr, sympy.Eq):
            formula, number = sorted(guard.expr.args, key=lambda side: bool(side.is_Integer))
            if number.is_Integer:
                expression = expression.subs(formula, number)
    return expression


class Writer:
    """Writes one graph. `ranges` gathers the range of each symbol, also of nested graphs."""

    def __init__(self, module: fx.GraphModule, ranges: Json) -> None:
        if not isinstance(module, fx.GraphModule):
            raise Unsupported(f"a {type(module).__name__} in a graph is not supported")
        self.module, self.ranges = module, ranges
        self.values: Json = {f"{kind}_values": {} for kind in ("tensor", *SYMBOLIC_KINDS.values())}
        self.written: dict[fx.Node, Any] = {}
        self.simplified: dict[sympy.Expr, sympy.Expr] = {}

    def graph(self) -> Json:
        inputs, nodes, outputs = [], [], []
        for node in self.module.graph.nodes:
            try:
                if node.op == "placeholder":
                    _refuse_lazy_conjugates([node.meta.get("val")])
                    self.written[node] = self.declare(node.name, node.meta.get("val"))
                    inputs.append(self.written[node])
                elif node.op == "output":
                    _refuse_lazy_conjugates(n.meta.get("val") for n in node.all_input_nodes)
                    outputs = [self.argument(result) for result in _results(node)]
                elif node.op == "get_attr":
                    if isinstance(held := getattr(self.module, node.target), torch.Tensor):
                        nodes.append(self.literal(node, held))
                        continue
                    nested = Writer(held, self.ranges).graph()
                    self.written[node] = {"as_graph": {"name": node.target, "graph": nested}}
                elif node.target is operator.getitem:
                    self.written[node] = self.written[node.args[0]][node.args[1]]
                elif _is_fixed_size(node):
                    self.written[node] = self.argument(node.meta["val"])
                else:
                    nodes.append(self.node(node))
            except Unsupported as error:
                raise refuse(node, str(error)) from None
        return {"inputs": inputs, "nodes": nodes, "outputs": outputs} | self.values

    def node(self, node: fx.Node) -> Json:
        if operator_of(node) is not node.target:
            raise Unsupported("this operator is not supported")
        schema = getattr(node.target, "_schema", None)
        names = (
            [argument.name for argument in schema.arguments] if schema else [""] * len(node.args)
        )
        given = [*zip(names, node.args, strict=False), *node.kwargs.items()]
        value = node.meta.get("val")
        if _computes_in_uint64(node):  # The schema's integers are signed, and have the same bits.
            given = [(k, v - 2**64 if type(v) is int and v >= 2**63 else v) for k, v in given]
        if isinstance(value, tuple | list):
            outputs = [self.declare(f"{node.name}.{i}", item) for i, item in enumerate(value)]
            self.written[node] = outputs
        else:
            self.written[node] = self.declare(node.name, value)
            outputs = [] if value is None else [self.written[node]]
        return {
            "name": node.name,
            "target": _target(node),
            "inputs": [{"name": name, "arg": self.argument(item)} for name, item in given],
            "outputs": outputs,
            "metadata": {
                "stack_trace": node.meta.get("stack_trace") or "",
                "nn_module_stack": f",{_module_path(node)},",
            },
        }

    def literal(self, node: fx.Node, held: torch.Tensor) -> Json:
        """A number that a nested graph holds as a tensor, as from `torch.tensor(-math.inf)`."""
        if held.ndim > 0:
            raise Unsupported("a literal tensor in a nested graph is not supported")
        self.written[node] = self.declare(node.name, held)
        return {
            "name": node.name,
            "target": "torch.ops.aten.scalar_tensor.default",
            "inputs": [{"name": "s", "arg": self.argument(held.item())}],
            "outputs": [self.written[node]],
        }

    def declare(self, name: str, value: Any) -> Json:
        if isinstance(value, torch.Tensor):
            if value.layout != torch.strided or value.is_nested:
                raise Unsupported("sparse and other tensors without strides are not supported")
            self.values["tensor_values"][name] = {
                "dtype": self.argument(value.dtype)["as_scalar_type"],
                "sizes": [self.number(size) for size in value.shape],
                "strides": [self.number(stride) for stride in value.stride()],
                "storage_offset": self.number(value.storage_offset()),
                "device": {"type": value.device.type},
                "layout": STRIDED_LAYOUT,
            }
            return {"as_tensor": {"name": name}}
        if kind := SYMBOLIC_KINDS.get(type(value)):
            self.values[f"{kind}_values"][name] = {} if kind == "sym_float" else self.number(value)
            return {f"as_{kind}": {"as_name": name}}
        return self.argument(value)

    def number(self, value: Any) -> Json:
        if isinstance(value, int):
            return {"as_int": value}
        node = value.node
        for symbol in node.expr.free_symbols:
            if (known := node.shape_env.var_to_range.get(symbol)) is not None:
                low, high = (int(b) if b.is_Integer else None for b in (known.lower, known.upper))
                self.ranges[symbol.name] = {"min_val": low, "max_val": high}
        if (expression := self.simplified.get(node.expr)) is None:
            expression = self.simplified[node.expr] = under_guards(node.expr, node.shape_env)
        if expression.is_Integer:
            return {"as_int": int(expression)}
        hint = {"as_int": int(node.hint)} if isinstance(node.hint, int) else None
        return {"as_expr": {"expr_str": sympy.srepr(expression), "hint": hint}}

    def argument(self, value: Any) -> Json:
        match value:
            case fx.Node():
                return self.written[value]  # type: ignore[no-any-return]
            case None | torch.layout() | torch.memory_format():  # The results' strides show these.
                return {"as_none": True}
            case dict():  # The options of PyTorch's own kernels for flex_attention.
                return {"as_none": True}
            case bool():
                return {"as_bool": value}
            case int() if -(2**63) <= value < 2**63:
                return {"as_int": value}
            case float():
                return {"as_float": _real(value)}
            case complex():
                return {"as_complex": {"real": _real(value.real), "imag": _real(value.imag)}}
            case str():
                return {"as_string": value}
            case tuple() | list():  # The schema's list of unions, whatever they hold.
                return {"as_optional_tensors": [self.argument(item) for item in value]}
            case torch.dtype() if value in DTYPE_CODES:
                return {"as_scalar_type": DTYPE_CODES[value]}
            case torch.dtype():
                raise Unsupported(f"the dtype {str(value).removeprefix('torch.')} is not supported")
            case torch.device():
                return {"as_device": {"type": value.type}}
            case _private.OpOverload():
                return {"as_operator": f"torch.ops.{value}"}
        raise Unsupported(f"a value of the type {type(value).__name__} is not supported")


def write_program(module: fx.GraphModule, weights: dict[str, str]) -> Json:
    """`weights` maps the placeholders that are frozen to their names. All outputs are returned."""
    ranges: Json = {}
    graph = Writer(module, ranges).graph()
    placeholders = module.graph.find_nodes(op="placeholder")
    input_specs: list[Json] = [
        {"parameter": {"parameter_name": weights[node.name]}}
        if node.name in weights
        else {"user_input": {}}
        if any(kind.startswith(("as_tensor", "as_sym")) for kind in written)
        else {"constant_input": {"name": node.name}}
        for node, written in zip(placeholders, graph["inputs"], strict=True)
    ]
    output_specs: list[Json] = [{"user_output": {}} for _ in graph["outputs"]]
    signature = {"input_specs": input_specs, "output_specs": output_specs}
    return {
        "graph_module": {"graph": graph, "signature": signature},
        "range_constraints": ranges,
        "caller_checks_guards": True,
        "schema_version": {"major": 8, "minor": 15},
        "torch_version": str(torch.__version__),
    }
