"""Finds a tritonserver, and the environment in which its Python backend can import us."""

import importlib.util
import os
import platform
import shutil
import sys
import sysconfig
import venv
from dataclasses import dataclass
from pathlib import Path

from minedraft.errors import StartupError

_VERSION = f"{sys.version_info.major}.{sys.version_info.minor}"
_ELSEWHERE = "or name another server with --tritonserver"


@dataclass(frozen=True)
class Installation:
    binary: Path
    stub: Path | None  # the wheel's stub for this Python; another server brings its own
    libpython: Path | None

    def backend_directory(self, scratch: Path) -> Path:
        backends = self.binary.parents[1] / "backends"
        if self.stub is None:
            return backends
        # The wheel leaves the choice of stub to its user, and may be read-only.
        linked = scratch / "backends" / "python"
        linked.mkdir(parents=True)
        for file in (*(backends / "python").glob("*.*"), self.stub):
            (linked / file.name).symlink_to(file)
        return linked.parent

    def environment(self, scratch: Path) -> dict[str, str]:
        standard = sysconfig.get_path("stdlib")
        packages = [
            path
            for path in sys.path[1:]
            if os.path.isdir(path) and ("-packages" in path or not path.startswith(standard))
        ]
        if self.libpython is None:
            return {**os.environ, "PYTHONPATH": _search_path("PYTHONPATH", *packages)}
        # The wheel's stub ignores PYTHONPATH and takes its packages from the python3 on PATH, so it
        # gets a virtual environment that lists ours, however they were installed.
        home = scratch / "python"
        venv.create(home, symlinks=True)
        (home / "lib" / f"python{_VERSION}" / "site-packages" / "minedraft.pth").write_text("\n".join(packages))
        return {
            **os.environ,
            "PATH": _search_path("PATH", str(home / "bin")),
            "LD_LIBRARY_PATH": _search_path("LD_LIBRARY_PATH", str(self.libpython.parent)),
        }


def _search_path(variable: str, *first: str) -> str:
    return os.pathsep.join(filter(None, [*first, os.environ.get(variable)]))


def check_platform(system: str, machine: str, python: tuple[int, int], libc: tuple[str, str]) -> None:
    """Whether the bundled server can run here."""
    if system != "Linux" or machine not in ("x86_64", "aarch64"):
        raise StartupError(
            f"Triton runs on Linux (x86-64 or Arm), and this is {system} on {machine}. Use WSL 2 or a Linux container."
        )
    if not (3, 10) <= python <= (3, 12):
        raise StartupError(
            f"The bundled Triton server needs Python 3.10 to 3.12, and this is {python[0]}.{python[1]}. "
            f"Use one of those, {_ELSEWHERE}."
        )
    if libc[0] != "glibc" or tuple(map(int, libc[1].split(".")[:2])) < (2, 35):
        raise StartupError(
            f"The bundled Triton server needs glibc 2.35 (Ubuntu 22.04, Debian 12) or later. Upgrade, {_ELSEWHERE}."
        )


def find_libpython(folders: list[Path]) -> Path:
    name = f"libpython{_VERSION}.so.1.0"
    found = next((folder / name for folder in folders if (folder / name).is_file()), None)
    if found is None:
        raise StartupError(
            f"Triton's Python backend needs {name}, which this Python lacks. On Debian or Ubuntu run "
            f"`apt-get install libpython{_VERSION}`; with pyenv, build Python with --enable-shared."
        )
    return found


def find_installation(path: str | None = None) -> Installation:
    binary = _named_binary(path) if path else _bundled_binary()
    stubs = binary.parents[1] / "python_backend_stubs"
    if not stubs.is_dir():
        return Installation(binary, None, None)
    library = Path(sysconfig.get_config_var("LIBDIR") or "/usr/lib")
    folders = [library, library / (sysconfig.get_config_var("MULTIARCH") or ""), Path(sys.base_prefix, "lib")]
    return Installation(binary, stubs / _VERSION / "triton_python_backend_stub", find_libpython(folders))


def _named_binary(path: str) -> Path:
    found = shutil.which(os.path.expanduser(path))
    if found is None:
        raise StartupError(f"--tritonserver '{path}' is not a program that can be run.")
    return Path(found).resolve()


def _bundled_binary() -> Path:
    check_platform(platform.system(), platform.machine(), sys.version_info[:2], platform.libc_ver())
    package = importlib.util.find_spec("pytriton")
    if package is None or package.origin is None:
        raise StartupError(f"The Triton server is not installed. Run `pip install nvidia-pytriton`, {_ELSEWHERE}.")
    return Path(package.origin).parent / "tritonserver" / "bin" / "tritonserver"
