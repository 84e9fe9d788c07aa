"""The options of `torch.compile(backend="flyback", options={...})`."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import torch

from . import _native

MODES = ("default", "lite", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs")


def convolutions_use_tf32() -> bool:
    return bool(torch.backends.cudnn.conv.fp32_precision == "tf32")  # type: ignore[attr-defined]


@dataclasses.dataclass(frozen=True)
class Options:
    fallback: bool = True
    freeze: bool = False
    tune: bool = True
    thorough: bool = False
    arch: str | None = None
    # No library competes with Flyback's own kernels, so this changes nothing.
    libraries: bool = False
    observe: Callable[[str, str], None] | None = None
    choose: Callable[[list[str]], int] | None = None
    # For tests: "graph" or "schedule" runs that stage's result for the GPU `arch`, on the CPU.
    interpret: str = ""
    # These three never change a result. Tests turn them off to show that.
    overlap: bool = True
    graphs: bool = True
    reuse_memory: bool = True

    @classmethod
    def parse(cls, mode: str | None, options: Mapping[str, Any] | None) -> "Options":
        if mode is not None and mode not in MODES:
            raise ValueError(f"unknown mode {mode!r}: use one of {', '.join(MODES)}")
        known = [field.name for field in dataclasses.fields(cls)]
        for name in options or {}:
            if name not in known:
                raise ValueError(f"Flyback has no option {name!r}: it has {', '.join(known)}")
        implied: dict[str, Any] = {"thorough": (mode or "").startswith("max-autotune")}
        return cls(**implied | dict(options or {}))

    def settings(self, device: torch.device | None) -> _native.Settings:
        """With no device, the graph's own is taken."""
        cuda = device is not None and device.type == "cuda"
        products = torch.backends.cuda.matmul.fp32_precision
        settings = _native.Settings(
            device=device.type if device else "",
            arch=self.arch or "",
            ordinal=(device.index or 0) if device else 0,
            tune=self.tune,
            reuse_memory=self.reuse_memory,
            tf32=(cuda and products == "tf32", cuda and convolutions_use_tf32()),
            observe=self.observe,
        )
        settings.thorough, settings.interpret = self.thorough, self.interpret
        if self.choose:
            settings.choose = self.choose
        return settings
