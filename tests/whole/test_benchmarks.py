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


def test_the_zoos_page_shows_losses(tmp_path):
    rows = [{"name": "dlrm", "ms": 1.8356}, {"name": "flux", "ms": 3.9625}]
    lines = (json.dumps(row | {"engine": "flyback", "correct": True}) for row in rows)
    (tmp_path / "rows").write_text("\n".join(lines))
    words = ["--rows", tmp_path / "rows", "--page", tmp_path / "zoo.md", "--card", "H100"]
    subprocess.run([sys.executable, "-m", "benchmarks.zoo", *words], check=True, cwd=ROOT)
    table = (tmp_path / "zoo.md").read_text()
    assert "| `flux` | 21.25 | 15.85 | 3.9625 | 4.00 | 12.8 | yes |" in table
    assert "geometric mean is 1.41" in table
    bars = [part.get("class") for part in ElementTree.parse(tmp_path / "zoo.svg").iter()]
    assert (bars.count("own"), bars.count("loss")) == (1, 1)
