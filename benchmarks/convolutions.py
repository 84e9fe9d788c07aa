"""Times convolutions of real models beside cuDNN, in channels-last and with its own autotuning, and
then norms, resizes and transpositions beside a plain copy.

python -m benchmarks.convolutions [--only TEXT]
"""

import argparse
import math
import statistics
import sys
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .kernels import Case, compiled, microseconds

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "TF32": torch.float32}


def channels_last(*shape: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    return torch.randn(shape[0], *shape[2:], shape[1], dtype=dtype, device="cuda").movedim(-1, 1)


def convolution(
    model: str, image: tuple[int, ...], weight: tuple[int, ...], kind: str = "bf16", **how: Any
) -> Case:
    transposed = how.pop("transposed", False)
    how.setdefault("padding", [taps // 2 for taps in weight[2:]])
    function = partial(getattr(F, f"conv{'_transpose' * transposed}{len(image) - 2}d"), **how)
    arguments = [channels_last(*shape, dtype=DTYPES[kind]) for shape in (image, weight)]
    pixels = arguments[0] if transposed else function(*(x.to("meta") for x in arguments))
    name = f"{model}: {'x'.join(map(str, image))} by {'x'.join(map(str, weight))}, {kind}"
    return Case(name, 2 * pixels[:, 0].numel() * math.prod(weight), function, arguments)


def convolutions() -> list[Case]:
    conv = convolution
    return [
        conv("ResNet-50", (32, 3, 224, 224), (64, 3, 7, 7), stride=2),
        conv("ResNet-50", (32, 64, 56, 56), (64, 64, 3, 3)),
        conv("ResNet-50", (32, 64, 56, 56), (256, 64, 1, 1)),
        conv("ResNet-50", (32, 128, 56, 56), (128, 128, 3, 3), "fp16", stride=2),
        conv("ResNet-50", (32, 256, 14, 14), (256, 256, 3, 3), "fp16"),
        conv("ResNet-50", (32, 128, 28, 28), (128, 128, 3, 3), "TF32"),
        conv("ResNet-50", (32, 512, 7, 7), (512, 512, 3, 3), "TF32"),
        conv("ResNet-50", (32, 512, 28, 28), (1024, 512, 1, 1), "TF32", stride=2),
        conv("ResNeXt-50", (32, 256, 28, 28), (256, 8, 3, 3), groups=32),
        conv("RegNetY-16GF", (32, 1232, 14, 14), (1232, 112, 3, 3), groups=11),
        conv("DeepLabV3", (8, 2048, 33, 33), (256, 2048, 3, 3), padding=12, dilation=12),
        conv("YOLOv8", (16, 32, 160, 160), (32, 32, 3, 3), "fp16"),
        conv("SDXL", (2, 320, 128, 128), (320, 320, 3, 3), "fp16"),
        conv("SDXL", (2, 1280, 32, 32), (1280, 1280, 3, 3), "fp16"),
        conv("VAE", (1, 512, 256, 256), (512, 512, 3, 3)),
        conv("VAE", (1, 128, 1024, 1024), (128, 128, 3, 3)),
        conv("VAE", (1, 128, 1024, 1024), (3, 128, 3, 3)),
        conv("ViT", (32, 3, 224, 224), (768, 3, 16, 16), stride=16, padding=0),
        conv("ConvNeXt", (32, 96, 56, 56), (96, 1, 7, 7), groups=96),
        conv("ConvNeXt", (32, 384, 14, 14), (384, 1, 7, 7), groups=384),
        conv("EfficientNet", (32, 144, 56, 56), (144, 1, 3, 3), groups=144),
        conv("EfficientNet", (32, 672, 14, 14), (672, 1, 5, 5), "fp16", groups=672),
        conv("MobileNetV2", (32, 96, 112, 112), (96, 1, 3, 3), "TF32", stride=2, groups=96),
        conv("U-Net", (8, 256, 64, 64), (256, 128, 2, 2), transposed=True, stride=2, padding=0),
        conv("DCGAN", (64, 256, 16, 16), (256, 128, 4, 4), transposed=True, stride=2, padding=1),
        conv("HiFi-GAN", (4, 256, 4096), (256, 128, 16), transposed=True, stride=8, padding=4),
        conv("wav2vec 2.0", (4, 512, 16000), (512, 512, 3), stride=2, padding=0),
        conv("Conformer", (16, 512, 1000), (512, 1, 31), groups=512),
        conv("R3D-18", (8, 64, 16, 56, 56), (64, 64, 3, 3, 3)),
        conv("R3D-18", (8, 256, 4, 14, 14), (256, 256, 3, 3, 3), "fp16"),
    ]


def movers() -> list[Case]:
    """In place of its operations, each has the least bytes that it must read and write."""
    large, small = channels_last(2, 256, 256, 256), channels_last(2, 256, 128, 128)
    doubled = partial(F.interpolate, scale_factor=2)
    return [
        Case("GroupNorm", 3 * large.nbytes, lambda x: F.silu(F.group_norm(x, 32)), [large]),
        Case(
            "LayerNorm", 2 * large.nbytes, lambda x: F.layer_norm(x.movedim(1, 3), [256]), [large]
        ),
        Case("nearest resize", 5 * small.nbytes, doubled, [small]),
        Case("bilinear resize", 5 * small.nbytes, partial(doubled, mode="bilinear"), [small]),
        Case("NHWC to NCHW", 2 * large.nbytes, lambda x: x.contiguous(), [large]),
    ]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="the cases whose names hold this")
    only = parser.parse_args().only
    if not torch.cuda.is_available():
        print("The convolution benchmark needs an NVIDIA GPU.")
        return 0
    torch.backends.cudnn.benchmark = True
    cases = [case for case in convolutions() + movers() if only in case.name]
    if not cases:
        parser.error(f"no case's name holds {only!r}")
    # One graph of all cases keeps every core busy, and fills the cache.
    compiled(lambda: [case.function(*case.arguments) for case in cases])()

    print("| kernel | library, µs | Flyback, µs | speed |\n" + "| --- " * 4 + "|")
    ratios, correct = [], True
    for case in cases:
        own = compiled(lambda *arguments, case=case: case.function(*arguments))
        got, want = (f(*case.arguments).float() for f in (own, case.function))
        agrees = bool((got - want).norm() < 0.01 * want.norm())
        correct &= agrees
        if len(case.arguments) == 1:
            moved = torch.empty(int(case.flops) // 2, dtype=torch.uint8, device="cuda")
            theirs, ours = microseconds([lambda _, moved=moved: moved.clone(), own], case)
        else:
            theirs, ours = microseconds([case.function, own], case)
            ratios.append(theirs / ours)
        figures = f"{theirs:.1f} | {ours:.1f} | {theirs / ours:.0%}"
        print(f"| {case.name} | {figures}{'' if agrees else ', wrong'} |", flush=True)
    if ratios:
        mean = statistics.geometric_mean(ratios)
        print(f"\nConvolutions: geometric mean {mean:.0%}, lowest {min(ratios):.0%}.")
    return 0 if correct else 1


if __name__ == "__main__":
    with torch.no_grad():
        sys.exit(main())
