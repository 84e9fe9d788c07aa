"""What eager refuses because of the data is an error here too, and never a made-up result."""

import flyback
import pytest
import torch
import torch.nn.functional as F
from torch import inf, nan, tensor

NONE, SOME = -torch.ones(4), tensor([1.0, -1, 2, 3])
ODDS = tensor([0.5, 0.25, 0.25])


def counted(select, count):
    def function(x):
        chosen = select(x)
        torch._check(chosen.shape[0] == count)
        return chosen * 2

    return function


CASES = {  # Each has a good input and some bad ones.
    "kthvalue": (lambda x: x[x > 0].kthvalue(4)[0], -NONE, SOME),
    "three selected": (counted(lambda x: x[x > 0], 3), SOME, NONE, -NONE),
    "one nonzero": (counted(lambda x: (x < 0).nonzero(), 1), SOME, NONE, -NONE),
    "four unique": (counted(torch.unique, 4), SOME, NONE),
    "max": (lambda x: x[x > 0].max(), SOME, NONE),
    "an index into no elements": (lambda x: x[:0][(x > 0).nonzero()], NONE, SOME),
    "argmin": (lambda x: x[x > 0].argmin(), SOME, NONE),
    "amax along a dimension": (lambda x: x[x > 0][None].amax(1), SOME, NONE),
    "min with indices": (lambda x: x[x > 0].min(0)[1], SOME, NONE),
    "multinomial": (
        lambda p: torch.multinomial(p, 1) >= 0,
        ODDS,
        *(ODDS * nan, ODDS * inf, ODDS * 0, ODDS - 0.3),
    ),
    "bernoulli": (lambda p: torch.bernoulli(p) >= 0, ODDS, ODDS + 1, -ODDS, ODDS * nan),
    "normal": (lambda s: torch.normal(s, s) < inf, ODDS, -ODDS),
    "binary_cross_entropy": (lambda p: F.binary_cross_entropy(p, p * 0), ODDS, ODDS + 1),
    "histc": (lambda x: x.histc(3), ODDS, ODDS * inf),
    "one_hot": (lambda i: F.one_hot(i, 4), tensor([3, 0]), tensor([4, 2]), tensor([-1, 2])),
    "embedding_bag": (
        lambda i: F.embedding_bag(i * 0, torch.eye(2, device=i.device), i),
        *(tensor([0, 1]), tensor([1, 1]), tensor([0, 3])),
    ),
    "cross_entropy": (
        lambda i: F.cross_entropy(torch.eye(2, device=i.device), i),
        *(tensor([1, 0]), tensor([2, 0]), tensor([-1, 0])),
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_errors_stay_errors(name, route, device):
    function, good, *bad = CASES[name]
    fast = route(function, good.to(device))
    for x in bad:
        with pytest.raises((RuntimeError, IndexError)):
            function(x)
        with pytest.raises(flyback.Error):
            fast(x.to(device))
            flyback.synchronize()
    torch.testing.assert_close(fast(good.to(device)).cpu(), function(good))
    flyback.synchronize()
