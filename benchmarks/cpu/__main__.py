"""Takes the CPU figures that docs/cpu.md shows, and prints them as tables.

    python -m benchmarks.cpu [PART ...] [--names NAME ...] [--page docs/cpu.md]

zoo         each of its entries beside eager and frozen Inductor
engines     six of them beside ONNX Runtime and OpenVINO (pip install onnxruntime onnxscript
            openvino)
first-call  each workload's first call with empty caches, beside Inductor's
workloads   each workload beside PyTorch's routes
products    single products beside PyTorch's, and on one thread
scaling     what two models gain from all threads, beside Inductor
rivals      ONNX Runtime (pip install onnx onnxruntime) and llama.cpp (pip install gguf, and
            llama-bench on the PATH, built for this processor)

With --page, each part replaces what stands between that page's two `<!-- PART -->` lines.
"""

import argparse
import os
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import flyback
import torch

from workloads import NAMES

from ..workloads import device_name, replace_section
from . import architectures, engines, first_call, products, rivals, scaling, whole
from .timing import Table

PARTS: dict[str, Callable[[argparse.Namespace, str], Table]] = {
    "zoo": lambda args, _: architectures.report(args.only, args.jobs),
    "engines": lambda args, folder: engines.report(args.only, folder),
    "workloads": lambda args, _: whole.report(args.names),
    "products": lambda *_: products.report(),
    "scaling": lambda *_: scaling.report(),
    "rivals": lambda _, folder: rivals.report(folder),
    "first-call": lambda args, _: first_call.report(args.names),
}


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("parts", nargs="*", metavar="PART", help="default: all")
    parser.add_argument("--names", nargs="+", default=NAMES, choices=NAMES)
    parser.add_argument("--only", default="", help="a pattern for the zoo's entries")
    parser.add_argument("--jobs", type=int, default=1, help="entries at once, on one thread each")
    parser.add_argument("--cache", help="keep compiled code here, so that a rerun starts sooner")
    parser.add_argument("--page", type=Path)
    args = parser.parse_args()
    if unknown := set(args.parts) - set(PARTS):
        parser.error(f"no part {unknown.pop()!r}: use one of {', '.join(PARTS)}")

    setting = f"{device_name('cpu')}; torch {torch.__version__}; Flyback {flyback.__version__}"
    if torch.get_num_threads() == 1:
        setting += "; processor time"
    correct = True
    with tempfile.TemporaryDirectory() as scratch, torch.no_grad():
        for tool in ("TORCHINDUCTOR", "FLYBACK"):
            os.environ[f"{tool}_CACHE_DIR"] = os.path.join(args.cache or scratch, tool.lower())
        for part in args.parts or PARTS:
            table = PARTS[part](args, scratch)
            print(f"{setting}.\n")
            correct &= table.is_correct
            if args.page:
                replace_section(args.page, f"<!-- {part} -->", f"{setting}.\n\n{table.text}")
    return 0 if correct else 1


if __name__ == "__main__":
    sys.exit(main())
