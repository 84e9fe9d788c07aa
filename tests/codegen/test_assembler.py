"""What ptxas says of the workloads' kernels at their full widths. It needs no GPU."""

from unittest import mock

import flyback
import numpy as np
import pytest
import torch
import torch.fx.experimental._config as symbolic_config
from flyback._export import write_package
from flyback._options import Options

import zoo.measure
from benchmarks.cpu.architectures import needs_a_gpu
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


def warnings_for(model, calls, path, arch="sm_90"):
    shapes = torch.export.ShapesCollection()
    for x, y in zip(calls[0], calls[-1], strict=True):
        shapes[x] = {i: torch.export.Dim.DYNAMIC for i in range(x.dim()) if x.size(i) != y.size(i)}
    seen = []
    options = Options(arch=arch, tune=False, observe=lambda *said: seen.append(said))
    with symbolic_config.patch(use_duck_shape=False):
        examples = {"forward": flyback.Example(calls[0], dynamic_shapes=shapes)}
        write_package(model, examples, "cuda", options, str(path))
    path.unlink()
    return [printed for stage, printed in seen if stage == "warning"]


@pytest.mark.parametrize("name", NAMES)
def test_no_kernel_spills_or_serialises(name, tmp_path):
    """These are the untuned choices. The tuner passes over any other that ptxas warns of."""
    assert warnings_for(*two_layers_of(name), tmp_path / "model.fly") == []


@pytest.mark.parametrize("entry", zoo.ENTRIES)
def test_the_zoo_compiles_for_blackwell_without_spills(entry, tmp_path):
    """At its small size."""
    if needs_a_gpu(entry) and not torch.cuda.is_available():
        pytest.skip("torchao makes this entry only on a GPU")
    model, args = zoo.ENTRIES[entry][1](False)
    model.eval().requires_grad_(False)
    for arch in "sm_100", "sm_120":
        assert warnings_for(model, [args], tmp_path / "model.fly", arch) == []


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
