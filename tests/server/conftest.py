import os

import pytest

from support.servers import gateway_for, serving


@pytest.fixture(scope="package")
def tiny_server(tiny_folders):
    """One core for each worker where there are two."""
    flags = (
        "--model",
        tiny_folders[0],
        "--draft-model",
        tiny_folders[1],
        "--dtype",
        "float32",
        "--served-model-name",
        "tiny",
    )
    own = os.sched_getaffinity(0)
    os.sched_setaffinity(0, os.sched_getaffinity(os.getppid()) | own)  # this process may have been given only a share
    with serving(*flags, "--mode", "parallel", "-k", 3) as served:
        os.sched_setaffinity(0, own)
        yield served


@pytest.fixture(scope="package")
def gateway_url(tiny_server):
    with gateway_for(tiny_server.grpc) as url:
        yield url
