"""Finds a tritonserver, and the files that its Python backend needs."""

import importlib.util
import os
import platform
import shutil
import sys
import sysconfig
from dataclasses import dataclass
from pathlib import Path

from minedraft.errors import StartupError
from minedraft.launch.scratch import Scratch

PYTHON_VERSION = f"{sys.version_info.major}.{sys.version_info.minor}"
_ALTERNATIVE = "or name another server with --tritonserver"


@dataclass(frozen=True)
class Installation:
    """A tritonserver binary. `stub` and `libpython` are set only for one from the nvidia-pytriton wheel."""

    binary: Path
    stub: Path | None  # the Python backend's stub program for this version of Python
    libpython: Path | None

    def backend_directory(self, scratch: Scratch) -> Path:
        """The value of --backend-directory. For the wheel, it is created in `scratch`."""
        backends = self.binary.parents[1] / "backends"
        if self.stub is None:
            return scratch.alias(backends)
        # The wheel's backend folder has no stub and may be read-only, so link its files and the stub into a new one.
        linked = scratch.plain / "backends" / "python"
        linked.mkdir(parents=True)
        for file in (*(backends / "python").glob("*.*"), self.stub):
            (linked / file.name).symlink_to(file)
        return linked.parent


def check_platform(system: str, machine: str, python: tuple[int, int], libc: tuple[str, str]) -> None:
    """Raises `StartupError` if the bundled server cannot run on this platform."""
    if system != "Linux" or machine not in ("x86_64", "aarch64"):
        raise StartupError(
            f"Triton runs on Linux (x86-64 or Arm), and this is {system} on {machine}. Use WSL 2 or a Linux container."
        )
    if not (3, 10) <= python <= (3, 12):
        raise StartupError(
            f"The bundled Triton server needs Python 3.10 to 3.12, and this is {python[0]}.{python[1]}. "
            f"Use one of those, {_ALTERNATIVE}."
        )
    if libc[0] != "glibc" or tuple(map(int, libc[1].split(".")[:2])) < (2, 35):
        raise StartupError(
            f"The bundled Triton server needs glibc 2.35 (Ubuntu 22.04, Debian 12) or later. Upgrade, {_ALTERNATIVE}."
        )


def find_libpython(folders: list[Path]) -> Path:
    name = f"libpython{PYTHON_VERSION}.so.1.0"
    found = next((folder / name for folder in folders if (folder / name).is_file()), None)
    if found is None:
        raise StartupError(
            f"Triton's Python backend needs {name}, which this Python lacks. On Debian or Ubuntu run "
            f"`apt-get install libpython{PYTHON_VERSION}`; with pyenv, build Python with --enable-shared."
        )
    return found


def find_installation(path: str | None = None) -> Installation:
    """The server at `path`, or by default the bundled one."""
    binary = _named_binary(path) if path else _bundled_binary()
    stubs = binary.parents[1] / "python_backend_stubs"
    if not stubs.is_dir():
        return Installation(binary, None, None)
    library = Path(sysconfig.get_config_var("LIBDIR") or "/usr/lib")
    folders = [library, library / (sysconfig.get_config_var("MULTIARCH") or ""), Path(sys.base_prefix, "lib")]
    return Installation(binary, stubs / PYTHON_VERSION / "triton_python_backend_stub", find_libpython(folders))


def _named_binary(path: str) -> Path:
    found = shutil.which(os.path.expanduser(path))
    if found is None:
        raise StartupError(f"--tritonserver '{path}' is not a program that can be run.")
    return Path(found).resolve()


def _bundled_binary() -> Path:
    check_platform(platform.system(), platform.machine(), sys.version_info[:2], platform.libc_ver())
    package = importlib.util.find_spec("pytriton")
    if package is None or package.origin is None:
        raise StartupError(f"The Triton server is not installed. Run `pip install nvidia-pytriton`, {_ALTERNATIVE}.")
    return Path(package.origin).parent / "tritonserver" / "bin" / "tritonserver"
