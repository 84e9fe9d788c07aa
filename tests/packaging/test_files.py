"""`.fly` files from Python and from the command line, and what each says about bad input."""

import os
import subprocess
import sys
import zipfile

import flyback
import pytest
import torch
from safetensors.torch import load_file, save_file

from ..harness.support import PROGRAM, command, saved


class Counter(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = torch.nn.Linear(4, 4)
        self.total = torch.nn.Buffer(torch.zeros(4))

    def forward(self, x, y):
        self.total += (self.scale(x) * y).sum(0)
        return {"total": self.total.clone(), "rows": x.shape[0], "nothing": None}


ROWS = torch.export.Dim("rows", max=16)
INPUTS = {"x": torch.ones(3, 4), "y": torch.ones(3, 4)}


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder, model = tmp_path_factory.mktemp("modèle à compter"), Counter().requires_grad_(False)
    source = saved(model, tuple(INPUTS.values()), folder / "m.pt2", dynamic_shapes=[{0: ROWS}] * 2)
    assert command("compile", source, "-o", folder / "m.fly").returncode == 0
    save_file(INPUTS, folder / "in.safetensors")
    return model, source, folder / "m.fly", folder / "in.safetensors"


def assert_refused(done, message):
    assert done.returncode == 2
    assert message in done.stderr
    assert done.stderr.count("\n") == 1


def test_state_survives_calls_and_resets(files):
    model, _, fly, _ = files
    program, x = flyback.load(fly), torch.randn(4, 5).T
    once = (model.scale(x) * x).sum(0)
    torch.testing.assert_close(program(x, x), {"total": once, "rows": 5, "nothing": None})
    torch.testing.assert_close(program(x, y=x)["total"], 2 * once)
    program.reset()
    torch.testing.assert_close(program(x, x)["total"], once)


def test_run_writes_numbered_outputs(files, tmp_path):
    model, _, fly, inputs = files
    assert command("run", fly, "--input", inputs, "--output", tmp_path / "out").returncode == 0
    want = {"output_0": model.scale(INPUTS["x"]).sum(0), "output_1": torch.tensor(3)}
    torch.testing.assert_close(load_file(tmp_path / "out"), want)


def test_numpy_needs_no_torch(files):
    model, _, fly, _ = files
    script = (
        "import sys, numpy, flyback; x = numpy.ones((2, 4), 'f'); "
        "print(flyback.load(sys.argv[1])(x, x)['total'][0], 'torch' in sys.modules)"
    )
    total, has_torch = subprocess.check_output(
        [sys.executable, "-c", script, fly], text=True
    ).split()
    assert float(total) == pytest.approx(2 * model.scale(torch.ones(4))[0].item(), abs=1e-5)
    assert has_torch == "False"


def test_the_program_links_neither_python_nor_torch():
    libraries = subprocess.check_output(["ldd", PROGRAM], text=True)
    assert "libc.so" in libraries
    assert not any(name in libraries for name in ("libpython", "libtorch", "libc10", "libcuda"))


def test_untuned_compilations_are_identical_even_from_a_compressed_copy(files, tmp_path):
    _, source, fly, _ = files
    with (
        zipfile.ZipFile(source) as old,
        zipfile.ZipFile(tmp_path / "renamed.zip", "w", zipfile.ZIP_DEFLATED) as new,
    ):
        for name in old.namelist():
            new.writestr(name, old.read(name))
    assert (
        command(
            "compile", tmp_path / "renamed.zip", "-o", tmp_path / "again", "--no-tune"
        ).returncode
        == 0
    )
    assert (tmp_path / "again").read_bytes() == fly.read_bytes()


def test_entries_past_four_gibibytes(files, tmp_path):
    _, source, fly, _ = files
    with zipfile.ZipFile(source) as old, zipfile.ZipFile(tmp_path / "wide.pt2", "w") as new:
        for name in ["first", *old.namelist()]:
            new.writestr(name, "" if name == "first" else old.read(name))
            new.start_dir = max(new.start_dir, 5 << 30)  # It leaves a hole, which takes no disk.
    assert command("compile", tmp_path / "wide.pt2", "-o", tmp_path / "again").returncode == 0
    assert (tmp_path / "again").read_bytes() == fly.read_bytes()


@pytest.mark.parametrize(
    "change, message",
    [
        ({"x": torch.ones(3, 4).half()}, "the input 'x' must be float32, but is float16"),
        ({"x": torch.ones(3, 5)}, "dimension 1 of the input 'x' must be 4, but is 5"),
        ({"x": torch.ones(12)}, "the input 'x' must have the shape ["),
        ({"x": torch.ones(17, 4)}, "dimension 0 of the input 'x' must be from 0 to 16, but is 17"),
        (
            {"y": torch.ones(2, 4)},
            "input 'y' must be 3, to match dimension 0 of the input 'x', but is 2",
        ),
        ({"y": None}, "the input 'y' is missing"),
        ({"z": torch.ones(1)}, "the program has no input 'z'"),
    ],
)
def test_wrong_inputs(files, tmp_path, change, message):
    save_file({k: v for k, v in (INPUTS | change).items() if v is not None}, tmp_path / "in")
    (tmp_path / "out").write_text("earlier results")
    assert_refused(command("run", files[2], "-i", tmp_path / "in", "-o", tmp_path / "out"), message)
    assert (tmp_path / "out").read_text() == "earlier results"


def test_missing_damaged_and_wrong_files(files, tmp_path):
    _, source, fly, inputs = files
    bad, out = tmp_path / "bad", tmp_path / "out"
    assert_refused(command("compile", bad, "-o", out), f"cannot read {bad}: No such file")
    assert_refused(command("compile", fly, "-o", out), "not a zip archive")
    assert_refused(command("compile", source, "-o", source), "would replace an input")
    assert_refused(command("run", source, "-i", inputs, "-o", out), "is not a valid .fly file")
    assert_refused(command("run", inputs, "-i", inputs, "-o", out), "Flyback did not write it")
    bad.write_bytes(source.read_bytes()[:-200])
    assert_refused(command("compile", bad, "-o", out), "truncated")
    torch.save({"w": torch.ones(1)}, bad)
    assert_refused(command("compile", bad, "-o", out), "not torch.export.save")
    whole = fly.read_bytes()
    for content, message in [
        (whole[:-300], "truncated"),
        (whole[:-1] + b"\x01", "is damaged"),
        (whole.replace(b'"flyback.version":"1"', b'"flyback.version":"9"'), "format version 9"),
    ]:
        bad.write_bytes(content)
        assert_refused(command("run", bad, "-i", inputs, "-o", out), message)
    assert not out.exists()


def test_unsupported_operator(tmp_path):
    class Inverse(torch.nn.Module):
        def forward(self, x):
            return torch.linalg.inv(x)

    source = saved(
        torch.nn.Sequential(torch.nn.Tanh(), Inverse()), (torch.eye(3),), tmp_path / "m.pt2"
    )
    assert_refused(
        command("compile", source, "-o", tmp_path / "out"),
        "aten.linalg_inv.default in module 1 at test_files.py:",
    )


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_cuda_without_a_driver(files, tmp_path):
    assert_refused(
        command("compile", files[1], "-o", tmp_path / "out", "--device", "cuda"), "NVIDIA driver"
    )


def test_progress_shows_on_a_terminal_alone(tmp_path, monkeypatch):
    slow = tmp_path / "c++"
    slow.write_text('#!/bin/sh\ncase "$*" in *-shared*) sleep 0.6;; esac\nexec c++ "$@"\n')
    slow.chmod(0o755)
    monkeypatch.setenv("CXX", str(slow))
    words = [
        "compile",
        saved(torch.nn.ReLU(), (torch.ones(1),), tmp_path / "m.pt2"),
        "-o",
        tmp_path / "m",
    ]
    monkeypatch.setenv("FLYBACK_CACHE_MIB", "0")
    monkeypatch.setenv("FLYBACK_CACHE_DIR", str(tmp_path / "cache"))
    piped = command(*words)
    assert (piped.returncode, piped.stdout, piped.stderr) == (0, "", "")
    screen, terminal = os.openpty()
    subprocess.run([PROGRAM, *words], stderr=terminal, check=True)
    os.write(terminal, b"$")  # A terminal may deliver its text in pieces.
    shown = b""
    while not shown.endswith(b"$"):
        shown += os.read(screen, 1 << 16)
    os.close(terminal), os.close(screen)
    assert b"flyback: compiling kernels, 0%" in shown
    assert shown.endswith(b"\r\033[K$")


def test_each_piece_of_a_large_weight_is_checked(tmp_path):
    fly = tmp_path / "m.fly"
    flyback.export(torch.nn.Embedding(9 << 10, 256), (torch.tensor([0]),), fly)
    whole = fly.read_bytes()
    for at in (-1, -5 << 20, -9 << 20):
        fly.write_bytes(whole[:at] + bytes([whole[at] ^ 1]) + whole[at:][1:])
        with pytest.raises(flyback.Error, match=r"its part 'weight\.weight' is damaged"):
            flyback.load(fly)


def test_a_bad_output_is_refused_before_any_work(tmp_path):
    fly = tmp_path / "absent" / "m.fly"
    assert_refused(command("compile", tmp_path / "unread.pt2", "-o", fly), "cannot write")
    with pytest.raises(flyback.Error, match="cannot write"):
        flyback.export(lambda: pytest.fail("it was traced"), (), fly)


def test_an_exported_program_is_told_its_routes(tmp_path):
    exported = torch.export.export(torch.nn.ReLU(), (torch.ones(2),))
    with pytest.raises(TypeError, match="already exported"):
        flyback.export(exported, (torch.ones(2),), tmp_path / "m.fly")
