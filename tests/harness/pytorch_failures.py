"""The failures of PyTorch's own that the sweeps excuse. Any other counts as a fault."""

import re
from typing import NamedTuple


class Pinned(NamedTuple):
    """Each field is a regular expression that must be found."""

    error: str  # What PyTorch raised, or how its own run of the graph differs from eager.
    subject: str = ""  # The random program's source, or the OpInfo entry's name.
    route: str = ""


# By their causes.
PINNED = {
    "the function computes no tensor": Pinned("the graph is empty"),
    "a write through unfold zeroes the gaps": Pinned("cannot compile a write through aten.unfold"),
    "a write to a 0-d float64 input can be lost": Pinned(
        "cannot compile a write to .* 0-d float64"
    ),
    "a shift of bools is not traced": Pinned(r"rshift: Expected .* integral dtype. Got torch.bool"),
    "a .pt2 file cannot hold abs, ceil or round of a size": Pinned(
        r"Failed serializing .*target=(operator.abs|math.ceil|builtins.round)]", route="pt2"
    ),
    "a .pt2 file cannot hold a literal in a branch": Pinned(
        "Failed serializing node cond", r"torch\.tensor\(", "pt2"
    ),
    "a .pt2 file has no record of a test for a size of 0 or 1": Pinned(
        "Tensor-likes are not", r"if \w+\.shape\[-?\d\] (== [01]|> 1) |if \(min\(", "pt2"
    ),
    "an export cannot solve its own guards": Pinned(
        "Expected an equality constraint|Expected op to be '=='|exponent must be non-negative"
        r"|too many values to unpack \(expected 3\)|Cannot create Dim with inconsistent min",
        route="pt2|export",
    ),
    "a trace overlooks that a pad which adds nothing keeps the strides": Pinned(
        "^AssertionError: strides", r"F\.pad\(\w+, \((-|0, ).*shape"
    ),
    "cond cannot return a size that is a formula": Pinned(
        "cond's output stride is not a simple accumulative multiplication", r"cond\("
    ),
    "a roll by a formula of sizes is not traced": Pinned(r"roll.*Invalid ranges", r"\.roll\("),
    "an export takes the least of 1 and a size to be 1": Pinned(
        r"length \(1\) exceeds dimension size \(0\)", r"\.narrow\(.*min\(", "export"
    ),
    "a split of no elements is not traced": Pinned(
        "list assignment index out of range", r"\.split\("
    ),
    "a bool from the data cannot be traced": Pinned(
        r"aten\.(equal|allclose)\.default|Could not guard on data-dependent",
        r"^(equal|allclose|cov|corrcoef|(nan)?quantile|nn.functional.gaussian_nll_loss)$",
    ),
    "a size from the data cannot be traced": Pinned(
        r"aten\.(linalg_lstsq|_ctc_loss)|Pending unbacked symbols",
        r"^(linalg.lstsq|nn.functional.ctc_loss|combinations|narrow)",
    ),
    "a number of classes or of parts from the data cannot be traced": Pinned(
        "Could not extract specialized integer", "^(nn.functional.one_hot|tensor_split)$"
    ),
    "masked_select's bound ignores broadcasting": Pinned(r"u0 <= \d+", "^masked_select$"),
    "an export needs a tensor": Pinned("not enough values to unpack", "^broadcast_shapes$", "pt2"),
    "Dynamo does not trace resizing": Pinned("Dynamo .*resize", "^resize", "compile"),
    "sparse tensors cannot be traced": Pinned("(?i)sparse", "sparse"),
    "the jiterator needs a GPU": Pinned("Jiterator is only supported on CUDA", "^jiterator"),
    "a .pt2 file cannot hold uint64": Pinned("Failed serializing", "^hash_tensor$", "pt2"),
}


def cause_of(error: str, subject: str, route: str) -> str | None:
    found = (error, subject, route)
    return next((cause for cause, pin in PINNED.items() if all(map(re.search, pin, found))), None)
