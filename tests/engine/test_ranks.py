"""Tensor parallelism with rank 0 in this process."""

import signal
import sys
import threading

import psutil
import pytest
import torch

from minedraft.errors import StartupError, WorkerError
from minedraft.protocol import VerifyRow
from minedraft.runtime.distributed import group as ranks
from minedraft.runtime.loader import load_model
from minedraft.workers.verifier import VerifierWorker
from support import heads, models, multimodal
from support.engines import Harness, load_with_head, load_worker, new_requests, verify, worker_settings
from support.oracle import Oracle


def two_ranks(folder, **changes):
    return VerifierWorker(
        load_model(worker_settings(folder, **{"tensor_parallel_size": 2, "rank_python": sys.executable, **changes}))
    )


@pytest.mark.parametrize(
    ("family", "device"),
    [
        ("glm4_moe", "cpu"),
        # The dense model runs in CUDA graphs, which hold NCCL's communicator.
        *(pytest.param(family, "cuda:0,1", marks=pytest.mark.gpu(count=2)) for family in ("glm4_moe", "llama")),
    ],
)
def test_two_ranks_shard_exactly_and_a_stopped_rank_is_an_error(tmp_path, monkeypatch, family, device):
    monkeypatch.setattr(ranks, "TIMEOUT_SECONDS", 5.0)
    # A kernel that waits in symmetric memory ends only with its process, which a server kills and this test cannot.
    monkeypatch.setenv("MINEDRAFT_SYMMETRIC_MEMORY", "0")
    model = models.tiny_model(models.tiny_config(family, **(models.GLM if family == "glm4_moe" else {})))
    verifier = two_ranks(folder := models.save(model, tmp_path), device=device)
    try:
        prompts = [[5, 6, 7], list(range(10, 200))]  # the longer has a pass with no logits
        answers = Harness(verifier, max_num_seqs=2, max_num_batched_tokens=64).generate_all(prompts, ignore_eos=True)
        assert [answer.ids for answer in answers] == [Oracle(folder).greedy(prompt, 16) for prompt in prompts]
        whole = (each for name, each in model.named_parameters() if "proj" in name or "lm_head" in name)
        assert verifier.describe().sharded_bytes == (sum(each.nbytes for each in whole) // 2,) * 2

        assert verifier.model.leader.drop_graphs == verifier.model.drop_graphs
        (follower,) = verifier.model.leader.followers
        follower.send_signal(signal.SIGSTOP)
        for _ in range(2):
            with pytest.raises(WorkerError, match="tensor parallelism has stopped"):
                verify(verifier, [VerifyRow(0, 0, 2)], new_requests([[5, 6]]))
        assert not psutil.pid_exists(follower.pid)
    finally:
        verifier.close()


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda:0,1", marks=pytest.mark.gpu(count=2))])
@pytest.mark.parametrize("name", multimodal.FAMILIES if multimodal.EVERY_FAMILY else ["qwen3.5 moe"])
def test_two_ranks_split_the_text_model_of_a_multimodal_checkpoint(tmp_path, name, device):
    model = multimodal.tiny_wrapper(name)
    folder, drafter = models.save(model, tmp_path / "target"), models.save(models.blurred(model, 0.004), tmp_path / "d")
    verifier, oracle = two_ranks(folder, device=device), multimodal.wrapper_oracle(folder)
    try:
        harness = Harness(verifier, load_worker(drafter, drafting=True, device=device.partition(",")[0]))
        for prompt in (list(range(10, 40)), list(range(10, 41))):
            answer = harness.generate(prompt, ignore_eos=True)
            oracle.check(prompt, answer.ids, margin=1e-3)
        assert 0 < answer.acceptance < 1 and harness.scheduler.stats.cache_hits
        whole = [each for key, each in model.named_parameters() if "language_model" in key and "_proj" in key]
        unsplit = [each for key, each in model.named_parameters() if "_a_proj" in key]  # of latent attention
        split = sum(each.nbytes for each in whole) - sum(each.nbytes for each in unsplit)
        assert min(verifier.describe().sharded_bytes) >= split // 2
    finally:
        verifier.close()


def test_four_ranks_replicate_two_kv_heads(tmp_path):
    model = models.tiny_model(models.tiny_config("qwen2", num_attention_heads=4, num_key_value_heads=2))
    verifier = two_ranks(folder := models.save(model, tmp_path), tensor_parallel_size=4)
    try:
        prompt = list(range(10, 40))
        assert Harness(verifier).generate(prompt, ignore_eos=True).ids == Oracle(folder).greedy(prompt, 16)
        held = sum(each.keys[0].nbytes + each.values[0].nbytes for each in verifier.model.kv_cache)
        assert verifier.describe().kv_bytes_per_token == 4 * held // verifier.describe().block_size
        assert all(each.keys.shape[1] == 1 for each in verifier.model.kv_cache)
    finally:
        verifier.close()


def test_a_head_that_reads_the_targets_kv_gets_a_replicated_kv_head_once(tmp_path):
    """Gemma 4's full layers have one KV head, and its sliding layers have two."""
    case = heads.build("gemma4", tmp_path)
    alone, drafter = load_with_head(case.target, case.head)
    verifier = two_ranks(case.target, partner=worker_settings(case.head))
    try:
        runs = [heads.run((each, drafter)) for each in (alone, verifier)]
        expected, found = ([(each.ids, each.request.accepted_tokens) for each in run] for run in runs)
        assert found == expected and any(accepted for _, accepted in found)
    finally:
        verifier.close()


@pytest.mark.parametrize("abort_returns", [True, False])
def test_closing_drops_the_graphs_for_nccls_abort_and_does_not_wait_for_it_forever(monkeypatch, abort_returns):
    """NCCL's abort returns only once every graph that captured a collective is destroyed. This one is a stand-in."""
    dropped, aborted, released = threading.Event(), threading.Event(), threading.Event()

    def abort():
        (dropped if abort_returns else released).wait()
        aborted.set()

    monkeypatch.setattr(ranks, "ABORT_SECONDS", 60 if abort_returns else 0.2)
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.distributed.distributed_c10d, "_abort_process_group", abort)
    leader = ranks.LeaderGroup(worker_settings("none", tensor_parallel_size=2, rank_python="true"))
    leader._device, leader.drop_graphs = torch.device("cuda:0"), dropped.set
    assert "tensor parallelism has stopped" in str(leader.abort("a rank is lost"))
    assert dropped.wait(60) and aborted.is_set() == abort_returns
    released.set()


@pytest.mark.parametrize(
    ("python", "message"),
    [("/no/python", "Cannot start a rank with '/no/python'"), ("false", "rank 1 of the verifier ended with status 1")],
)
def test_a_rank_that_cannot_start_is_an_error(tiny_folders, python, message):
    with pytest.raises(StartupError, match=message):
        two_ranks(tiny_folders[0], rank_python=python)
