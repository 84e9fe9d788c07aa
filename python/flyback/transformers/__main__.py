"""Exports a checkpoint for `python -m flyback.chat`, or serves it with an OpenAI-compatible API."""

import argparse
import sys
from pathlib import Path
from typing import Any

import torch
from transformers import AutoTokenizer

from .._native import Error
from . import _private, export, load


def serve(words: list[str]) -> None:
    from transformers.cli.transformers import app

    _private.make_server_use(load)
    batching = [] if "--no-continuous-batching" in words else ["--continuous-batching"]
    app(["serve", *batching, *words], prog_name="python -m flyback.transformers")


def write(args: argparse.Namespace) -> None:
    name: str = args.model
    file: dict[str, Any] = {}
    if name.endswith(".gguf"):
        name, file = str(Path(name).parent), {"gguf_file": Path(name).name}
    tokenizer = AutoTokenizer.from_pretrained(name, **file)
    model = load(name, dtype=args.dtype, **file)
    most = getattr(model.config.get_text_config(), "max_position_embeddings", 2048)
    sizes = {"context": args.context or min(most, 2048), "batch": args.batch}
    export(
        model, tokenizer, args.output, device=args.device, arch=args.arch, tune=args.tune, **sizes
    )


def main() -> None:
    if sys.argv[1:2] == ["serve"]:
        return serve(sys.argv[2:])
    parser = argparse.ArgumentParser("python -m flyback.transformers", description=__doc__)
    commands = parser.add_subparsers(required=True)
    commands.add_parser("serve", help="run `transformers serve`, with all its flags")
    command = commands.add_parser("export", help="write a .fly file")
    command.add_argument("model", help="a name on the Hugging Face Hub, a folder or a GGUF file")
    command.add_argument("-o", "--output", required=True, help="MODEL.fly")
    command.add_argument("--device", choices=("cpu", "cuda"), help="default: cuda if there is one")
    command.add_argument("--arch", help="a GPU such as sm_80, or a CPU level such as avx2")
    command.add_argument("--dtype", choices=("float32", "bfloat16", "float16"))
    command.add_argument("--context", type=int, help="the most tokens (default: 2048)")
    command.add_argument("--batch", type=int, default=4, help="the most sequences (default: 4)")
    command.add_argument("--no-tune", dest="tune", action="store_false", help="time no kernels")
    args = parser.parse_args()
    is_for_gpu = args.arch.startswith("sm_") if args.arch else torch.cuda.is_available()
    args.device = args.device or ("cuda" if is_for_gpu else "cpu")
    try:
        return write(args)
    except (Error, OSError, ValueError) as error:
        parser.exit(2, f"flyback: {error}\n")


if __name__ == "__main__":
    main()
