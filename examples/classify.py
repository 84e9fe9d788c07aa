"""Classifies a photograph with an int8 image model, in eager PyTorch and compiled by Flyback.

python examples/classify.py [--model NAME_OR_FOLDER] [--image FILE]
"""

import argparse
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import skimage.data
import torch
from PIL import Image, ImageOps
from torch import Tensor
from torchao.quantization import Int8DynamicActivationInt8WeightConfig, quantize_
from transformers import AutoImageProcessor, AutoModelForImageClassification


def timed(model: Callable[..., Any], pixels: Tensor) -> tuple[Tensor, float]:
    """The chance of each label, and the median milliseconds of up to five calls."""
    seconds: list[float] = []
    while len(seconds) < 5 and sum(seconds) < 2:
        start = time.perf_counter()
        chances = model(pixels).logits[0].float().softmax(-1).cpu()
        seconds.append(time.perf_counter() - start)
    return chances, 1e3 * statistics.median(seconds)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--model",
        default="google/vit-base-patch16-224",
        help="a name on the Hugging Face Hub, or a folder",
    )
    parser.add_argument("--image", help="default: scikit-image's photograph of a rocket")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    args = parser.parse_args()
    try:
        photograph = (
            Image.open(args.image) if args.image else Image.fromarray(skimage.data.rocket())
        )
        image = ImageOps.exif_transpose(photograph).convert("RGB")
    except OSError as error:
        parser.error(f"cannot read the image: {error}")
    try:
        prepare = AutoImageProcessor.from_pretrained(args.model)
        model = AutoModelForImageClassification.from_pretrained(args.model)
    except (OSError, ValueError) as error:
        parser.error(f"cannot load an image classifier from {args.model}: {error}")

    pixels = prepare(images=image, return_tensors="pt").pixel_values.to(args.device, model.dtype)
    quantize_(model.to(args.device).eval(), Int8DynamicActivationInt8WeightConfig(version=2))
    options: dict[str, Any] = {"fallback": False, "freeze": True}
    fast = torch.compile(model, backend="flyback", fullgraph=True, options=options)
    fast(pixels)

    labels = []
    for name, engine in (("eager", model), ("flyback", fast)):
        chances, milliseconds = timed(engine, pixels)
        labels.append(chances.argsort(descending=True)[:5].tolist())
        print(f"{name}: {milliseconds:.1f} ms")
        for label in labels[-1]:
            print(f"  {chances[label]:7.2%}  {model.config.id2label[label]}")
    agree = set(labels[0]) == set(labels[1])
    print("The top five labels " + ("agree." if agree else "differ."))
    return 0 if agree else 1


if __name__ == "__main__":
    with torch.no_grad():
        sys.exit(main())
