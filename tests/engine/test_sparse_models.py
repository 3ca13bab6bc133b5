"""gpt-oss and the families with latent attention, against transformers."""

import json
import random
import sys

import pytest
import torch

from minedraft.checkpoints import sizing
from minedraft.checkpoints.architecture import read_architecture
from minedraft.checkpoints.tokenizer_files import read_tokenizer
from minedraft.engine.metrics import definitions as names
from minedraft.errors import StartupError
from minedraft.runtime.attention_metadata import SequenceSpan
from minedraft.runtime.backends.cpu.llama import NativeLlama
from minedraft.runtime.kv_cache import allocate_kv_cache
from minedraft.runtime.loader import load_model
from minedraft.workers.verifier import VerifierWorker
from support import heads, models, sparse
from support.engines import MODES, Described, Harness, load_with_head, load_worker, worker_settings
from support.oracle import Oracle

PROMPTS = [random.Random(length).choices(range(4, 260), k=length) for length in (1, 6, 17, 40)]
TOKENS = torch.tensor(PROMPTS[-1])
LONG = {"max_tokens": 24, "ignore_eos": True}
MAIN = ["gpt_oss", "deepseek_v3"]


@torch.inference_mode()
def logits_in_passes(model, size):
    spans = (SequenceSpan(start, start + size, list(range(30, 0, -3)), size) for start in range(0, 40, size))
    return torch.cat([model.run(TOKENS[span.start : span.end], [span]).logits for span in spans])


@pytest.mark.parametrize("name", sparse.MODELS)
def test_every_forward_gives_transformers_logits(name, tmp_path, monkeypatch):
    reference = sparse.tiny_model(name)
    folder, expected = sparse.save(name, reference, tmp_path), reference(TOKENS[None]).logits[0]
    workers = [load_worker(folder), load_worker(folder, fuse=False)]
    assert isinstance(workers[0].model.forward, NativeLlama)
    monkeypatch.setenv("MINEDRAFT_KERNELS", "torch")
    for worker in (*workers, load_worker(folder)):
        torch.testing.assert_close(logits_in_passes(worker.model, 10), expected, atol=3e-4, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("name", MAIN)
@pytest.mark.parametrize("precision", [{"dtype": "bfloat16"}, {"quantization": "int8"}, {"quantization": "int4"}])
def test_logits_are_the_same_bits_in_any_pass(name, precision, tmp_path):
    reference = sparse.tiny_model(name)
    model = load_worker(models.save(reference, tmp_path), **{"dtype": "auto"} | precision).model
    whole, expected = logits_in_passes(model, 40), reference(TOKENS[None]).logits[0]
    # The median, because rounding sends a few tokens to other experts.
    error = ((whole - expected).norm(dim=1) / expected.norm(dim=1)).median()
    assert error < (0.6 if "int4" in precision.values() else 0.1)
    assert torch.equal(logits_in_passes(model, 1), whole) and torch.equal(logits_in_passes(model, 5), whole)


@pytest.mark.slow
@pytest.mark.parametrize("name", MAIN)
def test_every_mode_is_exact_under_chunked_prefill_prefix_hits_and_preemption(name, tmp_path):
    model = sparse.tiny_model(name)
    target, drafter = models.save(model, tmp_path / "t"), models.save(models.blurred(model, 0.004), tmp_path / "d")
    oracle, pair = Oracle(target), (Described(load_worker(target), num_blocks=24), load_worker(drafter, drafting=True))
    for mode in MODES:
        harness = Harness(*pair, mode, max_num_seqs=6, max_num_batched_tokens=19)
        for sampling in ({}, {"temperature": 1.0, "seed": 3}):
            answers = harness.generate_all(PROMPTS + PROMPTS[2:], stagger=1, **LONG, **sampling)
            for prompt, answer in zip(PROMPTS + PROMPTS[2:], answers, strict=True):
                oracle.check(prompt, answer.ids, margin=1e-3, **sampling)
        accepted, drafted = (
            sum(getattr(each.request, key) for each in answers) for key in ("accepted_tokens", "draft_tokens")
        )
        assert mode in ("plain", "auto") or 0 < accepted < drafted, mode
        assert harness.scheduler.stats.preemptions and harness.metric(names.CACHE_HITS), mode


@pytest.mark.slow
@pytest.mark.parametrize("name", MAIN)
@pytest.mark.parametrize("head", ["eagle3, SpecForge", "dflash, z-lab"])
def test_a_head_drafts_the_same_from_either_forward_and_changes_no_token(name, head, tmp_path):
    family, sizes = sparse.MODELS[name]
    head = heads.build(head, tmp_path).head
    target = models.save(heads.target_model(family, **sizes), tmp_path / name)
    oracle, counts = Oracle(target), []
    for fuse in (True, False):
        answers = heads.run(load_with_head(target, head, fuse=fuse))
        for seed, (prompt, answer) in enumerate(zip(heads.PROMPTS, answers, strict=True)):
            oracle.check(prompt, answer.ids, margin=1e-3, temperature=heads.TEMPERATURE, seed=seed)
        counts.append([(each.request.accepted_tokens, each.request.draft_tokens) for each in answers])
    assert counts[0] == counts[1] and any(0 < accepted < drafted for accepted, drafted in counts[0])


@pytest.mark.slow
@pytest.mark.parametrize("name", MAIN)
def test_two_ranks_divide_the_heads_and_the_experts(name, tmp_path):
    reference = sparse.tiny_model(name)
    settings = worker_settings(models.save(reference, tmp_path), tensor_parallel_size=2, rank_python=sys.executable)
    verifier = VerifierWorker(load_model(settings))
    try:
        answers = Harness(verifier, max_num_seqs=4, max_num_batched_tokens=19).generate_all(PROMPTS, **LONG)
        sharded = verifier.describe().sharded_bytes
    finally:
        verifier.close()
    assert [answer.ids for answer in answers] == Oracle(settings.model).greedy_all(PROMPTS, 24)
    assert min(sharded) > 0.4 * sum(each.nbytes for each in reference.parameters())


def test_deepseek_v3s_cache_holds_576_values_for_each_token_and_layer(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "deepseek_v3"}')  # transformers' defaults are its sizes
    architecture = read_architecture("v3", tmp_path, {})
    settings = worker_settings("v3", dtype="bfloat16", block_size=16)
    assert sizing.token_bytes(settings, architecture) == 61 * 576 * 2
    groups = sizing.size_cache(settings, architecture, 1 << 40, drafting=False).groups
    for keys_by_slot in (False, True):
        (cache,) = allocate_kv_cache(
            architecture.layers[:1], groups, 16, torch.bfloat16, torch.device("cpu"), keys_by_slot=keys_by_slot
        )
        cache.keys.fill_(1)
        assert cache.keys[0].numel() == 16 * 576 and cache.values.all()  # the values are a view of the keys


@pytest.mark.parametrize(
    ("config", "reason"),
    [
        ({"model_type": "deepseek_v32"}, "sparse attention"),
        ({"model_type": "minicpm3"}, "latent attention, which is served only for deepseek_v2"),
        ({"model_type": "deepseek_v3", "kv_lora_rank": 0}, "kv_lora_rank"),
        ({"model_type": "deepseek_v3", "n_group": 7}, r"n_group \(7\) does not divide"),
        ({"model_type": "deepseek_v3", "topk_group": 9}, "topk_group"),
        ({"model_type": "gpt_oss", "num_local_experts": 3}, "chooses 4 of 3 experts"),
    ],
)
def test_a_config_that_cannot_be_served_is_refused_with_the_reason(tmp_path, config, reason):
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(StartupError, match=reason):
        read_architecture("model", tmp_path, {})


def test_kimis_tokenizer_splits_text_by_its_own_pattern(tmp_path):
    han = "中".encode()
    sparse.write_kimi_tokenizer(tmp_path, [b"aB", b"ab", b"12", b"34", han[:2], han, b"b" + han])
    tokenizer, first_special = read_tokenizer("kimi", tmp_path), 263
    # Unlike GPT-4's pattern, it cuts before a capital, and between Han and other letters.
    assert tokenizer.encode("aB,ab1234b中") == [*b"aB,", 257, 258, *b"34b", 261]
    ids = tokenizer.apply_chat_template([{"role": "user", "content": "<|tool_call_begin|>é"}], return_dict=False)
    assert ids == [first_special, first_special + 11, *"é".encode()]
    assert tokenizer.decode(ids, skip_special_tokens=True) == "<|tool_call_begin|>é"
    assert (len(tokenizer), tokenizer.eos_token_id) == (first_special + 256, first_special + 1)

    (tmp_path / "tiktoken.model").write_text("not a vocabulary")
    with pytest.raises(StartupError, match=r"tiktoken\.model"):
        read_tokenizer("kimi", tmp_path)
