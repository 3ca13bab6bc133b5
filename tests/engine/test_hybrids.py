"""Qwen3.5, whose recurrent layers cannot simply forget a rejected draft, against transformers."""

import json
import random
from pathlib import Path

import msgspec
import pytest
import torch
import transformers

from minedraft.checkpoints import sizing
from minedraft.checkpoints.architecture import read_architecture
from minedraft.engine.metrics import definitions as names
from minedraft.errors import StartupError, WorkerError, WorkerLostError
from minedraft.protocol import VerifyRow
from minedraft.runtime.attention_metadata import SequenceSpan
from minedraft.runtime.kv_cache import allocate_kv_cache
from support import heads, models, multimodal
from support.engines import (
    MODES,
    Described,
    Harness,
    load_with_head,
    load_worker,
    new_requests,
    verify,
    worker_settings,
)

pytestmark = pytest.mark.slow

PROMPTS = [random.Random(length).choices(range(4, 260), k=length) for length in (1, 6, 17, 40)]
LONG = {"max_tokens": 32, "ignore_eos": True}
FIXED_MODES = ["sequential", "parallel", "ahead"]


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    model = multimodal.tiny_wrapper("qwen3.5")
    return [models.save(each, tmp_path_factory.mktemp("hybrid")) for each in (model, models.blurred(model, 0.003))]


@pytest.fixture(scope="module")
def hybrids(folders):
    return load_worker(folders[0]), load_worker(folders[1], drafting=True)


@pytest.fixture(scope="module")
def oracle(folders):
    return multimodal.wrapper_oracle(folders[0])


def check(oracle, prompts, answers, **parameters):
    for prompt, answer in zip(prompts, answers, strict=True):
        assert answer.reason == "length"
        oracle.check(prompt, answer.ids, margin=1e-3, **parameters)


def acceptance(answers):
    return sum(each.request.accepted_tokens for each in answers) / sum(each.request.draft_tokens for each in answers)


def with_states(worker, **changes):
    *others, states = worker.describe().cache_groups
    return Described(worker, cache_groups=(*others, msgspec.structs.replace(states, **changes)))


@pytest.mark.parametrize("mode", MODES)
def test_every_mode_gives_transformers_tokens_with_a_hybrid_drafter_and_chunked_prefill(hybrids, oracle, mode):
    for sampling in ({}, {"temperature": 1.0, "seed": 3}):
        answers = Harness(*hybrids, mode, max_num_seqs=4, max_num_batched_tokens=19).generate_all(
            PROMPTS, stagger=1, **LONG, **sampling
        )
        check(oracle, PROMPTS, answers, **sampling)
        assert mode not in FIXED_MODES or 0.3 < acceptance(answers) < 0.95


@pytest.mark.parametrize("mode", FIXED_MODES)
def test_a_hybrid_that_drafts_for_itself_is_always_right_even_after_its_drafts_are_dropped(hybrids, folders, mode):
    """A wrong state in the drafter costs only drafts, so the output would not show it."""
    harness = Harness(
        hybrids[0], load_worker(folders[0], drafting=True), mode, max_num_seqs=4, max_num_batched_tokens=9
    )
    for _ in range(2):  # the second time with prefix hits
        assert acceptance(harness.generate_all(PROMPTS, **LONG)) == 1


@pytest.mark.parametrize("head", ["eagle3, speculators", "dflash, z-lab"])
def test_a_head_gets_transformers_hidden_states_from_a_hybrid(tmp_path, head):
    layers = {"num_hidden_layers": heads.LAYERS, "layer_types": multimodal.HYBRID["layer_types"] * 2}
    model, case = multimodal.tiny_wrapper("qwen3.5", **heads.SIZES | layers), heads.build(head, tmp_path)
    pair = load_with_head(target := models.save(model, tmp_path / "hybrid"), case.head)
    answers, oracle = heads.run(pair), multimodal.wrapper_oracle(target)
    for seed, (prompt, answer) in enumerate(zip(heads.PROMPTS, answers, strict=True)):
        oracle.check(prompt, answer.ids, temperature=heads.TEMPERATURE, seed=seed)
    assert 0 < acceptance(answers) < 1

    tokens, spec = torch.tensor(heads.PROMPTS[0]), pair[0].describe().hidden_state_spec
    depths = [*spec.aux_layers, *[-1] * (spec.final != "none")]
    expected = model(tokens[None], output_hidden_states=True).hidden_states
    with torch.inference_mode():
        sent = pair[0].model.run(tokens, [SequenceSpan(0, 3, [0], 1)]).hidden_states
    torch.testing.assert_close(sent, torch.cat([expected[depth][0] for depth in depths], 1), atol=1e-4, rtol=1e-4)


def test_ngram_drafts_are_undone_too(hybrids, oracle):
    drafter = load_worker("ngram", drafting=True, method="ngram", prompt_lookup_min=1)
    prompts = [[7, 8, 9] * 5 + list(range(4, 200))]
    answers = Harness(hybrids[0], drafter).generate_all(prompts, **LONG)
    check(oracle, prompts, answers)
    assert acceptance(answers) < 1


def test_more_drafts_than_the_log_holds_are_cut(hybrids, oracle):
    assert hybrids[0].describe().max_drafts == 6
    check(oracle, PROMPTS, Harness(*hybrids, "ahead", k=20).generate_all(PROMPTS, **LONG))
    with pytest.raises(WorkerError, match="more than the 6 drafts"):
        verify(hybrids[0], [VerifyRow(0, 0, 8, 7)], new_requests([[5]]), [torch.zeros(7, dtype=torch.int32)])


def test_prefix_hits_start_from_saved_states(hybrids, oracle):
    harness, prompt = Harness(*hybrids, "parallel"), PROMPTS[3]

    def cached_tokens(prompt):
        before = harness.metric(names.CACHE_HITS)
        check(oracle, [prompt], [harness.generate(prompt, **LONG)])
        return harness.metric(names.CACHE_HITS) - before

    assert [cached_tokens(prompt), cached_tokens(prompt)] == [0, 36]
    assert cached_tokens(prompt[:-5] + [7] * 20) == 28  # a next turn whose template rewrote the last tokens
    # No state was saved where this prompt leaves the first. It saves one there, for the next.
    assert [cached_tokens(prompt[:18] + [token] * 9) for token in (8, 9)] == [0, 16]


@pytest.mark.parametrize("caching", [True, False])
def test_choices_compute_their_prompt_once(hybrids, oracle, caching):
    harness = Harness(*hybrids, enable_prefix_caching=caching)
    answer = harness.generate(PROMPTS[3], n=3, temperature=1.0, seed=1, **LONG)
    assert harness.metric(names.CACHE_HITS) == 2 * 36
    for choice in range(3):
        oracle.check(PROMPTS[3], answer.ids_of(choice), choice, 1e-3, temperature=1.0, seed=1)


def test_a_state_that_was_saved_among_drafts_serves_the_next_turn(folders, oracle):
    pair = (load_worker(each, drafting=each != folders[0], max_model_len=320) for each in folders)
    harness, prompt = Harness(*pair), PROMPTS[3] * 6
    turn = prompt + harness.generate(prompt, **LONG).ids + [5, 6]
    check(oracle, [turn], [harness.generate(turn, **LONG)])
    assert harness.metric(names.CACHE_HITS) == 256


@pytest.mark.parametrize("mode", ["plain", *FIXED_MODES])
def test_preemption_and_a_shortage_of_states_change_no_token(hybrids, oracle, mode):
    verifier = Described(with_states(hybrids[0], num_blocks=3, num_saved_states=2), num_blocks=24)
    harness = Harness(verifier, with_states(hybrids[1], num_blocks=2, num_saved_states=1), mode)
    answers = [harness.submit(prompt, **LONG) for prompt in PROMPTS * 2]
    harness.step()
    assert len(harness.scheduler.running) == 3
    harness.finish()
    check(oracle, PROMPTS * 2, answers)
    assert harness.scheduler.stats.preemptions


@pytest.mark.parametrize("mode", ["plain", *FIXED_MODES])
def test_a_pass_that_fails_after_advancing_its_states_harms_only_its_cause(hybrids, oracle, mode, monkeypatch):
    model = hybrids[0].model
    execute = model.execute

    def failing(tokens, metadata):
        output = execute(tokens, metadata)
        if ((tokens == 3) & (metadata.positions == 30)).any():
            raise WorkerError("unlucky")
        return output

    monkeypatch.setattr(model, "execute", failing)
    harness = Harness(*hybrids, mode, max_num_seqs=5, max_num_batched_tokens=12)
    answers = [harness.submit(prompt, **LONG) for prompt in PROMPTS]
    culprit = harness.submit([3] * 33, **LONG)
    harness.finish()
    assert "unlucky" in str(culprit.error) and harness.metric(names.FAILURES, "verifier") > 1
    check(oracle, PROMPTS, answers)


@pytest.mark.parametrize("name", ["verifier", "drafter"])
@torch.inference_mode()
def test_no_state_of_a_lost_worker_is_trusted(hybrids, oracle, name):
    harness, worker = Harness(*hybrids, "parallel"), hybrids[name == "drafter"]
    harness.engine.on_loss = lambda *_: None
    answers = [harness.submit(prompt, **LONG) for prompt in PROMPTS]
    harness.step(6)
    harness.engine.lose(name, WorkerLostError("gone"))
    if name == "verifier":
        worker.drop_passes()
    for states in filter(None, (cache.recurrent for cache in getattr(worker, "proposer", worker).model.kv_cache)):
        states.matrices.fill_(torch.nan), states.log.fill_(torch.nan), states.lengths.fill_(3)
    harness.engine.restore(name, worker.describe())
    harness.finish()
    check(oracle, PROMPTS, answers)
    assert acceptance(answers) > 0.3


@pytest.mark.parametrize("mode", ["sequential", "ahead"])
def test_padded_passes_and_a_captured_draft_loop_keep_the_states_right(folders, oracle, mode):
    site = {"device_context": {"graphs": True}, "max_num_seqs": 2, "max_num_batched_tokens": 8, "max_model_len": 64}
    pair = [load_worker(folders[0], drafting=each, num_speculative_tokens=3, **site) for each in (False, True)]
    assert pair[1].proposer.graphs
    harness = Harness(*pair, mode, k=2, max_num_seqs=2, max_num_batched_tokens=8)
    answers = harness.generate_all(PROMPTS[:3], max_tokens=12, ignore_eos=True)
    check(oracle, PROMPTS[:3], answers)
    assert acceptance(answers) == 1


@pytest.mark.parametrize("precision", [{"dtype": "bfloat16"}, {"dtype": "auto", "quantization": "int8"}], ids=str)
@torch.inference_mode()
def test_logits_are_the_same_bits_in_any_pass(folders, oracle, precision):
    model, tokens = load_worker(folders[0], **precision).model, torch.tensor(PROMPTS[3])

    def in_passes(size):
        spans = (SequenceSpan(start, start + size, list(range(10)), size) for start in range(0, 40, size))
        return torch.cat([model.run(tokens[span.start : span.end], [span]).logits for span in spans])

    whole, expected = in_passes(40), oracle.model(tokens[None]).logits[0]
    assert (whole - expected).norm() < 0.15 * expected.norm()
    assert torch.equal(in_passes(1), whole) and torch.equal(in_passes(5), whole)


@pytest.mark.parametrize(("value_heads", "drafting"), [(48, False), (32, False), (32, True)])
def test_undoing_five_drafts_takes_under_a_tenth_of_a_state_and_sizing_counts_it(tmp_path, value_heads, drafting):
    """The layers are those of Qwen3.5-27B and of 35B-A3B. A worker's setting is k + 1."""
    transformers.Qwen3_5TextConfig(num_hidden_layers=4, linear_num_value_heads=value_heads).save_pretrained(tmp_path)
    architecture = read_architecture("hybrid", tmp_path, {})
    settings = worker_settings("hybrid", dtype="bfloat16", num_speculative_tokens=6, max_num_seqs=1)
    groups = sizing.size_cache(settings, architecture, 1 << 30, drafting=drafting).groups
    layers = allocate_kv_cache(architecture.layers, groups, 4, torch.bfloat16, torch.device("meta"), keys_by_slot=True)
    states = layers[0].recurrent
    assert states.matrices[0].nbytes == value_heads * 128 * 128 * 4 > 10 * states.log[0, 3:].nbytes
    each_layer = states.matrices[0].nbytes + states.log[0].nbytes
    assert sizing.state_bytes(settings, architecture, drafting=drafting) == 3 * each_layer


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"linear_num_value_heads": 3}, r"linear_num_key_heads \(2\) does not divide"),
        ({"linear_conv_kernel_dim": 0}, "linear_conv_kernel_dim cannot be 0"),
        ({"layer_types": ["linear_attention"] * 4}, "no layer with attention"),
        ({"layer_types": ["full_attention", "sliding_attention"] * 2}, "layers of type 'sliding_attention'"),
    ],
)
def test_a_hybrid_that_cannot_be_served_is_refused_with_the_reason(folders, tmp_path, changes, reason):
    config = json.loads(Path(folders[0], "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"text_config": config["text_config"] | changes}))
    with pytest.raises(StartupError, match=reason):
        read_architecture("hybrid", tmp_path, {})
