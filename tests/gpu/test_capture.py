"""What a graph captures, on the meta device in bfloat16, where the kernels are only their shapes."""

import functools
import logging
import threading
import time
from unittest import mock

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from minedraft.drafters import loader as drafter_loading
from minedraft.drafters import model_proposer
from minedraft.runtime import loader as loading
from minedraft.runtime.backends.cuda.backend import triton_backend
from minedraft.runtime.cuda_graphs.capture import CudaGraphs
from minedraft.runtime.cuda_graphs.host_guard import HostWorkError, run_on_device_alone
from minedraft.runtime.layers.decoder import Mlp
from minedraft.runtime.transfer import DeviceEvent
from minedraft.workers import verify_pass
from support import heads, models, sparse
from support.engines import Harness, load_with_head, load_worker

META = torch.device("meta")
SITE = {"device": META, "backend": triton_backend(), "graphs": True}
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
    monkeypatch.setattr(loading, "probe", lambda *_: lambda *_: None)
    for module in (loading, drafter_loading):
        monkeypatch.setattr(module, "time_passes", lambda *_: ())


@torch.inference_mode()
def run_every_graph(model):
    assert model.info.graphs == len(model.graphs) > 0
    for key in model.graphs._replays:
        run_on_device_alone(lambda key=key: model.graphs.replay(key), META)


@pytest.mark.parametrize(
    "family", ["llama", "qwen3", "gemma2", "gpt2", pytest.param("gpt_oss", marks=pytest.mark.slow)]
)
def test_verification_and_a_draft_models_loop_never_involve_the_host(family, tmp_path):
    model = sparse.tiny_model(family) if family in sparse.MODELS else models.tiny_model(models.tiny_config(family))
    folder = models.save(model, tmp_path)
    run_every_graph(load_worker(folder, device_context=SITE, **SMALL).model)
    drafter = load_worker(folder, drafting=True, device_context=SITE, **SMALL)
    assert drafter.proposer.graphs and not drafter.describe().stops_early
    run_every_graph(drafter.proposer.model)


@pytest.mark.parametrize(
    "name",
    [
        "eagle",
        "eagle3, speculators, every switch",
        "mtp, speculators",
        "dspark, rnn",
        "dflash, version 2, speculators",
        "gemma4, clustered",
        "ernie4_5_moe",
        *(pytest.param(name, marks=pytest.mark.slow) for name in ("deepseek_v3", "qwen3.5 moe")),
    ],
)
def test_a_heads_loop_and_its_targets_pass_never_involve_the_host(name, tmp_path):
    case = heads.build(name, tmp_path)
    verifier, drafter = load_with_head(case.target, case.head, case.method, device_context=SITE, **SMALL)
    assert drafter.proposer.graphs
    run_every_graph(drafter.proposer.model)
    run_every_graph(verifier.model)


@pytest.mark.parametrize("name", PLANTED)
def test_planted_host_work_is_caught_and_the_model_runs_eagerly(name, tiny_folders, monkeypatch, caplog):
    plant, message = PLANTED[name]
    model = load_worker(tiny_folders[0], device_context=SITE, **SMALL).model
    honest = Mlp.forward
    monkeypatch.setattr(Mlp, "forward", lambda self, x: plant(honest(self, x)))
    with pytest.raises(HostWorkError, match=message):
        run_every_graph(model)
    if name == "a list":  # the others cannot even run on the meta device
        with caplog.at_level(logging.WARNING, "minedraft"):
            assert load_worker(tiny_folders[0], device_context=SITE, **SMALL).model.padded is None
        assert "running without CUDA graphs" in caplog.text


FEATURES = [
    {"temperature": 0.8, "top_p": 0.9, "min_p": 0.01, "logit_bias": {5: 1.0}},
    {"repetition_penalty": 1.2, "presence_penalty": 0.5, "min_tokens": 99},
]
ROOMY = SMALL | {"max_num_seqs": 8, "max_num_batched_tokens": 32, "num_speculative_tokens": 3, "max_model_len": 128}


class DeviceLog(TorchDispatchMode):
    """Records what the host asks of the device. A meta tensor has no values, so any other read would raise."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        tensors = [each for each in tree_leaves((args, result)) if torch.is_tensor(each)]
        name = func.overloadpacket.__name__
        launches = result is not args[0] if name == "to" else not func.is_view
        if launches and any(each.is_meta for each in tensors):
            self.calls.append(name)
        return result


@pytest.fixture(scope="module")
def head_pair(tmp_path_factory):
    """An EAGLE-3 head and its target. It is loaded in a test, where `no_values` holds."""
    case = heads.build("eagle3, speculators, every switch", tmp_path_factory.mktemp("head"))

    @functools.cache
    def load():
        with mock.patch.object(CudaGraphs, "check"):  # the tests above make that check
            return load_with_head(case.target, case.head, case.method, device_context=SITE, **ROOMY)

    return load


@pytest.fixture
def logs(monkeypatch):
    """Makes a graph's replay, a download and a wait only log themselves. Each worker has a log; the waits share one."""
    verifier, drafter, waits, current = DeviceLog(), DeviceLog(), [], threading.local()

    def logged(owner, name, log):
        function = getattr(owner, name)

        def wrapper(*arguments):
            current.calls = log.calls
            with log:
                return function(*arguments)

        monkeypatch.setattr(owner, name, wrapper)

    def download(tensor):
        current.calls.append("download")
        return torch.ones(tensor.shape, dtype=tensor.dtype)

    def start():
        logged(verify_pass.PassLauncher, "launch", verifier)
        logged(model_proposer.ModelProposer, "propose", drafter)
        monkeypatch.setattr(CudaGraphs, "replay", lambda *_: current.calls.append("graph"))
        monkeypatch.setattr(DeviceEvent, "wait", lambda *_: waits.append(threading.current_thread().name))
        for module in (verify_pass, model_proposer):
            monkeypatch.setattr(module, "start_download", download)
        return verifier.calls, drafter.calls, waits

    return start


def steady_step(pair, mode, requests, recorded):
    """Runs these requests past their prompts, and returns the logs of the next step."""
    harness = Harness(*pair, mode, 3, max_num_seqs=8, max_num_batched_tokens=32)
    for index, parameters in enumerate(requests):
        harness.submit([5 + index, 6], max_tokens=100, ignore_eos=True, **parameters)
    for num_steps in (4, 1):
        for log in recorded:
            log.clear()
        harness.step(num_steps)
        while pair[0]._launched.qsize() < pair[0]._num_launching:  # until the queued pass is launched
            time.sleep(0.001)
    return [list(log) for log in recorded]


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["plain", "sequential"])
def test_a_steady_step_waits_once_in_each_worker_with_every_sampling_feature(head_pair, logs, mode):
    """Nor may the launches grow with the rows."""
    pair, recorded = head_pair(), logs()
    features = [each | {"logprobs": 3} for each in FEATURES]
    few, many = (steady_step(pair, mode, features * count, recorded) for count in (1, 4))
    assert few == many
    verifier, _, waits = many
    assert verifier.count("download") == 1
    assert waits == ["MainThread", "minedraft-draft"][: 1 + (mode == "sequential")]


@pytest.mark.slow
def test_a_round_with_a_head_is_a_few_copies_and_graphs(head_pair, logs):
    pair, recorded = head_pair(), logs()
    verifier, drafter, _ = steady_step(pair, "sequential", [FEATURES[0]], recorded)
    # The drafts and the rows in; the inputs, the layers and the sampler; the tokens and the hidden states out.
    assert verifier == ["copy_", "copy_", "graph", "graph", "graph", "download", "to"]
    # The rows in; the inputs; the hidden states in; the first pass, its output, the loop; the results out.
    assert drafter == ["copy_", "graph", "copy_", "graph", "graph", "graph", "clone", "download", "download"]
