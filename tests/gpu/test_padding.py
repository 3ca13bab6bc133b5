"""The padded passes over static buffers. CUDA graphs on a GPU, and on the CPU the functions that those capture."""

import random

import pytest
import torch

from minedraft.protocol import DraftCommand, DraftRow, SamplingParams
from minedraft.runtime import loader as loading
from minedraft.runtime.attention_metadata import SequenceSpan
from minedraft.runtime.backends.cuda.backend import triton_backend
from support import heads, models
from support.engines import SPECULATIVE_MODES, Harness, load_with_head, load_worker, new_requests
from support.oracle import Oracle

LIMITS = {"max_num_seqs": 4, "max_num_batched_tokens": 24, "num_speculative_tokens": 5}
PROMPTS = [list(range(10, 23)), [200], list(range(90, 30, -2))]
SAMPLINGS = [
    {},
    {"temperature": 0.9, "seed": 1},
    {"temperature": 1.3, "seed": 2, "top_k": 20, "top_p": 0.9, "min_p": 0.01},
    {
        "repetition_penalty": 1.4,
        "frequency_penalty": 0.7,
        "presence_penalty": -0.4,
        "logit_bias": {2: 9, 50: 3},
        "min_tokens": 9,
    },
]


def both(load, device, *arguments, **options):
    """Padded, and not."""
    return [
        load(*arguments, device=device, device_context={"graphs": graphs}, **LIMITS, **options)
        for graphs in (True, False)
    ]


def live_blocks(model):
    return [
        part[: model.info.num_blocks].cpu().clone() for cache in model.kv_cache for part in (cache.keys, cache.values)
    ]


@torch.inference_mode()
def scramble(*workers):
    for model in workers:
        torch.manual_seed(0)
        for cache in model.kv_cache:
            cache.keys.copy_(torch.randn(cache.keys.shape)), cache.values.copy_(torch.randn(cache.values.shape))


@torch.inference_mode()
def test_a_padded_pass_equals_an_unpadded_one_and_writes_only_its_own_slots(tiny_folders, device):
    padded, plain = (worker.model for worker in both(load_worker, device, tiny_folders[0], num_kv_blocks=64))
    scramble(padded, plain)
    chance, sizes = random.Random(0), set()
    for _ in range(40):
        blocks, spans = chance.sample(range(64), 64), []
        for row in range(chance.randint(1, 4)):
            start, count = chance.randint(0, 50), chance.randint(1, 6)
            spans.append(
                SequenceSpan(
                    start, start + count, blocks[16 * row :][: -(-(start + count) // 4)], chance.randint(0, count)
                )
            )
        tokens = torch.randint(256, (sum(span.end - span.start for span in spans),), device=device)
        assert padded.padded.fits(len(tokens), len(spans))
        sizes.add(len(tokens))
        before = live_blocks(padded)
        torch.testing.assert_close(padded.run(tokens, spans).logits, plain.run(tokens, spans).logits, atol=1e-4, rtol=0)
        own = {(span.blocks[place // 4], place % 4) for span in spans for place in range(span.start, span.end)}
        for index, (old, new, expected) in enumerate(zip(before, live_blocks(padded), live_blocks(plain), strict=True)):
            changed = (old != new).any(dim=1).any(dim=2 if index % 2 else 1)
            assert set(map(tuple, changed.nonzero().tolist())) <= own
            torch.testing.assert_close(new, expected, atol=1e-4, rtol=0)
    assert len(sizes - {1, 2, 4, 6, 8, 12, 16, 24}) > 5  # which have no bucket of their own


def test_a_drafters_loop_equals_the_eager_one_and_writes_to_no_other_block(tiny_folders, device):
    """Three rows in a graph for four; two of them run on past their last draft and their last block."""
    padded, plain = both(load_worker, device, tiny_folders[1], drafting=True, num_kv_blocks=64)
    scramble(padded.proposer.model, plain.proposer.model)
    before = live_blocks(padded.proposer.model)
    rows = [DraftRow(0, 3, 4, 0, 0, 1), DraftRow(1, 0, 6), DraftRow(2, 2, 5, 0, 0, 5), DraftRow(3, 1, 3, 0, 0, 2)]
    samplings = [SamplingParams(), SamplingParams(), SamplingParams(temperature=1, seed=3), SamplingParams()]
    # Blocks 20 and 21 stand for stale entries, left in the tables by an earlier request.
    tables = [[7, 20], [1, 2], [9, 3, 4], [5, 21]]
    update = new_requests([[9] * 4, [5] * 7, [2, 2, 4, 8, 1], [6] * 3], samplings, tables)
    assert padded.proposer.graphs.fits([row for row in rows if row.max_new_drafts], [])
    (ours, drafts), (theirs, expected) = (each.draft(DraftCommand(rows, update, 250), []) for each in (padded, plain))
    for index, row in enumerate(rows):
        assert ours.confidences[index] == pytest.approx(theirs.confidences[index], abs=1e-3)
        assert torch.equal(
            drafts[index * ours.width :][: row.max_new_drafts], expected[index * theirs.width :][: row.max_new_drafts]
        )
    for old, new in zip(before, live_blocks(padded.proposer.model), strict=True):
        assert set((old != new).flatten(1).any(dim=1).nonzero().flatten().tolist()) <= {7, 1, 2, 9, 3, 4, 5}


@pytest.mark.parametrize("mode", SPECULATIVE_MODES)
def test_the_engine_is_exact_and_a_twin_drafts_with_the_same_processors(tiny_folders, tiny_oracle, device, mode):
    pair = [both(load_worker, device, tiny_folders[0], drafting=drafting)[0] for drafting in (False, True)]
    harness = Harness(*pair, mode, 3, max_num_seqs=4)
    asked = [(prompt, parameters) for parameters in SAMPLINGS for prompt in PROMPTS]
    answers = [harness.submit(prompt, max_tokens=14, **parameters) for prompt, parameters in asked]
    harness.finish()
    for (prompt, parameters), answer in zip(asked, answers, strict=True):
        tiny_oracle.check(prompt, answer.ids, margin=1e-4, **parameters)
        assert answer.request.accepted_tokens == answer.request.draft_tokens
    assert mode == "auto" or all(answer.request.draft_tokens for answer in answers[-3:])


def test_logprobs_agree_below_and_above_the_largest_graph(tiny_folders, device):
    verifiers, drafters = (
        both(load_worker, device, tiny_folders[0]),
        both(load_worker, device, tiny_folders[1], drafting=True),
    )
    padded, plain = (
        Harness(*pair, "parallel").generate_all(PROMPTS, logprobs=2) for pair in zip(verifiers, drafters, strict=True)
    )
    assert not verifiers[0].model.padded.fits(len(PROMPTS[2]), 1)
    for ours, theirs in zip(padded, plain, strict=True):
        assert ours.ids == theirs.ids
        assert [each.logprobs[0] for each in ours.logprobs] == pytest.approx(
            [each.logprobs[0] for each in theirs.logprobs], abs=1e-4
        )


@pytest.mark.parametrize(
    "name", ["eagle3, speculators, every switch", "dspark, rnn", "dflash, z-lab, sliding", "gemma4", "glm4_moe"]
)
def test_a_heads_padded_loop_drafts_what_its_eager_one_does(name, tmp_path, device):
    case = heads.build(name, tmp_path)
    padded, plain = (heads.run(pair) for pair in both(load_with_head, device, case.target, case.head, case.method))
    assert [(each.ids, each.request.accepted_tokens) for each in padded] == [
        (each.ids, each.request.accepted_tokens) for each in plain
    ]
    assert 0 < sum(each.request.accepted_tokens for each in padded) < sum(each.request.draft_tokens for each in padded)


def test_the_whole_gpu_path_gives_transformers_tokens(tmp_path, kernel_device, monkeypatch):
    """Padding, the fused forward and the GPU kernels together, beside a drafter on the CPU's own kernels."""
    monkeypatch.setattr(loading, "time_passes", lambda *_: ())
    model = models.tiny_model(models.tiny_config("qwen3", head_dim=16, num_hidden_layers=1, num_key_value_heads=1))
    target, drafter = models.save(model, tmp_path / "target"), models.save(models.blurred(model), tmp_path / "drafter")
    limits = {"max_num_seqs": 3, "max_num_batched_tokens": 12, "max_model_len": 32}
    verifier = load_worker(
        target, device=kernel_device, device_context={"backend": triton_backend(), "graphs": True}, **limits
    )
    harness = Harness(verifier, load_worker(drafter, drafting=True), "sequential", 2)
    answers = [harness.submit([5, 6, 7], max_tokens=6, ignore_eos=True, **parameters) for parameters in SAMPLINGS[:3]]
    harness.finish()
    for parameters, answer in zip(SAMPLINGS, answers, strict=False):
        Oracle(target).check([5, 6, 7], answer.ids, margin=1e-4, **parameters)
    assert sum(answer.request.accepted_tokens for answer in answers[1:]) > 0
