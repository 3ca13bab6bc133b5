"""Hybrid and multimodal checkpoints through a real server, with preemption, prefix hits and the loss of a worker.

A server takes long to start, so the suite runs only the first family, and kills no worker.
MINEDRAFT_TEST_FAMILIES=all runs everything.
"""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from minedraft.engine.metrics import definitions as names
from minedraft_client import Client
from support import heads, models, multimodal
from support.oracle import Oracle
from support.servers import eventually, serving

pytestmark = pytest.mark.slow

NAMES = ["qwen3.5 moe, mtp", *multimodal.FAMILIES, "deepseek_v3, mtp"]
SMALL_CACHE = ("--block-size", 4, "--num-kv-blocks", 24, "--max-model-len", 64, "--dtype", "float32")


def save_case(name, folder):
    """Returns the target's folder, the drafter's config, and the modes that it allows."""
    if name.endswith("mtp"):
        return heads.build(name.partition(",")[0], folder).target, {"method": "mtp"}, ("sequential", "parallel", "auto")
    model = multimodal.tiny_wrapper(name)
    drafter = multimodal.save_published(models.blurred(model, 0.004), folder / "drafter")
    target = multimodal.save_published(model, folder / "target")
    return target, {"model": drafter}, ("sequential", "parallel", "ahead", "auto")


@pytest.mark.parametrize("name", NAMES if multimodal.EVERY_FAMILY else NAMES[:1])
def test_a_family_gives_transformers_tokens(name, tmp_path):
    target, drafter, modes = save_case(name, tmp_path)
    oracle = Oracle(target) if name.startswith("deepseek") else multimodal.wrapper_oracle(target)
    config = json.dumps(drafter | {"num_speculative_tokens": 3})
    with serving("--model", target, "--speculative-config", config, *SMALL_CACHE) as served:
        heads.check_served(served, oracle, modes)
        metrics = served.settled()
        assert metrics.get(names.PREEMPTIONS) and metrics.get(names.CACHE_HITS)
        if not multimodal.EVERY_FAMILY:
            return
        served.probe.control(mode="sequential")
        with Client(served.grpc, timeout=300) as client, ThreadPoolExecutor(1) as pool:
            with served.verifier.slowed(0.2):
                stream = client.stream(heads.PROMPTS[1], temperature=0, max_tokens=40, ignore_eos=True)
                tokens = list(next(stream).token_ids)
                with served.verifier.paused():
                    eventually(served.verifier.is_holding)
                    served.server.processes()["verifier"].kill()
            tokens += (token for chunk in pool.submit(list, stream).result() for token in chunk.token_ids)
        assert len(tokens) == 40 and served.settled().get(names.RELOADS, "verifier")
        oracle.check(heads.PROMPTS[1], tokens)
