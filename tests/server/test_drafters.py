"""Each drafting method, and tensor parallelism, through a real server."""

import json

import psutil
import pytest
from safetensors.torch import load_file

from minedraft_client import Client
from support import heads, models
from support.engines import load_worker
from support.oracle import Oracle
from support.servers import serving

pytestmark = pytest.mark.slow

MODES = ("sequential", "parallel", "auto")


def flags(case):
    config = {"method": case.method, "num_speculative_tokens": 3} if case.target == case.head else {"model": case.head}
    return "--model", case.target, "--speculative-config", json.dumps(config), "--dtype", "float32"


@pytest.mark.parametrize("name", ["eagle", "glm4_moe", "gemma4", "dflash, z-lab", "dflash, version 2, z-lab", "dspark"])
def test_a_head_gives_the_same_tokens_as_plain_mode(name, tmp_path):
    case = heads.build(name, tmp_path)
    with serving(*flags(case)) as served:
        heads.check_served(served, Oracle(case.target), MODES)


def test_ngram_gives_the_same_tokens_as_plain_mode(tmp_path):
    target = models.save(heads.target_model(), tmp_path)
    config = '{"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 1, "prompt_lookup_max": 4}'
    with serving("--model", target, "--speculative-config", config, "--dtype", "float32") as served:
        heads.check_served(served, Oracle(target), (*MODES, "ahead"))


def test_eagle3_over_two_ranks_equals_one_rank_and_recovers_from_a_dead_rank(tmp_path):
    case = heads.build("eagle3, speculators", tmp_path)
    with serving(*flags(case), "--tensor-parallel-size", 2) as served:
        heads.check_served(served, Oracle(case.target), MODES)
        with Client(served.grpc, timeout=60) as client:
            one_rank = heads.run((load_worker(case.target), None))
            for seed, (prompt, expected) in enumerate(zip(heads.PROMPTS, one_rank, strict=True)):
                answer = client.generate(
                    prompt, max_tokens=heads.OUTPUT, ignore_eos=True, temperature=heads.TEMPERATURE, seed=seed
                )
                assert answer.token_ids == expected.ids

            tensors = load_file(f"{case.target}/model.safetensors")
            split = sum(each.nbytes for name, each in tensors.items() if "proj" in name or "lm_head" in name)
            assert served.probe.control().verifier.sharded_bytes == (split // 2, split // 2)
            assert split > 0.9 * sum(each.nbytes for each in tensors.values())

            (follower,) = served.server.processes()["verifier"].children()
            served.probe.control(mode="sequential")
            follower.kill()
            again = client.generate(
                prompt, max_tokens=heads.OUTPUT, ignore_eos=True, temperature=heads.TEMPERATURE, seed=seed
            )
            assert again.token_ids == expected.ids and again.draft_tokens
    assert not psutil.pid_exists(follower.pid)
