"""One compiled graph under `torch.compile`, and the sets of frozen weights that it has packed."""

import dataclasses
import json
import operator
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.utils._python_dispatch import _disable_current_modes

from . import _native
from ._options import Options
from ._schema import write_program
from ._torch import Torch

ValueRange = tuple[float, float, bool]


def value_range(weight: Tensor) -> ValueRange:
    """Bounds on its values, and whether all are whole."""
    if weight.numel() == 0 or weight.dtype == torch.bool:
        return 0, 1, True
    if weight.dtype in (torch.uint16, torch.uint32, torch.uint64):  # They have no aminmax.
        weight = weight.double()
    low, high = torch.stack(weight.aminmax()).tolist()
    return low, high, not weight.is_floating_point() or torch.equal(weight, weight.floor())


def is_within(found: ValueRange, assumed: ValueRange) -> bool:
    return assumed[0] <= found[0] and found[1] <= assumed[1] and found[2] >= assumed[2]


def versions_of(weights: Sequence[Tensor]) -> list[int]:
    try:
        return [weight._version for weight in weights]
    except RuntimeError:  # Tensors made under inference_mode have none.
        return [-1 if weight.is_inference() else weight._version for weight in weights]


def picker(positions: list[int]) -> Callable[[Sequence[Any]], Sequence[Any]]:
    if len(positions) > 1:
        return operator.itemgetter(*positions)
    return lambda items: [items[position] for position in positions]


@dataclasses.dataclass
class Build:
    """A program, and what it assumes of the values of frozen weights, by their positions."""

    main: _native.Executable
    packer: _native.Instance
    assumed: dict[int, ValueRange]


@dataclasses.dataclass
class Packed:
    """A program bound to one set of weights. It lives no longer than any of their storages."""

    instance: _native.Instance
    versions: list[int]
    constants: list[Tensor]
    watchers: list[Any]


class CompiledGraph:
    """Compiles at its first call, when the weights are real."""

    _boxed_call = True

    def __init__(self, module: fx.GraphModule, frozen: set[str], options: Options) -> None:
        inputs = module.graph.find_nodes(op="placeholder")
        weights = {node.name: str(i) for i, node in enumerate(inputs) if node.name in frozen}
        program = write_program(module, weights)
        self.program, self.options = json.dumps(program), options
        _native.check(self.program)
        specs = program["graph_module"]["signature"]["input_specs"]
        self.pick_weights = picker([i for i, spec in enumerate(specs) if "parameter" in spec])
        self.pick_arguments = picker([i for i, spec in enumerate(specs) if "user_input" in spec])
        values = [node.meta.get("val") for node in module.graph.nodes]
        devices = {value.device for value in values if isinstance(value, Tensor)}
        self.device = max(devices, key=lambda d: d.type != "cpu", default=torch.device("cpu"))
        self.framework = Torch(self.device)
        self.builds: list[Build] = []
        self.packed: dict[tuple[int, ...], Packed] = {}
        self.lock = threading.Lock()

    def __call__(self, inputs: Sequence[Any]) -> list[Any]:
        weights = self.pick_weights(inputs)
        addresses = tuple(map(Tensor.data_ptr, weights))
        versions = versions_of(weights)
        with self.lock:
            packed = self.packed.get(addresses)
            if packed is None or packed.versions != versions:
                self.packed.pop(addresses, None)
                # PyTorch watches a first call with a mode, which slows every operator.
                with _disable_current_modes():
                    packed = self.packed[addresses] = self.pack(inputs, addresses, versions)
            return self.framework.call(packed.instance, self.pick_arguments(inputs))

    def build_for(self, inputs: Sequence[Any]) -> Build:
        for build in self.builds:
            if all(is_within(value_range(inputs[i]), known) for i, known in build.assumed.items()):
                return build
        assumed: dict[int, ValueRange] = {}

        def range_of(name: str) -> ValueRange:
            if int(name) not in assumed:
                assumed[int(name)] = value_range(inputs[int(name)])
            return assumed[int(name)]

        main, packer = _native.compile(self.program, self.options.settings(self.device), range_of)
        self.builds.append(Build(main, _native.Instance(packer, [], False, False), assumed))
        return self.builds[-1]

    def pack(
        self, inputs: Sequence[Any], addresses: tuple[int, ...], versions: list[int]
    ) -> Packed:
        build = self.build_for(inputs)
        weights = self.pick_weights(inputs)
        constants = build.packer([weight.to(self.device) for weight in weights], self.framework)
        places = [constant.data_ptr() for constant in constants]
        if (
            self.device.type == "cuda"
            and constants
            and not torch.cuda.is_current_stream_capturing()
        ):
            torch.cuda.current_stream(self.device).synchronize()  # Later calls may use any stream.

        def forget(_: Any, packed: dict[tuple[int, ...], Packed] = self.packed) -> None:
            packed.pop(addresses, None)

        in_place = set(addresses)  # Holding these would keep a deleted module's weights alive.
        return Packed(
            _native.Instance(build.main, places, self.options.overlap, self.options.graphs),
            versions,
            [constant for constant in constants if constant.data_ptr() not in in_place],
            [weakref.ref(weight.untyped_storage(), forget) for weight in weights],
        )
