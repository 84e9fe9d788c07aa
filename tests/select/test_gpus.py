"""Which NVRTC compiles for which GPU, and graphs that one GPU cannot run. Most need no GPU."""

import shutil
import signal
import subprocess

import flyback
import pytest
import torch
from flyback import _backend, _fallback, _native
from flyback._options import Options
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

from ..compiler.test_cache import REAL_COMPILER
from ..harness.native import ROOT, output_of
from ..harness.support import PROGRAM, compiled, saved


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    """Has the program, a model, and stand-ins for NVRTC 12.8 and 13.8."""
    prefix = tmp_path_factory.mktemp("environment")
    packages = prefix / "lib" / "python3" / "site-packages"
    for major, package in [(12, "cuda_nvrtc"), (13, "cu13")]:
        (folder := packages / "nvidia" / package / "lib").mkdir(parents=True)
        how = ["-shared", "-fPIC", f"-DMAJOR={major}", "-o", folder / f"libnvrtc.so.{major}"]
        output_of(REAL_COMPILER, "-x", "c", ROOT / "tests/select/fake_nvrtc.c", *how)
    (packages / "torch").mkdir()
    (prefix / "bin").mkdir()
    program = shutil.copy(PROGRAM, prefix / "bin")
    source = saved(torch.nn.ReLU(), (torch.ones(4),), prefix / "m.pt2")

    def compile_for(arch, torch_cuda, **variables):
        (packages / "torch" / "version.py").write_text(f"cuda: Optional[str] = {torch_cuda!r}\n")
        words = ["compile", source, "-o", prefix / "m.fly", "--device=cuda", f"--arch={arch}"]
        return subprocess.run(
            [program, *words, "--no-tune"],
            env={"FLYBACK_CACHE_DIR": prefix / "cache", **variables},
            capture_output=True,
            text=True,
            check=False,
        )

    return compile_for


@pytest.mark.parametrize("torch_cuda, major", [("12.8", 12), ("13.0", 13), (None, 12)])
def test_nvrtc_is_that_of_torchs_cuda(environment, torch_cuda, major):
    assert f"NVRTC {major} got" in environment("sm_80", torch_cuda).stderr


@pytest.mark.parametrize(
    "arch, message",
    [
        ("sm_87", "--gpu-architecture=sm_87\n"),
        ("sm_90", "--gpu-architecture=sm_90a\n"),
        ("sm_103", "--gpu-architecture=sm_100\n"),
        ("sm_121", "--gpu-architecture=sm_120\n"),
        ("sm_110", "NVRTC 12.8 cannot compile for sm_110"),
    ],
)
def test_a_chip_that_nvrtc_lacks_gets_its_familys_base(environment, arch, message):
    assert message in environment(arch, "12.8").stderr


def test_a_signal_cancels_nvrtc(environment):
    done = environment("sm_80", "12.8", RAISE=str(signal.SIGTERM.value))
    assert (done.returncode, done.stdout) == (-signal.SIGTERM, "cancelled")


def fake_ones(device):
    with FakeTensorMode():
        return torch.ones(4, device=device)


def test_a_gpu_that_is_too_old_falls_back(monkeypatch):
    def refuse(_):
        raise flyback.Unsupported("this GPU is sm_75, but Flyback needs sm_80 or later")

    monkeypatch.setattr(_native, "check_gpu", refuse)
    monkeypatch.setattr(_backend, "lighten_calls", lambda _: None)
    module, options = torch.fx.symbolic_trace(lambda x: x + 1), {"arch": "sm_80", "tune": False}
    next(iter(module.graph.nodes)).meta["example_value"] = fake_ones("cuda:0")
    with pytest.warns(UserWarning, match="sm_75.*runs in eager"):
        assert _backend.compile_graph(module, [], options=options)(1) == 2
    with pytest.raises(flyback.Unsupported, match="sm_75"):
        _backend.compile_graph(module, [], options=options | {"fallback": False})


def split(x, y):
    moved = torch.ops.aten._to_copy((x * 2).sin(), device=y.device)
    return ((moved + y).cos(),)


def test_a_graph_on_two_gpus_is_cut_at_the_copy():
    def traced():
        with FakeTensorMode():
            return make_fx(split)(*(torch.ones(4, device=f"cuda:{n}") for n in (0, 1)))

    with pytest.raises(flyback.Unsupported, match="this graph uses cuda:0, cuda:1"):
        _fallback.compile_around(traced(), set(), Options(fallback=False))
    with pytest.warns(UserWarning, match="_to_copy.*runs on one device"):
        _fallback.compile_around(module := traced(), set(), Options())
    assert [str(part.compiled.device) for part in module.children()] == ["cuda:0", "cuda:1"]


@pytest.mark.cuda
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_model_split_over_two_gpus():
    args = torch.randn(99, device="cuda:0"), torch.randn(99, device="cuda:1")
    with pytest.warns(UserWarning, match="runs on one device"):
        assert_close(compiled(split, fallback=True)(*args), split(*args))
