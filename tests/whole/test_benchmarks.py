"""The command that writes the docs' tables."""

import json
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

from benchmarks.workloads import MARK

ROOT = Path(__file__).parents[2]


def test_a_run_rewrites_its_part_of_a_page(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(f"Before\n{MARK}\nstale\n{MARK}\nAfter\n")
    earlier = {"name": "vit", "engine": "inductor", "variant": "bf16", "ms": 12.5}
    page.with_suffix(".json").write_text(json.dumps([earlier]))
    words = ["--names", "local_attention", "--routes", "eager", "eager:bf16", "--size", "tiny"]
    words += ["--device", "cpu", "--page", page, "--keep"]
    subprocess.run([sys.executable, "-m", "benchmarks.workloads", *words], check=True, cwd=ROOT)

    kept, measured = json.loads(page.with_suffix(".json").read_text())
    before, section, after = page.read_text().split(MARK)
    assert (kept, before, after) == (earlier, "Before\n", "\nAfter\n")
    assert "| `vit` | inductor on bf16 | 12.5 |" in section
    assert f"| `local_attention` | eager | {measured['ms']:g} |" in section
    assert measured["device"] in section and f"torch {measured['torch']}" in section
    assert (
        f"{measured['ms']:g} ms" in ElementTree.parse(page.with_suffix(".svg")).getroot().itertext()
    )
