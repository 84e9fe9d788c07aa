"""The runtime and the kernels under ThreadSanitizer."""

import os

from workloads import build

from ..harness import ledger
from ..harness.native import ROOT, build_project, output_of
from ..harness.support import PROGRAM, saved

SANITIZE = "-fsanitize=thread -g1"


def test_eight_threads_share_a_model(tmp_path, monkeypatch):
    runtime = ROOT / "build" / "threads"
    how = ["-G", "Ninja", "-DFLYBACK_COMPILER=OFF", f"-DCMAKE_CXX_FLAGS={SANITIZE}"]
    output_of("cmake", "-S", ROOT, "-B", runtime, *how)
    output_of("cmake", "--build", runtime, "--parallel", len(os.sched_getaffinity(0)))
    output_of("cmake", "--install", runtime, "--prefix", tmp_path)
    flags = [f"-DCMAKE_{language}_FLAGS={SANITIZE}" for language in ("C", "CXX")]
    programs = build_project("tests/runtime", tmp_path, *flags, prefix=tmp_path)
    counting = ledger.export(tmp_path / "ledger.fly")

    compiler = tmp_path / "c++"
    compiler.write_text(f'#!/bin/sh\nexec c++ {SANITIZE} "$@"\n')
    compiler.chmod(0o755)
    monkeypatch.setenv("CXX", str(compiler))
    model, calls = build("llama", "tiny")
    llama = tmp_path / "llama.fly"
    source = saved(model, calls[0], tmp_path / "llama.pt2")
    # The kernels that pack the weights run inside the compiler, and call the sanitizer too.
    library = output_of("c++", "-print-file-name=libtsan.so").strip()
    loading = ["setarch", "-R", "env", "TSAN_OPTIONS=report_bugs=0", "ld.so", "--preload", library]
    output_of(*loading, PROGRAM, "compile", source, "-o", llama)
    assert b"__tsan_read" in llama.read_bytes()

    # OpenMP's own locks are hidden from the sanitizer, so each call keeps to its caller's thread.
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    for fly in (counting, llama):
        assert "8 threads" in output_of("setarch", "-R", programs / "stress", "threads", fly)
