"""Builds programs against the installed runtime, as someone outside the checkout would."""

import shutil
import subprocess
from pathlib import Path

from .support import PROGRAM

ROOT = Path(__file__).parents[2]
PREFIX = Path(PROGRAM).parent.parent


def output_of(*words, **how):
    done = subprocess.run(list(map(str, words)), capture_output=True, text=True, check=False, **how)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def build_project(project, folder, *flags, prefix=PREFIX):
    """Returns the folder of its programs."""
    shutil.copytree(ROOT / project, folder / "source")
    how = ["-G", "Ninja", f"-DCMAKE_PREFIX_PATH={prefix}", *flags]
    output_of("cmake", "-S", folder / "source", "-B", folder / "build", *how)
    output_of("cmake", "--build", folder / "build")
    return folder / "build"
