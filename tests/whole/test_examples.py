import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def test_classify_finds_the_rocket():
    pytest.importorskip("torchao")
    done = subprocess.run(
        [sys.executable, "examples/classify.py"],
        cwd=ROOT,
        capture_output=True,
        text=True,
        check=False,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert "missile" in done.stdout.split("flyback:")[1].splitlines()[1]
