"""What a graph captures, on the meta device in bfloat16, where the kernels are only their shapes."""

import logging

import numpy as np
import pytest
import torch

from minedraft.drafters import loading as drafter_loading
from minedraft.runtime import loading
from minedraft.runtime.gpu.kernels import GpuKernels
from minedraft.runtime.host_guard import HostWorkError, run_on_device_alone
from minedraft.runtime.layers import Mlp
from support import heads, models
from support.engines import load_with_head, load_worker

META = torch.device("meta")
SITE = {"device": META, "kernels": GpuKernels(), "graphs": True}
SMALL = {"dtype": "bfloat16", "max_num_seqs": 1, "max_num_batched_tokens": 2, "num_speculative_tokens": 2}
ON_HOST = torch.ones(1)
PLANTED = {
    "item": (lambda x: x * x.sum().item(), "reads a value back"),
    "a branch on a value": (lambda x: x if x.any() else -x, "reads a value back"),
    "a mask as an index": (lambda x: x + x[x > 0].sum(), "reads a value back"),
    "a copy to the host": (lambda x: x.cpu(), "on the host"),
    "a host operand": (lambda x: x * ON_HOST[0], "on the host"),
    "a copy from the host": (lambda x: x * ON_HOST.to(x.device), "on the host"),
    "a list": (lambda x: x * torch.tensor([2.0], device=x.device), "built from Python data"),
    "a list as an index": (lambda x: x[[0]], "built from Python data"),
    "an array": (lambda x: x * torch.from_numpy(np.ones(1)).to(x.device), "built from Python data"),
}


@pytest.fixture(autouse=True)
def no_values(monkeypatch):
    """Loading compares logits and times passes, and the meta device has no values for either."""
    monkeypatch.setattr(loading, "_probe", lambda *_: lambda *_: None)
    for module in (loading, drafter_loading):
        monkeypatch.setattr(module, "time_passes", lambda *_: ())


@torch.inference_mode()
def run_every_graph(model):
    assert model.info.graphs == len(model.graphs) > 0
    for key in model.graphs._replays:
        run_on_device_alone(lambda key=key: model.graphs.replay(key), META)


@pytest.mark.parametrize("family", ["llama", "qwen3", "gemma2", "gpt2"])
def test_verification_and_a_draft_models_loop_never_involve_the_host(family, tmp_path):
    folder = models.save(models.tiny_model(models.tiny_config(family)), tmp_path)
    run_every_graph(load_worker(folder, site=SITE, **SMALL).model)
    drafter = load_worker(folder, drafting=True, site=SITE, **SMALL)
    assert drafter.method.loops and not drafter.describe().stops_early
    run_every_graph(drafter.method.model)


@pytest.mark.parametrize(
    "name",
    [
        "eagle",
        "eagle3, speculators, every switch",
        "mtp, speculators",
        "dspark, rnn",
        "gemma4, clustered",
        "ernie4_5_moe",
    ],
)
def test_nor_do_the_targets_taps_and_a_heads_loop(name, tmp_path):
    case = heads.build(name, tmp_path)
    verifier, drafter = load_with_head(case.target, case.head, case.method, site=SITE, **SMALL)
    assert drafter.method.loops
    run_every_graph(drafter.method.model)
    run_every_graph(verifier.model)


@pytest.mark.parametrize("name", PLANTED)
def test_planted_host_work_is_caught_and_the_model_runs_eagerly(name, tiny_folders, monkeypatch, caplog):
    plant, message = PLANTED[name]
    model = load_worker(tiny_folders[0], site=SITE, **SMALL).model
    honest = Mlp.forward
    monkeypatch.setattr(Mlp, "forward", lambda self, x: plant(honest(self, x)))
    with pytest.raises(HostWorkError, match=message):
        run_every_graph(model)
    if name == "a list":  # the others cannot even run on the meta device
        with caplog.at_level(logging.WARNING, "minedraft"):
            assert load_worker(tiny_folders[0], site=SITE, **SMALL).model.padded is None
        assert "running without CUDA graphs" in caplog.text
