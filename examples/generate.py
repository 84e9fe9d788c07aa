"""Streams text from a language model that Flyback has compiled, and prints its tokens per second.

python examples/generate.py [PROMPT...] [--model NAME_OR_FOLDER] [--quantize int8] [--fly FILE]
"""

import argparse
import dataclasses
import sys
import time
from collections.abc import Callable, Container, Iterator

import flyback
import torch
from torch import Tensor
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    PreTrainedModel,
    PreTrainedTokenizerBase,
    TextStreamer,
)
from transformers.integrations.executorch import TorchExportableModuleWithStaticCache

Step = Callable[[Tensor, Tensor], Tensor]
SCHEMES = ("int8", "int8-dynamic", "8da4w")


class Decoder(torch.nn.Module):
    """A model with transformers' static cache. It takes tokens and the place of the first in the
    cache, and returns the logits of the token that follows them.
    """

    def __init__(self, model: PreTrainedModel, slots: int) -> None:
        super().__init__()
        model.generation_config.update(use_cache=True, cache_implementation="static")
        model.get_output_embeddings().register_forward_pre_hook(lambda _, rows: rows[0][:, -1:])
        self.cached = TorchExportableModuleWithStaticCache(model, 1, slots, model.device)
        self.slots, self.device = slots, model.device

    def forward(self, tokens: Tensor, start: Tensor) -> Tensor:
        logits: Tensor = self.cached(input_ids=tokens, cache_position=start)
        return logits[0, -1].float()

    def arguments(self, tokens: list[int], start: int) -> tuple[Tensor, Tensor]:
        return torch.tensor([tokens], device=self.device), torch.tensor([start], device=self.device)


@dataclasses.dataclass
class Engine:
    """`prefill` takes from two tokens to as many as the cache holds, and `decode` takes one."""

    decoder: Decoder
    prefill: Step
    decode: Step

    def generate(
        self, prompt: list[int], limit: int, stops: Container[int] = (), temperature: float = 0
    ) -> Iterator[int]:
        """Ends at one of `stops`, after `limit` tokens, or when the cache is full."""
        tokens, start = prompt, 0
        for _ in range(min(limit, self.decoder.slots + 1 - len(prompt))):
            step = self.decode if len(tokens) == 1 else self.prefill
            logits = step(*self.decoder.arguments(tokens, start))
            if temperature > 0:
                token = int((logits / temperature).softmax(-1).multinomial(1))
            else:
                token = int(logits.argmax())
            if token in stops:
                return
            yield token
            tokens, start = [token], start + len(tokens)


def compile_in_place(decoder: Decoder) -> Engine:
    """Two graphs, which both read the module's own weights."""
    fast = torch.compile(
        decoder, backend="flyback", fullgraph=True, dynamic=False, options={"fallback": False}
    )

    def prefill(tokens: Tensor, start: Tensor) -> Tensor:
        torch._dynamo.mark_dynamic(tokens, 1, min=2, max=decoder.slots)
        logits: Tensor = fast(tokens, start)
        return logits

    return Engine(decoder, prefill, fast)


def compile_to_file(decoder: Decoder, path: str) -> Engine:
    """Two entry points of one file, which share its weights and its cache."""
    length = torch.export.Dim("length", max=decoder.slots)
    examples = {
        "prefill": flyback.Example(
            decoder.arguments([0] * min(32, decoder.slots), 0), dynamic_shapes=({1: length}, None)
        ),
        "decode": flyback.Example(decoder.arguments([0], 0)),
    }
    flyback.export(decoder, examples, path)
    program = flyback.load(path)
    return Engine(decoder, program["prefill"], program["decode"])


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


def stream(tokens: Iterator[int], tokenizer: PreTrainedTokenizerBase) -> None:
    streamer, times = TextStreamer(tokenizer, skip_special_tokens=True), [time.perf_counter()]
    for token in tokens:
        streamer.put(torch.tensor([token]))
        times.append(time.perf_counter())
    streamer.end()
    report = f"{len(times) - 1} tokens"
    if len(times) > 1:
        report += f", the first after {times[1] - times[0]:.3f} s"
    if len(times) > 2:
        report += f", then {(len(times) - 2) / (times[-1] - times[1]):.1f} tokens per second"
    print(f"[{report}]", file=sys.stderr)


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
        model = AutoModelForCausalLM.from_pretrained(args.model, dtype=getattr(torch, args.dtype))
    except (OSError, ValueError) as error:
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
    ends = model.generation_config.eos_token_id
    decoder, start = Decoder(model, args.cache), time.perf_counter()
    try:
        engine = compile_to_file(decoder, args.fly) if args.fly else compile_in_place(decoder)
    except flyback.Error as error:
        parser.error(str(error))
    list(engine.generate([0] * min(32, args.cache - 1), limit=2))  # Runs both graphs once.
    print(f"[compiled in {time.perf_counter() - start:.1f} s]", file=sys.stderr)
    for prompt in prompts:
        stops = ends if isinstance(ends, list) else [ends]
        stream(engine.generate(prompt, args.tokens, stops, args.temperature), tokenizer)
    return 0


if __name__ == "__main__":
    with torch.no_grad():
        sys.exit(main())
