"""`flyback reweight`, and packing weights without a C++ compiler."""

import flyback
import pytest
import torch
from safetensors.torch import load_file, save_file, save_model
from torch import nn

from ..harness import ledger
from ..harness.support import command, saved

X = torch.randn(2, 8, 6, 6, generator=torch.Generator().manual_seed(0))


class Model(nn.Module):
    """Its weights are packed, folded, tied, restrided, written, or not in its checkpoint."""

    def __init__(self, seed, codes=7):
        super().__init__()
        torch.manual_seed(seed)
        self.conv = nn.Conv2d(8, 16, 3).to(memory_format=torch.channels_last)
        self.norm, self.first, self.twin = nn.BatchNorm2d(16), nn.Linear(32, 32), nn.Linear(32, 32)
        self.twin.weight = self.first.weight
        self.norm.running_var.uniform_(1, 2)
        self.codes = nn.Buffer(torch.randint(-codes, codes, (32, 2, 128), dtype=torch.int8))
        self.scales, self.total = nn.Buffer(torch.rand(32, 2, 1)), nn.Buffer(torch.rand(32))
        self.table = nn.Buffer(torch.arange(32.0), persistent=False)
        self.eval()

    def forward(self, x):
        y = self.norm(self.conv(x)).flatten(1) @ (self.codes * self.scales).flatten(1).T
        y = self.twin(self.first(y).tanh()) * self.table.cos() + torch.tensor([1.0, 2] * 16)
        return self.total.add_(y.sum(0)) + y


def tensors_of(model):
    return {key: value.contiguous().clone() for key, value in model.state_dict().items()}


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    flyback.export(Model(0), (X,), path := tmp_path_factory.mktemp("first") / "first.fly")
    return path


def test_the_result_is_a_fresh_export(first, tmp_path, monkeypatch):
    """The new codes reach further than the old, but still fit four bits."""
    flyback.export(model := Model(1, codes=8), (X,), tmp_path / "fresh.fly")
    tensors = list(tensors_of(model).items())
    (tmp_path / "shards").mkdir()
    for i in 0, 1:
        save_file(dict(tensors[i::2]), tmp_path / "shards" / f"{i}.safetensors")
    monkeypatch.setenv("CXX", "false")
    monkeypatch.setenv("FLYBACK_CACHE_DIR", str(tmp_path / "cache"))
    program = flyback.load(first).reweight(tmp_path / "shards", tmp_path / "new.fly")
    assert (tmp_path / "new.fly").read_bytes() == (tmp_path / "fresh.fly").read_bytes()
    torch.testing.assert_close(program(X), model(X), rtol=1e-3, atol=1e-3)


def test_the_command_replaces_a_file_from_a_pt2(tmp_path):
    fly, checkpoint = tmp_path / "m.fly", tmp_path / "m.safetensors"
    assert command("compile", saved(Model(0), (X,), tmp_path / "m.pt2"), "-o", fly).returncode == 0
    save_model(model := Model(2), checkpoint)  # It leaves out one name of the tied weight.
    done = command("reweight", fly, checkpoint, "-o", fly)
    assert (done.returncode, done.stderr) == (0, "")
    torch.testing.assert_close(flyback.load(fly)(X), model(X), rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize(
    "name, change, message",
    [
        ("norm.bias", lambda _: None, "the tensor 'norm.bias' is missing"),
        ("scales", torch.flatten, "'scales' must be float32[32, 2, 1], but is float32[64]"),
        ("conv.bias", torch.Tensor.half, "'conv.bias' must be float32[16], but is float16[16]"),
        ("codes", lambda codes: codes * 2, "rely on 'codes' holding whole numbers from -8 to 7"),
        ("twin.weight", torch.neg, "'first.weight' and 'twin.weight' were tied"),
    ],
)
def test_a_tensor_that_does_not_fit_is_refused_by_name(name, change, message, first, tmp_path):
    tensors, before = tensors_of(Model(1)), first.read_bytes()
    tensors[name] = change(tensors[name])
    save_file({key: t for key, t in tensors.items() if t is not None}, tmp_path / "bad")
    done = command("reweight", first, tmp_path / "bad", "-o", first)
    assert done.returncode == 2 and message in done.stderr
    assert first.read_bytes() == before and list(first.parent.iterdir()) == [first]


def test_a_file_of_release_0_1_0_is_refused(tmp_path):
    save_file({}, tmp_path / "none")
    done = command("reweight", ledger.VERSION_1, tmp_path / "none", "-o", tmp_path / "new.fly")
    assert done.returncode == 2 and "export it once more" in done.stderr


@pytest.mark.parametrize("where", ["anywhere", pytest.param("gpu", marks=pytest.mark.cuda)])
def test_cuda_needs_no_host_compiler(where, tmp_path, monkeypatch):
    """Without a GPU, the interpreter packs the weights."""

    def weights(name):
        fly, arch = tmp_path / name, None if where == "gpu" else "sm_90"
        model, x = Model(0).bfloat16(), X.bfloat16()
        model.table.zero_(), model.norm.running_var.fill_(11)  # These fold exactly.
        model.norm.eps = 5.0
        flyback.export(model, (x,), fly, device="cuda", arch=arch, tune=False)
        return sorted(
            bytes(part.numpy()) for key, part in load_file(fly).items() if key.startswith("weight.")
        )

    want = weights("with")
    monkeypatch.setenv("CXX", "/no/such/compiler")
    assert weights("without") == want
