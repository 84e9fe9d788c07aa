"""A kill at each moment at which a compilation can change the disk."""

import itertools
import os
import shutil
import signal

import pytest

from ..compiler.test_cache import right, shop, source  # noqa: F401 (fixtures)


@pytest.mark.parametrize("call", ["mkdir", "write", "linkat", "rename"])
def test_a_kill_at_each_system_call(shop, right, call):  # noqa: F811
    output = shop.folder / "out.fly"
    for number in itertools.count(1):
        shutil.rmtree(shop.cache, ignore_errors=True)
        output.write_bytes(b"earlier")
        how = [f"--inject={call}:signal=KILL:when={number}", f"--trace={call}", "-o", os.devnull]
        process = shop.start(output.name, through=["strace", *how])
        process.communicate()
        if process.returncode == 0:
            break
        assert process.returncode == -signal.SIGKILL
        assert output.read_bytes() == b"earlier"
        assert call == "rename" or not list(shop.folder.rglob("*.part"))
        assert shop.compile()[1] == right
    assert number > 1
