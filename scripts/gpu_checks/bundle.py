"""Writes one archive with this checkout and every package that it needs beyond torch and transformers."""

import json
import platform
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import tomllib

from gpu_checks import ROOT
from gpu_checks.dependencies import HOST_PACKAGES, closure
from gpu_checks.report import source_version
from minedraft.errors import MineDraftError

MAX_BYTES = 60 << 20
_FOLDER = "minedraft-check"
_FOR_TESTS = ("pytest", "pytest-timeout", "pytest-xdist", "hypothesis", "openai", "peft")
# Never imported or loaded: the libraries' own tests and sources, and the server's library for Python 3.13.
_UNUSED = ("bin", "*/**/tests", "gevent/testing", "**/*.c", "**/*.cpp", "**/*.pyx", "**/*.html", "*.libs/libpython3-*")
_PATCHED = ("numpy", "pytriton", "nvidia_pytriton")


def packages(python: str) -> dict[str, str | None]:
    """The packages to bundle, with the versions that are installed here."""
    markers = {"python_version": python, "python_full_version": f"{python}.0"}
    # Only the server binary of nvidia-pytriton is used, which needs none of that package's requirements.
    found = closure([*_project()["dependencies"], *_FOR_TESTS], markers, ["nvidia-pytriton"], HOST_PACKAGES)
    return {name: distribution.version if distribution else None for name, distribution in sorted(found.items())}


def write(path: Path, python: str) -> None:
    """It needs a package index, git, strip, tar and xz."""
    if not path.parent.is_dir() or path.is_dir():
        raise MineDraftError(f"Cannot write '{path}': it must be a file in a folder that exists.")
    with tempfile.TemporaryDirectory() as scratch:
        root, wanted, archive = Path(scratch, _FOLDER), packages(python), Path(scratch, "bundle.tar.xz")
        _copy_checkout(root)
        _install(wanted, python, root / "packages")
        manifest = {"commit": source_version(), "python": python, "packages": wanted}
        (root / "bundle.json").write_text(json.dumps(manifest, indent=2))
        print("Compressing, which takes a few minutes.", file=sys.stderr)
        compressor = "--use-compress-program=xz --threads=0 --x86 --lzma2=preset=6"
        _run(
            "tar",
            "--create",
            "--sort=name",
            "--owner=0",
            "--group=0",
            compressor,
            "-f",
            archive,
            "-C",
            scratch,
            _FOLDER,
        )
        if (size := archive.stat().st_size) >= MAX_BYTES:
            raise MineDraftError(f"The archive would take {size / 2**20:.1f} MiB, and the limit is {MAX_BYTES >> 20}.")
        shutil.move(archive, path)
    print(f"Wrote {path}: {size / 2**20:.1f} MiB. On the host: tar xf {path.name} && {_FOLDER}/scripts/gpu_check")


def _project() -> dict[str, Any]:
    return dict(tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"])


def _copy_checkout(root: Path) -> None:
    listed = subprocess.check_output(["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"], cwd=ROOT)
    for name in listed.decode().split("\0"):
        if (ROOT / name).is_file():
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy2(ROOT / name, root / name)


def _install(wanted: dict[str, str | None], python: str, folder: Path) -> None:
    tags = ["manylinux2014", *(f"manylinux_2_{glibc}" for glibc in range(5, 36))]  # the server needs glibc 2.35
    _run(
        *(sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-compile", "--only-binary=:all:"),
        *("--root-user-action=ignore", "--target", folder, "--python-version", python),
        *(f"--platform={tag}_{platform.machine()}" for tag in tags),
        *(f"{name}=={version}" if version else name for name, version in wanted.items()),
    )
    other_stubs = (each for each in folder.glob("pytriton/tritonserver/python_backend_stubs/*") if each.name != python)
    for unused in [*other_stubs, *(each for pattern in _UNUSED for each in folder.glob(pattern))]:
        if unused.is_dir():
            shutil.rmtree(unused)
        else:
            unused.unlink(missing_ok=True)
    # Debug symbols would take the archive past its limit. `strip` can break a library that was patched for a wheel.
    libraries = (each for each in folder.rglob("*.so") if not each.relative_to(folder).parts[0].startswith(_PATCHED))
    _run("strip", "--strip-debug", *libraries)
    project = _project()  # the command reads its version from package metadata
    (metadata := folder / f"{project['name'].replace('-', '_')}-{project['version']}.dist-info").mkdir()
    (metadata / "METADATA").write_text(
        f"Metadata-Version: 2.1\nName: {project['name']}\nVersion: {project['version']}\n"
    )


def _run(*command: str | Path) -> None:
    if status := subprocess.call(command):
        raise MineDraftError(f"`{' '.join(map(str, command[:4]))} ...` ended with status {status}.")
