import pytest

from support.servers import serving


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
    with serving(*flags, "--mode", "parallel", "-k", 3) as served:
        yield served
