"""Logits that are not finite fail their own request and no other. A drafter's bad output only costs drafts."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from minedraft.engine.metrics import definitions as names
from minedraft.protocol import SamplingParams, VerifyRow
from minedraft.runtime.backends.reference import torch_backend
from support import models
from support.engines import Described, Harness, load_worker, new_requests, verify

POISON = 77  # its embedding is NaN
PROMPT = [10, 11, 12, 13, 14, 15, 16, 17, 18]
NOT_POISON = {"logit_bias": {POISON: -100}, "max_tokens": 8, "ignore_eos": True}
SAMPLINGS = [
    {},
    {"temperature": 0.9, "seed": 1},
    {"temperature": 0.9, "seed": 1, "top_k": 9, "top_p": 0.8, "logprobs": 2, "repetition_penalty": 1.2},
]


def saved_with(folder, tmp_path_factory, change):
    model = AutoModelForCausalLM.from_pretrained(folder).requires_grad_(False)
    change(model.model)
    return models.save(model, tmp_path_factory.mktemp("changed"))


@pytest.fixture(
    scope="module",
    params=[
        "native",
        pytest.param("torch", marks=pytest.mark.slow),
        pytest.param("padded", marks=pytest.mark.slow),
        pytest.param("cuda:0", marks=[pytest.mark.slow, pytest.mark.gpu]),
    ],
)
def poisoned(request, tiny_folders, tmp_path_factory):
    folder = saved_with(
        tiny_folders[0], tmp_path_factory, lambda body: body.embed_tokens.weight[POISON].fill_(torch.nan)
    )
    options = {
        "native": {},
        "torch": {"device_context": {"backend": torch_backend()}},
        "padded": {"device_context": {"graphs": True}},
        "cuda:0": {"device": "cuda:0"},
    }
    return load_worker(folder, max_num_seqs=8, **options[request.param])


class FixedDrafter(Described):
    """Replaces every draft with one id."""

    def __init__(self, worker, token):
        super().__init__(worker)
        self._token = token

    def draft(self, command, forwarded):
        output, drafts = self._worker.draft(command, forwarded)
        output.first_drafts = [self._token] * len(output.first_drafts)
        return output, torch.full_like(drafts, self._token)


def assert_failed(answer, number):
    assert f"logits for token {number} are not finite" in str(answer.error)


def test_one_nan_weight_fails_the_request_by_name(tiny_folders, tmp_path_factory):
    folder = saved_with(tiny_folders[0], tmp_path_factory, lambda body: body.norm.weight[3].fill_(torch.nan))
    harness = Harness(load_worker(folder))
    for parameters in SAMPLINGS:
        assert_failed(harness.generate(PROMPT, max_tokens=4, **parameters), 1)


@pytest.mark.parametrize("mode", ["plain", "parallel", "ahead"])
def test_only_the_request_with_such_logits_fails(poisoned, tiny_pair, tiny_oracle, mode):
    """The others share its prefix, its pass, and later its freed blocks."""
    harness = Harness(poisoned, tiny_pair[1], mode, 3, max_num_seqs=8)
    for index, parameters in enumerate(SAMPLINGS):
        prompt = [30 + index, *PROMPT[:7]]
        in_prompt = harness.submit([*prompt, POISON, 5, 6], **parameters, **NOT_POISON)
        in_output = harness.submit(PROMPT, **parameters, logit_bias={POISON: 100})
        good = [harness.submit([*prompt, 9], **parameters, **NOT_POISON)]
        harness.finish()
        good.append(harness.generate([*prompt, 8], **parameters, **NOT_POISON))
        assert_failed(in_prompt, 1)
        assert_failed(in_output, 2)
        for answer, last in zip(good, (9, 8), strict=True):
            assert len(answer.ids) == 8
            tiny_oracle.check([*prompt, last], answer.ids, margin=1e-4, **parameters, **NOT_POISON)


def test_a_grammar_hides_no_nan_and_a_request_that_masks_every_token_fails(poisoned):
    harness = Harness(poisoned)
    assert_failed(harness.generate([5, POISON], structured_outputs={"choice": ["yes", "no"]}), 1)
    banned = SamplingParams(end_ids=tuple(range(models.VOCAB_SIZE)), min_length=9)
    rows, update = [VerifyRow(0, 0, 2), VerifyRow(1, 0, 2)], new_requests([[5, 6]] * 2, [SamplingParams(), banned])
    output, _ = verify(poisoned, rows, update)
    assert output.non_finite == [1] and list(map(len, output.tokens)) == [1, 0]


@pytest.mark.parametrize("token", [POISON, models.VOCAB_SIZE, 2**31 - 1, -1, -(2**31)])
def test_a_rejected_draft_fails_nothing_whatever_its_id(poisoned, tiny_pair, tiny_oracle, token):
    answer = Harness(poisoned, FixedDrafter(tiny_pair[1], token), k=2).generate(PROMPT, **NOT_POISON)
    assert answer.request.draft_tokens and len(answer.ids) == 8
    tiny_oracle.check(PROMPT, answer.ids, margin=1e-4, **NOT_POISON)


class FixedSiblings(FixedDrafter):
    """Replaces every draft with one id, and its one sibling with another."""

    def __init__(self, worker, token, sibling):
        super().__init__(worker, token)
        self._sibling = sibling

    def draft(self, command, forwarded):
        output, drafts = super().draft(command, forwarded)
        drafts.view(-1, output.width)[:, output.width // 2 :] = self._sibling
        output.confidences = [[0.5] * len(row) for row in output.confidences]
        output.sibling_probabilities = [[[1.0]] * len(row) for row in output.confidences]
        return output, drafts


@pytest.mark.parametrize("poisoned", ["native"], indirect=True)
def test_a_nan_reaches_neither_a_sibling_from_its_draft_nor_a_draft_from_its_sibling(poisoned, tiny_pair):
    parameters = {"logit_bias": {50: 100}, "max_tokens": 9}
    for draft, sibling in ((POISON, 50), (50, POISON), (50, 2**31 - 1), (50, -1)):
        harness = Harness(poisoned, FixedSiblings(tiny_pair[1], draft, sibling), k=2, siblings=1)
        answer = harness.generate(PROMPT, **parameters)
        assert answer.ids == [50] * 9 and answer.request.accepted_tokens >= 4 and harness.metric(names.SIBLINGS)

    harness = Harness(poisoned, FixedSiblings(tiny_pair[1], 51, POISON), k=2, siblings=1)
    parameters = {"logit_bias": {50: 100, POISON: 70}, "repetition_penalty": 100.0}
    assert harness.generate(PROMPT, stop_token_ids=[POISON], **parameters).ids == [50, POISON]
    assert_failed(harness.generate(PROMPT, **parameters), 3)


def test_the_logits_after_an_accepted_draft_count_only_if_the_request_goes_on(poisoned, tiny_pair):
    harness = Harness(poisoned, FixedDrafter(tiny_pair[1], POISON), k=2)
    # The penalty makes the answer token 50 and then the draft.
    parameters = {"logit_bias": {50: 100, POISON: 70}, "repetition_penalty": 100.0}
    stopped = harness.generate(PROMPT, stop_token_ids=[POISON], **parameters)
    assert stopped.error is None and stopped.ids == [50, POISON] and stopped.request.draft_tokens
    assert_failed(harness.generate(PROMPT, **parameters), 3)


@pytest.mark.parametrize("graphs", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_drafters_nan_only_costs_drafts(tiny_folders, tiny_pair, tiny_oracle, tmp_path_factory, graphs):
    folder = saved_with(tiny_folders[1], tmp_path_factory, lambda body: body.norm.weight[3].fill_(torch.nan))
    drafter = load_worker(folder, drafting=True, device_context={"graphs": graphs})
    for mode in ("sequential", "ahead", "auto"):
        harness = Harness(tiny_pair[0], drafter, mode, 3)
        answers = [harness.submit(PROMPT, **parameters, **NOT_POISON) for parameters in SAMPLINGS]
        harness.finish()
        assert not harness.engine.without_drafter
        for parameters, answer in zip(SAMPLINGS, answers, strict=True):
            assert len(answer.ids) == 8
            tiny_oracle.check(PROMPT, answer.ids, margin=1e-4, **parameters, **NOT_POISON)
