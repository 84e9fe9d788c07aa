"""With `freeze`, a call sees each write that PyTorch's optimizers and layers make."""

import inspect

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from ..harness.support import compiled

NAMES = "Adadelta Adafactor Adagrad Adam Adamax AdamW ASGD LBFGS Muon NAdam RAdam RMSprop Rprop SGD"
OPTIMIZERS = [
    (name, how)
    for name in NAMES.split()
    for how in ("plain", "foreach", "fused")
    if how == "plain" or how in inspect.signature(getattr(torch.optim, name)).parameters
]


class Folded(nn.Module):
    """All that it does with its tensors is done once, when they are packed."""

    def __init__(self, *tensors):
        super().__init__()
        self.tensors = nn.ParameterList(nn.Parameter(t) for t in tensors)

    def forward(self, x):
        return x + sum(tensor.sin().sum() for tensor in self.tensors)


def test_optimizers(device):
    model, x = Folded(torch.randn(8, 8)).to(device), torch.zeros((), device=device)
    fast = compiled(model, freeze=True)

    def loss():
        with torch.enable_grad():
            model.zero_grad()
            (value := model(x).square()).backward()
        return value

    for name, how in OPTIMIZERS:
        if (name, how, device) == ("Adagrad", "fused", "cuda"):  # PyTorch has no such kernel.
            continue
        model.tensors[0].normal_()
        before = fast(x)
        chosen = {} if how == "plain" else {how: True}
        getattr(torch.optim, name)(model.parameters(), lr=0.01, **chosen).step(loss)
        assert (model(x) - before).abs() > 1e-3, (name, how)
        assert_close(fast(x), model(x), rtol=0, atol=1e-4, msg=f"{name}, {how}")


class Reader(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x):
        tensors = [*self.layer.parameters(), *self.layer.buffers()]
        return x + sum(t.sin().sum() for t in tensors if t.is_floating_point())


class Statistics(nn.BatchNorm1d):
    def forward(self, x):
        return F.batch_norm(x, self.running_mean, self.running_var, training=True)


def observer(kind):
    layer = kind()
    layer(torch.randn(4))  # Its range starts infinite.
    return layer


LAYERS = {
    "BatchNorm": lambda: nn.BatchNorm1d(4),
    "F.batch_norm": lambda: Statistics(4),
    "InstanceNorm": lambda: nn.InstanceNorm1d(4, track_running_stats=True),
    "spectral_norm": lambda: nn.utils.parametrizations.spectral_norm(
        nn.Linear(5, 40), n_power_iterations=1
    ),
    "max_norm": lambda: nn.Embedding(4, 8, max_norm=0.5),
    "FakeQuantize": lambda: observer(torch.ao.quantization.FakeQuantize),
    "fused observer": lambda: observer(torch.ao.quantization.FusedMovingAvgObsFakeQuantize),
}


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, torch.enable_grad])
def test_layers_in_training(mode, device):
    for name, make in LAYERS.items():
        torch.compiler.reset()
        model, zero = Reader(make()).to(device), torch.zeros((), device=device)
        if name == "spectral_norm":
            model.layer.parametrizations.weight.original.normal_()
        fast = compiled(model, freeze=True)
        before, x = fast(zero), torch.randn(3, 4, 5, device=device) * 9 + 3
        with mode():
            model.layer(x.long() % 4 if name == "max_norm" else x)
        assert (model(zero) - before).abs() > 1e-3, name
        assert_close(fast(zero), model(zero), rtol=0, atol=1e-4, msg=name)


@pytest.mark.parametrize("trainer", [None, "aot_eager", "flyback"])
def test_folded_statistics_follow_training(trainer, device):
    model = nn.Sequential(nn.Conv2d(8, 8, 3), nn.BatchNorm2d(8)).to(device).eval()
    fast, x = compiled(model, freeze=True), torch.randn(2, 8, 8, 8, device=device)
    fast(x)
    torch.compile(model.train(), backend=trainer, disable=not trainer)(3 * x + 1)
    model.eval()
    assert_close(fast(x), model(x), rtol=1e-4, atol=1e-4)


def test_watching_leaves_autograd_alone():
    norm, x = nn.BatchNorm1d(4).eval(), torch.randn(6, 4)
    compiled(norm, freeze=True)(x)
    with torch.enable_grad():
        (norm.train()(x).sum() + norm(x).sum()).backward()
    assert norm.bias.grad.tolist() == [12] * 4


def test_a_broadcast_is_seen_and_a_reset_finds_any_other_write(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    model, x = Folded(torch.randn(8, 8)), torch.zeros(())
    fast, data = compiled(model, freeze=True), model.tensors[0].data
    before = fast(x)
    data.add_(1)
    assert fast(x) == before
    torch.distributed.init_process_group(
        "gloo", store=torch.distributed.HashStore(), rank=0, world_size=1
    )
    try:
        torch.distributed.broadcast(data, 0)
    finally:
        torch.distributed.destroy_process_group()
    assert_close(fast(x), model(x))
    data.add_(1)
    torch.compiler.reset()
    assert_close(fast(x), model(x))
