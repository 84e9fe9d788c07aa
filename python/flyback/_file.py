"""The file behind a loaded program, which a pickle takes to another process."""

import hashlib
import os
import weakref
from pathlib import Path
from typing import Any

from ._native import Error


class File:
    """It stays open, so it outlasts its name. A pickle holds that name while it is still this
    file's, and otherwise the whole content.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._path, self._descriptor = os.path.abspath(path), os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor)

    @property
    def open_path(self) -> str:
        return f"/proc/self/fd/{self._descriptor}"

    def _fingerprint(self) -> str:
        """Of the safetensors header, which holds the checksums of all the rest."""
        length = int.from_bytes(os.pread(self._descriptor, 8, 0), "little")
        length = min(length, os.fstat(self._descriptor).st_size)
        return hashlib.sha256(os.pread(self._descriptor, length, 8)).hexdigest()

    def __reduce__(self) -> tuple[Any, ...]:
        has_name = os.path.exists(self._path) and os.path.samefile(self._path, self.open_path)
        if has_name and not self._path.startswith("/proc/"):
            return _by_name, (self._path, self._fingerprint())
        return _by_content, (Path(self.open_path).read_bytes(),)


def _by_name(path: str, fingerprint: str) -> File:
    if not os.path.isfile(path) or (file := File(path))._fingerprint() != fingerprint:
        raise Error(f"the pickled program was loaded from {path}, which is gone or has changed")
    return file


def _by_content(content: bytes) -> File:
    with open(os.memfd_create("flyback"), "wb") as memory:
        memory.write(content)
        memory.flush()
        return File(f"/proc/self/fd/{memory.fileno()}")
