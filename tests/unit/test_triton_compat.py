"""The Triton version check that turns workarounds off, and the parser of Triton's metrics page."""

import mmap
import os

import pytest

from minedraft.engine.metrics import definitions as names
from minedraft.launch.http import Scrape
from minedraft.serving.auth import CallerAuth, new_header
from minedraft.serving.compat import Fix, being_reloaded, has_fix, marking_reload, server_version


@pytest.fixture(autouse=True)
def no_cached_version():
    server_version.cache_clear()
    yield
    server_version.cache_clear()


@pytest.mark.parametrize(
    ("version_file", "fixes"),
    [
        (None, set()),
        ("2.51.0\n", set()),
        ("2.53.0\n", {Fix.ARRAYS_FREED_WITH_GIL}),
        ("2.59.1", {Fix.ARRAYS_FREED_WITH_GIL}),
        ("2.100.0\n", set(Fix)),
        ("2.73.0dev\n", set()),
        ("", set()),
    ],
)
def test_fixes_follow_the_version_file_of_the_library_that_the_server_has_loaded(tmp_path, version_file, fixes):
    """This process stands in for the server, by mapping a file that is laid out as in NVIDIA's container."""
    library = tmp_path / "triton server" / "lib" / "libtritonserver.so"
    library.parent.mkdir(parents=True)
    library.write_bytes(b"\0")
    if version_file is not None:
        (library.parents[1] / "TRITON_VERSION").write_text(version_file)
    with library.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ):
        assert {fix for fix in Fix if has_fix(fix, os.getpid())} == fixes


def test_a_process_without_the_library_has_no_version_whatever_the_environment_says(monkeypatch):
    monkeypatch.setenv("TRITON_SERVER_VERSION", "2.73.0")
    assert server_version(os.getpid()) is None


def test_a_metrics_page_is_read_with_its_own_names_and_escaped_labels():
    scrape = Scrape(
        "# TYPE nv_inference_count counter\n"
        'nv_inference_count{model="a \\"b\\", c"} 3\n'
        f'{names.FINISHED.name}{{{names.FINISHED.label}="stop"}} 2\n'
        f'{names.FINISHED.name}{{{names.FINISHED.label}="length"}} 5\n'
        f"{names.FINISHED.name}_other 100\n"
    )
    assert scrape.series["nv_inference_count"] == [({"model": 'a "b", c'}, 3)]
    assert (scrape.get(names.FINISHED), scrape.get(names.FINISHED, "stop"), scrape.get(names.RUNNING)) == (7, 2, 0)


def test_the_models_share_files_in_a_python_without_memfd_create(monkeypatch):
    """conda's Python is one."""
    monkeypatch.delattr(os, "memfd_create", raising=False)
    assert CallerAuth().authenticate(memoryview(new_header() + b"command")) == b"command"
    with marking_reload("a-model-of-this-test"):
        assert being_reloaded("a-model-of-this-test")
    assert not being_reloaded("a-model-of-this-test")
