"""Prompt logprobs and `max_tokens` 0, against transformers."""

import random

import pytest
import torch
from transformers import AutoModelForCausalLM

from minedraft.engine.inputs import limits
from minedraft.errors import InvalidRequestError, WorkerError, WorkerLostError
from minedraft.protocol import MAX_EXTRA_LOGITS
from support import heads, models
from support.engines import MODES, Described, Harness, load_with_head, load_worker
from support.oracle import Oracle

SHARED = random.Random(0).choices(range(4, 32), k=16)
PROMPTS = [[9], *(SHARED + random.Random(length).choices(range(4, 32), k=length) for length in (0, 1, 9, 25))]
SCORED = {"prompt_logprobs": 2, "max_tokens": 12, "ignore_eos": True}


def check_scores(oracle, answer, num_top=2):
    prompt, entries = answer.request.prompt, list(answer.request.prompt_logprobs)
    assert [entry.ids[0] for entry in entries] == prompt[1:]
    expected = oracle.model(torch.tensor([prompt])).logits[0].log_softmax(1)
    for entry, row in zip(entries, expected[:-1], strict=True):
        assert set(entry.ids) == {entry.ids[0], *row.topk(num_top).indices.tolist()}
        assert entry.logprobs == pytest.approx(row[entry.ids].tolist(), abs=1e-3)
        assert abs(entry.ranks[0] - 1 - int((row > row[entry.ids[0]]).sum())) <= 1  # two tokens may nearly tie


class Watched(Described):
    """Calls `watch` with each batch, before the verifier gets it."""

    def verify(self, command, drafts):
        if command.submit:
            self.watch(command.submit)
        return self._worker.verify(command, drafts)


@pytest.mark.parametrize("mode", MODES)
def test_scores_are_right_in_chunks_beside_drafts_and_after_a_cached_prefix(tiny_pair, tiny_oracle, mode):
    harness = Harness(*tiny_pair, mode, max_num_seqs=4, max_num_batched_tokens=14)
    harness.generate(PROMPTS[-1], max_tokens=1)
    answers = harness.generate_all(PROMPTS, stagger=2, logprobs=1, **SCORED)
    for prompt, answer in zip(PROMPTS, answers, strict=True):
        check_scores(tiny_oracle, answer)
        assert answer.ids == tiny_oracle.greedy(prompt, 12) == [entry.ids[0] for entry in answer.logprobs]


def test_a_scored_prompt_enters_the_prefix_cache(tiny_pair):
    harness = Harness(tiny_pair[0])
    harness.generate(SHARED, prompt_logprobs=0, max_tokens=0)
    assert harness.generate([*SHARED, 5], max_tokens=1).request.choices[0].sequence.cached_tokens == 16


def test_no_output_comes_before_the_scores_although_another_choice_is_ahead(tiny_pair, tiny_oracle):
    harness = Harness(tiny_pair[0], max_num_seqs=3, max_num_batched_tokens=8)
    harness.generate(PROMPTS[-1], max_tokens=1)
    harness.scheduler.add = (added := []).append
    answer = harness.submit(PROMPTS[-1], n=2, **SCORED)
    del harness.scheduler.add
    for sequence in reversed(added):
        harness.scheduler.add(sequence)
    while answer.request.scoring:
        assert not answer.outputs
        harness.step()
    assert answer.request.choices[1].output_length > 1
    harness.finish()
    check_scores(tiny_oracle, answer)
    assert answer.ids_of(0) == answer.ids_of(1) == tiny_oracle.greedy(PROMPTS[-1], 12)


def test_preemption_keeps_the_scores_so_far(tiny_pair, tiny_oracle):
    verifier, scored = Watched(tiny_pair[0], num_blocks=15), []
    verifier.watch = lambda batch: scored.extend(row.num_scored for row in batch.rows)
    harness = Harness(verifier, max_num_seqs=2, max_num_batched_tokens=3)
    harness.submit([5] * 12, max_tokens=30, ignore_eos=True)
    answer = harness.submit(PROMPTS[-1], **SCORED)
    sequence = answer.request.choices[0].sequence
    while not sequence.preemptions:
        harness.step()
    assert 0 < sequence.num_unscored < len(PROMPTS[-1]) - 1
    harness.finish()
    check_scores(tiny_oracle, answer)
    assert sum(scored) == len(PROMPTS[-1]) - 1 and answer.ids == tiny_oracle.greedy(PROMPTS[-1], 12)


@pytest.mark.parametrize("error", [WorkerError, WorkerLostError])
def test_scores_survive_a_failed_pass_and_a_lost_verifier(tiny_pair, tiny_oracle, error):
    verifier, batches = Watched(tiny_pair[0]), []

    def fail_the_fifth(batch):
        batches.append(batch)
        if len(batches) == 5:
            raise error("gone")

    verifier.watch = fail_the_fifth
    harness = Harness(verifier, tiny_pair[1], "parallel", max_num_seqs=4, max_num_batched_tokens=10)
    harness.engine.on_loss = lambda name, _: harness.engine.restore(name, verifier.describe())
    for answer in harness.generate_all(PROMPTS[2:], **SCORED):
        check_scores(tiny_oracle, answer)
    assert len(batches) > 5


def test_a_long_prompt_has_few_logits_in_each_pass(tiny_folders, tiny_oracle):
    verifier, counts = Watched(load_worker(tiny_folders[0], max_model_len=400)), []
    verifier.watch = lambda batch: counts.append(sum(row.num_scored for row in batch.rows))
    prompts = [random.Random(length).choices(range(4, 200), k=length) for length in (400, 130)]
    answers = Harness(verifier, max_num_batched_tokens=1024).generate_all(prompts, prompt_logprobs=0, max_tokens=0)
    for answer in answers:
        check_scores(tiny_oracle, answer, num_top=0)
        assert (answer.ids, answer.text, answer.reason) == ([], "", "length")
    assert max(counts) == MAX_EXTRA_LOGITS


def test_sizes_are_refused_by_name(tiny_pair, monkeypatch):
    harness = Harness(tiny_pair[0])
    with pytest.raises(InvalidRequestError, match="input_ids has 257 tokens"):
        harness.submit([5] * 257, max_tokens=0)
    monkeypatch.setattr(limits, "MAX_PROMPT_LOGPROBS", 100)
    with pytest.raises(InvalidRequestError, match=r"^prompt_logprobs has 105 entries"):
        harness.submit([5] * 5, prompt_logprobs=20)


@pytest.mark.slow
def test_logits_that_are_not_finite_fail_only_their_request(tiny_folders, tiny_oracle, tmp_path):
    model = AutoModelForCausalLM.from_pretrained(tiny_folders[0]).requires_grad_(False)
    model.model.embed_tokens.weight[77].fill_(torch.nan)
    harness = Harness(load_worker(models.save(model, tmp_path)))
    bad, good = harness.generate_all([[5, 6, 77, 8, 9], SHARED], prompt_logprobs=2, max_tokens=0)
    assert "not finite" in str(bad.error)
    check_scores(tiny_oracle, good)


@pytest.mark.slow
@pytest.mark.parametrize("graphs", [False, True])
def test_scores_with_a_draft_head_and_in_padded_passes(tmp_path, graphs):
    case = heads.build("eagle3, speculators", tmp_path)
    sizes = {"max_num_seqs": 4, "max_num_batched_tokens": 24}
    pair = load_with_head(case.target, case.head, case.method, device_context={"graphs": graphs}, **sizes)
    harness, oracle = Harness(*pair, "parallel", 3, **sizes), Oracle(case.target)
    for answer in harness.generate_all(PROMPTS, stagger=2, **SCORED):
        check_scores(oracle, answer)
        oracle.check(answer.request.prompt, answer.ids)
        assert answer.request.draft_tokens
