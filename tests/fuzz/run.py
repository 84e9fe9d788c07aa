"""Runs the fuzzers that `make fuzz` has built. Their inputs gather in FOLDER from run to run.

python -m tests.fuzz.run FOLDER [PARSER...] [--seconds 600]

The seconds are the processor's, so a busy machine does not shorten a run.
"""

import argparse
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

PARSERS = ("archive", "formula", "graph", "manifest", "safetensors")
# A process never frees the size formulas that it has read, and a fuzzer reads millions.
LONGEST_PROCESS = 200


def processor_seconds(process):
    fields = Path(f"/proc/{process.pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def fuzz(name, folder, seconds):
    """Returns whether it ran clean."""
    log = folder / f"{name}.log"
    words = [folder / "tests" / "fuzz" / f"fuzz_{name}", folder / "inputs" / name]
    words += [f"-artifact_prefix={folder}/{name}-", "-timeout=60", "-rss_limit_mb=4096"]
    words += ["-detect_leaks=0"]  # Only at the end: each new formula would start a long search.
    with log.open("w") as stream:
        process = subprocess.Popen([*words, "-print_final_stats=1"], stderr=stream)
    used = 0
    while process.poll() is None and (used := processor_seconds(process)) < seconds:
        time.sleep(1)
    process.send_signal(signal.SIGUSR1)  # libFuzzer then ends after the input at hand.
    if process.wait() != 0:
        print(f"{name}: failed after {used:.0f} s, see {log}", flush=True)
        return False
    runs = re.findall(r"number_of_executed_units: (\d+)", log.read_text(errors="replace"))[-1]
    print(f"{name}: {int(runs):,} inputs in {used:.0f} s", flush=True)
    return True


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("parsers", nargs="*", default=PARSERS)
    parser.add_argument("--seconds", type=int, default=600)
    args = parser.parse_args()
    inputs = args.folder / "inputs"
    if not inputs.exists():
        subprocess.run([sys.executable, "-m", "tests.fuzz.seeds", inputs], check=True)
    starts = range(0, args.seconds, LONGEST_PROCESS)
    turns = [min(LONGEST_PROCESS, args.seconds - start) for start in starts]
    clean = [all(fuzz(name, args.folder, turn) for turn in turns) for name in args.parsers]
    return int(not all(clean))


if __name__ == "__main__":
    sys.exit(main())
