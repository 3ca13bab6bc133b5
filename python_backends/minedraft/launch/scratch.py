"""A server's temporary folder, and links in it that give any path a plain spelling.

Triton passes paths to bash without quotes, and the Python of its models encodes file names as ASCII. So every path
that the server gets must be plain: ASCII letters and digits, and a few harmless signs.
"""

import os
import re
import tempfile
from pathlib import Path

_PLAIN = re.compile(r"[\w@%+=,./-]+", re.ASCII)


def is_plain(path: str | Path) -> bool:
    return bool(_PLAIN.fullmatch(str(path)))


class Scratch:
    """`path` is the folder, and `plain` is the same folder in a plain spelling, which is valid until `close`."""

    def __init__(self) -> None:
        self.path = Path(tempfile.mkdtemp(prefix="minedraft-")).absolute()
        self._descriptor = os.open(self.path, os.O_RDONLY)
        self.plain = self.path if is_plain(self.path) else Path(f"/proc/{os.getpid()}/fd/{self._descriptor}")
        self._links: dict[Path, Path] = {}

    def alias(self, path: str | Path) -> Path:
        """An absolute, plain path that leads to `path`."""
        target = Path(path).absolute()
        if is_plain(target):
            return target
        if target not in self._links:
            self._links[target] = self.plain / f"link-{len(self._links)}"
            self._links[target].symlink_to(target)
        return self._links[target]

    def close(self) -> None:
        os.close(self._descriptor)
