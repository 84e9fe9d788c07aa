"""What `flyback.export` traces for one entry point."""

import dataclasses
from collections.abc import Mapping
from typing import Any


@dataclasses.dataclass(frozen=True)
class Example:
    """A call of the model. `args`, `kwargs` and `dynamic_shapes` are as for `torch.export.export`,
    and `method` names the module's method that takes them.
    """

    args: tuple[Any, ...]
    kwargs: Mapping[str, Any] | None = None
    dynamic_shapes: Any = None
    method: str = "forward"
