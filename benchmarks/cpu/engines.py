"""Six of the zoo's architectures in float32, beside ONNX Runtime and OpenVINO."""

import functools
import os
import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

import zoo.measure

from .architectures import summary
from .timing import Table, compiled, in_turns

NAMES = (
    "resnet50-fp32",
    "mobilenetv3-1",
    "efficientnet-b0",
    "convnext-tiny",
    "minilm-fp32",
    "whisper-small-encoder",
)


def rivals(model: nn.Module, args: list[Tensor], path: str) -> dict[str, Callable[[], Any]]:
    import onnxruntime
    import openvino

    arrays, threads = {f"x{i}": x.numpy() for i, x in enumerate(args)}, torch.get_num_threads()
    torch.onnx.export(model, tuple(args), path, input_names=list(arrays), verbose=False)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    how = {"INFERENCE_NUM_THREADS": threads, "INFERENCE_PRECISION_HINT": "f32"}
    request = openvino.Core().compile_model(path, "CPU", how).create_infer_request()
    return {
        "onnx": functools.partial(session.run, None, arrays),
        "openvino": functools.partial(request.infer, arrays),
    }


def report(only: str, folder: str) -> Table:
    heading = "ONNX Runtime, ms", "OpenVINO", "Flyback", "times ONNX Runtime", "times OpenVINO"
    table = Table("model", "batch", *heading)
    ratios: dict[str, list[float]] = {"onnx": [], "openvino": []}
    for name in filter(re.compile(only).search, NAMES):
        model, example = zoo.ENTRIES[name][1](False)
        model = model.float().eval().requires_grad_(False)
        for batch in 1, 8:
            args = [
                x[[0] * batch].float() if x.is_floating_point() else x[[0] * batch] for x in example
            ]
            torch.compiler.reset()
            ours = functools.partial(compiled(model), *args)
            table.is_correct &= torch.allclose(ours(), model(*args), rtol=1e-3, atol=1e-3)
            routes = rivals(model, args, os.path.join(folder, "model.onnx")) | {"ours": ours}
            times = in_turns(routes, rounds=3, burst=0.3, rest=0.1)
            for rival, own in ratios.items():
                own.append(times[rival].median / times["ours"].median)
            gains = (f"{own[-1]:.2f}" for own in ratios.values())
            table.row(
                f"`{name}`", batch, *(f"{time.median:.4g}" for time in times.values()), *gains
            )
    table.row("geometric mean", "", "", "", "", *map(summary, ratios.values()))
    return table
