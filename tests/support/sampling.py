"""Runs the sampler on its own, with one request for each row of logits."""

import torch

from minedraft.protocol import NewRequest, SamplingParams, StateUpdate
from minedraft.sampling.sampler import Sampler
from minedraft.sampling.state import SamplingStates

NON_FINITE_CASES = {
    "greedy": SamplingParams(),
    "sampled": SamplingParams(temperature=0.7),
    "top-k": SamplingParams(temperature=0.7, top_k=3),
    "top-p": SamplingParams(temperature=0.7, top_p=0.5),
    "min-p": SamplingParams(temperature=0.7, min_p=0.5),
    "penalties and bans": SamplingParams(repetition_penalty=1.5, end_ids=(0, 1000), min_length=9),
}


def sampler_for(backend, vocab_size, samplings, tokens=None, device="cpu"):
    """Returns a sampler whose slot i has samplings[i] and tokens[i], and the batch of all its slots."""
    states = SamplingStates(vocab_size, torch.device(device), 1)
    requests = [NewRequest(slot, tokens[slot] if tokens else [0], each) for slot, each in enumerate(samplings)]
    states.apply(StateUpdate(new_requests=requests))
    slots = list(range(len(samplings)))
    return Sampler(backend.sampling, states), states.batch(slots, torch.tensor(slots, dtype=torch.int32, device=device))


def sample(backend, logits, samplings, positions):
    sampler, batch = sampler_for(backend, logits.shape[1], samplings, device=logits.device)
    return sampler.sample(logits, batch, torch.tensor(positions, dtype=torch.int32, device=logits.device))


def process(backend, logits, samplings, tokens=None, drafts=None):
    """Applies the logit processors in place, for the token at position 7."""
    sampler, batch = sampler_for(backend, logits.shape[1], samplings, tokens, logits.device)
    backend.sampling.process(logits, sampler.states.tables, batch, torch.full_like(batch.slots, 7), drafts)
    return logits


def assert_non_finite_rows_are_marked(backend, sampling, device="cpu"):
    """A row with NaN or +inf anywhere, or with only -inf, has a NaN confidence and a valid token. No other has."""
    torch.manual_seed(0)
    logits = torch.randn(12, 2051)
    for row, (token, value) in enumerate((each, bad) for bad in (torch.nan, torch.inf) for each in (0, 1000, 2050)):
        logits[row, token] = value
    logits[6], logits[7], logits[8] = torch.nan, torch.inf, -torch.inf
    logits[9, :-1] = -torch.inf
    logits[10] *= 1e12  # so large that the noise rounds away
    best = logits[9:11].argmax(dim=1).tolist()
    tokens, confidences = sample(backend, logits.to(device), [sampling] * 12, [7] * 12)
    assert confidences.isnan().tolist() == [True] * 9 + [False] * 3
    assert tokens[9:11].tolist() == best and 0 <= tokens.min() <= tokens.max() < 2051
