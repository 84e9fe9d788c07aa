"""Guards of Flyback's own, which Dynamo checks at each call beside its own."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch._dynamo.guards import _get_closure_vars
from torch._dynamo.source import GlobalStateSource
from torch._guards import Guard, Source


def add_guard(holds: Callable[..., bool], sources: Iterable[Source], reason: str) -> None:
    """Dynamo traces again when `holds`, given the values of the sources, is false."""
    call = f"holds({', '.join(source.name for source in sources)})"
    scope = _get_closure_vars() | {"holds": holds}

    def install(builder: Any, _: Guard) -> None:
        builder.add_python_lambda_leaf_guard_to_root([call], [reason], scope)

    guards = torch._guards.TracingContext.get().guards_context.dynamo_guards
    guards.add(GlobalStateSource().make_guard(install))
