"""Builds a model around a checkpoint's quantized weights, one layer at a time."""

import collections
import contextlib
import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import huggingface_hub
import safetensors
import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from transformers import AutoConfig, AutoModelForCausalLM, GenerationConfig
from transformers.pytorch_utils import Conv1D

from .._native import Error, Unsupported
from ._checkpoints import READERS, Quantized
from ._gguf import read_gguf
from ._weights import Weight, of_experts

HUB_ARGUMENTS = "revision", "token", "cache_dir", "local_files_only", "force_download"
Parts = Iterator[tuple[str, Tensor | Quantized]]
"""By the names of the model's parameters."""

EXPERT = re.compile(r"(.*\.experts)\.(\d+)\.(gate|up|down)_proj\.weight")
OLD_NAMES = {
    ".block_sparse_moe.": ".mlp.",
    ".w1.": ".gate_proj.",
    ".w3.": ".up_proj.",
    ".w2.": ".down_proj.",
}


def _folder(name: str, patterns: list[str], hub: dict[str, Any]) -> Path:
    if Path(name).is_dir():
        return Path(name)
    return Path(huggingface_hub.snapshot_download(name, allow_patterns=patterns, **hub))


def _read_safetensors(folder: Path, config: dict[str, Any], device: Any) -> Parts:
    index, files = folder / "model.safetensors.index.json", sorted(folder.glob("*.safetensors"))
    if index.exists():
        files = [
            folder / name for name in set(json.loads(index.read_text())["weight_map"].values())
        ]
    if not files:
        raise Error(f"{folder} has no safetensors file")
    layers: dict[str, dict[str, tuple[Path, str]]] = collections.defaultdict(dict)
    for file in files:
        with safetensors.safe_open(file, "pt") as opened:
            for key in opened.keys():  # noqa: SIM118
                # MXFP4 has "gate_up_proj_blocks", and bitsandbytes "q_proj.weight.absmax".
                spelled = re.sub(r"_proj_(blocks|scales)$", r"_proj.\1", key)
                layer, part = re.split(r"\.(?=weight\.|[^.]*$)", spelled, maxsplit=1)
                layers[layer][part] = file, key
    for layer, places in layers.items():
        tensors = {}
        for part, (file, key) in places.items():
            with safetensors.safe_open(file, "pt") as opened:
                tensors[part] = opened.get_tensor(key).to(device, copy=True)
        try:
            quantized = READERS[config["quant_method"]](config, layer, tensors)
        except KeyError as error:
            raise Error(f"the checkpoint lacks {error} for {layer}") from None
        if quantized:
            yield layer if "blocks" in places else f"{layer}.weight", quantized
        yield from ((f"{layer}.{part}", tensor) for part, tensor in tensors.items())


def _with_experts_stacked(parts: Parts, model: nn.Module) -> Parts:
    """A checkpoint has a layer for each expert, and the model one tensor for all."""
    own = set(model.state_dict())
    waiting: dict[str, dict[tuple[int, str], Any]] = collections.defaultdict(dict)
    for key, part in parts:
        if key not in own:
            key = re.sub("|".join(map(re.escape, OLD_NAMES)), lambda old: OLD_NAMES[old[0]], key)
        if key in own or not (found := EXPERT.fullmatch(key)):
            yield key, part
            continue
        stack, held = found[1], waiting[found[1]]
        held[int(found[2]), found[3]] = part.weight if isinstance(part, Quantized) else part
        count = len(model.get_parameter(f"{stack}.down_proj"))
        if len(held) < 3 * count:
            continue
        for kinds in ("gate", "up"), ("down",):
            experts = [[held.pop((i, kind)) for kind in kinds] for i in range(count)]
            name = f"{stack}.{'_'.join(kinds)}_proj"
            if isinstance(experts[0][0], Weight):
                yield name, Quantized(of_experts(experts))
            else:
                yield name, torch.stack([torch.cat(weights) for weights in experts])


def _without_weights(config: Any, **how: Any) -> Any:
    """Parameters are on the meta device. Buffers that no checkpoint holds get their values."""

    def on_meta(_: nn.Module, __: str, parameter: nn.Parameter) -> Any:
        return parameter if parameter.is_meta else nn.Parameter(parameter.to("meta"), False)

    with register_module_parameter_registration_hook(on_meta):
        return AutoModelForCausalLM.from_config(config, **how)


def _check_shape(key: str, shape: Sequence[int], wanted: Tensor) -> None:
    if tuple(shape) != wanted.shape:
        raise Error(f"the checkpoint's {key} is {list(shape)}, not {list(wanted.shape)}")


def _attach(model: Any, key: str, quantized: Quantized, dtype: torch.dtype) -> None:
    path, _, name = key.rpartition(".")
    module, weight = model.get_submodule(path), quantized.weight
    weight.is_transposed = isinstance(module, Conv1D) or getattr(module, "is_transposed", False)
    _check_shape(key, weight.shape, getattr(module, name))
    if not weight.is_whole():
        scales, block = list(weight.scales.shape), list(weight.block)
        raise Error(f"the checkpoint's {key} has scales of {scales} for blocks of {block}")
    weight.attach(module, name, dtype)
    if quantized.inputs:
        module.register_buffer("input_scale", quantized.input_scale)
        module.register_forward_pre_hook(quantized.inputs)


def _fill(model: Any, parts: Parts) -> None:
    """A parameter that the checkpoint lacks takes what one that is tied to it gets."""
    parameters, dtype = dict(model.named_parameters(remove_duplicate=False)), model.dtype
    wanted = parameters | dict(model.named_buffers())
    found: dict[str, Tensor | Quantized] = {}
    for key, part in parts:
        if key in wanted and isinstance(part, Tensor):
            _check_shape(key, part.shape, wanted[key])
            part = part.to(wanted[key].dtype)
            found[key] = nn.Parameter(part, requires_grad=False) if key in parameters else part
        elif key in wanted:
            found[key] = part
    tied = {wanted[key]: part for key, part in found.items()}
    for key, old in parameters.items():
        if old not in tied:
            raise Error(f"the checkpoint lacks {key}")
        found.setdefault(key, tied[old])
    for key, part in found.items():
        if isinstance(part, Quantized):
            _attach(model, key, part, dtype)
        else:
            path, _, name = key.rpartition(".")
            setattr(model.get_submodule(path), name, part)


def _one_device(device_map: Any) -> torch.device:
    if isinstance(device_map, dict):
        if len(set(device_map.values())) > 1:
            raise Unsupported("a quantized model is loaded onto one device")
        device_map = next(iter(device_map.values()))
    if device_map in ("auto", "balanced", "sequential"):
        device_map = "cuda" if torch.cuda.is_available() else "cpu"
    return torch.device(torch.get_default_device() if device_map is None else device_map)


def load_model(name: str, **kwargs: Any) -> Any:
    if name.endswith(".gguf") and Path(name).is_file():
        name, kwargs["gguf_file"] = str(Path(name).parent), Path(name).name
    hub = {key: kwargs[key] for key in HUB_ARGUMENTS if key in kwargs}
    gguf_file, subfolder = kwargs.get("gguf_file"), kwargs.get("subfolder", "")
    how = {key: value for key, value in kwargs.items() if key not in ("dtype", "torch_dtype")}
    config = AutoConfig.from_pretrained(name, **how)
    quantization: Any = None if gguf_file else getattr(config, "quantization_config", None)
    method = quantization and quantization.get("quant_method", "bitsandbytes")
    if not gguf_file and method in (None, "torchao"):
        return AutoModelForCausalLM.from_pretrained(name, **kwargs)
    if not gguf_file and method not in READERS:
        raise Unsupported(
            f"the quantization {method!r} is not supported (only {', '.join(READERS)})"
        )
    if kwargs.get("tp_plan"):
        raise Unsupported("a quantized model is loaded onto one device")

    device = _one_device(kwargs.get("device_map"))
    dtype = kwargs.get("dtype") or kwargs.get("torch_dtype")
    if dtype in (None, "auto"):
        dtype = torch.bfloat16 if gguf_file or not config.dtype else config.dtype
    vars(config).pop("quantization_config", None)
    passed = "attn_implementation", "experts_implementation", "trust_remote_code"
    chosen = {key: kwargs[key] for key in passed if kwargs.get(key)}
    model = _without_weights(config, dtype=dtype, **chosen)
    folder = (
        _folder(name, [gguf_file] if gguf_file else ["*.safetensors", "*.json"], hub) / subfolder
    )
    try:
        if gguf_file:
            _fill(model, read_gguf(str(folder / gguf_file), model, device))
        else:
            parts = _read_safetensors(folder, {**quantization, "quant_method": method}, device)
            _fill(model, _with_experts_stacked(parts, model))
    except Unsupported as error:
        raise Unsupported(f"cannot load this {method or 'GGUF'} checkpoint: {error}") from None
    with contextlib.suppress(OSError):
        model.generation_config = GenerationConfig.from_pretrained(folder)
    return model.to(device).eval()
