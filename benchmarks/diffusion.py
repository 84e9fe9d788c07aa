"""Times diffusers' PixArt at the size of `pixart`, with random weights and torchao's int8.

python -m benchmarks.diffusion
"""

import sys
from typing import Any

import torch
from torch import Tensor, nn

from workloads import build, pixart
from workloads.judge import distance, float32_floats, floats, results
from workloads.measure import ENGINES, milliseconds

from .spellings import with_float32_subclasses


class Denoiser(nn.Module):
    """With the arguments of `pixart`."""

    def __init__(self, shape: pixart.Shape) -> None:
        from diffusers import PixArtTransformer2DModel

        super().__init__()
        self.transformer: Any = PixArtTransformer2DModel(
            num_attention_heads=shape.heads,
            attention_head_dim=pixart.HEAD_WIDTH,
            cross_attention_dim=shape.heads * pixart.HEAD_WIDTH,
            num_layers=shape.depth,
            sample_size=shape.latent,
            caption_channels=shape.caption_width,
            use_additional_conditions=False,
        )

    def forward(self, latent: Tensor, caption: Tensor, mask: Tensor, timestep: Tensor) -> Any:
        conditions = {"resolution": None, "aspect_ratio": None}
        return self.transformer(
            latent, caption, timestep, conditions, encoder_attention_mask=mask, return_dict=False
        )[0]


def quantized(size: str, device: str) -> nn.Module:
    from torchao import quantization as ao

    with torch.device(device):
        model = Denoiser(pixart.SIZES[size])
    model.to(device, torch.bfloat16).eval().requires_grad_(False)
    ao.quantize_(model, ao.Int8WeightOnlyConfig(version=2))
    return model


def main() -> int:
    if not torch.cuda.is_available():
        print("The diffusion benchmark needs an NVIDIA GPU.")
        return 0
    model, calls = quantized("full", "cuda"), build("pixart", "full", "cuda")[1]
    exact = float32_floats(with_float32_subclasses(model), calls)
    fast = torch.compile(model, fullgraph=True, **ENGINES["flyback"])
    eager, own = (distance(floats(results(run, calls)), exact) for run in (model, fast))
    print(
        f"{milliseconds(fast, calls):.2f} ms, {own:.3g} from float32. Eager is {eager:.3g} from it."
    )
    return 0 if own <= 1.5 * eager else 1


if __name__ == "__main__":
    with torch.no_grad():
        sys.exit(main())
