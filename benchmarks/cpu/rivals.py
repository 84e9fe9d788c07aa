"""What a CPU user would pick instead: ONNX Runtime and llama.cpp. All weights are random."""

import functools
import importlib.util
import json
import os
import shutil
import statistics
import subprocess
from typing import Any

import flyback
import numpy as np
import torch
from torch import Tensor, nn

from workloads import build, llama

from .timing import Table, Time, compiled, in_turns

BERT_TOKENS, PROMPT_TOKENS = 128, 512


class Bert(nn.Module):
    def __init__(self) -> None:
        from transformers import BertConfig, BertModel

        super().__init__()
        self.bert = BertModel(BertConfig(attn_implementation="eager"), add_pooling_layer=False)

    def forward(self, tokens: Tensor) -> Any:
        return self.bert(tokens)[0]


def onnx_runs(model: nn.Module, x: Tensor, kind: str, folder: str) -> dict[str, dict[str, Any]]:
    """For each precision, the model as exported and as the transformer optimizer leaves it."""
    import onnx
    import onnxruntime
    from onnxruntime.quantization import quantize_dynamic
    from onnxruntime.transformers.optimizer import optimize_model

    paths = {name: os.path.join(folder, f"{name}.onnx") for name in ("plain", "optimized")}
    torch.onnx.export(
        model, (x,), paths["plain"], input_names=["x"], opset_version=17, dynamo=False
    )
    optimize_model(paths["plain"], kind, 12, 768).save_model_to_file(paths["optimized"])
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    runs: dict[str, dict[str, Any]] = {"float32": {}, "int8": {}}
    for name, path in paths.items():
        quantize_dynamic(
            path,
            f"{path}.int8",
            op_types_to_quantize=["MatMul", "Gemm", "Attention"],
            extra_options={"DefaultTensorType": onnx.TensorProto.FLOAT},
        )
        for precision, file in (("float32", path), ("int8", f"{path}.int8")):
            session = onnxruntime.InferenceSession(file, options, ["CPUExecutionProvider"])
            runs[precision][name] = functools.partial(session.run, None, {"x": x.numpy()})
    return runs


def add_row(table: Table, model: str, rival: str, theirs: Time, ours: Time) -> None:
    table.row(model, rival, theirs, ours, f"{theirs.median / ours.median:.2f}")


def beside_onnx_runtime(table: Table, folder: str) -> None:
    import onnxruntime
    from torchao.quantization import Int8DynamicActivationInt8WeightConfig, quantize_

    def compare(name: str, runs: dict[str, Any], model: nn.Module, x: Tensor) -> None:
        torch.compiler.reset()
        ours = functools.partial(compiled(model), x)
        ours()
        times = in_turns(runs | {"ours": ours}, rounds=5, burst=0.5, rest=0.1)
        own = times.pop("ours")
        add_row(table, name, f"ONNX Runtime {onnxruntime.__version__}", min(times.values()), own)

    model, ((image,), *_) = build("vit", "small", variant="bf16")
    runs = onnx_runs(model.float(), image.float(), "vit", folder)
    compare("`vit`, float32", runs["float32"], model, image.float())
    compare("`vit`, int8", runs["int8"], build("vit", "small")[0], image)

    model, tokens = Bert().eval(), torch.randint(1000, (1, BERT_TOKENS))
    runs = onnx_runs(model, tokens, "bert", folder)
    bert: Any = model.bert
    bert.set_attn_implementation("sdpa")
    compare("BERT-base, float32", runs["float32"], model, tokens)
    quantize_(model, Int8DynamicActivationInt8WeightConfig(version=2))
    compare("BERT-base, int8", runs["int8"], model, tokens)


def write_gguf(path: str, shape: llama.Shape) -> None:
    """A model of these shapes, with all its matrices in Q4_0."""
    import gguf

    width, kv_width = shape.heads * shape.head_width, shape.kv_heads * shape.head_width
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_context_length(shape.context)
    writer.add_embedding_length(width)
    writer.add_block_count(shape.depth)
    writer.add_feed_forward_length(shape.hidden)
    writer.add_head_count(shape.heads)
    writer.add_head_count_kv(shape.kv_heads)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_vocab_size(shape.vocabulary)
    writer.add_tokenizer_model("no_vocab")
    matrices = {"token_embd": (shape.vocabulary, width), "output": (shape.vocabulary, width)}
    norms = ["output_norm"]
    for layer in range(shape.depth):
        norms += [f"blk.{layer}.attn_norm", f"blk.{layer}.ffn_norm"]
        for names, size in (
            (("attn_q", "attn_output"), (width, width)),
            (("attn_k", "attn_v"), (kv_width, width)),
            (("ffn_gate", "ffn_up"), (shape.hidden, width)),
            (("ffn_down",), (width, shape.hidden)),
        ):
            matrices |= {f"blk.{layer}.{name}": size for name in names}
    for name in norms:
        writer.add_tensor(f"{name}.weight", np.ones(width, np.float32))
    for name, (rows, columns) in matrices.items():
        # A block is a float16 scale and 32 codes.
        blocks = np.random.default_rng(0).integers(
            256, size=(rows, columns // 32, 18), dtype=np.uint8
        )
        blocks[..., :2] = np.array([0.2 / columns**0.5], np.float16).view(np.uint8)
        kind = gguf.GGMLQuantizationType.Q4_0
        writer.add_tensor(f"{name}.weight", blocks.reshape(rows, -1), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def beside_llama_cpp(table: Table, folder: str) -> None:
    """Both decode with half their context filled. llama.cpp gets its faster attention."""
    shape, path = llama.SIZES["small"], os.path.join(folder, "llama.gguf")
    write_gguf(path, shape)
    model, calls = build("llama", "small")
    fast = functools.partial(compiled(model), *calls[0])
    fast()
    tokens = 8
    words = ["llama-bench", "-m", path, "-t", torch.get_num_threads(), "-d", shape.context // 2]
    words += ["-p", 0, "-n", tokens, "-r", 8, "-o", "json"]
    theirs, ours = [], []
    for flash_attention in (0, 1):
        ours.append(in_turns({"": fast}, rounds=1, burst=1)[""])
        command = [*map(str, words), "-fa", str(flash_attention)]
        (result,) = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
        times = [nanoseconds / tokens / 1e6 for nanoseconds in result["samples_ns"]]
        theirs.append(Time(statistics.median(times), min(times)))
    add_row(table, "`llama`, 4-bit", f"llama.cpp {result['build_commit']}", min(theirs), min(ours))


def prompt_beside_llama_cpp(table: Table, folder: str) -> None:
    """Flyback loads the same file, and gives the logits of the last token, as llama.cpp does."""
    path, tokens = os.path.join(folder, "llama.gguf"), torch.randint(1000, (1, PROMPT_TOKENS))
    fast = functools.partial(flyback.transformers.load(path), tokens, logits_to_keep=1)
    fast()
    words = ["llama-bench", "-m", path, "-t", torch.get_num_threads(), "-p", PROMPT_TOKENS]
    words += ["-n", 0, "-r", 3, "-fa", "0,1", "-o", "json"]
    results = json.loads(subprocess.check_output(list(map(str, words)), stderr=subprocess.DEVNULL))
    samples = ([nanoseconds / 1e6 for nanoseconds in own["samples_ns"]] for own in results)
    theirs = min(Time(statistics.median(times), min(times)) for times in samples)
    name, rival = f"a prompt of {PROMPT_TOKENS}, Q4_0", f"llama.cpp {results[0]['build_commit']}"
    add_row(table, name, rival, theirs, in_turns({"": fast}, rounds=3)[""])


def report(folder: str) -> Table:
    def has(*modules: str) -> bool:
        return all(map(importlib.util.find_spec, modules))

    table = Table("model", "rival", "its ms: median (least)", "Flyback's", "times as fast")
    if has("onnx", "onnxruntime"):
        beside_onnx_runtime(table, folder)
    else:
        table.row("`vit` and BERT", "not measured: pip install onnx onnxruntime", "", "", "")
    if has("gguf") and shutil.which("llama-bench"):
        beside_llama_cpp(table, folder)
        prompt_beside_llama_cpp(table, folder)
    else:
        table.row("`llama`", "not measured: needs gguf and llama-bench", "", "", "")
    return table
