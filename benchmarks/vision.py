"""On a GPU: float32 GEMMs beside cuBLAS, ResNet-50 in PT2E's int8, and one VAE for many sizes.

python -m benchmarks.vision [float32] [int8] [sizes]
"""

import sys
import tempfile
from collections.abc import Callable
from typing import Any

import flyback
import torch
from torch import Tensor, nn

from zoo import diffusion, vision

from .kernels import Case, compiled, microseconds, run_tables


def frozen(model: nn.Module) -> Callable[..., Any]:
    torch.compiler.reset()
    options: dict[str, Any] = {"freeze": True, "fallback": False}
    return torch.compile(model, backend="flyback", dynamic=False, options=options)


def milliseconds(run: Callable[..., Any], x: Tensor) -> float:
    run(x)
    return microseconds([run], Case("", 1e12, run, [x]))[0] / 1e3


def distance(got: Tensor, exact: Tensor) -> float:
    return float((got.double() - exact).norm() / exact.norm())


def float32() -> None:
    print(
        "| M x N x K | cuBLAS, µs | Flyback, µs | speed | error, of cuBLAS's |\n"
        + "| --- " * 5
        + "|"
    )
    for m, n, k in (4096, 4096, 4096), (8192, 1536, 384), (2048, 2048, 65536):
        a, b = torch.randn(m, k, device="cuda"), torch.randn(n, k, device="cuda")
        case = Case("", 2e1 * m * n * k, lambda a, b: a @ b.T, [a, b])
        both, exact = [case.function, compiled(case.function)], a.double() @ b.double().T
        errors = [distance(function(a, b), exact) for function in both]
        theirs, ours = microseconds(both, case)
        figures = f"{theirs:.0f} | {ours:.0f} | {theirs / ours:.2f} | {errors[1] / errors[0]:.2f}"
        print(f"| {m} x {n} x {k} | {figures} |")


def in_int8(model: nn.Module, images: Tensor) -> nn.Module:
    from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e
    from torchao.quantization.pt2e.quantizer import x86_inductor_quantizer as x86

    quantizer = x86.X86InductorQuantizer()
    quantizer.set_global(x86.get_default_x86_inductor_quantization_config())
    traced = torch.export.export(model, (images,), strict=True)  # Or the quantizer finds no layer.
    observed = prepare_pt2e(traced.module(), quantizer)
    observed(images)
    quantized: nn.Module = convert_pt2e(observed)
    return quantized


def int8(batch: int = 128) -> None:
    with torch.device("cuda"):
        model, (images,) = vision.from_timm("resnet50", batch, True, torch.float32)
    model.eval().requires_grad_(False)
    half = milliseconds(frozen(model.bfloat16()), images.bfloat16())
    quantized = in_int8(model.float(), images)
    fast, exact = frozen(quantized), model(images)
    taken, errors = (
        milliseconds(fast, images),
        [distance(f(images), exact) for f in (fast, quantized)],
    )
    print(
        f"ResNet-50, batch {batch}: bf16 {half:.2f} ms, int8 {taken:.2f}, speed {half / taken:.2f}."
    )
    print(f"It is {errors[0]:.3g} from float32, and in eager {errors[1]:.3g}.")


def peak_gib(run: Callable[[], Any]) -> float:
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    run()
    return (torch.cuda.max_memory_allocated() - before) / 2**30


def sizes() -> None:
    with torch.device("cuda"):
        model, example = diffusion.vae(True)
    model.eval().requires_grad_(False)
    sides = {axis: torch.export.Dim(f"side{axis}", min=64, max=192) for axis in (2, 3)}
    with tempfile.TemporaryDirectory() as folder:
        flyback.export(model, example, f"{folder}/vae.fly", dynamic_shapes=(sides,))
        program = flyback.load(f"{folder}/vae.fly")
    print("| pixels | static, ms | dynamic, ms | cost | GiB | eager's |\n" + "| --- " * 6 + "|")
    for height, width in (64, 64), (96, 160), (128, 128), (192, 192):
        x = torch.randn(1, 4, height, width, dtype=torch.bfloat16, device="cuda")
        memory = [peak_gib(lambda run=run, x=x: run(x)) for run in (program, model)]  # type: ignore[misc]
        static, dynamic = milliseconds(frozen(model), x), milliseconds(program, x)
        wrong = ", wrong" * (distance(program(x), model(x).double()) > 0.05)
        figures = f"{static:.2f} | {dynamic:.2f} | {dynamic / static - 1:+.0%}{wrong}"
        print(f"| {8 * height} x {8 * width} | {figures} | {memory[0]:.2f} | {memory[1]:.2f} |")


if __name__ == "__main__":
    sys.exit(run_tables(__doc__, float32, int8, sizes))
