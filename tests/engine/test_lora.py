"""LoRA adapters in the engine, against PEFT."""

import sys
from contextlib import closing

import pytest

from minedraft.engine.metrics import definitions as names
from minedraft.errors import InvalidRequestError, StartupError, WorkerError
from minedraft.protocol import VerifyRow
from minedraft.runtime.backends.reference import torch_backend
from minedraft.runtime.loader import load_model
from minedraft.workers.verifier import VerifierWorker
from support import formats, heads, models, multimodal, sparse
from support.engines import MODES, Described, Harness, load_worker, new_requests, verify, worker_settings
from support.lora import (
    EVERY_LINEAR,
    MIXED,
    PROMPT,
    SCORED,
    SMALL,
    assert_follows_the_oracles,
    assert_scores_match,
    save_adapters,
    save_mixtral_adapter,
    scores,
)

SEEDED = {"temperature": 0.9, "seed": 5}


@pytest.fixture(scope="module")
def adapters(tiny_oracle, tmp_path_factory):
    return save_adapters(tiny_oracle, tmp_path_factory.mktemp("adapters"))


@pytest.fixture(scope="module")
def verifier(tiny_folders, adapters):
    return load_worker(tiny_folders[0], lora_modules=adapters[0])


@pytest.mark.parametrize("sampling", [pytest.param({}, marks=pytest.mark.slow), SEEDED], ids=["greedy", "seeded"])
def test_a_batch_of_several_adapters_gives_pefts_tokens_in_every_mode(verifier, adapters, tiny_pair, sampling):
    for mode in MODES:
        harness = Harness(verifier, tiny_pair[1], mode, **SMALL)
        answers = assert_follows_the_oracles(harness, adapters[1], PROMPT, **sampling)
        assert mode in ("plain", "auto") or all(answer.request.draft_tokens for answer in answers.values())


@pytest.mark.slow
def test_drafts_are_accepted_and_rejected_under_an_adapter(tiny_folders, tiny_oracle, tiny_pair, tmp_path):
    modules, oracles = save_adapters(tiny_oracle, tmp_path, slight=EVERY_LINEAR | {"lora_alpha": 1})
    harness = Harness(load_worker(tiny_folders[0], lora_modules=modules), tiny_pair[1])
    assert 0 < assert_follows_the_oracles(harness, oracles, PROMPT, 40)["slight"].acceptance < 1


@pytest.mark.slow
def test_siblings_have_their_requests_adapter(tiny_folders, tiny_oracle, tiny_pair, tmp_path):
    modules, oracles = save_adapters(tiny_oracle, tmp_path, slight=EVERY_LINEAR | {"lora_alpha": 1})
    harness = Harness(load_worker(tiny_folders[0], lora_modules=modules), tiny_pair[1], siblings=3)
    assert_follows_the_oracles(harness, oracles, PROMPT, 40)
    assert harness.metric(names.SIBLINGS_ACCEPTED) > 4


def test_a_cached_prefix_is_shared_only_under_the_same_adapter(verifier, adapters, tiny_pair):
    harness = Harness(verifier, tiny_pair[1])
    for cached in (0, 36):
        for name, oracle in adapters[1].items():
            answer = harness.generate(PROMPT, lora_name=name, max_tokens=4, ignore_eos=True)
            assert (answer.ids, answer.request.choices[0].sequence.cached_tokens) == (oracle.greedy(PROMPT, 4), cached)
    assert not harness.generate(PROMPT, lora_name="all", cache_salt="a").request.choices[0].sequence.cached_tokens


def test_a_preempted_request_keeps_its_adapter(verifier, adapters, tiny_pair):
    harness = Harness(Described(verifier, num_blocks=20), tiny_pair[1], **SMALL)
    assert_follows_the_oracles(harness, adapters[1], PROMPT[:12], 30)
    assert harness.metric(names.PREEMPTIONS)


def test_requests_keep_their_adapters_through_a_failed_pass(verifier, adapters, monkeypatch):
    calls, execute = iter(range(1000)), verifier.model.execute

    def fail_once(*given):
        if next(calls) == 8:
            raise WorkerError("unlucky")
        return execute(*given)

    monkeypatch.setattr(verifier.model, "execute", fail_once)
    assert_follows_the_oracles(Harness(verifier, **SMALL), adapters[1], PROMPT)
    assert next(calls) > 9


@pytest.mark.slow
def test_a_requests_bits_depend_neither_on_the_batch_nor_on_the_other_adapters(tiny_folders, adapters, tiny_pair):
    modules, dtype = adapters[0], "bfloat16"
    crowd = Harness(load_worker(tiny_folders[0], dtype=dtype, lora_modules=modules), tiny_pair[1], **SMALL)
    if "native" not in crowd.engine.verifier_info.kernels:
        pytest.skip("torch's own products depend on the batch")
    together = {name: crowd.submit(PROMPT, lora_name=name, **SCORED) for name in adapters[1]}
    crowd.finish()
    for name in (None, "mixed"):
        alone = load_worker(tiny_folders[0], dtype=dtype, lora_modules={name: modules[name]} if name else {})
        assert scores(Harness(alone).generate(PROMPT, lora_name=name, **SCORED)) == scores(together[name])


def test_an_unknown_adapter_is_refused_by_name(verifier, tiny_pair):
    harness = Harness(verifier)
    assert harness.input_processor.parameters({"model": "mixed"}).lora_name == "mixed"
    assert harness.input_processor.parameters({"model": "ensemble", "lora_name": ""}).lora_name is None
    for field in ("lora_name", "model"):
        with pytest.raises(InvalidRequestError, match=f"^{field} is 'mixd'.* has 'all', 'mixed'"):
            harness.submit(PROMPT, **{field: "mixd"})
    with pytest.raises(InvalidRequestError, match=r"^lora_name is 'all'.*--lora-modules"):
        Harness(tiny_pair[0]).submit(PROMPT, lora_name="all")
    update = new_requests([PROMPT])
    update.new_requests[0].adapter = 3
    with pytest.raises(WorkerError, match="adapter that does not exist"):
        verify(verifier, [VerifyRow(0, 0, 2)], update)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "tolerance"),
    [
        ({}, 1e-3),
        ({"fuse": False}, 1e-3),
        ({"device_context": {"backend": torch_backend()}}, 1e-3),
        ({"device_context": {"graphs": True}}, 1e-3),
        ({"device_context": {"graphs": True}, "fuse": False}, 1e-3),
        ({"dtype": "float16"}, 0.03),
        ({"quantization": "int8"}, 0.25),
        ({"quantization": "int8", "fuse": False}, 0.25),
    ],
    ids=["native", "generic", "torch", "graphs", "generic graphs", "float16", "int8", "generic int8"],
)
def test_every_forward_gives_pefts_logprobs(tiny_folders, adapters, options, tolerance):
    worker = load_worker(tiny_folders[0], lora_modules=adapters[0], **SMALL, **options)
    assert_scores_match(worker, adapters[1], tolerance)
    if tolerance <= 1e-3:
        assert_follows_the_oracles(Harness(worker, **SMALL), adapters[1], PROMPT)


EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
FAMILIES = {
    "gemma3_text": ({"head_dim": 16, "tie_word_embeddings": True}, MIXED),
    "phi3": ({}, EVERY_LINEAR),
    "gpt2": ({}, EVERY_LINEAR),
    "qwen3_moe": (EXPERTS, EVERY_LINEAR),  # to PEFT, that includes the experts and their router
    "gpt_oss": (sparse.GPT_OSS, {"target_modules": [], "target_parameters": ["experts.gate_up_proj", "router.weight"]}),
}


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_other_families(tmp_path, family):
    changes, options = FAMILIES[family]
    folder = models.save(models.tiny_model(models.tiny_config(family, **changes)), tmp_path / "base")
    modules, oracles = save_adapters(folder, tmp_path, own=options)
    assert_scores_match(load_worker(folder, lora_modules=modules, **SMALL), oracles)


@pytest.mark.slow
def test_experts_that_an_adapter_stores_one_by_one(tmp_path):
    """That is the form from before transformers stacked them. PEFT converts it when it loads it."""
    folder = models.save(models.tiny_model(models.tiny_config("mixtral", num_local_experts=4)), tmp_path / "base")
    modules, oracles = save_adapters(folder, tmp_path, stacked=EVERY_LINEAR | {"r": 2})
    modules["old"], oracles["old"] = save_mixtral_adapter(oracles[None], tmp_path / "old")
    for options in ({}, {"fuse": False}, {"device_context": {"backend": torch_backend()}}):
        assert_scores_match(load_worker(folder, lora_modules=modules, **options, **SMALL), oracles)


@pytest.mark.slow
def test_latent_attention_and_shared_experts(tmp_path):
    folder = models.save(models.tiny_model(models.tiny_config("deepseek_v3", **sparse.DEEPSEEK)), tmp_path / "base")
    adapted = r".*(q_a_proj|q_b_proj|kv_a_proj_with_mqa|o_proj|shared_experts\.\w+_proj)"
    modules, oracles = save_adapters(folder, tmp_path, own={"target_modules": adapted})
    assert_scores_match(load_worker(folder, lora_modules=modules, **SMALL), oracles)
    with pytest.raises(StartupError, match=r"'folded'.*kv_b_proj, which latent attention folds"):
        load_worker(folder, lora_modules=save_adapters(folder, tmp_path, folded={"target_modules": ["kv_b_proj"]})[0])


@pytest.mark.slow
@pytest.mark.parametrize(("ranks", "device"), [(1, "cpu"), pytest.param(2, "cuda:0,1", marks=pytest.mark.gpu(count=2))])
def test_a_quantised_checkpoint_in_act_order(tmp_path, ranks, device):
    model = models.tiny_model(models.tiny_config(hidden_size=128, intermediate_size=128))
    for name, parameter in model.named_parameters():
        parameter *= 0.5 if "proj" in name else 1  # so that attention does not saturate
    folder, reference = formats.quantise_folder(models.save(model, tmp_path / "source"), tmp_path, "gptq-act-order")
    modules, oracles = save_adapters(reference, tmp_path, own=EVERY_LINEAR | {"lora_alpha": 4})
    options = {"tensor_parallel_size": ranks, "rank_python": sys.executable, "device": device, **SMALL}
    with closing(VerifierWorker(load_model(worker_settings(folder, lora_modules=modules, **options)))) as worker:
        assert_scores_match(worker, oracles, 0.05)


def hybrid(name, folder, **options):
    """The adapter is one of the multimodal model, so its tensors have that model's names, also for the vision tower."""
    base = models.save(multimodal.tiny_wrapper(name), folder / "base")
    return base, *save_adapters(multimodal.wrapper_oracle(base), folder, own=options or EVERY_LINEAR)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen3.5", "qwen3.5 moe"])
def test_a_hybrid_inside_a_multimodal_checkpoint(tmp_path, name):
    options = (
        {
            "target_modules": r".*(in_proj_\w+|shared_expert\.\w+_proj|shared_expert_gate)",
            "target_parameters": ["experts.down_proj"],
        }
        if "moe" in name
        else {}
    )
    folder, modules, oracles = hybrid(name, tmp_path, **options)
    worker = load_worker(folder, lora_modules=modules, **SMALL)
    assert_scores_match(worker, oracles)
    harness = Harness(worker, load_worker(folder, drafting=True, **SMALL), **SMALL)
    assert all(each.request.draft_tokens for each in assert_follows_the_oracles(harness, oracles, PROMPT).values())


@pytest.mark.slow
def test_a_layer_that_a_forward_would_skip_is_refused(tiny_folders, adapters, tmp_path, monkeypatch):
    folder, modules, _ = hybrid("llama 4", tmp_path, target_modules=[], target_parameters=["experts.down_proj"])
    with pytest.raises(StartupError, match=r"'own'.*routed experts cannot be adapted"):
        load_worker(folder, lora_modules=modules)
    monkeypatch.setattr("minedraft.runtime.backends.cpu.llama._native_lora", lambda _: None)
    with pytest.raises(StartupError, match=r"'all'.*q_proj cannot be adapted"):
        load_worker(tiny_folders[0], lora_modules=adapters[0])


@pytest.mark.slow
def test_a_draft_head_takes_the_adapted_targets_hidden_states(tmp_path):
    case = heads.build("eagle3, speculators", tmp_path)
    modules, oracles = save_adapters(case.target, tmp_path, slight=MIXED | {"lora_alpha": 0.2, "alpha_pattern": {}})
    target = worker_settings(case.target, lora_modules=modules)
    drafter = load_worker(case.head, drafting=True, method=case.method, partner=target)
    verifier = load_worker(case.target, lora_modules=modules, partner=worker_settings(case.head, method=case.method))
    harness = Harness(verifier, drafter, **SMALL)
    for cached in (False, True):
        answer = assert_follows_the_oracles(harness, oracles, PROMPT[:20], 40, **SEEDED)["slight"]
        assert 0 < answer.acceptance < 1 and bool(answer.request.choices[0].sequence.cached_tokens) == cached


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "device"),
    [
        ("qwen3.5 moe", "cpu"),
        *(pytest.param(each, "cuda:0,1", marks=pytest.mark.gpu(count=2)) for each in ("llama", "qwen3.5 moe")),
    ],
)
def test_two_ranks_shard_the_adapters(tiny_folders, adapters, tmp_path, family, device):
    folder, modules, oracles = (
        (tiny_folders[0], *adapters)
        if family == "llama"
        else hybrid(family, tmp_path, **EVERY_LINEAR, target_parameters=["experts.gate_up_proj", "experts.down_proj"])
    )
    ranks = {"tensor_parallel_size": 2, "rank_python": sys.executable, "device": device}
    worker = VerifierWorker(load_model(worker_settings(folder, lora_modules=modules, **ranks, **SMALL)))
    try:
        assert_scores_match(worker, oracles)
    finally:
        worker.close()
