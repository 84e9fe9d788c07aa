"""Streams text from a language model that Flyback has compiled, and prints its tokens per second.

python examples/generate.py [PROMPT...] [--model NAME_OR_FOLDER] [--quantize int8] [--fly FILE]
"""

import argparse
import sys
import threading
import time
from collections.abc import Iterator
from typing import Any

import flyback
import torch
from flyback.chat import Chat, print_reply
from transformers import (
    AutoTokenizer,
    PreTrainedModel,
    PreTrainedTokenizerBase,
    TextIteratorStreamer,
)

SCHEMES = ("int8", "int8-dynamic", "8da4w")


def quantize(model: PreTrainedModel, scheme: str) -> None:
    from torchao import quantization as ao

    int4 = torch.int4  # type: ignore[attr-defined]
    config = {
        "int8": ao.Int8WeightOnlyConfig(version=2),
        "int8-dynamic": ao.Int8DynamicActivationInt8WeightConfig(version=2),
        "8da4w": ao.Int8DynamicActivationIntxWeightConfig(int4, ao.PerGroup(32)),
    }[scheme]
    ao.quantize_(model, config)


def encode(tokenizer: PreTrainedTokenizerBase, prompt: str) -> list[int]:
    if not tokenizer.chat_template:
        return list(tokenizer(prompt)["input_ids"])
    chat = [{"role": "user", "content": prompt}]
    return list(tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"])


def reply(model: Any, tokenizer: Any, prompt: list[int], **how: Any) -> Iterator[str]:
    streamer = TextIteratorStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True)
    tokens = torch.tensor([prompt], device=model.device)
    how |= {"attention_mask": torch.ones_like(tokens), "streamer": streamer}
    threading.Thread(target=model.generate, args=(tokens,), kwargs=how, daemon=True).start()
    yield from streamer


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompts", nargs="*", default=["Why is the sky blue?"])
    parser.add_argument(
        "--model",
        default="HuggingFaceTB/SmolLM2-135M-Instruct",
        help="a name on the Hugging Face Hub, or a folder",
    )
    parser.add_argument("--device", choices=("cpu", "cuda"), help="default: cuda if there is one")
    parser.add_argument("--dtype", choices=("float32", "bfloat16", "float16"), default="float32")
    parser.add_argument("--quantize", choices=SCHEMES, help="with torchao")
    parser.add_argument("--fly", metavar="FILE", help="export to this file, and run that")
    parser.add_argument("--cache", type=int, default=512, help="the most tokens, prompt included")
    parser.add_argument("--tokens", type=int, default=100, help="the most tokens of an answer")
    parser.add_argument("--temperature", type=float, default=0, help="0 takes the likeliest token")
    return parser


def main() -> int:
    parser = make_parser()
    args = parser.parse_args()
    if args.tokens < 1 or not args.temperature >= 0:
        parser.error("--tokens must be at least 1, and --temperature at least 0")
    if args.device == "cuda" and not torch.cuda.is_available():
        parser.error("PyTorch finds no GPU: use --device cpu")
    try:
        tokenizer = AutoTokenizer.from_pretrained(args.model)
        model = flyback.transformers.load(args.model, dtype=getattr(torch, args.dtype))
    except (flyback.Error, OSError, ValueError) as error:
        parser.error(f"cannot load a language model from {args.model}: {error}")
    most = getattr(model.config, "max_position_embeddings", args.cache)
    if not 3 <= args.cache <= most:
        parser.error(f"--cache must be from 3 to {most} for this model")
    prompts = [encode(tokenizer, prompt) for prompt in args.prompts]
    for prompt in prompts:
        if not 1 <= len(prompt) <= args.cache:
            parser.error(f"a prompt has {len(prompt)} tokens, but --cache takes 1 to {args.cache}")

    model.to(args.device or ("cuda" if torch.cuda.is_available() else "cpu")).requires_grad_(False)
    if args.quantize:
        quantize(model, args.quantize)
    start = time.perf_counter()
    try:
        if args.fly:
            flyback.transformers.export(model, tokenizer, args.fly, context=args.cache, batch=1)
            chat = Chat(args.fly)
            chat.set_sampling(args.temperature, top_k=0, top_p=1)
        else:
            model(torch.tensor([prompts[0]], device=model.device))
    except flyback.Error as error:
        parser.error(str(error))
    print(f"[compiled in {time.perf_counter() - start:.1f} s]", file=sys.stderr)
    sampling = {"do_sample": True, "temperature": args.temperature, "top_k": 0, "top_p": 1.0}
    for text, prompt in zip(args.prompts, prompts, strict=True):
        if args.fly:
            print_reply(chat.reply([{"role": "user", "content": text}], args.tokens))
            continue
        most = min(args.tokens, args.cache + 1 - len(prompt))
        how = sampling if args.temperature > 0 else {"do_sample": False}
        print_reply(reply(model, tokenizer, prompt, max_new_tokens=most, **how))
    return 0


if __name__ == "__main__":
    with torch.no_grad():
        sys.exit(main())
