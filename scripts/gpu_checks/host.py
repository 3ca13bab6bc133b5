"""Makes an unpacked bundle's virtual environment, and prints the path of its Python. The host's Python runs this.

The environment has links to the host's torch and transformers and to what they require, and to nothing else. The
server needs numpy 1, and transformers fails on any optional package that it finds and that was built for numpy 2.
"""

import json
import shutil
import sys
import venv
from pathlib import Path

from gpu_checks import ROOT
from gpu_checks.dependencies import HOST_PACKAGES, closure

_OPTIONAL = ("flash-attn", "flashinfer-python")


def main() -> None:
    manifest, python = json.loads((ROOT / "bundle.json").read_bytes()), "{}.{}".format(*sys.version_info)
    if python != manifest["python"]:
        sys.exit(f"gpu_check: this bundle is for Python {manifest['python']}, not {python}. Name one in PYTHON.")
    packages = closure((*HOST_PACKAGES, *_OPTIONAL))
    if missing := [name for name in ("torch", "transformers") if packages[name] is None]:
        sys.exit(f"gpu_check: {sys.executable} lacks {' and '.join(missing)}. Name another Python in PYTHON.")
    folder = ROOT / "environment"
    shutil.rmtree(folder, ignore_errors=True)
    venv.create(folder, symlinks=True)
    site_packages = folder / "lib" / f"python{python}" / "site-packages"
    for name, distribution in packages.items():
        if distribution and name not in manifest["packages"]:
            for entry in {file.parts[0] for file in distribution.files or ()} - {"..", "__pycache__"}:
                if not (site_packages / entry).is_symlink():  # NVIDIA's packages share one folder
                    (site_packages / entry).symlink_to(Path(str(distribution.locate_file(entry))))
    print(folder / "bin" / "python")


if __name__ == "__main__":
    main()
