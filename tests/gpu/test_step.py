"""The workers' step around the layers: its graphs against the eager step, who owns a tensor, and the streams."""

import threading

import pytest
import torch

from minedraft.protocol import DraftCommand, DraftRow, SamplingParams, VerifyBatch, VerifyCommand, VerifyRow
from minedraft.runtime.transfer import copy_into, to_device
from minedraft.workers.drafter import DrafterWorker
from minedraft.workers.verifier import VerifierWorker
from support import heads
from support.engines import Harness, load_with_head, load_worker, new_requests, verify

pytestmark = pytest.mark.slow
PROMPT = [5, 6, 7]


@pytest.fixture
def verifier(tiny_folders, device):
    limits = {"max_num_seqs": 4, "max_num_batched_tokens": 24}
    return load_worker(tiny_folders[0], device=device, device_context={"graphs": True}, **limits)


def right_drafts(tiny_oracle, device):
    """The target's next three tokens, and a pass with the first two as drafts."""
    expected = tiny_oracle.greedy(PROMPT, 3)
    return expected, torch.tensor(expected[:2], dtype=torch.int32, device=device), [VerifyRow(0, 2, 5, 2)]


def test_a_queued_pass_does_not_read_its_drafts_after_the_call(verifier, tiny_oracle, device, monkeypatch):
    """Triton takes the buffer back when the call returns."""
    expected, drafts, rows = right_drafts(tiny_oracle, device)
    verify(verifier, [VerifyRow(0, 0, 2, sample=False)], new_requests([PROMPT]))
    released, launch = threading.Event(), verifier.launcher.launch
    monkeypatch.setattr(verifier.launcher, "launch", lambda *given: (released.wait(30), launch(*given))[1])
    verifier.verify(VerifyCommand(VerifyBatch(rows), collect=False), [drafts])
    drafts.zero_()
    released.set()
    assert verifier.verify(VerifyCommand(), [])[0].tokens == [expected]


def test_a_pass_that_its_call_collects_makes_no_copy_of_its_drafts(verifier, tiny_oracle, device, monkeypatch):
    expected, drafts, rows = right_drafts(tiny_oracle, device)
    verify(verifier, [VerifyRow(0, 0, 2, sample=False)], new_requests([PROMPT]))
    monkeypatch.delattr(type(verifier.model), "copy_inputs")
    assert verifier.verify(VerifyCommand(VerifyBatch(rows)), [drafts])[0].tokens == [expected]


def test_requests_beyond_the_captured_slots_are_served(verifier, tiny_oracle):
    """The request state then grows and moves, so no graph may read it."""
    samplings = [SamplingParams(repetition_penalty=1.3)] * 6
    verify(verifier, [VerifyRow(5, 0, 2, sample=False)], new_requests([PROMPT] * 6, samplings))
    tokens = verifier.verify(VerifyCommand(VerifyBatch([VerifyRow(5, 2, 3)])), [])[0].tokens[0]
    tiny_oracle.check(PROMPT, tokens, repetition_penalty=1.3)


def test_a_grammar_and_logprobs_follow_a_graphs_pass(verifier, tiny_pair):
    asked = {"structured_outputs": {"regex": "[a-f]{6}[0-9]{3}"}, "logprobs": 1, "max_tokens": 12}
    got, expected = Harness(verifier, tiny_pair[1], k=3), Harness(tiny_pair[0])
    got, expected = (harness.generate(PROMPT, **asked) for harness in (got, expected))
    assert got.ids == expected.ids and len(got.text) == 9 and got.request.accepted_tokens
    assert [each.ids for each in got.logprobs] == [each.ids for each in expected.logprobs]


def test_a_drafters_loop_follows_a_first_pass_that_is_too_large_for_a_graph(tiny_folders, device, monkeypatch):
    limits = {"device": device, "max_num_seqs": 2, "max_num_batched_tokens": 8, "num_speculative_tokens": 3}
    padded, plain = (
        load_worker(tiny_folders[1], drafting=True, device_context={"graphs": graphs}, **limits)
        for graphs in (True, False)
    )
    monkeypatch.setattr(padded.proposer, "_run_eagerly", None)
    update = new_requests([list(range(10, 30))] * 2, [SamplingParams(), SamplingParams(frequency_penalty=-2)])
    command = DraftCommand([DraftRow(0, 0, 9), DraftRow(1, 0, 22, 2, 1, 3)], update, 250)
    earlier = [torch.tensor([9, 8, 7], dtype=torch.int32, device=device)]
    assert torch.equal(padded.draft(command, earlier)[1][3:], plain.draft(command, earlier)[1][3:])


def test_tensors_through_the_host_give_the_same_drafts(tmp_path, device):
    case = heads.build("eagle3, speculators, every switch", tmp_path)
    verifier, drafter = pair = load_with_head(case.target, case.head, case.method, device=device, max_num_seqs=4)
    expected = heads.run(pair)
    through_host = VerifierWorker(verifier.model, to_host=True), DrafterWorker(drafter.proposer, to_host=True)
    got = heads.run(through_host)
    assert [(each.ids, each.request.accepted_tokens) for each in got] == [
        (each.ids, each.request.accepted_tokens) for each in expected
    ]
    row = VerifyRow(0, 0, 3, return_hidden_states=True)
    assert verify(through_host[0], [row], new_requests([PROMPT]))[1].is_cpu


@pytest.mark.gpu
def test_neither_a_copy_nor_the_other_worker_waits_for_a_busy_worker(tiny_folders):
    """Triton copies tensors on the default stream."""
    busy, other = (load_worker(tiny_folders[0], device="cuda:0", max_num_seqs=2) for _ in range(2))
    drafts, rows = torch.ones(2, dtype=torch.int32, device="cuda:0"), [VerifyRow(0, 0, 5, 2)]

    def use_the_gpu():
        assert drafts.cpu().tolist() == [1, 1]
        assert verify(other, rows, new_requests([PROMPT]), [drafts])[0].tokens[0]

    use_the_gpu()  # a first call allocates memory and loads kernels, which may wait for every stream
    with busy.model.on_compute_stream():
        torch.cuda._sleep(4_000_000_000)  # cycles
        ended = busy.model.record_event()
    use_the_gpu()
    assert not ended.wait(0)
    ended.wait()


@pytest.mark.gpu
@pytest.mark.parametrize("kibibytes", [1, 64, 65, 1024])
def test_an_upload_neither_waits_for_the_stream_nor_reads_its_source_later(kibibytes):
    source, device = torch.ones(kibibytes << 10, dtype=torch.uint8), torch.device("cuda:0")
    target = to_device(source, device).zero_()
    for cycles in (1, 2_000_000_000):  # the first turn allocates memory, which may wait for the stream
        source.fill_(1)
        torch.cuda.synchronize()
        torch.cuda._sleep(cycles)
        copy_into(target, source)
        copy = to_device(source, device)
        source.zero_()
        busy = not torch.cuda.current_stream().query()
        assert target.all() and copy.all()
        del copy
    assert busy
