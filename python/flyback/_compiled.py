"""One compiled graph under `torch.compile`, and the sets of frozen weights that it has packed."""

import dataclasses
import json
import operator
import threading
import warnings
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from . import _native, _writes
from ._options import Options
from ._private import pytree, storage_key, version_of, without_dispatch_modes
from ._schema import Json, refuse, write_program
from ._torch import Torch

E2M1 = [sign * size for sign in (1, -1) for size in (0, 0.5, 1, 1.5, 2, 3, 4, 6)]
LONGEST_INDEX = 1 << 20


class ValueRange(NamedTuple):
    """As in src/rewrite/passes.h."""

    low: float
    high: float
    whole: bool
    is_balanced: bool = False
    is_ascending: bool = False
    is_e2m1: bool = False


def value_range(weight: Tensor) -> ValueRange:
    if weight.numel() == 0 or weight.dtype == torch.bool:
        return ValueRange(0, 1, True)
    if weight.dtype in (torch.uint16, torch.uint32, torch.uint64):  # They have no aminmax.
        weight = weight.double()
    low, high = torch.stack(weight.aminmax()).tolist()
    if weight.is_floating_point():
        is_e2m1 = weight.shape == (16,) and weight.tolist() == E2M1
        return ValueRange(low, high, torch.equal(weight, weight.floor()), is_e2m1=is_e2m1)
    if weight.dim() != 1 or len(weight) > LONGEST_INDEX:
        return ValueRange(low, high, True)
    counts = weight.unique(return_counts=True)[1]
    is_balanced = len(counts) == high - low + 1 and bool((counts == counts[0]).all())
    return ValueRange(low, high, True, is_balanced, bool((weight[1:] >= weight[:-1]).all()))


def is_within(found: ValueRange, assumed: ValueRange) -> bool:
    if assumed.is_balanced or assumed.is_e2m1:  # The program may rely on more than its bounds.
        return found == assumed
    return assumed.low <= found.low and found.high <= assumed.high and found.whole >= assumed.whole


def versions_of(weights: Sequence[Tensor]) -> list[int]:
    try:
        return list(map(version_of, weights))
    except RuntimeError:  # Tensors made under inference_mode have none.
        return [-1 if weight.is_inference() else version_of(weight) for weight in weights]


_packed_weights: weakref.WeakValueDictionary[Any, Tensor] = weakref.WeakValueDictionary()


def held_once(packed: Tensor) -> Tensor:
    """An equal tensor that another program has packed, as prefill has for decoding, or itself."""
    if not packed.is_contiguous():
        return packed
    content = packed.view(-1).view(torch.uint8)
    sample = content[:: len(content) // 128 * 2 + 1].tolist()
    twin = _packed_weights.setdefault((packed.device, len(content), *sample), packed)
    return twin if twin is packed or twin.view(-1).view(torch.uint8).equal(content) else packed


def picker(positions: list[int]) -> Callable[[Sequence[Any]], Sequence[Any]]:
    if len(positions) > 1:
        return operator.itemgetter(*positions)
    return lambda items: [items[position] for position in positions]


def complex_positions(nodes: Iterable[Any]) -> list[int]:
    values = [node.meta.get("val") if isinstance(node, fx.Node) else node for node in nodes]
    return [i for i, value in enumerate(values) if isinstance(value, Tensor) and value.is_complex()]


def changed_at(
    positions: list[int], change: Callable[[Any], Any], items: Sequence[Any]
) -> list[Any]:
    return [change(item) if i in positions else item for i, item in enumerate(items)]


def device_of(graph: fx.Graph) -> torch.device:
    """A program runs on one GPU, so the first operator that touches another is refused."""

    def gpus_of(nodes: Iterable[fx.Node]) -> set[torch.device]:
        values = pytree.tree_leaves([node.meta.get("val") for node in nodes])
        return {v.device for v in values if isinstance(v, Tensor) and v.device.type != "cpu"}

    gpus = gpus_of(graph.nodes)
    if len(gpus) < 2:
        return gpus.pop() if gpus else torch.device("cpu")
    reason = (
        f"a program runs on one device, and this graph uses {', '.join(sorted(map(str, gpus)))}"
    )
    seen: set[torch.device] = set()
    for node in graph.nodes:
        if node.op == "call_function":
            seen |= gpus_of([node, *node.all_input_nodes])
            if len(seen) > 1:
                raise refuse(node, reason)
    raise _native.Unsupported(reason)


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
    storages: dict[int, Any]  # Weak references, by `storage_key`.


class CompiledGraph:
    """Compiles at its first call, when the weights are real.

    A given `program` stands for the module's own. It names each frozen weight by its position.
    """

    def __init__(
        self,
        module: fx.GraphModule,
        frozen: set[str],
        options: Options,
        program: Json | None = None,
    ) -> None:
        inputs = module.graph.find_nodes(op="placeholder")
        values = {node.name: node.meta.get("val") for node in inputs}
        negated = {name for name, v in values.items() if isinstance(v, Tensor) and v.is_neg()}
        self.has_negated_inputs, frozen = bool(negated), frozen - negated
        weights = {node.name: str(i) for i, node in enumerate(inputs) if node.name in frozen}
        program = program or write_program(module, weights)
        program["caller_splits_complex"] = True
        self.complex_inputs = complex_positions(inputs)
        self.complex_results = complex_positions(
            pytree.tree_leaves(module.graph.output_node().args)
        )
        self.program, self.options = json.dumps(program, check_circular=False), options
        _native.check(self.program)
        specs = program["graph_module"]["signature"]["input_specs"]
        self.pick_weights = picker([i for i, spec in enumerate(specs) if "parameter" in spec])
        self.pick_arguments = picker([i for i, spec in enumerate(specs) if "user_input" in spec])
        self.device = device_of(module.graph)
        self.framework = Torch(self.device)
        self.builds: list[Build] = []
        self.packed: dict[tuple[int, ...], Packed] = {}
        self.lock = threading.Lock()
        if options.freeze and weights:
            _writes.watch(self)

    def __call__(self, inputs: Sequence[Any]) -> list[Any]:
        if self.complex_inputs:
            inputs = changed_at(self.complex_inputs, torch.view_as_real, inputs)
        weights = self.pick_weights(inputs)
        addresses = tuple(map(Tensor.data_ptr, weights))
        versions = versions_of(weights)
        with self.lock:
            packed = self.packed.get(addresses)
            if packed is None or packed.versions != versions:
                self.packed.pop(addresses, None)
                # PyTorch watches a first call with a mode, which slows every operator.
                with without_dispatch_modes():
                    packed = self.pack(inputs, addresses, versions)
            instance, arguments = packed.instance, self.pick_arguments(inputs)
            if self.has_negated_inputs:
                results = self.framework.call_checked(instance, list(arguments), instance.written)
            else:
                results = self.framework.call(instance, arguments)
        if self.complex_results:
            return changed_at(self.complex_results, torch.view_as_complex, results)
        return results

    def forget(self, written: set[int], /) -> None:
        for addresses, packed in list(self.packed.items()):
            if not written.isdisjoint(packed.storages):
                self.packed.pop(addresses, None)

    def build_for(self, inputs: Sequence[Any], options: Options) -> Build:
        for build in self.builds:
            if all(is_within(value_range(inputs[i]), known) for i, known in build.assumed.items()):
                return build
        assumed: dict[int, ValueRange] = {}

        def range_of(name: str) -> ValueRange:
            if int(name) not in assumed:
                assumed[int(name)] = value_range(inputs[int(name)])
            return assumed[int(name)]

        main, packer = _native.compile(self.program, options.settings(self.device), range_of)
        self.builds.append(Build(main, _native.Instance(packer, [], False, False, ()), assumed))
        return self.builds[-1]

    def build_during_capture(self, inputs: Sequence[Any]) -> Build:
        """Reading the weights' ranges makes the host wait, which the capturing stream cannot."""
        untuned = dataclasses.replace(self.options, tune=False)
        pooled = [torch.cuda.Stream(self.device) for _ in range(2)]  # One may be the capturing one.
        with torch.cuda.stream(pooled[pooled[0] == torch.cuda.current_stream(self.device)]):
            return _native.beside_capture(lambda: self.build_for(inputs, untuned))

    def is_capturing(self) -> bool:
        if self.device.type != "cuda":
            return False
        with torch.cuda.device(self.device):
            return torch.cuda.is_current_stream_capturing()

    def pack(
        self, inputs: Sequence[Any], addresses: tuple[int, ...], versions: list[int]
    ) -> Packed:
        capturing = self.is_capturing()
        build = (
            self.build_during_capture(inputs) if capturing else self.build_for(inputs, self.options)
        )
        weights = self.pick_weights(inputs)
        constants = build.packer([weight.to(self.device) for weight in weights], self.framework)
        in_place = set(addresses)  # Holding these would keep a deleted module's weights alive.
        if not capturing:
            constants = [c if c.data_ptr() in in_place else held_once(c) for c in constants]
        places = [constant.data_ptr() for constant in constants]

        def forget(_: Any, packed: dict[tuple[int, ...], Packed] = self.packed) -> None:
            packed.pop(addresses, None)

        owned = [constant for constant in constants if constant.data_ptr() not in in_place]
        packed = Packed(
            _native.Instance(build.main, places, self.options.overlap, self.options.graphs, owned),
            versions,
            {storage_key(w): weakref.ref(w.untyped_storage(), forget) for w in weights},
        )
        if capturing and owned:  # The packer has not run, so no other call may use its results.
            warnings.warn(
                "Flyback packs frozen weights inside this CUDA graph, so each replay packs them "
                "again. Call the model once between a change of its weights and a capture.",
                stacklevel=1,
            )
            return packed
        if self.device.type == "cuda" and owned:
            torch.cuda.current_stream(self.device).synchronize()  # Later calls may use any stream.
        self.packed[addresses] = packed
        return packed
