import os

# As in a worker: torch's idle threads must not spin on the cores that a server under test needs.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")

import pytest
from hypothesis import HealthCheck, settings

from support import models
from support.engines import load_worker
from support.oracle import Oracle

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def tiny_folders(tmp_path_factory):
    """A target and its drafter."""
    target = models.tiny_model(models.tiny_config())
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
