"""Choosing, building and caching the CPU kernels. A small source folder stands in for the real one."""

import logging
import tempfile

import pytest

from minedraft.runtime.backends.cpu import backend, build
from minedraft.runtime.backends.cpu.build import KernelsUnavailableError, supported_instruction_sets

pytestmark = pytest.mark.skipif(not supported_instruction_sets(), reason="this CPU has no AVX2")

AVX2 = "avx2 fma f16c"
AVX512F = f"{AVX2} avx512f avx512bw avx512dq avx512vl"
BF16 = f"{AVX512F} avx512_vnni avx512_bf16"


@pytest.mark.parametrize(
    ("vendor", "flags", "expected"),
    [
        ("AuthenticAMD", BF16, ["avx512", "avx512_vnni"]),
        ("GenuineIntel", f"{BF16} amx_tile amx_bf16 amx_int8", ["amx", "avx512_vnni", "avx512"]),
        ("GenuineIntel", BF16, ["avx512_vnni", "avx512"]),
        ("GenuineIntel", AVX512F, ["avx512f", "avx2"]),
        ("GenuineIntel", f"{AVX2} avx_vnni", ["avx_vnni", "avx2"]),
        ("AuthenticAMD", f"{BF16} avx_vnni", ["avx512", "avx512_vnni"]),
        ("AuthenticAMD", AVX2, ["avx2"]),
    ],
)
def test_the_fastest_instruction_set_of_each_cpu_comes_first(tmp_path, vendor, flags, expected):
    (tmp_path / "cpuinfo").write_text(f"vendor_id\t: {vendor}\nflags\t\t: {flags}\n")
    assert supported_instruction_sets(tmp_path / "cpuinfo")[: len(expected)] == expected


@pytest.fixture
def folders(tmp_path, monkeypatch):
    """Makes the folders `source`, `cache` and `tmp`, and checks afterwards that nothing is left in the last."""
    for name in ("source", "cache", "tmp"):
        (tmp_path / name).mkdir()
    (tmp_path / "source/answer.c").write_text('__attribute__((visibility("default"))) int answer(void) { return 42; }')
    monkeypatch.setattr(build, "SOURCE", tmp_path / "source")
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "tmp"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    yield tmp_path
    assert not list((tmp_path / "tmp").iterdir())


def test_a_second_start_needs_no_compiler(folders, monkeypatch, caplog):
    assert build.load("avx2").answer() == 42
    monkeypatch.setenv("CC", "false")
    assert build.load("avx2").answer() == 42
    assert not caplog.text


@pytest.mark.parametrize("problem", ["not a folder", "unwritable, with an old library", "damaged library"])
def test_an_unusable_cache_gives_the_kernels_and_a_warning(folders, caplog, problem):
    cache = folders / "cache/minedraft"
    if problem == "not a folder":
        cache.touch()
    elif problem == "damaged library":
        build.build("avx2").write_bytes(b"")
    else:
        library = build.build("avx2")
        library.rename(cache / "kernels-avx2-0.so")
        library.with_suffix(".lock").unlink()
        library.with_suffix(".lock").mkdir()  # permissions would not stop root
    with caplog.at_level(logging.WARNING, "minedraft"):
        assert build.load("avx2").answer() == 42
    assert "WARNING: every start compiles" in caplog.text and "XDG_CACHE_HOME" in caplog.text


def test_a_failed_build_gives_the_compilers_error_and_the_remedy(folders):
    (folders / "source/broken.c").write_text("#error too old")
    with pytest.raises(KernelsUnavailableError, match="too old") as failure:
        build.load("avx2")
    assert "gcc" in failure.value.remedy and not list(folders.glob("cache/*/*.so"))


def test_without_any_writable_folder_the_error_has_the_remedy(folders, monkeypatch):
    (folders / "cache/minedraft").touch()
    monkeypatch.setattr(tempfile, "tempdir", str(folders / "missing"))
    with pytest.raises(KernelsUnavailableError) as failure:
        build.load("avx2")
    assert "XDG_CACHE_HOME" in failure.value.remedy


@pytest.mark.slow
@pytest.mark.skipif("amx" in supported_instruction_sets(), reason="this CPU has AMX")
def test_when_amx_is_refused_the_next_kernels_run_with_a_warning(monkeypatch, caplog):
    """Linux refuses AMX on this CPU, as it does under a sandbox that hides it."""
    fastest = supported_instruction_sets()[0]
    monkeypatch.delenv("MINEDRAFT_KERNELS", raising=False)
    monkeypatch.setattr(backend, "supported_instruction_sets", lambda: ["amx", fastest])
    with caplog.at_level(logging.WARNING, "minedraft"):
        assert f"native {fastest} kernels" in backend.best_cpu_backend(1).description
    assert "WARNING: using the slower" in caplog.text and "refuses this process the use of AMX" in caplog.text
