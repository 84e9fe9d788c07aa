"""The four workloads at their smallest size, by every route."""

import copy

import flyback
import pytest
import torch
import torch.fx.experimental._config as symbolic_config
from safetensors.torch import load_file, save_file

from workloads import NAMES, build
from workloads.judge import Judge
from workloads.linears import Int8ActInt4Weight

from ..harness.support import command, compiled, saved


def assert_correct(judge, model):
    judge.examine(model)
    assert judge.verdict()["faults"] == [], judge.verdict()


@pytest.mark.parametrize("freeze", [True, False], ids=["frozen", "live"])
@pytest.mark.parametrize("name", NAMES)
def test_torch_compile(name, freeze, device):
    model, calls = build(name, "tiny", device)
    judge = Judge(name, model, calls)
    with symbolic_config.patch(use_duck_shape=False):
        assert_correct(judge, compiled(model, dynamic=name == "local_attention", freeze=freeze))


@pytest.mark.parametrize("name", ["vit", "pixart", "llama"])
def test_export_and_load(name, device, tmp_path):
    model, calls = build(name, "tiny", device)
    flyback.export(model, calls[0], tmp_path / "model.fly", tune=False)
    assert_correct(Judge(name, model, calls), flyback.load(tmp_path / "model.fly"))


def test_native_compile_and_run(device, tmp_path):
    model, calls = build("vit", "tiny")
    fly, inputs, outputs = (tmp_path / name for name in ("vit.fly", "in put.st", "out.st"))
    done = command(
        "compile", saved(model, calls[0], tmp_path / "vit.pt2"), "-o", fly, "--device", device
    )
    assert (done.returncode, done.stderr) == (0, "")

    def run(image):
        save_file({"image": image}, inputs)
        done = command("run", fly, "--input", inputs, "--output", outputs)
        assert (done.returncode, done.stderr) == (0, "")
        return load_file(outputs)["output_0"].clone()

    assert_correct(Judge("vit", model, calls), run)


@pytest.mark.parametrize("arch", ["sm_80", "sm_90"])
@pytest.mark.parametrize("name", NAMES)
def test_compiles_for_cuda_without_a_gpu(name, arch, tmp_path):
    model, calls = build(name, "tiny")
    flyback.export(model, calls[0], tmp_path / "model.fly", device="cuda", arch=arch, tune=False)
    parts = load_file(tmp_path / "model.fly")
    cubins = [part for key, part in parts.items() if key.endswith(".binary")]
    assert cubins
    assert all(bytes(cubin[:4]) == b"\x7fELF" for cubin in cubins)
    assert any(key.endswith(".ptx") for key in parts) == (arch == "sm_80")


@pytest.mark.cuda
@pytest.mark.parametrize("name", ["vit", "llama"])
def test_older_architecture_runs(name):
    model, calls = build(name, "tiny", "cuda")
    assert_correct(Judge(name, model, calls), compiled(model, arch="sm_80", freeze=True))


@pytest.mark.parametrize("switch", ["overlap", "graphs", "reuse_memory"])
def test_launch_options_change_no_bit(switch, device):
    model, calls = build("vit", "tiny", device)
    plain = compiled(copy.deepcopy(model), **{switch: False})(*calls[0])
    torch.compiler.reset()
    assert torch.equal(compiled(model)(*calls[0]), plain)


def test_more_layers_need_no_more_code(tmp_path, monkeypatch):
    """Not for packing their weights either, which only the cache shows."""
    monkeypatch.setenv("FLYBACK_CACHE_DIR", str(tmp_path / "cache"))
    kernels = []
    for depth in (3, 6):
        layers = (Int8ActInt4Weight(64, 64, 32) for _ in range(depth))
        x = torch.ones(1, 64, dtype=torch.bfloat16)
        flyback.export(torch.nn.Sequential(*layers), (x,), tmp_path / "model.fly")
        kernels.append(len(list((tmp_path / "cache").iterdir())))
    assert kernels[0] == kernels[1]


def test_vit_layer_takes_at_most_eight_launches(tmp_path):
    launches = []
    for depth in (2, 3):
        model, calls = build("vit", "tiny")
        model.blocks = torch.nn.Sequential(*(copy.deepcopy(model.blocks[0]) for _ in range(depth)))
        source = saved(model, calls[0], tmp_path / "vit.pt2")
        done = command(
            "compile",
            source,
            "-o",
            tmp_path / "vit.fly",
            "--device",
            "cuda",
            "--arch",
            "sm_90",
            "--no-tune",
            "--stages",
        )
        launches.append(done.stdout.count("\nlaunch "))
    assert 0 < launches[1] - launches[0] <= 8
