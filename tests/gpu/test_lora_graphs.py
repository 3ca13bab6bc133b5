"""LoRA through the GPU backend: what its graphs capture, and their results."""

import pytest
import torch

from minedraft.runtime import loader as loading
from minedraft.runtime.backends.cuda.backend import triton_backend
from minedraft.runtime.cuda_graphs.host_guard import run_on_device_alone
from support import models
from support.engines import load_worker
from support.lora import EVERY_LINEAR, MIXED, assert_scores_match, save_adapters

pytestmark = pytest.mark.slow
SMALL = {"max_num_seqs": 3, "max_num_batched_tokens": 8, "max_model_len": 16, "num_kv_blocks": 16}


@pytest.fixture(scope="module")
def adapters(tiny_oracle, tmp_path_factory):
    return save_adapters(tiny_oracle, tmp_path_factory.mktemp("adapters"))


@pytest.fixture(scope="module")
def sparse(tmp_path_factory):
    """A model of one MoE layer, and its adapters."""
    sizes = {"num_hidden_layers": 1, "num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
    root = tmp_path_factory.mktemp("sparse")
    folder = models.save(models.tiny_model(models.tiny_config("qwen3_moe", **sizes)), root / "base")
    vocabulary = MIXED | {"target_modules": ["v_proj", "embed_tokens", "lm_head"], "alpha_pattern": {}}
    return folder, *save_adapters(folder, root, all=EVERY_LINEAR, mixed=vocabulary)


@pytest.fixture(autouse=True)
def no_timing(monkeypatch):
    monkeypatch.setattr(loading, "time_passes", lambda *_: ())


@pytest.fixture
def case(request, tiny_folders):
    dense = request.param == "dense"
    return (tiny_folders[0], *request.getfixturevalue("adapters")) if dense else request.getfixturevalue("sparse")


# The dense model has four merged layers, twice. The other has attention's four, the router, and the experts' two.
@pytest.mark.parametrize(("case", "layers"), [("dense", 8), ("sparse", 7)], indirect=["case"])
@torch.inference_mode()
def test_a_graph_has_the_adapters_kernels_and_never_involves_the_host(case, layers, monkeypatch):
    monkeypatch.setattr(loading, "probe", lambda *_: lambda *_: None)  # the meta device has no values
    site = {"device": torch.device("meta"), "backend": triton_backend(), "graphs": True}
    model = load_worker(case[0], device_context=site, dtype="bfloat16", lora_modules=case[1], **SMALL).model
    with torch.profiler.profile() as profile:
        model.graphs.replay(8)
    calls = {each.key: each.count for each in profile.key_averages()}
    assert (calls["minedraft::lora_shrink"], calls["minedraft::lora_expand"]) == (layers, layers + 1)
    for key in model.graphs._replays:
        run_on_device_alone(lambda key=key: model.graphs.replay(key), site["device"])


@pytest.mark.parametrize("case", [pytest.param("dense", marks=pytest.mark.gpu), "sparse"], indirect=True)
def test_the_gpu_backends_graphs_give_pefts_logprobs(case, kernel_device, monkeypatch):
    folder, modules, oracles = case
    options = {"device_context": {"backend": triton_backend(), "graphs": True}, "lora_modules": modules}
    if kernel_device == "cpu":  # one pass takes seconds in the interpreter
        monkeypatch.setattr(loading, "probe", lambda *_: lambda *_: None)
        assert_scores_match(load_worker(folder, **options, **SMALL), oracles, prompt=[5, 6], count=1)
    else:
        assert_scores_match(load_worker(folder, device=kernel_device, **options), oracles)
