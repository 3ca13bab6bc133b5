"""Compiles the kernels for this CPU on first use, and caches the result."""

import ctypes
import fcntl
import hashlib
import logging
import os
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

from minedraft import machine

logger = logging.getLogger(__name__)

SOURCE = Path(__file__).parent / "csrc"

_AVX2 = ("avx2", "fma", "f16c")
_AVX512F = (*_AVX2, "avx512f", "avx512bw", "avx512dq", "avx512vl")
# The /proc/cpuinfo flags that each instruction set needs.
INSTRUCTION_SETS = {
    "amx": (*_AVX512F, "avx512_bf16", "avx512_vnni", "amx_tile", "amx_bf16", "amx_int8"),
    "avx512": (*_AVX512F, "avx512_bf16", "avx512_vnni"),
    "avx512_vnni": (*_AVX512F, "avx512_vnni"),
    "avx512f": _AVX512F,
    "avx_vnni": (*_AVX2, "avx_vnni"),
    "avx2": _AVX2,
    "avx_vnni_emulated": _AVX2,
    "avx512_emulated": _AVX2,
    "amx_emulated": _AVX2,
}
# -ffp-contract=off: if the compiler fused multiply-adds in only some tile shapes, results would depend on the batch.
_FLAGS = "-std=gnu11 -fPIC -pthread -fvisibility=hidden -fno-math-errno -ffp-contract=off -Wno-psabi"
_INSTALL_A_COMPILER = (
    "Install a recent gcc or clang (on Debian and Ubuntu: apt install gcc libc6-dev), or set CC to one, and restart."
)
_CHOOSE_A_CACHE = "Set XDG_CACHE_HOME to a writable folder that is not mounted noexec, and restart."


class KernelsUnavailableError(Exception):
    """The kernels cannot be built or loaded. The message is the reason, and `remedy` is a sentence for the user."""

    def __init__(self, reason: str, remedy: str) -> None:
        super().__init__(reason)
        self.remedy = remedy


def supported_instruction_sets(cpuinfo: Path = Path("/proc/cpuinfo")) -> list[str]:
    """The instruction sets that this CPU can run, fastest first. The same CPU always gives the same order."""
    text = cpuinfo.read_text()
    flags = next((set(line.split()) for line in text.splitlines() if line.startswith("flags")), set())
    names = [name for name, needed in INSTRUCTION_SETS.items() if flags.issuperset(needed)]
    if "GenuineIntel" in text and "avx512" in names:
        # Intel's bfloat16 dot product has half the rate of its FMA. AMD's has twice.
        names.insert(names.index("avx512_vnni"), names.pop(names.index("avx512")))
    return names


def load(instruction_set: str) -> ctypes.CDLL:
    """Loads the kernels from the cache. If that cannot be used, it warns and builds them in a temporary folder."""
    try:
        return ctypes.CDLL(str(build(instruction_set)))
    except OSError as error:
        reason = error
    try:
        with _compiled(instruction_set) as path:
            library = ctypes.CDLL(str(path))
    except OSError as error:
        raise KernelsUnavailableError(f"the kernels cannot be loaded ({reason}; {error})", _CHOOSE_A_CACHE) from error
    logger.warning(
        "WARNING: every start compiles the kernels, because their cache cannot be used: %s. %s", reason, _CHOOSE_A_CACHE
    )
    return library


def build(instruction_set: str) -> Path:
    """Returns the cached shared library for `instruction_set`, compiling it if needed. This CPU need not support it."""
    sources = map(Path.read_bytes, sorted(SOURCE.glob("*.[ch]")))
    digest = hashlib.sha256(b"".join([" ".join(_flags(instruction_set)).encode(), *sources]))
    folder = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "minedraft"
    library = folder / f"kernels-{instruction_set}-{digest.hexdigest()[:16]}.so"
    if not library.exists():
        folder.mkdir(parents=True, exist_ok=True)
        # Both workers start at once; one compiles and the other waits.
        with library.with_suffix(".lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not library.exists():
                with _compiled(instruction_set) as path:
                    shutil.copy(path, library.with_suffix(".partial"))
                library.with_suffix(".partial").replace(library)
    return library


def _flags(instruction_set: str) -> list[str]:
    return [
        *_FLAGS.split(),
        "-O1" if instruction_set.endswith("emulated") else "-O3",
        f"-DISA_{instruction_set.upper()}",
        *(["-DFAST_SUBNORMALS"] if instruction_set == "avx2" and _has_fast_subnormals() else []),
        # AMX needs no flag, because its instructions are written in assembly.
        *(f"-m{flag.replace('_', '')}" for flag in INSTRUCTION_SETS[instruction_set] if "amx" not in flag),
    ]


def _has_fast_subnormals() -> bool:
    """On Intel's CPUs, a multiplication by a subnormal number takes over a hundred cycles."""
    return "AuthenticAMD" in Path("/proc/cpuinfo").read_text()


@contextmanager
def _compiled(instruction_set: str) -> Iterator[Path]:
    """Yields the shared library, in a private folder that is then removed."""
    names = [os.environ["CC"]] if os.environ.get("CC", "").strip() else ["cc", "gcc", "clang"]
    compiler = next((words for words in map(shlex.split, names) if shutil.which(words[0])), None)
    if compiler is None:
        raise KernelsUnavailableError("no C compiler was found", _INSTALL_A_COMPILER)

    def run(*arguments: str | Path) -> None:
        command = [*compiler, *_flags(instruction_set), *arguments]
        result = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
        if result.returncode:
            errors = (line for line in result.stderr.splitlines() if "error" in line)
            reason = next(errors, f"status {result.returncode}")
            raise KernelsUnavailableError(f"{compiler[0]} failed: {reason}", _INSTALL_A_COMPILER)

    with tempfile.TemporaryDirectory(prefix="minedraft-kernels-") as folder:
        objects = {source: Path(folder, f"{source.stem}.o") for source in sorted(SOURCE.glob("*.c"))}
        with ThreadPoolExecutor(machine.thread_count(machine.allowed_cores())) as threads:
            list(threads.map(lambda source: run("-c", source, "-o", objects[source]), objects))
        library = Path(folder, "kernels.so")
        run("-shared", *objects.values(), "-o", library, "-lm")
        yield library
