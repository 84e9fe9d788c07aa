"""The cache only ever saves time, whatever happens to it."""

import os
import resource
import shutil
import signal
import subprocess

import pytest
import torch

from workloads import linears

from ..harness.support import PROGRAM, compiled, saved

REAL_COMPILER = shutil.which(os.environ.get("CXX", "c++"))


class Workshop:
    """Compiles one model with a cache of its own, through a compiler that counts its kernels."""

    def __init__(self, source, folder):
        self.source, self.folder, self.cache = source, folder, folder / "cache"
        self.log, self.version = folder / "log", folder / "version"
        self.version.write_text("first")
        compiler = folder / "c++"
        compiler.write_text(
            f'#!/bin/sh\n[ "$1" = --version ] && exec cat {self.version}\n'
            f'case "$*" in *-shared*) echo >> {self.log};; esac\nexec {REAL_COMPILER} "$@"\n'
        )
        compiler.chmod(0o755)
        self.variables = os.environ | {
            "CXX": str(compiler),
            "FLYBACK_CACHE_DIR": str(self.cache),
            "TMPDIR": str(folder),
        }

    def start(self, output, *flags, through=(), **how):
        words = [*through, PROGRAM, "compile", self.source, "-o", self.folder / output, *flags]
        return subprocess.Popen(words, env=self.variables, stderr=subprocess.PIPE, text=True, **how)

    def compile(self, *flags, **how):
        """Returns how many kernels the compiler was asked for, and the file."""
        self.log.write_text("")
        process = self.start("out.fly", *flags, **how)
        assert (process.communicate()[1], process.returncode) == ("", 0)
        return len(self.log.read_text()), (self.folder / "out.fly").read_bytes()


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return saved(lambda x: x + 1, (torch.ones(4),), tmp_path_factory.mktemp("cache") / "m.pt2")


@pytest.fixture(scope="module")
def right(source, tmp_path_factory):
    return Workshop(source, tmp_path_factory.mktemp("right")).compile()[1]


@pytest.fixture
def shop(source, tmp_path):
    return Workshop(source, tmp_path)


def test_the_key_covers_the_target_and_the_compiler(shop, right):
    assert shop.compile("--arch", "portable")[0] == 1
    assert shop.compile("--arch", "portable")[0] == 0
    assert shop.compile("--arch", "avx2")[0] == 1
    shop.version.write_text("second")
    assert shop.compile("--arch", "avx2")[0] == 1
    for number, arch in enumerate(["sm_80", "sm_89"], 4):
        shop.compile("--device", "cuda", "--arch", arch, "--no-tune")
        assert len(list(shop.cache.iterdir())) == number


def test_eight_processes_at_once(shop, right):
    processes = [shop.start(f"{number}.fly") for number in range(8)]
    for number, process in enumerate(processes):
        assert (process.communicate()[1], process.returncode) == ("", 0)
        assert (shop.folder / f"{number}.fly").read_bytes() == right
    assert len(list(shop.cache.iterdir())) == 1
    assert shop.compile() == (0, right)


def test_a_damaged_entry_is_made_again(shop, right):
    shop.compile()
    (entry,) = shop.cache.iterdir()
    whole = entry.read_bytes()
    for damaged in [b"", whole[:-9], whole[:-99] + bytes([whole[-99] ^ 1]) + whole[-98:]]:
        entry.write_bytes(damaged)
        assert shop.compile() == (1, right)
        assert entry.read_bytes() == whole


def test_a_folder_that_cannot_exist(shop, right):
    shop.cache.write_text("a file")
    assert shop.compile() == (1, right)
    assert shop.cache.read_text() == "a file"


@pytest.mark.parametrize("options", ["size=4k", "ro"], ids=["full", "read-only"])
def test_a_disk_that_takes_nothing(shop, right, options):
    """Mounts it in a namespace that ends with the command. Permissions would not stop root."""
    shop.cache.mkdir()
    script = f'mount -t tmpfs -o {options} none {shop.cache} && "$@" && [ -z "$(ls {shop.cache})" ]'
    through = ["unshare", "--map-root-user", "--mount", "sh", "-c", script, "sh"]
    if subprocess.run([*through, "true"], capture_output=True, check=False).returncode != 0:
        pytest.skip("needs a user namespace that may mount")
    assert shop.compile(through=through) == (1, right)


def test_an_output_that_does_not_fit_leaves_the_old_one(shop, right):
    def limit_files():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))

    shop.compile()
    process = shop.start("out.fly", preexec_fn=limit_files)
    assert "cannot write" in process.communicate()[1]
    assert process.returncode == 2
    assert [file.read_bytes() for file in shop.folder.glob("out.fly*")] == [right]


def test_the_least_used_entries_go_first_and_other_files_stay(shop):
    shop.compile("--arch", "portable")
    (used,) = shop.cache.iterdir()
    strangers = ["notes.txt", "old.flycache", "killed.flycache.0.part", "recent.flycache"]
    os.utime(used, (0, 0))
    for time, name in enumerate(strangers, 1):
        (shop.cache / name).write_bytes(bytes(600_000))
        os.utime(shop.cache / name, (time, time))
    shop.variables["FLYBACK_CACHE_MIB"] = "1"
    assert shop.compile("--arch", "portable")[0] == 0
    shop.compile("--arch", "avx2")
    left = {file.name for file in shop.cache.iterdir()}
    assert len(left) == 4
    assert left > {"notes.txt", "recent.flycache", used.name}

    shop.variables["FLYBACK_CACHE_MIB"] = "1G"
    assert "FLYBACK_CACHE_MIB must be a whole number" in shop.start("out.fly").communicate()[1]


def test_a_deep_model_is_compiled_once_for_weights_of_the_same_ranges(tmp_path, monkeypatch, capfd):
    monkeypatch.setenv("FLYBACK_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("FLYBACK_TIMES", "1")
    model = torch.nn.Sequential(*(linears.Int8ActInt4Weight(64, 64, 32) for _ in range(20)))
    x = torch.randn(3, 64, dtype=torch.bfloat16)

    def first_call():
        torch.compiler.reset()
        return compiled(model, freeze=True)(x), "selecting kernels" in capfd.readouterr().err

    first, has_compiled = first_call()
    assert has_compiled
    second, has_compiled = first_call()
    assert not has_compiled and torch.equal(first, second)

    model[3].weight[5, 7] = 100  # No longer int4.
    third, has_compiled = first_call()
    want = model(x).float()
    assert has_compiled and (third - want).norm() < 0.1 * want.norm()
