"""What needs a GPU to itself, or compute-sanitizer."""

import re
import subprocess
from concurrent.futures import ThreadPoolExecutor

import flyback
import pytest
import torch
from safetensors.torch import save_file

from workloads import NAMES, build

from ..harness import ledger
from ..harness.native import build_project, output_of
from ..harness.support import PROGRAM, command, saved
from ..packaging.test_files import assert_refused

pytestmark = pytest.mark.cuda


def test_no_leaks_and_recovery_from_full_memory(tmp_path):
    stress = build_project("tests/runtime", tmp_path) / "stress"
    fly = ledger.export(tmp_path / "ledger.fly", "cuda")
    assert [subprocess.call([stress, check, fly]) for check in ("memory", "leaks")] == [0, 0]


def test_python_recovers_from_full_memory(tmp_path):
    model, x = torch.nn.Linear(4096, 4096, device="cuda"), torch.ones(4096, device="cuda")
    flyback.export(model, (x,), tmp_path / "m.fly", tune=False)
    torch.cuda.empty_cache()
    taken = torch.empty(torch.cuda.mem_get_info()[0] - 2**25, dtype=torch.uint8, device="cuda")
    with pytest.raises(flyback.OutOfMemory, match="out of GPU memory"):
        flyback.load(tmp_path / "m.fly")
    del taken
    torch.cuda.empty_cache()
    torch.testing.assert_close(flyback.load(tmp_path / "m.fly")(x), model(x), rtol=1e-3, atol=1e-3)


def test_a_file_for_a_later_gpu_is_refused(tmp_path):
    if torch.cuda.get_device_capability() >= (12, 0):
        pytest.skip("needs a GPU older than sm_120")
    source, fly = saved(torch.nn.ReLU(), (torch.ones(4),), tmp_path / "m.pt2"), tmp_path / "m.fly"
    assert command("compile", source, "-o", fly, "--device=cuda", "--arch=sm_120").returncode == 0
    save_file({"input": torch.ones(4)}, tmp_path / "in")
    done = command("run", fly, "-i", tmp_path / "in", "-o", tmp_path / "out")
    assert_refused(done, "the program is for sm_120, which this GPU (sm_")


def test_the_workloads_are_clean_under_compute_sanitizer(tmp_path):
    for name in NAMES:
        model, calls = build(name, "tiny")
        names = model.forward.__code__.co_varnames[1:]
        inputs = {key: value.contiguous() for key, value in zip(names, calls[0], strict=False)}
        save_file(inputs, tmp_path / f"{name}.in")
        saved(model, calls[0], tmp_path / f"{name}.pt2")

    def check(name):
        file = tmp_path / name
        done = command("compile", f"{file}.pt2", "-o", file, "--device", "cuda", "--no-tune")
        assert done.returncode == 0, done.stderr
        how = ["compute-sanitizer", "--padding=1024", "--leak-check=no", "--error-exitcode=1"]
        return output_of(*how, PROGRAM, "run", file, "-i", f"{file}.in", "-o", f"{file}.out")

    with ThreadPoolExecutor() as pool:
        for printed in pool.map(check, NAMES):
            assert re.search("ERROR SUMMARY: 0 errors", printed), printed
