"""Functions that PyTorch traces as other operators on a GPU than on the CPU."""

import pytest
import torch
import torch.nn.functional as F

from ..harness.support import assert_matches_eager, compiled


def test_sampling_with_aligned_corners(device):
    def function(image, grid):
        return F.grid_sample(image, grid, align_corners=True)

    assert_matches_eager(function, torch.randn(2, 3, 5, 7), torch.randn(2, 4, 6, 2), device=device)


@pytest.mark.parametrize("kind", [torch.nn.LSTMCell, torch.nn.GRUCell])
@pytest.mark.parametrize("dynamic", [False, True])
def test_recurrent_cells(kind, dynamic, device):
    cell, x = kind(12, 20).to(device).requires_grad_(False), torch.randn(3, 12, device=device)

    def function(x):
        return cell(x * 2, cell(x))

    torch.testing.assert_close(compiled(function, dynamic)(x), function(x))
