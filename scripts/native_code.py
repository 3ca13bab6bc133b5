"""Compiles and loads the small native loops that the benchmarks compare the kernels with."""

import ctypes
import os
import shlex
import subprocess
import tempfile


def load_compiled(source: str, language: str, *flags: str) -> ctypes.CDLL:
    """Builds `source` as a shared library with `$CC`. `language` is a value of the compiler's `-x`."""
    with tempfile.TemporaryDirectory() as folder:
        command = [*shlex.split(os.environ.get("CC", "cc")), *flags, "-shared", "-fPIC", f"-x{language}", "-"]
        subprocess.run([*command, "-o", f"{folder}/loop.so"], input=source.encode(), check=True)
        return ctypes.CDLL(f"{folder}/loop.so")
