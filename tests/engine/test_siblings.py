"""Siblings, the further tokens verified at the positions of drafts: they gain tokens, and change none."""

import random
from dataclasses import replace

import msgspec
import pytest
import torch
from transformers import AutoModelForCausalLM

from minedraft.engine.metrics import definitions as names
from minedraft.errors import WorkerError
from minedraft.protocol import DraftCommand, DraftRow, SamplingParams, VerifyRow
from minedraft.runtime.backends.noise import gumbel_noise
from support import models
from support.engines import Described, Harness, load_worker, new_requests, verify

PROMPTS = [random.Random(length).choices(range(4, models.VOCAB_SIZE), k=length) for length in (1, 8, 50)]
LONG = {"max_tokens": 40, "ignore_eos": True}
PARAMETERS = [
    {},
    {"temperature": 1.0, "seed": 1},
    {"temperature": 1.5, "seed": 2, "top_k": 3, "top_p": 0.9},
    {"repetition_penalty": 0.6, "frequency_penalty": 0.7, "presence_penalty": -1},
    {"logit_bias": {2: 7}, "min_tokens": 20, "ignore_eos": False},
]


def ids_of(answers):
    return [answer.ids for answer in answers]


@pytest.mark.parametrize("parameters", PARAMETERS, ids=str)
@pytest.mark.parametrize("mode", ["sequential", pytest.param("parallel", marks=pytest.mark.slow)])
def test_siblings_save_passes_and_change_no_token(tiny_pair, tiny_oracle, mode, parameters):
    chain, tree = (Harness(*tiny_pair, mode, siblings=count) for count in (0, 3))
    expected, answers = (each.generate_all(PROMPTS, **LONG | parameters) for each in (chain, tree))
    assert ids_of(answers) == ids_of(expected)
    tiny_oracle.check(PROMPTS[2], answers[2].ids, **LONG | parameters)
    assert 0 < tree.metric(names.SIBLINGS_ACCEPTED) < tree.metric(names.SIBLINGS)
    assert tree.metric(names.DRAFTS) < chain.metric(names.DRAFTS) and not chain.metric(names.SIBLINGS)


def test_both_prefix_caches_hold_the_kv_of_accepted_siblings(tiny_pair):
    def continued(harness, prompt):
        answer = harness.generate(prompt, logprobs=1, **LONG)
        return answer.ids, [entry.logprobs for entry in answer.logprobs], answer.request.accepted_tokens

    confidences = []

    class Recording(Described):
        def draft(self, command, forwarded):
            output, drafts = self._worker.draft(command, forwarded)
            confidences.append(output.confidences)
            return output, drafts

    harness = Harness(tiny_pair[0], Recording(tiny_pair[1]), siblings=3)
    prompt = PROMPTS[1] + harness.generate(PROMPTS[1], **LONG).ids
    assert harness.metric(names.SIBLINGS_ACCEPTED) > 2
    confidences.clear()
    cached = continued(harness, prompt), list(confidences)
    assert harness.metric(names.CACHE_HITS) >= 40
    confidences.clear()
    assert cached == (continued(Harness(tiny_pair[0], Recording(tiny_pair[1])), prompt), confidences)


def test_requests_with_logprobs_or_masks_get_none_beside_one_that_does(tiny_pair):
    regex = {"guided_regex": "[a-z]{30}", "ignore_eos": False}
    others = [{"logprobs": 2}, regex, {"allowed_token_ids": list(range(4, 200))}]
    harness = Harness(*tiny_pair, siblings=3)
    for parameters in others:
        assert harness.generate(PROMPTS[1], **LONG | parameters).request.draft_tokens
    assert not harness.metric(names.SIBLINGS)
    requests = [*others, {"prompt_logprobs": 1}, {}]
    answers = [harness.submit(PROMPTS[1], **LONG | parameters) for parameters in requests]
    harness.finish()
    assert harness.metric(names.SIBLINGS_ACCEPTED)
    assert ids_of(answers) == [Harness(tiny_pair[0]).generate(PROMPTS[1], **LONG | each).ids for each in requests]


@pytest.mark.slow
def test_the_mode_may_change_while_siblings_are_in_flight(tiny_pair):
    harness, rng = Harness(*tiny_pair, siblings=3), random.Random(0)
    planner, with_siblings = harness.engine.planner, harness.engine.planner._fixed
    planner._fixed = lambda: replace(with_siblings(), num_siblings=3 * (planner.settings.mode != "ahead"))
    answers = [harness.submit(prompt, max_tokens=150, ignore_eos=True) for prompt in PROMPTS]
    while not harness.scheduler.idle:
        mode = rng.choice(["plain", "sequential", "parallel", "ahead"])
        planner.settings = msgspec.structs.replace(planner.settings, mode=mode)
        harness.step(rng.randint(1, 3))
    assert harness.metric(names.SIBLINGS_ACCEPTED) > 5
    assert ids_of(answers) == ids_of(Harness(tiny_pair[0]).generate_all(PROMPTS, max_tokens=150, ignore_eos=True))


def test_auto_verifies_siblings_when_further_tokens_cost_nothing(tiny_pair):
    verifier, drafter = (
        Described(worker, pass_seconds=((1, seconds), (64, seconds)))
        for worker, seconds in zip(tiny_pair, (10.0, 1e-4), strict=True)
    )
    harness = Harness(verifier, drafter, "auto", draft_device="cpu:0")
    assert harness.generate(PROMPTS[1], **LONG).ids == Harness(tiny_pair[0]).generate(PROMPTS[1], **LONG).ids
    assert harness.metric(names.SIBLINGS_ACCEPTED)


@pytest.mark.parametrize("temperature", [0.0, 1.0])
def test_siblings_are_the_drafters_next_best_tokens_with_their_probabilities(tiny_pair, tiny_folders, temperature):
    prompts, sampling = PROMPTS[1:], SamplingParams(temperature=temperature, seed=7)
    rows = [DraftRow(slot, 0, len(prompt), max_new_drafts=1 + 2 * slot) for slot, prompt in enumerate(prompts)]
    command = DraftCommand(rows, new_requests(prompts, [sampling] * 2), models.VOCAB_SIZE, num_siblings=2)
    output, tensor = tiny_pair[1].draft(command, [])
    drafter = AutoModelForCausalLM.from_pretrained(tiny_folders[1]).requires_grad_(False)
    for prompt, row, probabilities in zip(
        prompts, tensor.view(2, 9).tolist(), output.sibling_probabilities, strict=True
    ):
        for depth, reported in enumerate(probabilities):
            scores = drafter(torch.tensor([prompt + row[:depth]])).logits[0, -1]
            scores += temperature * gumbel_noise(torch.tensor([[7, 0, len(prompt) + depth, 0]]), len(scores))[0]
            values, tokens = scores.sort(descending=True)
            assert [row[depth], *row[3 + 2 * depth : 5 + 2 * depth]] == tokens[:3].tolist()
            assert reported == pytest.approx(values[1:].softmax(0)[:2].tolist(), abs=1e-3)
    assert list(map(len, output.sibling_probabilities)) == [1, 3]


def test_the_verifier_refuses_siblings_that_it_cannot_verify(tiny_pair, tiny_folders):
    def run(worker, siblings, sampling=None):
        update = new_requests([PROMPTS[1]], sampling and [sampling])
        return verify(worker, [VerifyRow(0, 0, 10, 2, siblings=siblings)], update, [torch.arange(4, 8).int()])

    assert run(tiny_pair[0], ((1, 3), (0, 2)))[0].tokens[0]
    for siblings in (((2, 3),), ((-1, 3),), ((0, 4),), ((0, -1),)):
        with pytest.raises(WorkerError, match="siblings that do not exist"):
            run(tiny_pair[0], siblings)
    with pytest.raises(WorkerError, match="logprobs cannot have siblings"):
        run(tiny_pair[0], ((0, 2),), SamplingParams(logprobs=1))
    with pytest.raises(WorkerError, match="cannot verify siblings"):
        run(load_worker(tiny_folders[0], fuse=False), ((0, 2),))
