"""`flyback::runtime` from C and C++, and the file of version 1."""

import os
import platform
import re

import flyback
import pytest
import torch

from workloads import build

from ..harness import ledger
from ..harness.native import PREFIX, build_project, output_of
from ..harness.support import command

LIBRARY = PREFIX / "lib" / "libflyback.so.0"
on_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="needs an x86-64 processor")


def test_the_library_is_small_and_stands_alone(tmp_path):
    output_of("strip", LIBRARY, "-o", tmp_path / "stripped")
    assert (tmp_path / "stripped").stat().st_size < 2_000_000
    needed = set(re.findall(r"NEEDED +(\S+?)\.so", output_of("objdump", "-p", LIBRARY)))
    assert "libc" in needed
    assert all(re.fullmatch(r"lib(c|m|stdc\+\+|gcc_s)|ld-.*", name) for name in needed)
    assert b"nvrtc" not in LIBRARY.read_bytes()
    exported = output_of("nm", "--dynamic", "--defined-only", "-j", LIBRARY).split()
    assert exported and all(name.startswith("flyback_") for name in exported)


def test_the_examples_run_vit_and_llama(device, tmp_path):
    programs, fly = build_project("examples/deploy", tmp_path), tmp_path / "model.fly"
    model, [(image,), *_] = build("vit", "tiny", device)
    flyback.export(model, (image,), fly, tune=False)
    (tmp_path / "image").write_bytes(image.cpu().view(torch.uint8).numpy().tobytes())
    label, score = output_of(programs / "classify", fly, tmp_path / "image", env={}).split()
    scores = model(image)[0].float()
    assert float(score) == pytest.approx(scores[int(label)].item(), abs=0.1)
    assert float(score) == pytest.approx(scores.max().item(), abs=0.1)

    model, calls = build("llama", "tiny", device)
    flyback.export(model, calls[0], fly, tune=False)
    token, steps = 7, output_of(programs / "decode", fly, 7, 12, env={}).splitlines()
    assert len(steps) == 12
    for position, step in enumerate(steps):
        tokens = torch.tensor([[token]], dtype=torch.int32, device=device)
        logits, _ = model(tokens, torch.tensor([position], device=device))
        token = int(step.split()[0])
        assert float(step.split()[1]) == pytest.approx(logits[0, token].item(), abs=0.25)


def test_the_c_api_and_eight_threads(device, tmp_path):
    programs = build_project("tests/runtime", tmp_path)
    fly = ledger.export(tmp_path / "ledger.fly", device)
    output_of(programs / "api", fly, 0)
    assert "8 threads" in output_of(programs / "stress", "threads", fly)
    if device == "cpu":  # Counting a GPU's memory needs it alone: see slow/test_gpu.py.
        alone = os.environ | {"OMP_NUM_THREADS": "1"}
        assert "1000 loads" in output_of(programs / "stress", "leaks", fly, env=alone)


@on_x86
def test_the_file_of_version_1_still_runs():
    program, model = flyback.load(ledger.VERSION_1), ledger.Ledger()
    for tokens in (torch.tensor([7, 0, 3, 3, 5]), torch.tensor([2])):
        torch.testing.assert_close(program["add"](tokens), model(tokens), rtol=1e-3, atol=1e-3)
    for count, want in [(0, model.total.abs()), (3, -model.total)]:
        got = program["audit"](torch.tensor(count))
        torch.testing.assert_close(got, want, rtol=1e-3, atol=1e-3)
    with pytest.raises(flyback.Error, match="must be at least 0, but is -1|>= 0"):
        program["audit"](torch.tensor(-1))


@on_x86
def test_missing_instructions_are_named(tmp_path, monkeypatch):
    flyback.export(torch.nn.ReLU(), (torch.ones(4),), tmp_path / "m.fly", arch="avx512")
    (tmp_path / "in").write_bytes(b"\2\0\0\0\0\0\0\0{}")
    monkeypatch.setenv("GLIBC_TUNABLES", "glibc.cpu.hwcaps=-AVX2,-AVX512F")
    done = command("run", tmp_path / "m.fly", "-i", tmp_path / "in", "-o", tmp_path / "out")
    assert done.returncode == 2
    assert re.search("is for avx512, but .* lacks AVX2, .*AVX512F.*--arch portable", done.stderr)


def test_a_plain_compiler_command_links_the_library(tmp_path):
    (tmp_path / "main.c").write_text(
        "#include <flyback/flyback.h>\nint main(void) { return flyback_version() == 0; }\n"
    )
    where = os.environ | {"PKG_CONFIG_PATH": str(PREFIX / "lib" / "pkgconfig")}
    flags = output_of("pkg-config", "--cflags", "--libs", "flyback", env=where).split()
    assert "-lflyback" in flags
    output_of("cc", tmp_path / "main.c", "-o", tmp_path / "main", *flags)
    output_of(tmp_path / "main")
