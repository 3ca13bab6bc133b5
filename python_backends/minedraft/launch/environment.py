"""The environment of a tritonserver process, in which its models see the same packages and caches as this process."""

import contextlib
import os
import sys
import sysconfig
from pathlib import Path

from minedraft.launch.installation import PYTHON_VERSION, Installation
from minedraft.launch.scratch import Scratch, is_plain
from minedraft.machine import LINK_FOLDER_VARIABLE
from minedraft.runtime import gpu_driver

# The server has a working folder of its own, so these must be made absolute as well as plain.
_FOLDER_VARIABLES = (
    *("HOME", "TMPDIR", "XDG_CACHE_HOME", "HF_HOME", "HF_HUB_CACHE", "MINEDRAFT_WEIGHT_CACHE"),
    *("TRITON_HOME", "TRITON_CACHE_DIR", "CUDA_CACHE_PATH", "CUDA_MPS_PIPE_DIRECTORY"),
)


def server_environment(installation: Installation, scratch: Scratch) -> dict[str, str]:
    environment = {**os.environ, LINK_FOLDER_VARIABLE: str(scratch.plain)}
    for name in filter(os.environ.get, _FOLDER_VARIABLES):
        folder = os.path.expanduser(os.environ[name])
        if not is_plain(os.path.abspath(folder)):
            with contextlib.suppress(OSError):  # a library could not create it through the link
                os.makedirs(folder, exist_ok=True)
        environment[name] = str(scratch.alias(folder))
    if os.sep in (compiler := os.environ.get("CC", "")) and os.path.isfile(compiler):
        environment["CC"] = str(scratch.alias(os.path.dirname(compiler)) / os.path.basename(compiler))

    packages = [scratch.alias(folder) for folder in _package_folders()]
    programs, libraries = [], _link_driver(scratch)
    if installation.libpython:
        programs.append(_write_virtual_environment(scratch, packages))
        libraries.append(scratch.alias(installation.libpython.parent))
        packages = []
    for name, first in (("PYTHONPATH", packages), ("PATH", programs), ("LD_LIBRARY_PATH", libraries)):
        rest = map(os.path.abspath, filter(None, os.environ.get(name, "").split(os.pathsep)))
        environment[name] = os.pathsep.join([*map(str, first), *rest])
    return environment


def _package_folders() -> list[str]:
    """This process's import path, without the standard library and the folder of the running script."""
    stdlib, script_folder = sysconfig.get_path("stdlib"), os.path.dirname(os.path.realpath(sys.argv[0]))
    paths = sys.path[1:] if sys.path[0] == script_folder else sys.path
    return [path for path in paths if os.path.isdir(path) and ("-packages" in path or not path.startswith(stdlib))]


def _write_virtual_environment(scratch: Scratch, packages: list[Path]) -> Path:
    """Returns the folder of a python3 that imports from `packages`.

    The wheel's stub ignores PYTHONPATH, and takes its packages from the python3 on PATH.
    """
    home = scratch.plain / "python"
    site_packages = home / "lib" / f"python{PYTHON_VERSION}" / "site-packages"
    site_packages.mkdir(parents=True)
    (site_packages / "minedraft.pth").write_text("\n".join(map(str, packages)))
    (home / "bin").mkdir()
    (home / "bin" / "python3").symlink_to(os.path.realpath(sys.executable))
    settings = f"home = {scratch.alias(sys.base_prefix)}/bin\ninclude-system-site-packages = false\n"
    (home / "pyvenv.cfg").write_text(settings)
    return home / "bin"


def _link_driver(scratch: Scratch) -> list[Path]:
    """Returns a folder with NVIDIA's driver as `libcuda.so`, which Triton needs and many containers lack."""
    library = gpu_driver.driver_library()
    if library is None:
        return []
    folder = scratch.plain / "driver"
    folder.mkdir()
    (folder / "libcuda.so").symlink_to(library)
    return [folder]
