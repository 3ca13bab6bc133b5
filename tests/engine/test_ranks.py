"""Tensor parallelism with rank 0 in this process."""

import signal
import sys

import psutil
import pytest

from minedraft.errors import StartupError, WorkerError
from minedraft.protocol import Batch, Row
from minedraft.runtime import ranks
from minedraft.runtime.loading import load_model
from minedraft.workers.verifier import VerifierWorker
from support import models
from support.engines import Harness, worker_settings
from support.oracle import Oracle

ROWS = Batch([Row(0, [5, 6], [0], 1)])


def two_ranks(folder, **changes):
    return VerifierWorker(
        load_model(worker_settings(folder, **{"tensor_parallel_size": 2, "rank_python": sys.executable, **changes}))
    )


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda:0,1", marks=pytest.mark.gpu(count=2))])
def test_experts_and_biases_are_split_too_and_a_frozen_rank_is_an_error(tmp_path, monkeypatch, device):
    monkeypatch.setattr(ranks, "TIMEOUT_SECONDS", 5.0)
    model = models.tiny_model(models.tiny_config("glm4_moe", **models.GLM))
    verifier = two_ranks(folder := models.save(model, tmp_path), device=device)
    try:
        prompts = [[5, 6, 7], list(range(10, 200))]  # the longer has a pass with no logits
        answers = Harness(verifier, max_num_seqs=2, max_num_batched_tokens=64).generate_all(prompts, ignore_eos=True)
        assert [answer.ids for answer in answers] == [Oracle(folder).greedy(prompt, 16) for prompt in prompts]
        whole = (each for name, each in model.named_parameters() if "proj" in name or "lm_head" in name)
        assert verifier.describe().sharded_bytes == (sum(each.nbytes for each in whole) // 2,) * 2

        (follower,) = verifier.model.leader.followers
        follower.send_signal(signal.SIGSTOP)
        for _ in range(2):
            with pytest.raises(WorkerError, match="tensor parallelism has stopped"):
                verifier.verify(ROWS, [])
        assert not psutil.pid_exists(follower.pid)
    finally:
        verifier.close()


@pytest.mark.parametrize(
    ("python", "message"),
    [("/no/python", "Cannot start a rank with '/no/python'"), ("false", "rank 1 of the verifier ended with status 1")],
)
def test_a_rank_that_cannot_start_is_an_error(tiny_folders, python, message):
    with pytest.raises(StartupError, match=message):
        two_ranks(tiny_folders[0], rank_python=python)
