"""Measures the four workloads beside PyTorch's routes, and writes a table and a chart.

    python -m benchmarks.workloads --routes eager inductor:bf16 flyback --page build/results.md

A route is an engine of `workloads.measure`, and optionally a variant of the workloads after a
colon. The table replaces what stands between the page's two `<!-- workloads -->` lines. The chart
and every measured row go beside the page, as PAGE.svg and PAGE.json.
"""

import argparse
import datetime
import importlib
import json
import os
import re
import subprocess
import sys
from pathlib import Path
from typing import Any

import flyback
import torch

from workloads import NAMES, SIZES
from workloads.measure import ENGINES

from .chart import Bar, bar_chart

Row = dict[str, Any]
MARK = "<!-- workloads -->"
METHOD = (
    "Each figure is the median of 7 bursts of back-to-back calls, host time included, in a process"
    " of its own. The first call starts with empty caches. A result is correct if it is at most 1.5"
    " times as far from the same model in float32 as eager's is."
)


def device_name(device: str) -> str:
    if device == "cuda":
        return torch.cuda.get_device_name()
    models = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    name, threads = models[0] if models else os.uname().machine, torch.get_num_threads()
    level = torch.backends.cpu.get_cpu_capability()
    return f"{name} ({level}), {threads} thread{'s' * (threads > 1)}"


def route(text: str) -> tuple[str, str]:
    engine, _, variant = text.partition(":")
    if engine not in ENGINES:
        raise argparse.ArgumentTypeError(f"no engine {engine!r}: use one of {', '.join(ENGINES)}")
    if variant and not any(has_variant(name, variant) for name in NAMES):
        raise argparse.ArgumentTypeError(f"no workload has the variant {variant!r}")
    return engine, variant or "reference"


def has_variant(name: str, variant: str) -> bool:
    module = importlib.import_module(f"workloads.{name}")
    return variant in getattr(module, "VARIANTS", ["reference"])


def measure(case: Row, timeout: float) -> Row:
    options = [f"--{key}={case[key]}" for key in ("engine", "variant", "size", "device")]
    command = [sys.executable, "-m", "workloads.measure", case["name"], *options]
    try:
        done = subprocess.run(command, stdout=subprocess.PIPE, timeout=timeout, check=False)
        row = json.loads(done.stdout.splitlines()[-1]) if done.stdout else {"failure": "crashed"}
    except subprocess.TimeoutExpired:
        row = {"failure": f"not done in {timeout:g} s"}
    setting = {"torch": torch.__version__, "flyback": flyback.__version__}
    setting |= {"device": device_name(case["device"]), "date": str(datetime.date.today())}
    return case | row | setting


def route_of(row: Row) -> str:
    return str(row["engine"] + ("" if row["variant"] == "reference" else f" on {row['variant']}"))


def table(rows: list[Row]) -> str:
    def cells(row: Row) -> list[str]:
        own = [
            r for r in rows if (r["name"], route_of(r)) == (row["name"], "flyback") and "ms" in r
        ]
        verdict = {True: "yes", False: "no", None: "not judged"}[row.get("correct")]
        return [
            f"`{row['name']}`",
            route_of(row),
            f"{row['ms']:g}" if "ms" in row else row["failure"],
            f"{row['ms'] / own[0]['ms']:.2f}" if own and "ms" in row else "",
            *(f"{row[key]:g}" if key in row else "" for key in extras),
            verdict if "ms" in row else "",
        ]

    names = {"first_call_s": "first call, s", "kernels": "launches", "held_gib": "GiB"}
    extras = [key for key in names if any(key in row for row in rows)]
    heading = ["workload", "route", "ms", "times Flyback's", *(names[key] for key in extras)]
    heading.append("correct")
    lines = [heading, ["---"] * len(heading), *map(cells, rows)]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def setting_of(rows: list[Row]) -> str:
    def each(key: str) -> str:
        return " and ".join(dict.fromkeys(row[key] for row in rows if key in row))

    return (
        f"{each('device')}; size {each('size')}; torch {each('torch')}; Flyback {each('flyback')}"
    )


def replace_section(page: Path, mark: str, section: str) -> None:
    """Puts it between the page's two marks, or with new marks at its end."""
    before, *rest = page.read_text().split(mark, 2) if page.exists() else [""]
    after = rest[1] if len(rest) == 2 else "".join(rest) + "\n"
    page.write_text(f"{before}{mark}\n{section}{mark}{after}")


def write_page(page: Path, rows: list[Row]) -> None:
    groups = {
        name: [
            Bar(route_of(row), row["ms"], row["engine"].startswith("flyback"))
            for row in rows
            if row["name"] == name and "ms" in row
        ]
        for name in NAMES
    }
    chart = page.with_suffix(".svg")
    page.parent.mkdir(parents=True, exist_ok=True)
    page.with_suffix(".json").write_text(json.dumps(rows, indent=1) + "\n")
    chart.write_text(bar_chart(groups, f"Time a call. {setting_of(rows)}"))
    section = f"{setting_of(rows)}.\n{METHOD}\n\n![Time a call]({chart.name})\n\n{table(rows)}"
    replace_section(page, MARK, section)


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    device = "cuda" if torch.cuda.is_available() else "cpu"
    parser.add_argument("--names", nargs="*", default=NAMES, choices=NAMES)
    parser.add_argument(
        "--routes", nargs="+", type=route, default=[route("eager"), route("flyback")]
    )
    parser.add_argument("--device", choices=("cpu", "cuda"), default=device)
    parser.add_argument("--size", choices=SIZES, help="default: full on a GPU, small on a CPU")
    parser.add_argument("--page", type=Path, default=Path("build/workloads.md"))
    parser.add_argument("--keep", action="store_true", help="keep the page's other rows")
    parser.add_argument("--timeout", type=float, default=900, help="seconds for each measurement")
    args = parser.parse_args()

    saved = args.page.with_suffix(".json")
    kept = json.loads(saved.read_text()) if args.keep and saved.exists() else []
    size = args.size or ("full" if args.device == "cuda" else "small")
    measured = []
    for name in args.names:
        for engine, variant in args.routes:
            if has_variant(name, variant):
                print(f"Measuring {name} with {engine} on {variant}", file=sys.stderr, flush=True)
                case = {"name": name, "engine": engine, "variant": variant}
                measured.append(measure(case | {"size": size, "device": args.device}, args.timeout))
    latest = {(row["name"], route_of(row)): row for row in kept + measured}
    rows = sorted(latest.values(), key=lambda row: NAMES.index(row["name"]))
    write_page(args.page, rows)
    print(f"{setting_of(rows)}\n\n{table(rows)}")
    own = [row for row in measured if row["engine"].startswith("flyback")]
    return 0 if all(row.get("correct", "ms" in row) for row in own) else 1


if __name__ == "__main__":
    sys.exit(main())
