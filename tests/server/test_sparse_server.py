"""gpt-oss, and latent attention, through a real server."""

import pytest

from minedraft.engine.metrics import definitions as names
from minedraft_client import Client
from support import heads, models, sparse
from support.oracle import Oracle
from support.servers import eventually, serving

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("name", ["gpt_oss", "kimi_k2"])
def test_tokens_are_transformers_with_preemption_prefix_hits_and_a_lost_verifier(name, tmp_path):
    """Kimi K2 is DeepSeek-V3 with another config. The drafter is a noisy copy of the target."""
    model = sparse.tiny_model(name)
    oracle = Oracle(models.save(model, tmp_path / "oracle"))
    target, drafter = sparse.save(name, model, tmp_path / "t"), sparse.save(name, models.blurred(model), tmp_path / "d")
    cache = "--block-size", 4, "--num-kv-blocks", 24, "--max-model-len", 64, "--max-num-seqs", 6
    flags = "--model", target, "--draft-model", drafter, "--dtype", "float32", "--max-num-batched-tokens", 16
    with serving(*flags, *cache) as served:
        with served.verifier.slowed(0.002):  # so that the requests overlap, and overfill the cache
            heads.check_served(served, oracle, ("sequential", "parallel", "ahead", "auto"))
        eventually(lambda: all(map(served.probe.scrape().get, (names.PREEMPTIONS, names.CACHE_HITS))))

        served.probe.control(mode="sequential")
        prompt, verifier = heads.PROMPTS[-1], served.server.processes()["verifier"]
        with Client(served.grpc, timeout=120) as client:
            with served.verifier.slowed(0.2):
                stream = client.stream(prompt, temperature=0, max_tokens=30, ignore_eos=True)
                first = next(stream)
                verifier.kill()
            assert [token for part in (first, *stream) for token in part.token_ids] == oracle.greedy(prompt, 30)
        assert served.server.processes()["verifier"] != verifier
