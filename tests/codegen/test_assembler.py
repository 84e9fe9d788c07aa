"""What ptxas says of the workloads' kernels at their full widths. It needs no GPU."""

from unittest import mock

import flyback
import numpy as np
import pytest
import torch
import torch.fx.experimental._config as symbolic_config
from flyback import _native
from flyback._export import traced, write_entries
from flyback._options import Options
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

import zoo.measure
from workloads import NAMES, build, llama, pixart


def two_layers_of(name):
    """Only the range of a weight shapes the code. So each starts as at the tiny size, and goes on
    with zeros, which take no time or memory.
    """
    if name not in ("llama", "pixart"):
        return build(name, "full")
    sizes = {"llama": llama, "pixart": pixart}[name].SIZES
    with mock.patch.dict(sizes, full=sizes["full"]._replace(depth=2)):
        model, calls = build(name, "full", "meta")

    def extended(start, like):
        whole = torch.from_numpy(np.zeros(like.nbytes, np.uint8)).view(like.dtype)
        whole[: start.numel()] = start.flatten()
        return whole.view(like.shape)

    tiny = build(name, "tiny")[0].state_dict()
    weights = {key: extended(tiny[key], like) for key, like in model.state_dict().items()}
    model.load_state_dict(weights, assign=True)
    return model, [tuple(torch.empty_strided(x.shape, x.stride(), dtype=x.dtype) for x in calls[0])]


def warnings_for(model, calls, path, arches=("sm_90",)):
    shapes = torch.export.ShapesCollection()
    for x, y in zip(calls[0], calls[-1], strict=True):
        shapes[x] = {i: torch.export.Dim.DYNAMIC for i in range(x.dim()) if x.size(i) != y.size(i)}
    with symbolic_config.patch(use_duck_shape=False):
        entries = {"forward": traced(model, flyback.Example(calls[0], dynamic_shapes=shapes))}
    seen = []
    for arch in arches:
        options = Options(arch=arch, tune=False, observe=lambda *said: seen.append(said))
        write_entries(_native.Package(str(path)), entries, options.settings(torch.device("cuda")))
        path.unlink()
    return [printed for stage, printed in seen if stage == "warning"]


@pytest.mark.parametrize("name", NAMES)
def test_no_kernel_spills_or_serialises(name, tmp_path):
    """These are the untuned choices. The tuner passes over any other that ptxas warns of."""
    assert warnings_for(*two_layers_of(name), tmp_path / "model.fly") == []


class RepeatedDraws(TorchDispatchMode):
    """Fills a large weight by repeating its first random values. Drawing all takes minutes."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        period = 1 << 20
        is_draw = op in (torch.ops.aten.normal_.default, torch.ops.aten.uniform_.default)
        if not (is_draw and args[0].numel() > period and args[0].is_contiguous()):
            return op(*args, **kwargs or {})
        first, *rest = args[0].view(-1).split(period)
        op(first, *args[1:], **kwargs or {})
        for chunk in rest:
            chunk.copy_(first[: len(chunk)])
        return args[0]


class GpuOperatorsAsZeros(TorchDispatchMode):
    """torchao packs weights, and an entry fills its KV cache, with operators that a CPU lacks."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        aten, kwargs = torch.ops.aten, kwargs or {}
        lacking = aten._convert_weight_to_int4pack, aten._weight_int4pack_mm, aten._scaled_mm
        if op.overloadpacket not in lacking:
            return op(*args, **kwargs)
        with FakeTensorMode(allow_non_fake_inputs=True):
            like = op(*args, **kwargs)
        return torch.zeros(like.shape, dtype=like.dtype)


@pytest.mark.parametrize("entry", zoo.ENTRIES)
def test_the_zoo_compiles_for_blackwell_without_spills(entry, tmp_path):
    """At its small size."""
    has_float8 = mock.patch("torchao.quantization.quant_api._check_hardware_support")
    is_hopper = mock.patch("torch.cuda.get_device_capability", return_value=(9, 0))
    with has_float8, is_hopper, RepeatedDraws(), GpuOperatorsAsZeros():
        model, args = zoo.ENTRIES[entry][1](False)
    model.eval().requires_grad_(False)
    assert warnings_for(model, [args], tmp_path / "model.fly", ("sm_100", "sm_120")) == []


def test_a_spill_is_reported(tmp_path):
    """Also from the cache."""

    def crowded(x):
        values = [x * 1.5]
        for step in range(140):
            values.append(values[-1] * values[-1] + step)
        for value in reversed(values):
            x = x * value + 1
        return x

    for _ in range(2):
        (warning,) = warnings_for(crowded, [(torch.ones(4096).double(),)], tmp_path / "model.fly")
        assert "bytes spill stores" in warning
