"""Times transformers' `generate` and `generate_batch` on accelerated models with random weights.

python -m benchmarks.generation [--only PATTERN] [--layers N]
"""

import argparse
import contextlib
import functools
import re
import time
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import flyback
import torch
from flyback._compiled import E2M1
from flyback.transformers._weights import InputQuantizer, Weight
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM, GenerationConfig
from transformers.initialization import no_init_weights

from .formats import BF16, E4M3, float8_codes, random_bytes

MODELS: dict[str, dict[str, Any]] = {
    "llama": dict(
        vocab_size=128256,
        intermediate_size=14336,
        num_key_value_heads=8,
        max_position_embeddings=8192,
    ),
    "gpt_oss": dict(num_hidden_layers=24, num_local_experts=32),
}


def random_weight(kind: str, *shape: int) -> Weight:
    *rows, k = shape
    size = 0.5 / k**0.5
    if kind == "fp8":
        return Weight((1, k), codes=float8_codes(*shape), scales=torch.full((*rows, 1), size / 4))
    codes = random_bytes(*rows, k // 2)
    if kind == "mxfp4":
        scales = torch.randint(118, 120, (*rows, k // 32), dtype=torch.uint8)
        return Weight((1, 32), True, codes=codes, scales=scales, table=torch.tensor(E2M1))
    zeros = torch.randint(7, 9, (*rows, k // 128), dtype=torch.uint8)
    return Weight((1, 128), True, codes=codes, scales=zeros.to(BF16) * size / 32, zeros=zeros)


def random_model(name: str, kind: str, layers: int | None) -> Any:
    """As checkpoints are, it is quantized but for its embedding and its head."""
    sizes = MODELS[name] | ({"num_hidden_layers": layers} if layers else {})
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        with no_init_weights():
            model = AutoModelForCausalLM.from_config(
                AutoConfig.for_model(name, **sizes), dtype=BF16
            )
        for key in list(model.state_dict()):
            weight, (path, _, own) = model.get_parameter(key), key.rpartition(".")
            module = model.get_submodule(path)
            if kind == "mxfp4" and weight.ndim == 3:
                packed = random_weight(kind, *weight.mT.shape)
                packed.is_transposed = True
                packed.attach(module, own, BF16)
            elif kind in ("int4", "fp8") and isinstance(module, nn.Linear) and "layers" in key:
                random_weight(kind, *weight.shape).attach(module, own, BF16)
                if kind == "fp8":
                    module.register_forward_pre_hook(InputQuantizer(E4M3, 448))
            else:
                weight.normal_(1 if "norm" in key else 0, 0.01)
    never = model.config.vocab_size  # A negative one would make each call log a warning.
    model.generation_config = GenerationConfig(do_sample=False, eos_token_id=never, pad_token_id=0)
    return flyback.transformers.accelerate(model.eval(), {"fallback": False})


def seconds(work: Callable[[], Any]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


@contextlib.contextmanager
def waits_timed() -> Iterator[list[float]]:
    waits: list[float] = []

    def timed(kind: Any) -> Any:
        wait = kind.synchronize
        return mock.patch.object(
            kind, "synchronize", lambda own: waits.append(seconds(lambda: wait(own)))
        )

    with timed(torch.cuda.Event), timed(torch.cuda.Stream):
        yield waits


def one_sequence(model: Any) -> str:
    prompt = torch.randint(1000, (1, 512), device=model.device)

    def generate(count: int) -> float:
        return seconds(lambda: model.generate(prompt, max_new_tokens=count).cpu())

    warm_up, first = generate(2), min(generate(1) for _ in range(3))
    each = (min(generate(129) for _ in range(2)) - first) / 128
    return (
        f"{1e3 * each:.2f} ms a token, the first after {1e3 * first:.1f} (warm-up {warm_up:.0f} s)"
    )


def batch(prompts: int, length: int, count: int, model: Any) -> str:
    """The host's share is the time in which the scheduler does not wait for the GPU."""
    how = GenerationConfig(do_sample=False, eos_token_id=-1, max_new_tokens=count)

    def generate(new_tokens: int) -> None:
        tokens = torch.randint(1000, (prompts, length)).tolist()
        names = [manager.add_request(own, max_new_tokens=new_tokens) for own in tokens]
        for _ in names:
            while (result := manager.get_result(timeout=1)) is None:
                assert manager.is_running()
            assert result.error is None, result.error

    with model.continuous_batching_context_manager(generation_config=how) as manager:
        generate(2)
        with waits_timed() as waits:
            took = seconds(lambda: generate(count))
    rates = prompts * length / took, prompts * count / took
    host = 1 - sum(waits) / took
    return "{:,.0f} prompt and {:,.0f} new tokens/s, host {:.0%}".format(*rates, host)


LOADS: dict[str, Callable[[Any], str]] = {
    "128 x 32 + 2048": functools.partial(batch, 128, 32, 2048),
    "32 x 4096 + 32": functools.partial(batch, 32, 4096, 32),
    "1000 x 128 + 128": functools.partial(batch, 1000, 128, 128),
}
CASES: dict[tuple[str, str], dict[str, Callable[[Any], str]]] = {
    ("llama", "bf16"): {"generate": one_sequence, **LOADS},
    ("llama", "int4"): {"generate": one_sequence},
    ("llama", "fp8"): LOADS,
    ("gpt_oss", "mxfp4"): {"generate": one_sequence},
}


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="a pattern for 'MODEL FORMAT LOAD'")
    parser.add_argument("--layers", type=int, help="default: all")
    args = parser.parse_args()
    for (name, kind), loads in CASES.items():
        chosen = [load for load in loads if re.search(args.only, f"{name} {kind} {load}")]
        model = random_model(name, kind, args.layers) if chosen else None
        for load in chosen:
            print(f"| {name} | {kind} | {load} | {loads[load](model)} |", flush=True)


if __name__ == "__main__":
    main()
