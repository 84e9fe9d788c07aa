"""Image and video models from timm, torchvision and transformers, with inputs in NCHW order."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from . import BF16, Built, First, add, from_transformers


def calibrated(model: nn.Module, example: Tensor, dtype: torch.dtype) -> Built:
    """Gives batch norms real statistics and wakes zeroed branches, so that every layer counts."""
    for name, weight in model.named_parameters():
        if weight.ndim == 1 and not name.endswith("bias") and weight.abs().max() < 1e-3:
            weight.fill_(0.2)
    for norm in model.modules():
        if isinstance(norm, nn.modules.batchnorm._BatchNorm):
            norm.momentum = 1.0
    model.train()(torch.randn(2, *example.shape[1:]))
    return model.to(dtype), (example.to(dtype),)


def from_timm(name: str, batch: int, full: bool, dtype: torch.dtype = BF16) -> Built:
    import timm

    model = timm.create_model(name)
    images = torch.randn(batch if full else 1, *model.default_cfg["input_size"])
    return calibrated(model, images, dtype)


def pixels(kind: str, batch: int, side: int, full: bool, **config: Any) -> Built:
    model = First(from_transformers(kind, torch.float32, **config), "pixel_values")
    return calibrated(model, torch.randn(batch if full else 1, 3, side, side), BF16)


def video(full: bool) -> Built:
    from torchvision.models.video import r3d_18

    return calibrated(
        r3d_18(), torch.randn((8, 3, 16, 112, 112) if full else (1, 3, 4, 56, 56)), BF16
    )


SAM = dict(num_hidden_layers=3, global_attn_indexes=[2], initializer_range=0.02)
add(
    "vision",
    {
        "resnet50-fp32": partial(from_timm, "resnet50", 32, dtype=torch.float32),
        "convnext-tiny": partial(from_timm, "convnext_tiny", 32),
        "efficientnet-b0": partial(from_timm, "efficientnet_b0", 32),
        "mobilenetv3-1": partial(from_timm, "mobilenetv3_large_100", 1),
        "swin-tiny": partial(from_timm, "swin_tiny_patch4_window7_224", 32),
        "sam-encoder": partial(pixels, "SamVisionModel", 1, 1024, **SAM),
        "segformer-b0": partial(pixels, "SegformerForSemanticSegmentation", 8, 512),
        "r3d-18": video,
    },
)
