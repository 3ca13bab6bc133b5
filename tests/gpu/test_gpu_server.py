"""Placements that only GPUs have, through a real server."""

import importlib.util
import os

import pytest

from support import heads
from support.oracle import Oracle

TRITONSERVER = os.environ.get("TRITONSERVER")


@pytest.mark.parametrize(
    "flags",
    [
        pytest.param("--target-device cuda:0 --draft-device cuda:0", marks=pytest.mark.gpu),
        pytest.param(
            "--target-device cuda:0 --draft-device cuda:0 --transport host --enforce-eager", marks=pytest.mark.gpu
        ),
        pytest.param("--target-device cuda:0 --draft-device cpu", marks=pytest.mark.gpu),
        pytest.param("--target-device cuda:1 --draft-device cuda:0", marks=pytest.mark.gpu(count=2)),
        pytest.param("--target-device cuda:0,1 --draft-device cuda:1", marks=pytest.mark.gpu(count=2)),
    ],
)
def test_drafts_and_features_cross_between_the_workers(flags, tmp_path):
    if not (TRITONSERVER or importlib.util.find_spec("pytriton")) or not importlib.util.find_spec("tritonclient"):
        pytest.skip("the inference server is not installed")
    from support.servers import serving

    case = heads.build("eagle3, speculators", tmp_path)
    models = "--model", case.target, "--draft-model", case.head, "--dtype", "float32", "--mode", "parallel", "-k", 3
    with serving(*models, *flags.split(), tritonserver=TRITONSERVER) as served:
        heads.check_served(served, Oracle(case.target))
