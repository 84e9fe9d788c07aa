"""What a caller may rely on: outputs, weights, seeds, errors and the fallback."""

import copy
import gc
import weakref

import flyback
import pytest
import torch

from workloads import linears

from ..harness.support import compiled


def mlp():
    return torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.GELU(), torch.nn.Linear(16, 4))


@pytest.mark.parametrize("freeze", [True, False], ids=["frozen", "live"])
def test_new_weights_and_a_second_instance_are_seen(freeze, device):
    def convolution():
        return (
            torch.nn.Sequential(torch.nn.Conv2d(8, 8, 3), torch.nn.BatchNorm2d(8)).to(device).eval()
        )

    first, second, x = convolution(), convolution(), torch.randn(1, 8, 5, 5, device=device)
    fast = compiled(lambda model, x: model(x), freeze=freeze)
    for _ in range(2):
        for model in (first, second):
            torch.testing.assert_close(fast(model, x), model(x))
        first.load_state_dict(convolution().state_dict())


def test_weights_that_outgrow_their_packing_are_packed_anew(device):
    layer = linears.Int8ActInt4Weight(64, 16, 32).to(device)
    x, fast = torch.randn(1, 64, device=device).bfloat16(), compiled(layer, freeze=True)
    for _ in range(2):
        torch.testing.assert_close(fast(x), layer(x), atol=0.05, rtol=0.02)
        layer.weight.mul_(9)


def test_frozen_weights_die_with_their_module():
    model = mlp()
    compiled(lambda model, x: model(x), freeze=True)(copy.deepcopy(model), torch.randn(2, 8))
    compiled(lambda model, x: model(x), freeze=True)(model, torch.randn(2, 8))
    storage = weakref.ref(model[0].weight.untyped_storage())
    del model
    torch.compiler.reset()
    gc.collect()
    assert storage() is None


def test_random_numbers_follow_the_seed(device):
    draw = compiled(lambda x: (torch.rand_like(x), torch.rand_like(x), torch.randn_like(x)))
    x = torch.empty(20_000, device=device)
    torch.manual_seed(3)
    first, second = draw(x), draw(x)
    torch.manual_seed(3)
    assert all(map(torch.equal, first, draw(x)))
    assert not torch.equal(first[0], second[0])
    assert torch.corrcoef(torch.stack(first)).triu(1).abs().max() < 0.03
    assert first[0].histc(10, 0, 1).sub(2000).abs().max() < 200
    assert abs(first[2].mean()) < 0.03
    assert abs(first[2].std() - 1) < 0.03


@pytest.mark.parametrize("index", [5, -6, 2**40])
def test_an_index_out_of_range_leaves_the_process_usable(index, device):
    def move(x, at):
        return x[at], x.index_put((at,), torch.ones((), device=x.device))

    x, fast = torch.arange(5.0, device=device), compiled(move)
    with pytest.raises(flyback.Error, match="index is out of range"):
        fast(x, torch.tensor([1, index], device=device))
        flyback.synchronize()
    good = torch.tensor([1, -1], device=device)
    torch.testing.assert_close(fast(x, good), move(x, good))


def test_a_mask_that_does_not_match_its_values_is_an_error(device):
    fast = compiled(lambda x, mask, values: x.index_put((mask,), values))
    x = torch.zeros(4, device=device)
    with pytest.raises(flyback.Error, match="mask does not select"):
        fast(x, x == 0, torch.ones(3, device=device))
        flyback.synchronize()


def test_misaligned_inputs_are_read_and_written(device):
    whole = torch.zeros(65, device=device)
    result = compiled(lambda x: x.add_(1) * 2)(whole[1:])
    assert whole.tolist() == [0] + [1] * 64
    assert result.tolist() == [2] * 64


@pytest.mark.parametrize("operation", [torch.floor_divide, torch.remainder, torch.fmod])
def test_an_integer_divided_by_zero_is_an_error_as_in_eager(operation):
    x, fast = torch.arange(4), compiled(lambda x, y: operation(x, y))
    with pytest.raises(flyback.Error, match="divided by zero"):
        fast(x, x - 2)
    assert torch.equal(fast(x, x + 2), operation(x, x + 2))


def test_outputs_survive_later_calls(device):
    model = mlp().to(device)
    fast, inputs = compiled(model), torch.randn(5, 2, 8, device=device)
    torch.testing.assert_close(torch.stack([fast(x) for x in inputs]), model(inputs))


def test_a_new_size_compiles_nothing(device):
    model, stages = mlp().to(device), []
    fast = compiled(model, True, observe=lambda stage, _: stages.append(stage))
    for rows in (5, 2, 17, 300):
        x = torch.randn(rows, 8, device=device)
        torch.testing.assert_close(fast(x), model(x))
    assert stages.count("import") == 1


def test_the_same_input_gives_the_same_bits(device):
    fast = compiled(lambda x, at: (x.new_zeros(3).index_add(0, at, x), x.sum(), x.cumsum(0)))
    x, at = torch.randn(50_000, device=device), torch.randint(3, (50_000,), device=device)
    first = fast(x, at)
    for _ in range(5):
        assert all(map(torch.equal, fast(x, at), first))


def test_modes_are_accepted_and_unknown_options_are_not():
    x = torch.randn(3)
    torch.testing.assert_close(
        torch.compile(torch.neg, backend="flyback", mode="reduce-overhead")(x), -x
    )
    with pytest.raises(Exception, match="no option 'freze'"):
        compiled(lambda x: x + 1, freze=True)(x)


@pytest.mark.cuda
def test_queued_calls_streams_and_capture():
    model = torch.nn.Sequential(mlp(), torch.nn.Linear(4, 8), mlp()).cuda()
    fast = compiled(model)
    inputs = [torch.randn(5, 8, device="cuda") for _ in range(1000)]
    results = [fast(x) for x in inputs]
    torch.testing.assert_close(torch.stack(results), model(torch.stack(inputs)))

    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        elsewhere = fast(inputs[1])
    with torch.cuda.graph(graph):
        captured = fast(inputs[0])
    inputs[0].copy_(inputs[2])
    graph.replay()
    torch.cuda.synchronize()
    assert torch.equal(elsewhere, results[1])
    assert torch.equal(captured, results[2])


@pytest.mark.cuda
def test_a_python_float_and_a_masked_write_do_not_synchronise():
    def update(x, mask, values, gain):
        x[mask] = values
        x[~mask] = 0.5
        return x * gain

    x, values = torch.zeros(64, device="cuda"), torch.randn(32, device="cuda")
    mask, fast = torch.arange(64, device="cuda") % 2 == 0, compiled(update, True)
    fast(x, mask, values, 2.0)
    torch.cuda._sleep(2**30)  # Keeps the GPU busy for far longer than a call takes.
    busy = torch.cuda.current_stream().record_event()
    result = fast(x, mask, values, 3.0)
    assert not busy.query()
    torch.testing.assert_close(result, update(torch.zeros_like(x), mask, values, 3.0))
