"""What surrounds a compilation: signals, folders, links, the compiler and the C library."""

import os
import platform
import shlex
import signal
import subprocess

import flyback
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch.export.pt2_archive._package import package_pt2
from torch.testing import assert_close

from ..harness.support import command, compiled, exported, saved
from ..packaging.test_files import assert_refused
from .test_cache import REAL_COMPILER

X = torch.tensor([-1.0, 2, 3])


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return saved(torch.nn.ReLU(), (X,), tmp_path_factory.mktemp("environment") / "m.pt2")


@pytest.fixture
def cold_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("FLYBACK_CACHE_DIR", str(tmp_path / "cache"))


@pytest.fixture
def compile_with(cold_cache, tmp_path, monkeypatch):
    """Sets `CXX` to a command with arguments, which runs this script for each kernel."""

    def install(script):
        path = tmp_path / "my compiler"
        path.write_text(f'case "$*" in *-shared*) {script};; *) {REAL_COMPILER} "$@";; esac')
        monkeypatch.setenv("CXX", f"sh {shlex.quote(str(path))}")

    return install


@pytest.mark.parametrize("way", ["torch.compile", "export", "program"])
def test_ctrl_c_leaves_nothing_behind(way, source, compile_with, tmp_path, monkeypatch, request):
    work = tmp_path / "work"
    work.mkdir()
    monkeypatch.setenv("TMPDIR", str(work))
    compile_with(f"echo $$ > {tmp_path}/pid; touch $TMPDIR/cc.s; kill -INT $PPID; exec sleep 600")
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's jobs ignore it.
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))
    fast = compiled(torch.nn.ReLU())
    if way == "program":
        assert command("compile", source, "-o", work / "m.fly").returncode == -signal.SIGINT
    else:
        with pytest.raises(KeyboardInterrupt):
            fast(X) if way == "torch.compile" else exported(torch.nn.ReLU(), (X,), work)
    assert not os.path.exists(f"/proc/{int((tmp_path / 'pid').read_text())}")
    assert [*work.glob("flyback*"), *work.glob("*.fly*"), *work.glob("*.s")] == []
    compile_with(f'{REAL_COMPILER} "$@"')
    assert_close(fast(X), X.relu())


@pytest.mark.parametrize("folder", ["/no/such/folder", "/proc"], ids=["missing", "read-only"])
def test_a_useless_tmpdir_is_passed_over(folder, source, cold_cache, tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", folder)
    command("compile", source, "-o", tmp_path / "m.fly").check_returncode()
    assert_close(flyback.load(tmp_path / "m.fly")(X), X.relu())


def test_an_output_that_is_a_symbolic_link_stays_one(source, tmp_path):
    link, target = tmp_path / "current.fly", tmp_path / "models" / "1.fly"
    target.parent.mkdir()
    link.symlink_to("models/1.fly")
    command("compile", source, "-o", link).check_returncode()
    assert_close(flyback.load(target)(X), X.relu())
    flyback.export(lambda x: -x, (X,), link)
    assert link.is_symlink()
    assert_close(flyback.load(target)(X), -X)
    (loop := tmp_path / "loop").symlink_to("loop")
    assert_refused(command("compile", source, "-o", loop), "its symbolic links form a loop")


def test_a_program_in_a_pt2_file_may_have_any_name(tmp_path):
    layer, archive, fly = torch.nn.Linear(3, 2), str(tmp_path / "m.pt2"), tmp_path / "m.fly"
    program = torch.export.export(layer, (X,))
    package_pt2(archive, exported_programs={"encoder": program})
    command("compile", archive, "-o", fly).check_returncode()
    assert_close(flyback.load(fly)(X), layer(X))
    package_pt2(archive, exported_programs={"encoder": program, "decoder": program})
    assert_refused(command("compile", archive, "-o", fly), "several programs (decoder, encoder)")


@pytest.mark.skipif(platform.machine() != "x86_64", reason="needs an x86-64 processor")
def test_a_file_for_another_family_of_processors_names_both(source, compile_with, tmp_path):
    mark_as_aarch64 = r"printf '\267' | dd of=$TMPDIR/kernel.so bs=1 seek=18 conv=notrunc"
    compile_with(f'{REAL_COMPILER} "$@" && {mark_as_aarch64}')
    command("compile", source, "-o", tmp_path / "m.fly", "--arch", "portable").check_returncode()
    with pytest.raises(flyback.Error, match="is for aarch64 processors, but this one is x86-64"):
        flyback.load(tmp_path / "m.fly")


def test_kernels_need_no_particular_version_of_glibc(tmp_path):
    def function(x, y):
        wide = x.double()
        return x.hypot(y), wide.hypot(y), wide.fmod(y), wide.pow(y), wide.log2(), x.lgamma()

    edges = torch.tensor([0, -0.0, 1, -1, 2.5, -3, 3e38, 1e-40, torch.inf, -torch.inf, torch.nan])
    x, y = torch.cartesian_prod(edges, edges).T.contiguous()
    x, y = x.clone(), y.clone()
    program = exported(function, (x, y), tmp_path, arch="portable")
    assert_close(program(x, y), function(x, y), equal_nan=True)
    parts = load_file(tmp_path / "exported.fly")
    code = b"".join(part.numpy().tobytes() for name, part in parts.items() if "binary" in name)
    assert b"hypot" in code
    assert b"GLIBC" not in code


def test_a_kernel_exports_only_its_entry_point(tmp_path):
    """The loader would give all kernels the first one's copy of any other symbol."""
    a, b = torch.ones(8, 16).bfloat16(), torch.ones(2, 16, 16).bfloat16()
    ends = torch.tensor([2, 5], dtype=torch.int32)
    exported(lambda a, b, ends: F.grouped_mm(a, b.mT, offs=ends), (a, b, ends), tmp_path)
    (code,) = (
        part for name, part in load_file(tmp_path / "exported.fly").items() if "binary" in name
    )
    (tmp_path / "kernel.so").write_bytes(code.numpy())
    symbols = subprocess.check_output(["nm", "-Dj", "--defined-only", tmp_path / "kernel.so"])
    assert [name[:4] for name in symbols.split()] == [b"fly_"]
