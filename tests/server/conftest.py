import contextlib
import os

import pytest

from support.servers import gateway_for, serving


@pytest.fixture(scope="package")
def tiny_server(tiny_folders):
    """The server that the quick tier shares. A test must leave its mode and its gates as it found them."""
    flags = ("--model", tiny_folders[0], "--draft-model", tiny_folders[1], "--dtype", "float32")
    with contextlib.ExitStack() as stack:
        # This process may be pinned to one core. The server gets them all, so that each worker can have its own.
        own_cores = os.sched_getaffinity(0)
        os.sched_setaffinity(0, os.sched_getaffinity(os.getppid()) | own_cores)
        try:
            served = stack.enter_context(serving(*flags, "--served-model-name", "tiny", "--mode", "parallel", "-k", 3))
        finally:
            os.sched_setaffinity(0, own_cores)
        yield served


@pytest.fixture(scope="package")
def gateway_url(tiny_server):
    with gateway_for(tiny_server.grpc) as url:
        yield url


@pytest.fixture
def slow_generation(tiny_server):
    """Slows the shared verifier, so that a request for 2000 tokens is sure to last for many seconds."""
    with tiny_server.verifier.slowed():
        yield
