"""Reports of what a call launches."""

import contextlib
import json
import os
import sys
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from . import _native

_fallbacks: ContextVar[list[str] | None] = ContextVar("fallbacks", default=None)


def as_fallback(function: Callable[..., Any], reason: str) -> Callable[..., Any]:
    """The same function, which runs in eager PyTorch. A report of a call to it gives the reason."""

    def run(*inputs: Any) -> Any:
        if (seen := _fallbacks.get()) is not None:
            seen.append(reason)
        return function(*inputs)

    return run


class Report:
    """Prints as `flyback explain` or `flyback bench` does."""

    def __init__(self, native: _native.Report) -> None:
        self._native = native

    def __repr__(self) -> str:
        return self.text()

    def text(self, folded: bool = True) -> str:
        """Unless it is `folded`, it lists every launch."""
        return self._native.text(folded)

    def json(self) -> dict[str, Any]:
        """What `--json` prints."""
        return dict(json.loads(self._native.json()))

    def write_html(self, path: str | os.PathLike[str]) -> None:
        self._native.write_html(os.fspath(path))

    def write_code(self, folder: str | os.PathLike[str]) -> None:
        self._native.write_code(os.fspath(folder))


def _report(model: Any, call: Callable[[], Any], measure: Callable[[], _native.Report]) -> Report:
    fallbacks: list[str] = []
    torch = sys.modules.get("torch")
    with torch.no_grad() if torch else contextlib.nullcontext():
        token = _fallbacks.set(fallbacks)
        try:
            call()  # A first call also packs the weights, which is no part of the report.
        finally:
            _fallbacks.reset(token)
        native = measure()
    original = getattr(model, "_orig_mod", model)
    native.title = getattr(original, "__name__", type(original).__name__)
    for reason in fallbacks:
        native.add_cost(f"a fallback to eager PyTorch: {reason}", [])
    return Report(native)


def explain(model: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Report:
    """Calls a `torch.compile`d model or a loaded program twice, and reports what it launches."""

    def call() -> Any:
        return model(*args, **kwargs)

    return _report(model, call, lambda: _native.trace(call))


def bench(model: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Report:
    """Like `explain`, but calls the model for about two seconds, and adds the times."""

    def call() -> Any:
        return model(*args, **kwargs)

    return _report(model, call, lambda: _native.bench(call, 1.0))
