"""Files that are malformed, past a limit, or out to run code."""

import json
import pickle
import random
import resource
import subprocess
import zipfile

import flyback
import pytest
import torch
from safetensors.torch import load_file, save_file

from ..harness.support import PROGRAM, command, saved
from ..packaging.test_files import assert_refused

GRAPH = "models/model.json"


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    model = torch.nn.Sequential(torch.nn.Linear(4, 4, bias=False))
    return saved(model, (torch.ones(4),), tmp_path_factory.mktemp("bad") / "m.pt2")


def rewritten(source, path, entry, change):
    """A compressed copy in which one entry holds what `change` makes of it."""
    with (
        zipfile.ZipFile(source) as old,
        zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as new,
    ):
        for name in old.namelist():
            new.writestr(name, change(old.read(name)) if name.endswith(entry) else old.read(name))
    return path


def edit(change):
    def on_text(text):
        content = json.loads(text)
        change(content)
        return json.dumps(content)

    return on_text


def graph(program):
    return program["graph_module"]["graph"]


def set_input(**fields):
    return edit(lambda program: graph(program)["tensor_values"]["input"].update(fields))


def formula(text):
    return set_input(sizes=[{"as_expr": {"expr_str": text}}])


def guard_an_unlisted_input(program):
    program["guards_code"] = ["L['input'].size()[0] != 6"]
    program["graph_module"]["signature"]["input_specs"].pop()


def compile_under_a_cap(path):
    def cap():
        resource.setrlimit(resource.RLIMIT_DATA, (256 << 20, 256 << 20))

    words = [PROGRAM, "compile", path, "-o", path.with_suffix(".fly")]
    return subprocess.run(words, capture_output=True, text=True, check=False, preexec_fn=cap)


PAST_A_LIMIT = {
    "limit of 256 MiB": lambda _: bytes(257 << 20),
    "limit of 256 levels": lambda _: "[" * 1_000_000,
    "limit of 20000000": lambda _: "[" + "0," * 20_000_000,
    "limit of 250000": lambda _: '{"target": 0},' * 250_001,
    "limit of 200 levels": formula("(" * 100_000),
    "limit of steps": formula("*".join(f"(s{i} + 1)" for i in range(60))),
    "more elements than the limit": set_input(sizes=[{"as_int": 2**50}]),
    "more dimensions than the limit": set_input(
        sizes=[{"as_int": 1}] * 99, strides=[{"as_int": 1}] * 99
    ),
}
MALFORMED = {
    "the exported graph is malformed": lambda text: text[:-9],
    "export schema 9.0": edit(lambda p: p.update(schema_version={"major": 9, "minor": 0})),
    "impossible shape [-4]": set_input(sizes=[{"as_int": -4}]),
    "1e+300 in place of an integer": set_input(sizes=[{"as_int": 1e300}]),
    "4.5 in place of an integer": set_input(sizes=[{"as_int": 4.5}]),
    f"{2**63} in place of an integer of 64 bits": set_input(sizes=[{"as_int": 2**63}]),
    f"{2**32 + 7} in place of an integer of 32 bits": set_input(dtype=2**32 + 7),
    "its signature does not fit it": edit(guard_an_unlisted_input),
    "cannot read the size formula": formula("__import__('os').system('true')"),
    "do not fit its results": set_input(sizes=[], strides=[]),
    "a result that Flyback does not compute": edit(lambda p: graph(p)["nodes"].clear()),
}


@pytest.mark.parametrize("message", PAST_A_LIMIT | MALFORMED)
def test_graphs(source, tmp_path, message):
    bad = rewritten(source, tmp_path / "m.pt2", GRAPH, (PAST_A_LIMIT | MALFORMED)[message])
    assert_refused(compile_under_a_cap(bad), message)


def test_damaged_archives(source, tmp_path):
    bad, whole = tmp_path / "m.pt2", source.read_bytes()
    rewritten(source, bad, "weight_0", lambda data: data[:-1])
    assert_refused(compile_under_a_cap(bad), "the weight '0.weight' has too little data")
    with zipfile.ZipFile(source) as archive:
        at = whole.index(archive.read("m/data/weights/weight_0"))
    bad.write_bytes(whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :])
    assert_refused(compile_under_a_cap(bad), "weight_0 is damaged")
    for size in random.Random(0).sample(range(2, len(whole) - 22), 30):
        bad.write_bytes(whole[:size])
        assert_refused(compile_under_a_cap(bad), "truncated")


def test_nothing_is_unpickled(source, tmp_path):
    class Trap:
        def __reduce__(self):
            return open, (str(tmp_path / "sprung"), "w")

    trapped = rewritten(source, tmp_path / "a.pt2", "model.pt", lambda _: pickle.dumps(Trap()))
    assert command("compile", trapped, "-o", tmp_path / "m.fly").returncode == 0
    assert not (tmp_path / "sprung").exists()


def test_a_pickled_subclass_is_told_how_to_export(tmp_path):
    ao = pytest.importorskip("torchao.quantization")
    model, x = torch.nn.Sequential(torch.nn.Linear(32, 32)).requires_grad_(False), torch.ones(2, 32)
    ao.quantize_(model, ao.Int8WeightOnlyConfig(version=2))
    exported, source, fly = torch.export.export(model, (x,)), tmp_path / "m.pt2", tmp_path / "m.fly"
    torch.export.save(exported, source)
    assert_refused(command("compile", source, "-o", fly), ".run_decompositions({})")
    torch.export.save(exported.run_decompositions({}), source)
    assert command("compile", source, "-o", fly).returncode == 0
    torch.testing.assert_close(flyback.load(fly)(x), model(x))


@pytest.mark.parametrize("target", [["--device=cpu"], ["--device=cuda", "--arch=sm_80"]])
def test_names_stay_text(source, tmp_path, target):
    """In a weight, a module, a source line, an input and a size."""
    name = f'*/"\\\n#error é {{}} %n\n$(touch {tmp_path}/sprung) `id`; -fplugin=x'

    def rename(text):
        spelled = json.dumps(name)[1:-1].encode()
        for old in (b'"0.weight"', b'"input"'):
            text = text.replace(old, b'"' + old[1:-1] + spelled + b'"')
        text = text.replace(b'"name": "input' + spelled + b'", "arg"', b'"name": "input", "arg"')
        return text.replace(b",0,", b"," + spelled + b",").replace(b".py", spelled)

    odd, fly = rewritten(source, tmp_path / "-$(x) é.pt2", ".json", rename), tmp_path / "m.fly"
    done = command("compile", odd, "-o", fly, "--no-tune", "--stages", *target)
    assert done.returncode == 0, done.stderr
    before, _, code = done.stdout.partition("== code\n")
    assert name in before
    assert "#error" not in code.partition("== program\n")[0]
    assert not (tmp_path / "sprung").exists()
    if target == ["--device=cpu"]:
        save_file({"input" + name: torch.ones(4)}, tmp_path / "in")
        assert command("run", fly, "-i", tmp_path / "in", "-o", tmp_path / "out").returncode == 0
        want = torch.export.load(source).module()(torch.ones(4))
        torch.testing.assert_close(load_file(tmp_path / "out")["output_0"], want)


def safetensors_with(header, data=bytes(16)):
    text = json.dumps({"input": {"dtype": "F32", "shape": [4], "data_offsets": [0, 16]} | header})
    return len(text).to_bytes(8, "little") + text.encode() + data


def test_malformed_inputs(source, tmp_path):
    fly, inputs, outputs = tmp_path / "m.fly", tmp_path / "in", tmp_path / "out"
    assert command("compile", source, "-o", fly).returncode == 0
    for content, message in [
        (b"", "it is empty"),
        (b"x,y\n1,2\n3,4\n", "does not start with a safetensors header"),
        (source.read_bytes(), "it is a zip archive"),
        (b"\xff" * 8 + b"{}", "it is truncated"),
        (safetensors_with({}, bytes(15)), "it is truncated"),
        (safetensors_with({}, bytes(17)), "1 bytes after its end"),
        (safetensors_with({"dtype": "C64"}), "unsupported dtype C64"),
        (safetensors_with({"dtype": 1}), "its header is malformed"),
        (safetensors_with({"shape": [5]}), "does not fill its bytes"),
        (safetensors_with({"shape": [4.5]}), "4.5 in place of an integer"),
        (safetensors_with({"shape": [-4]}), "impossible shape"),
        (safetensors_with({"shape": [2**62, 2**62]}), "impossible shape"),
    ]:
        inputs.write_bytes(content)
        assert_refused(command("run", fly, "-i", inputs, "-o", outputs), message)
    assert not outputs.exists()
