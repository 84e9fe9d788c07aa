"""What the tests share."""

import os
import shutil
import subprocess
import sys

import flyback
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

PROGRAM = shutil.which("flyback", path=f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}")
DEFAULT_OPTIONS = {"fallback": False, "tune": False}


def compiled(function, dynamic=None, **options):
    options = DEFAULT_OPTIONS | options
    return torch.compile(
        function, backend="flyback", fullgraph=True, dynamic=dynamic, options=options
    )


def as_on_a_gpu(device):
    """The options that give a GPU's schedule, which the interpreter runs where there is none."""
    return {"interpret": "schedule", "arch": "sm_90"} if device == "cpu" else {}


def exported(model, args, folder, **how):
    level = {} if "device" in how else {"arch": DEFAULT_OPTIONS.get("arch")}
    flyback.export(model, args, folder / "exported.fly", **{"tune": False} | level | how)
    return flyback.load(folder / "exported.fly")


def on(device, values):
    return tree_map_only(torch.Tensor, lambda t: t.to(device), values)


def assert_matches_eager(function, *args, device="cpu", **options):
    """Half precision may be twice as far from a float64 run as eager is. All else must be close."""
    got = on("cpu", compiled(function, **options)(*on(device, args)))
    want = function(*args)
    wide = tree_map_only(torch.Tensor, lambda t: t.double() if t.is_floating_point() else t, args)
    for i, (own, eager) in enumerate(zip(tree_leaves(got), tree_leaves(want), strict=True)):
        if getattr(eager, "dtype", None) not in (torch.float16, torch.bfloat16):
            torch.testing.assert_close(own, eager, rtol=1e-4, atol=1e-4, equal_nan=True)
            continue
        exact = tree_leaves(function(*wide))[i]
        assert (own.dtype, own.shape) == (eager.dtype, eager.shape)
        assert (own - exact).abs().max() <= 2 * (eager - exact).abs().max() + 1e-4


def command(*words):
    return subprocess.run([PROGRAM, *map(str, words)], capture_output=True, text=True, check=False)


class Function(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.forward = function


def saved(model, args, path, **how):
    model = model if isinstance(model, torch.nn.Module) else Function(model)
    torch.export.save(torch.export.export(model, args, **how), path)
    return path
