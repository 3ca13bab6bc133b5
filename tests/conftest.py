"""Shared fixtures, the quick and slow tiers, and the order and grouping of tests."""

import os

# As in a worker: torch's idle threads must not spin on the cores that a server under test needs.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")  # the grammar check forks, and its child uses no gRPC
os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
if "PYTEST_XDIST_WORKER" in os.environ:
    # Pin each pytest process, and so its servers, to its share of the cores: thread pools that compete are slow.
    index, count = int(os.environ["PYTEST_XDIST_WORKER"][2:]), int(os.environ["PYTEST_XDIST_WORKER_COUNT"])
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[index::count] or os.sched_getaffinity(0))

import pytest
import torch
from hypothesis import HealthCheck, settings

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # read when the kernel language is imported

from support import models
from support.engines import load_worker
from support.oracle import Oracle

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


# A test is slow if it has the `slow` marker, uses one of these fixtures, or has one of these strings in its id.
_SLOW_FIXTURES = {
    "fault_server",  # a server of its own
    "medium_oracle",  # real weights, as are the next three
    "small_oracle",
    "pair",
    "twins",
    "trained",  # trains heads
}
_SLOW_IDS = (
    "gpu/test_gpu_server.py",  # start servers of their own
    "server/test_compatibility.py::test_an_export",
    "distilgpt2",  # real weights
    "compiles_for",  # compiles for GPUs
    "every_instruction_set_compiles",
    "gpu/test_gpu_kernels.py",  # Triton's interpreter
    "gpu/test_padding.py",
    "engine/test_ranks.py",  # starts processes that import torch
    "_emulated",  # each of these four compiles the kernels again
    "avx_vnni",
    "avx512_vnni",
    "avx512f",
    # These repeat a check over many models or loads, and each takes a second or two.
    "engine/test_families.py::test_logits_and_tokens",
    "engine/test_heads.py::test_draft_logits",
    "engine/test_heads.py::test_an_int8_head",
    "engine/test_heads.py::test_auto_drafts",
    "engine/test_heads.py::test_every_forward",
    "gpu/test_capture.py::test_a_heads_loop",
    "unit/test_planner.py::test_auto_keeps_up",
    "server/test_exactness.py",
    "server/test_protocols.py::test_a_client_that_disconnects",
)
# Tests that share a costly fixture share a process. The longest groups start first.
_COSTLY_FIXTURES = ("medium_oracle", "tiny_server", "fault_server", "twins", "cases", "trained")


def pytest_addoption(parser):
    parser.addoption("--all", action="store_true", help="also run the slow tests")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    for item in items:
        if _SLOW_FIXTURES.intersection(item.fixturenames) or any(part in item.nodeid for part in _SLOW_IDS):
            item.add_marker(pytest.mark.slow)
    if not (config.getoption("all") or config.getoption("keyword") or config.getoption("markexpr")):
        _deselect_slow(config, items)
    _group_by_fixture(items)


def _deselect_slow(config, items):
    """Drops the slow tests, except in files that the command line names. Naming a folder keeps the quick tier."""
    named = {(config.invocation_params.dir / argument.partition("::")[0]).resolve() for argument in config.args}
    slow = [item for item in items if item.get_closest_marker("slow") and item.path.resolve() not in named]
    config.hook.pytest_deselected(items=slow)
    items[:] = [item for item in items if item not in slow]


def _group_by_fixture(items):
    def group(item):
        return next((name for name in _COSTLY_FIXTURES if name in item.fixturenames), "")

    for item in filter(group, items):
        item.add_marker(pytest.mark.xdist_group(group(item)))
    items.sort(key=lambda item: ((*_COSTLY_FIXTURES, "").index(group(item)), "server" not in item.path.parts))


def pytest_runtest_setup(item):
    for marker in item.iter_markers("gpu"):
        if torch.cuda.device_count() < (count := marker.kwargs.get("count", 1)):
            pytest.skip(f"needs {count} GPU{'s' * (count > 1)}")


@pytest.fixture(scope="session")
def tiny_folders(tmp_path_factory):
    """The checkpoint folders of a tiny random target and of a drafter that often agrees with it."""
    target = models.tiny_model(models.tiny_config(max_position_embeddings=8448))
    return models.save(target, tmp_path_factory.mktemp("target")), models.save(
        models.blurred(target), tmp_path_factory.mktemp("drafter")
    )


@pytest.fixture(scope="session")
def tiny_oracle(tiny_folders):
    return Oracle(tiny_folders[0])


@pytest.fixture(scope="session")
def tiny_pair(tiny_folders):
    return load_worker(tiny_folders[0]), load_worker(tiny_folders[1], drafting=True)


@pytest.fixture(scope="session")
def medium_oracle():
    return Oracle(models.MEDIUM)
