import os

# As in a worker: torch's idle threads must not spin on the cores that a server under test needs.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")  # a grammar's trial forks, and its child uses no gRPC
os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
if "PYTEST_XDIST_WORKER" in os.environ:
    # Each process keeps to its share of the cores, and so do its servers: teams of threads that compete are slow.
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


# Tests that share a costly fixture share a process. The longest groups start first.
_COSTLY_FIXTURES = ("medium_oracle", "tiny_server", "operated", "twins", "cases", "trained")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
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
    """A target and its drafter."""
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
