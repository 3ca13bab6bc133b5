"""Compiles the kernels for this CPU on first use, and caches the result."""

import fcntl
import hashlib
import os
import shlex
import shutil
import subprocess
import tempfile
from pathlib import Path

SOURCE = Path(__file__).parent / "csrc"

_AVX2 = ("avx2", "fma", "f16c")
_AVX512F = (*_AVX2, "avx512f", "avx512bw", "avx512dq", "avx512vl")
# Best first. Each needs these flags of /proc/cpuinfo.
INSTRUCTION_SETS = {
    "avx512": (*_AVX512F, "avx512_bf16", "avx512_vnni"),
    "avx512f": _AVX512F,
    "avx2": _AVX2,
    "avx512_emulated": _AVX2,
}
# Contraction stays off: a fused multiply-add in only some tile shapes would tie results to the batch.
_FLAGS = "-std=gnu11 -shared -fPIC -pthread -fvisibility=hidden -fno-math-errno -ffp-contract=off -Wno-psabi"


class KernelsUnavailableError(Exception):
    """The text says why."""


def supported_instruction_sets() -> list[str]:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    flags = next((set(line.split()) for line in lines if line.startswith("flags")), set())
    return [name for name, needed in INSTRUCTION_SETS.items() if flags.issuperset(needed)]


def build(instruction_set: str) -> Path:
    """The shared library for `instruction_set`, which this CPU need not support."""
    flags = [
        *_FLAGS.split(),
        "-O1" if instruction_set.endswith("emulated") else "-O3",
        f"-DISA_{instruction_set.upper()}",
        *(f"-m{flag.replace('_', '')}" for flag in INSTRUCTION_SETS[instruction_set]),
    ]
    digest = hashlib.sha256(b"".join([" ".join(flags).encode(), *map(Path.read_bytes, sorted(SOURCE.glob("*.[ch]")))]))
    library = _cache_folder() / f"kernels-{instruction_set}-{digest.hexdigest()[:16]}.so"
    if not library.exists():
        # Both workers start at once; one compiles and the other waits.
        with library.with_suffix(".lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not library.exists():
                _compile(flags, library)
    return library


def _compile(flags: list[str], library: Path) -> None:
    names = [os.environ["CC"]] if os.environ.get("CC") else ["cc", "gcc", "clang"]
    compiler = next((words for words in map(shlex.split, names) if shutil.which(words[0])), None)
    if compiler is None:
        raise KernelsUnavailableError("no C compiler was found")
    partial = library.with_suffix(".partial")
    command = [*compiler, *flags, *map(str, sorted(SOURCE.glob("*.c"))), "-o", str(partial), "-lm"]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    if result.returncode:
        reason = next((line for line in result.stderr.splitlines() if "error" in line), f"status {result.returncode}")
        raise KernelsUnavailableError(f"{compiler[0]} failed: {reason}")
    partial.replace(library)


def _cache_folder() -> Path:
    folder = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "minedraft"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if os.access(folder, os.W_OK) or any(folder.glob("*.so")):
            return folder
    except OSError:
        pass
    # A fixed name under /tmp would let another user plant the library.
    return Path(tempfile.mkdtemp(prefix="minedraft-kernels-"))
