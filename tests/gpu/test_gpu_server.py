"""Placements that only GPUs have, through a real server."""

import json

import pytest
import torch

from support import heads
from support.oracle import Oracle
from support.servers import serving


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
    case = heads.build("eagle3, speculators", tmp_path)
    models = "--model", case.target, "--draft-model", case.head, "--dtype", "float32", "--mode", "parallel", "-k", 3
    with serving(*models, *flags.split()) as served:
        heads.check_served(served, Oracle(case.target))
        if torch.version.hip is None:  # nothing has fallen back
            config = json.loads(served.server.ask("models/verifier/config"))
            assert config["instance_group"][0]["kind"] == ("KIND_MODEL" if "0,1" in flags else "KIND_GPU")
            on_host = "host" in flags or "cpu" in flags
            assert config["parameters"]["transport"]["string_value"] == ("host" if on_host else "device")
            assert "through host memory" not in served.server.log.read_text()
