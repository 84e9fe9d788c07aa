"""Chats with a file from `python -m flyback.transformers export`, without torch or transformers.

python -m flyback.chat MODEL.fly [PROMPT...]
"""

import argparse
import copy
import itertools
import json
import os
import re
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NoReturn

import jinja2.sandbox
import numpy as np
import tokenizers

from ._native import Error
from ._program import load

__all__ = ["Chat"]


def _refuse(message: str) -> NoReturn:
    raise Error(f"the chat template refuses the messages: {message}")


def _template(source: str) -> jinja2.Template:
    """With what transformers gives its templates."""
    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = lambda x, **how: json.dumps(x, **{"ensure_ascii": False} | how)
    environment.globals.update(raise_exception=_refuse, strftime_now=time.strftime)
    # Its tag that marks the answers for training changes no text.
    source = re.sub(r"(?<=%)(-?\s*)generation(?=\s*-?%)", r"\1if true", source)
    return environment.from_string(re.sub(r"(?<=%)(-?\s*)endgeneration", r"\1endif", source))


class Chat:
    """One sequence of a file's model. What its KV cache already holds is not computed again."""

    def __init__(self, path: str | os.PathLike[str], *, gpu: int = 0) -> None:
        self.program = load(path, gpu=gpu)
        if "describe" not in self.program.entries:
            raise Error(f"{path} has no tokenizer: write it with flyback.transformers")
        content = self.program["describe"]()
        self._facts = json.loads(
            bytes(content if isinstance(content, np.ndarray) else content.cpu().numpy())
        )
        self.tokenizer = tokenizers.Tokenizer.from_str(self._facts.pop("tokenizer"))
        self.context: int = self._facts["context"]
        self._cached: list[int] = []

    def copy(self) -> "Chat":
        """Another chat that goes on from here, so that a shared prompt is computed once."""
        twin = copy.copy(self)
        twin.program = self.program.copy()
        return twin

    def set_sampling(
        self, temperature: float | None = None, top_k: int | None = None, top_p: float | None = None
    ) -> None:
        """None keeps a setting. A temperature of 0 is greedy, and a `top_k` of 0 is no limit."""
        settings = np.array([temperature, top_k, top_p], np.float32)
        if (settings < 0).any() or settings[2] > 1:
            raise ValueError("temperature and top-k must be at least 0, and top-p from 0 to 1")
        self.program["set_sampling"](settings)

    def encode(self, messages: Sequence[Mapping[str, Any]]) -> list[int]:
        """Without a chat template, the messages' contents follow each other."""
        if not (source := self._facts["chat_template"]):
            return list(self.tokenizer.encode("".join(m["content"] for m in messages)).ids)
        names = self._facts["special_tokens"] | {"add_generation_prompt": True}
        text = _template(source).render(messages=messages, **names)
        return list(self.tokenizer.encode(text, add_special_tokens=False).ids)

    def generate(self, prompt: Sequence[int]) -> Iterator[int]:
        """Ends before a stop token, or when the context is full."""
        if not 1 <= len(prompt) <= self.context:
            raise Error(
                f"the prompt has {len(prompt)} tokens, but the file takes 1 to {self.context}"
            )
        start = len(os.path.commonprefix([self._cached, list(prompt[:-1])]))
        self._cached, tokens = self._cached[:start], list(prompt[start:])
        while len(self._cached) < self.context:
            entry = self.program["decode" if len(tokens) == 1 else "prefill"]
            _, drawn = entry(np.array([tokens], np.int32), np.array([len(self._cached)]))
            self._cached, tokens = self._cached + tokens, drawn.tolist()
            if tokens[0] in self._facts["stop_tokens"]:
                return
            yield tokens[0]

    def reply(self, messages: Sequence[Mapping[str, Any]], tokens: int = 512) -> Iterator[str]:
        """The answer's text in pieces, one for each token. A piece may be empty."""
        decoder = tokenizers.decoders.DecodeStream(skip_special_tokens=True)
        for token in itertools.islice(self.generate(self.encode(messages)), tokens):
            yield decoder.step(self.tokenizer, token) or ""


def print_reply(pieces: Iterator[str]) -> str:
    """Prints them as they come, and then their rate. Returns their text."""
    text, times = "", [time.perf_counter()]
    for piece in pieces:
        print(piece, end="", flush=True)
        text, times = text + piece, [*times, time.perf_counter()]
    report = f"{len(times) - 1} tokens"
    if len(times) > 1:
        report += f", the first after {times[1] - times[0]:.3f} s"
    if len(times) > 2:
        report += f", then {(len(times) - 2) / (times[-1] - times[1]):.1f} tokens per second"
    print(flush=True)
    print(f"[{report}]", file=sys.stderr)
    return text


def _typed_prompts() -> Iterator[str]:
    while True:
        try:
            yield input("> " if sys.stdin.isatty() else "")
        except EOFError:
            return


def main() -> None:
    parser = argparse.ArgumentParser("python -m flyback.chat", description=__doc__.split("\n")[0])
    parser.add_argument("model", help="MODEL.fly")
    parser.add_argument("prompts", nargs="*", help="the turns of one chat (default: read them)")
    parser.add_argument("--system", help="a system message")
    parser.add_argument("--tokens", type=int, default=512, help="the most tokens of an answer")
    parser.add_argument("--temperature", type=float, help="0 takes the likeliest token")
    parser.add_argument("--top-k", type=int)
    parser.add_argument("--top-p", type=float)
    args = parser.parse_intermixed_args()
    messages = [{"role": "system", "content": args.system}] if args.system else []
    try:
        chat = Chat(args.model)
        chat.set_sampling(args.temperature, args.top_k, args.top_p)
        for prompt in args.prompts or _typed_prompts():
            messages.append({"role": "user", "content": prompt})
            answer = print_reply(chat.reply(messages, args.tokens))
            messages.append({"role": "assistant", "content": answer})
    except (Error, OSError, ValueError) as error:
        parser.exit(2, f"flyback: {error}\n")
    except KeyboardInterrupt:
        parser.exit(130, "\n")


if __name__ == "__main__":
    main()
