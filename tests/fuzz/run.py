"""Runs the fuzzers that `make fuzz` has built. Their inputs gather in FOLDER from run to run.

python -m tests.fuzz.run FOLDER [PARSER...] [--seconds 600]
"""

import argparse
import subprocess
import sys
from pathlib import Path

PARSERS = ("archive", "formula", "graph", "manifest", "safetensors")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("parsers", nargs="*", default=PARSERS)
    parser.add_argument("--seconds", type=int, default=600)
    args = parser.parse_args()
    inputs = args.folder / "inputs"
    if not inputs.exists():
        subprocess.run([sys.executable, "-m", "tests.fuzz.seeds", inputs], check=True)
    failed = False
    for name in args.parsers:
        log = args.folder / f"{name}.log"
        with log.open("w") as stream:
            status = subprocess.call(
                [
                    args.folder / "tests" / "fuzz" / f"fuzz_{name}",
                    f"-max_total_time={args.seconds}",
                    f"-artifact_prefix={args.folder}/{name}-",
                    "-timeout=60",
                    "-rss_limit_mb=4096",
                    inputs / name,
                ],
                stderr=stream,
            )
        last = log.read_text(errors="replace").splitlines()[-1]
        print(f"{name}: {last if status == 0 else f'failed, see {log}'}", flush=True)
        failed |= status != 0
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
